"""The catalogue lists the runs in a store. A run with a damaged file is listed like the rest, with a warning."""

import contextlib
import math
import re
from dataclasses import dataclass
from typing import Any, TypedDict, cast

from pydantic import BaseModel, ConfigDict

from tasks.dispatch.leases.usage import stored_cost
from tasks.release.run_result import RunResult
from tasks.reporting.cost import Cost
from tasks.reporting.warnings import warn
from tpu_engine.data.audit.records import scores_training_data
from tpu_engine.errors import BadInput
from tpu_engine.evaluation import intervals
from tpu_engine.evaluation.changed_answers import Changes, changes_between
from tpu_engine.methods.registry import main_score, score_sign
from tpu_engine.protocol.stages.evaluate import numbers
from tpu_engine.recipe import Recipe
from tpu_engine.storage import champions, exports, runs, standings, store
from tpu_engine.storage.answers import read_answers

NOT_OF_THE_MODEL = {"store", "compute", "gate", "publish", "wandb", "tensorboard"}
REWRITE = "Run its recipe again to write it anew"


class RunSummary(TypedDict):
    id: str
    created: str
    status: str
    champion: bool
    steps: int | None
    scores: dict[str, float]
    scores_training_data: bool


class RunComparison(TypedDict):
    runs: list[str]
    settings: dict[str, list[Any]]  # Each key that differs has both its values here.
    paired: bool  # If true, both were evaluated on the same rows.
    scores: dict[str, Any]  # Each score has both `values` and, if paired, their `difference` and its `interval`.
    answers: Changes  # These say which of the second's saved answers are better than the first's, and which worse.


class _ResultFile(BaseModel):
    model_config = ConfigDict(extra="allow")

    format: int
    status: str


@dataclass(frozen=True)
class StoredRun:
    directory: str

    @property
    def home(self) -> str:
        """Return the folder that holds all the runs of this run's name."""
        return self.directory.rpartition("/")[0]

    @property
    def fingerprint(self) -> str:
        return self.directory.rpartition("/")[2]

    @property
    def id(self) -> str:
        return "/".join(self.directory.split("/")[-2:])

    @property
    def is_champion(self) -> bool:
        return champions.champion_of(self.home) == self.directory

    @property
    def was_promoted(self) -> bool:
        return any(entry.run == self.fingerprint for entry in champions.read_succession(self.home).history)

    def recipe(self) -> Recipe:
        try:
            return runs.read_recipe(self.directory)
        except store.DamagedFile as error:
            raise store.DamagedFile(f"{error}. {REWRITE}") from None

    def result(self) -> RunResult:
        """Read the run's result.json, or return an empty result if it has none yet."""
        try:
            stored = store.read_stored(store.join(self.directory, "result.json"), _ResultFile, runs.FORMAT)
            return cast(RunResult, stored.model_dump())
        except FileNotFoundError:
            return {}
        except store.DamagedFile as error:
            raise store.DamagedFile(f"{error}. {REWRITE}") from None

    def lineage(self) -> runs.Lineage:
        """Read the run's lineage, or return a blank one if its file is missing or damaged."""
        try:
            return runs.read_lineage(self.directory)
        except FileNotFoundError:
            pass
        except store.DamagedFile as error:
            warn(f"{error}. {REWRITE}.")
        return runs.Lineage(created="", uses=[])

    def cost(self) -> Cost:
        """Return what the run has leased so far, also if it is unfinished."""
        try:
            price = self.recipe().compute.price
        except (store.DamagedFile, FileNotFoundError):
            price = None
        return stored_cost(self.directory, price)

    def summary(self) -> RunSummary:
        try:
            result = self.result()
        except store.DamagedFile as error:
            warn(f"{error}.")
            result = {"status": "damaged"}
        try:
            is_champion = self.is_champion
        except store.DamagedFile as error:
            warn(f"{error}.")
            is_champion = False
        return RunSummary(
            id=self.id,
            created=self.lineage().created,
            status=result.get("status", "unfinished"),
            champion=is_champion,
            steps=result["train"]["steps"] if "train" in result else None,
            scores=numbers(result.get("eval", {}).get("tuned", {})),
            scores_training_data="data" in result and scores_training_data(result["data"]),
        )


def all_runs(root: str, name: str | None = None) -> list[StoredRun]:
    """List the runs of one name or of all, oldest first."""
    homes = [store.join(root, "runs", name)] if name else store.folders(store.join(root, "runs"))
    folders = [folder for home in homes for folder in store.folders(home)]
    found = [StoredRun(folder) for folder in folders if re.search("/[0-9a-f]{16}$", folder)]
    return sorted(found, key=lambda run: run.lineage().created)


def find(root: str, text: str) -> StoredRun:
    """Find a run by NAME/FINGERPRINT, by the start of its fingerprint, or by the NAME that stands for it."""
    home = store.join(root, "runs", text)
    if "/" not in text and (named := exports.named_run(home)):
        return StoredRun(named)
    everything = all_runs(root)
    found = [run for run in everything if run.id.startswith(text if "/" in text else f"{text}/")]
    found = found or [run for run in everything if run.fingerprint.startswith(text)]
    if not found:
        raise BadInput(f"'{text}' names no run in {root}; `podtune runs list` shows them")
    if len(found) > 1:
        raise BadInput(f"'{text}' names several runs: {', '.join(run.id for run in found)}")
    if found[0].home == home and found[0].directory in standings.outranked(home):
        raise BadInput(f"the only run of '{text}' was outranked in a sweep; name it as {found[0].id}")
    return found[0]


def predecessor(home: str) -> StoredRun | None:
    """Find the run that a rollback restores, which is the last earlier champion that is still in the store."""
    for fingerprint in reversed(champions.read_succession(home).champions[:-1]):
        if exports.installed_folder(store.join(home, fingerprint)):
            return StoredRun(store.join(home, fingerprint))
    return None


def differing_settings(first: Recipe, second: Recipe, inside_lists: bool = False) -> dict[str, list[Any]]:
    """Return both values of each dotted key in which two recipes differ.

    With `inside_lists`, items have numbered keys.
    """
    before = _flattened(first.model_dump(mode="json"), inside_lists)
    after = _flattened(second.model_dump(mode="json"), inside_lists)
    return {key: [before.get(key), after.get(key)] for key in before | after if before.get(key) != after.get(key)}


def distinguishing_settings(found: list[StoredRun]) -> dict[StoredRun, dict[str, Any]]:
    """Return each run's values of the keys in which the runs of its name differ, but for where they ran and went."""
    flat = {}
    for run in found:
        with contextlib.suppress(store.DamagedFile, FileNotFoundError):
            flat[run] = _flattened(run.recipe().model_dump(mode="json", exclude=NOT_OF_THE_MODEL))
    settings: dict[StoredRun, dict[str, Any]] = {run: {} for run in found}
    for home in {run.home for run in flat}:
        siblings = {run: values for run, values in flat.items() if run.home == home}
        for key in dict.fromkeys(key for values in siblings.values() for key in values):
            if len({repr(values.get(key)) for values in siblings.values()}) > 1:
                for run, values in siblings.items():
                    settings[run][key] = values.get(key)
    return settings


def rank_of(run: StoredRun, scores: dict[str, float]) -> float:
    """Return a sort key that puts the best main score first, and a run that has none last."""
    try:
        recipe = run.recipe()
        return -score_sign(recipe, main_score(recipe)) * scores[main_score(recipe)]
    except (store.DamagedFile, FileNotFoundError, KeyError):
        return math.inf


def _flattened(values: dict[str, Any], inside_lists: bool = False, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        inner = dict(enumerate(value)) if inside_lists and isinstance(value, list) else value
        if isinstance(inner, dict):
            flat |= _flattened(inner, inside_lists, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def compare(first: StoredRun, second: StoredRun) -> RunComparison:
    old = _counts(first)
    new = _counts(second)
    is_paired = old.rows == new.rows
    points = [intervals.point_scores(card.counts) for card in (old, new)]
    scores = {
        name: {"values": [each[name] for each in points], **(change if is_paired else {})}
        for name, change in intervals.compare(new.counts, old.counts).items()
    }
    settings = differing_settings(first.recipe(), second.recipe())
    changes = changes_between(second.recipe(), *(read_answers(run.directory, "tuned") for run in (first, second)))
    return RunComparison(
        runs=[first.id, second.id], settings=settings, paired=is_paired, scores=scores, answers=changes
    )


def _counts(run: StoredRun) -> runs.ExampleCounts:
    try:
        return runs.read_counts(run.directory)
    except store.DamagedFile as error:
        raise store.DamagedFile(f"{error}. {REWRITE}") from None
