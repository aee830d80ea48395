"""A sweep's grid has a point for each combination of the varied values."""

import itertools
from collections.abc import Mapping
from typing import Any

from tpu_engine.errors import BadInput
from tpu_engine.recipe import load_recipe

MOST_POINTS = 256
SHARED = ("name", "store", "method", "compute", "evaluate", "export", "gate", "publish")


def grid_points(recipe: str, overrides: Mapping[str, Any], vary: Mapping[str, Any]) -> list[dict[str, Any]]:
    """List every combination of the values, each checked as a recipe."""
    if not vary:
        raise BadInput('vary: say what to vary, as in {"train.learning_rate": [1e-5, 1e-4]}')
    for key, values in vary.items():
        if not (isinstance(values, list) and values):
            raise BadInput(f"vary: {key} needs a list of values")
        if key.partition(".")[0] in SHARED and not key.startswith("compute.mesh"):
            raise BadInput(f"vary: the runs of a sweep share {key.partition('.')[0]}, so {key} cannot differ")
    combinations = itertools.islice(itertools.product(*vary.values()), MOST_POINTS + 1)
    points = [dict(zip(vary, values, strict=True)) for values in combinations]
    if len(points) > MOST_POINTS:
        raise BadInput(f"vary: that is more than {MOST_POINTS} runs")
    seen = set()
    for point in points:
        settings = load_recipe(recipe, {**overrides, **point})
        if settings.data.eval == []:
            raise BadInput("data.eval: a sweep ranks its runs on held-out rows, and there are none")
        if settings.model_dump_json() in seen:
            raise BadInput(f"vary: {in_words(point)} is there twice")
        seen.add(settings.model_dump_json())
    return points


def in_words(point: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in point.items())
