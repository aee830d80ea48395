"""The runs in a store, and which one of each name is its champion. Nothing here loads JAX."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml
from filelock import FileLock

from tpu_engine import runs, store
from tpu_engine.errors import BadInput
from tpu_engine.evaluation import intervals
from tpu_engine.evaluation.gate import numbers
from tpu_engine.recipe import Recipe


@dataclass(frozen=True)
class StoredRun:
    directory: str

    @property
    def home(self) -> str:
        """The folder of all the runs of its name."""
        return self.directory.rsplit("/", 1)[0]

    @property
    def id(self) -> str:
        return "/".join(self.directory.split("/")[-2:])

    @property
    def is_champion(self) -> bool:
        return runs.champion_of(self.home) == self.directory

    def recipe(self) -> Recipe:
        return Recipe.model_validate(yaml.safe_load(store.read_bytes(store.join(self.directory, "recipe.yaml"))))

    def read(self, name: str) -> dict[str, Any]:
        """One of its JSON files; empty if it is not there yet."""
        try:
            record = store.read_json(store.join(self.directory, name))
        except FileNotFoundError:
            return {}
        store.check_format(self.directory, record, runs.FORMAT)
        return record

    def summary(self) -> dict[str, Any]:
        result = self.read("result.json")
        return {
            "id": self.id,
            "created": self.read("lineage.json").get("created", ""),
            "status": result.get("status", "unfinished"),
            "champion": self.is_champion,
            "steps": result.get("train", {}).get("steps"),
            "scores": numbers(result.get("eval", {}).get("tuned", {})),
        }


def all_runs(root: str, name: str | None = None) -> list[StoredRun]:
    """Oldest first."""
    homes = [store.join(root, "runs", name)] if name else store.folders(store.join(root, "runs"))
    found = [
        StoredRun(folder) for home in homes for folder in store.folders(home) if re.search("/[0-9a-f]{16}$", folder)
    ]
    return sorted(found, key=lambda run: run.read("lineage.json").get("created", ""))


def find(root: str, text: str) -> StoredRun:
    """By NAME/FINGERPRINT, by the start of its fingerprint, or by NAME for that name's champion."""
    if champion := runs.champion_of(store.join(root, "runs", text)):
        return StoredRun(champion)
    found = [run for run in all_runs(root) if run.id.startswith(text if "/" in text else f"{text}/")]
    found = found or [run for run in all_runs(root) if run.id.rpartition("/")[2].startswith(text)]
    if len(found) != 1:
        several = f"several runs: {', '.join(run.id for run in found)}"
        raise BadInput(f"'{text}' names {several if found else f'no run in {root}; `podtune runs list` shows them'}")
    return found[0]


def compare(first: StoredRun, second: StoredRun) -> dict[str, Any]:
    def flat(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
        parts = (flat(v, f"{prefix}{k}.") if isinstance(v, dict) else {prefix + k: v} for k, v in values.items())
        return {key: value for part in parts for key, value in part.items()}

    before, after = (flat(run.recipe().model_dump(mode="json")) for run in (first, second))
    old, new = (run.read("scores.json") or {"rows": None, "counts": {}} for run in (first, second))
    paired, points = old["rows"] == new["rows"], [intervals.point_scores(card["counts"]) for card in (old, new)]
    changes = intervals.compare(new["counts"], old["counts"])
    return {
        "runs": [first.id, second.id],
        "settings": {k: [before.get(k), after.get(k)] for k in before | after if before.get(k) != after.get(k)},
        "paired": paired,
        "scores": {
            n: {"values": [p[n] for p in points], **(change if paired else {})} for n, change in changes.items()
        },
    }


def was_promoted(run: StoredRun) -> bool:
    return any(store.join(run.home, entry["run"]) == run.directory for entry in runs.read_titles(run.home)["history"])


@contextlib.contextmanager
def exclusive(home: str) -> Iterator[None]:
    """One change of a name's champion at a time, among this machine's processes."""
    with FileLock(store.cache_dir("locks") / f"champion-{store.digest(home)}"):
        yield


def predecessor(home: str) -> StoredRun | None:
    """What a rollback restores: the last champion before this one that is still in the store."""
    earlier = (store.join(home, run) for run in reversed(runs.read_titles(home)["champions"][:-1]))
    return next((StoredRun(run) for run in earlier if store.exists(runs.record_path(run, "export"))), None)


def crown(run: StoredRun, action: str, commit: str | None) -> None:
    """One atomic write, so that a reader finds the old champion or the new."""
    titles, name = runs.read_titles(run.home), run.id.rpartition("/")[2]
    before = titles["champions"]
    titles["champions"] = [
        *(before[: before.index(name)] if action == "rollback" else [r for r in before if r != name]),
        name,
    ]
    titles["history"].append({"action": action, "run": name, "time": runs.now(), "commit": commit})
    store.write_json(store.join(run.home, runs.TITLES), titles)


def prunable(root: str, name: str | None, keep: int) -> list[str]:
    """The old runs, then the cached folders that only they used."""
    everything = all_runs(root)
    uses = {run.directory: run.read("lineage.json").get("uses", []) for run in everything}
    kept = set()
    for home in {run.home for run in everything}:
        own = [run for run in everything if run.home == home]
        ended = [run for run in own if run.summary()["status"] in ("completed", "rejected")]
        old = ended[: max(0, len(ended) - keep)] if name in (None, home.rsplit("/", 1)[-1]) else []
        kept |= {run.directory for run in own if run not in old or run.is_champion or run == predecessor(home)}
    while True:
        needed = {store.join(root, path) for run in kept for path in uses[run]}
        if not (more := {run for run in uses.keys() - kept if store.join(run, "model") in needed}):
            break
        kept |= more
    gone = [run for run in uses if run not in kept]
    caches = {store.join(root, path) for run in gone for path in uses[run] if not path.startswith("runs/")}
    return gone + sorted(caches - needed)
