"""The files that describe a run: its recipe, lineage, scores and metrics."""

import contextlib
import datetime
import json
from importlib import metadata
from typing import Any

import yaml
from pydantic import BaseModel

from tpu_engine.recipe import Recipe
from tpu_engine.storage import store

FORMAT = 1
"""Of converted models and a run's records."""

MetricsRow = dict[str, Any]
"""A line of metrics.jsonl. Most of its keys depend on the method."""


def converted_dir(recipe: Recipe, model_digest: str) -> str:
    return store.join(recipe.store, "converted", model_digest)


def is_run(folder: str) -> bool:
    return any(store.exists(store.join(folder, name)) for name in ("lineage.json", "stages"))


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


def describe(run_dir: str, recipe: Recipe, inputs: list[str]) -> None:
    """Write the run's recipe.yaml and lineage.json. `inputs` are the places that it is made from."""
    text = yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
    store.write_bytes(store.join(run_dir, "recipe.yaml"), text.encode())
    try:
        lineage = read_lineage(run_dir)
    except (FileNotFoundError, store.DamagedFile):
        lineage = Lineage(created=now(), podtune=metadata.version("podtune"), uses=[])
    uses = {store.inside(recipe.store, uri) for uri in inputs}
    lineage.uses = sorted(filter(None, uses.union(lineage.uses)))
    store.write_json(store.join(run_dir, "lineage.json"), lineage.model_dump())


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


def read_metrics(folder: str) -> list[MetricsRow]:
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
