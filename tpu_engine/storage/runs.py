"""The files that describe a run: its recipe, lineage, scores and metrics."""

import contextlib
import datetime
import json
import math
from importlib import metadata
from typing import Any

import yaml
from pydantic import BaseModel

from tpu_engine.recipe import Recipe
from tpu_engine.recipe.compute import STORED
from tpu_engine.recipe.user_code import CodeSummary
from tpu_engine.storage import store

FORMAT = 1
"""Converted models and a run's records are written in this version of their format."""
COUNTS_FORMAT = 2  # In format 1, a harness task's perplexity was kept as it is, and not as its logarithm.
CODE_SUMMARY = "user_code.json"

MetricsRow = dict[str, Any]
"""A row is one line of metrics.jsonl. Most of its keys depend on the method."""


def converted_dir(recipe: Recipe, model_digest: str) -> str:
    return store.join(recipe.store, "converted", model_digest)


def is_run(folder: str) -> bool:
    return any(store.exists(store.join(folder, name)) for name in ("lineage.json", "stages"))


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")


class Lineage(BaseModel):
    """A run's `lineage.json` says when the run was created, and what it was made from."""

    format: int = FORMAT
    created: str
    podtune: str = ""
    uses: list[str]
    """The run was made from these folders, which are given relative to the store."""


class ExampleCounts(BaseModel):
    """A run's `scores.json` has the tuned model's numbers for each example, with which two runs are compared."""

    format: int = COUNTS_FORMAT
    rows: str | None
    """This digest identifies the examples."""
    counts: dict[str, list[list[float]]]


def describe(run_dir: str, recipe: Recipe, inputs: list[str]) -> None:
    """Write the run's recipe.yaml and lineage.json. `inputs` are the places that it is made from."""
    if recipe.code_summary:
        store.write_json(store.join(run_dir, CODE_SUMMARY), recipe.code_summary.model_dump())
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
    """Read the recipe that the run last had, with the summary of any method or optimizer of the user's."""
    recipe = _read_recipe_file(run_dir)
    if not recipe.training_code():
        return recipe
    path = store.join(run_dir, CODE_SUMMARY)
    try:
        return recipe.with_code_summary(CodeSummary.model_validate(store.read_json(path)))
    except (FileNotFoundError, ValueError):
        raise store.DamagedFile(f"{path} is missing or damaged") from None


def _read_recipe_file(run_dir: str) -> Recipe:
    path = store.join(run_dir, "recipe.yaml")
    try:
        content = store.read_bytes(path)
        values = yaml.safe_load(content)
        # YAML that is cut short is often valid still. `publish` is written last, and `license` last in that.
        if content.endswith(b"\n") and (values["publish"] is None or "license" in values["publish"]):
            return Recipe.model_validate(values, context=STORED)
    except (FileNotFoundError, yaml.YAMLError, ValueError, LookupError, TypeError):
        pass
    raise store.DamagedFile(f"{path} is missing or damaged")


def write_counts(folder: str, counts: ExampleCounts) -> None:
    store.write_bytes(store.join(folder, "scores.json"), json.dumps(counts.model_dump()).encode())


def read_counts(folder: str) -> ExampleCounts:
    """Read a run's `scores.json`. The counts are empty if the run was not evaluated."""
    try:
        kept = store.read_stored(store.join(folder, "scores.json"), ExampleCounts, COUNTS_FORMAT)
    except FileNotFoundError:
        return ExampleCounts(rows=None, counts={})
    for name, rows in kept.counts.items():
        if kept.format == 1 and name.endswith("/perplexity"):
            kept.counts[name] = [[math.log(value), weight] for value, weight in rows]
    return ExampleCounts(rows=kept.rows, counts=kept.counts)


def read_metrics(folder: str) -> list[MetricsRow]:
    """Read the steps that a run has logged. A line that a kill or a fault has broken is left out."""
    try:
        text = store.read_bytes(store.join(folder, "metrics.jsonl"))
    except FileNotFoundError:
        return []
    rows = []
    for line in text.splitlines():
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict)]
