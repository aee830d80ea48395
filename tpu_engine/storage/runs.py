"""What names a run, and the files that describe it."""

import contextlib
import datetime
import json
from importlib import metadata
from typing import Any

import yaml
from pydantic import BaseModel

from tpu_engine.protocol.job import Job
from tpu_engine.recipe import Recipe
from tpu_engine.storage import store

FORMAT = 1
"""Of converted models and a run's records."""

# How training is computed, logged or saved. Every other key of `train` decides the weights.
NOT_IN_FINGERPRINT = {"accumulation", "remat", "save_every", "keep_checkpoints", "log_every", "time_limit", "profile"}


def converted_dir(recipe: Recipe, model_digest: str) -> str:
    return store.join(recipe.store, "converted", model_digest)


def fingerprint(recipe: Recipe, model_digest: str, data_digest: str, contents: dict[str, str]) -> str:
    """`contents` has a digest for each other model and file that the recipe names, to stand in for its place.

    Defaults are left out, so that a key added in a later release renames no run.
    """

    def by_content(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: by_content(item) for key, item in value.items()}
        if isinstance(value, str) and (path := value.rpartition(":")[0]) in contents:
            return contents[path] + value.removeprefix(path)
        return list(map(by_content, value)) if isinstance(value, list) else contents.get(value, value)

    unused = {"epochs"} if recipe.train.steps else set()
    settings: dict[str, Any] = {
        "method": recipe.method,
        "seed": recipe.seed,
        "model": recipe.model.model_dump(exclude={"source", "revision", "attention"}, exclude_defaults=True),
        "train": recipe.train.model_dump(exclude=NOT_IN_FINGERPRINT | unused, exclude_defaults=True),
    }
    if recipe.method != "sft":
        settings[recipe.method] = by_content(getattr(recipe, recipe.method).model_dump(exclude_defaults=True))
    if recipe.method == "grpo":
        settings["sampled"] = [recipe.data.completion_length, recipe.data.max_length]
    if recipe.evaluate.selects:
        choice = recipe.evaluate.model_dump(include={"every", "best_by", "keep_best", "patience"})
        settings["evaluate"] = [choice, contents.get("data.eval")]
        if recipe.evaluate.best_by and recipe.evaluate.metrics:
            settings["evaluate"].append(
                by_content(recipe.evaluate.model_dump(include={"metrics", "max_new_tokens", "max_generated"}))
            )
    return store.digest([model_digest, data_digest, settings])


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")


class Lineage(BaseModel):
    """`lineage.json`."""

    format: int = FORMAT
    created: str
    podtune: str = ""
    uses: list[str]
    """The folders of the store that the run was made from, relative to the store."""


class ExampleCounts(BaseModel):
    """`scores.json`: the tuned model's numbers for each example, with which two runs are compared."""

    format: int = FORMAT
    rows: str | None
    """Names the examples."""
    counts: dict[str, list[list[float]]]


def describe(job: Job) -> None:
    """Write the run's recipe.yaml and lineage.json."""
    recipe = job.recipe
    text = yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
    store.write_bytes(store.join(job.run_dir, "recipe.yaml"), text.encode())
    try:
        lineage = read_lineage(job.run_dir)
    except (FileNotFoundError, store.DamagedFile):
        lineage = Lineage(created=now(), podtune=metadata.version("podtune"), uses=[])
    uses = {store.inside(recipe.store, uri) for uri in job.inputs()}
    lineage.uses = sorted(filter(None, uses.union(lineage.uses)))
    store.write_json(store.join(job.run_dir, "lineage.json"), lineage.model_dump())


def read_lineage(run_dir: str) -> Lineage:
    return store.read_stored(store.join(run_dir, "lineage.json"), Lineage, FORMAT)


def read_recipe(run_dir: str) -> Recipe:
    """The recipe that the run last had."""
    path = store.join(run_dir, "recipe.yaml")
    try:
        content = store.read_bytes(path)
        values = yaml.safe_load(content)
        # YAML that is cut short is often valid still. `publish` is written last, and `license` last in that.
        if content.endswith(b"\n") and (values["publish"] is None or "license" in values["publish"]):
            return Recipe.model_validate(values)
    except (FileNotFoundError, yaml.YAMLError, ValueError, LookupError, TypeError):
        pass
    raise store.DamagedFile(f"{path} is missing or damaged")


def write_counts(folder: str, counts: ExampleCounts) -> None:
    store.write_bytes(store.join(folder, "scores.json"), json.dumps(counts.model_dump()).encode())


def read_counts(folder: str) -> ExampleCounts:
    """Empty for a run that was not evaluated."""
    try:
        return store.read_stored(store.join(folder, "scores.json"), ExampleCounts, FORMAT)
    except FileNotFoundError:
        return ExampleCounts(rows=None, counts={})


def read_metrics(folder: str) -> list[dict[str, Any]]:
    """The logged steps. A line that a kill or a fault has broken is left out."""
    try:
        text = store.read_bytes(store.join(folder, "metrics.jsonl"))
    except FileNotFoundError:
        return []
    rows = []
    for line in text.splitlines():
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict)]
