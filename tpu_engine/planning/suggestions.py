"""This module suggests what to change in a recipe that does not fit its hardware."""

import itertools
from dataclasses import replace
from typing import Any

from tpu_engine.data.model_facts import context_of
from tpu_engine.methods.registry import method_of
from tpu_engine.planning.estimate import HEADROOM, Estimate
from tpu_engine.planning.hardware import GpuHost, larger_than
from tpu_engine.recipe.schema import Lora

AUTO = {"train.accumulation": None, "train.remat": "auto", "compute.mesh": None}
SHORTEST = 128


def suggestions(estimate: Estimate, error: float) -> list[str]:
    """List changes under which the estimate, times `error`, fits. Each names every setting that must be auto for it.

    A change is left out if those settings would do without it.
    """

    def fits(option: Estimate, freed: tuple[str, ...]) -> bool:
        needed = _with_keys(option, {key: AUTO[key] for key in freed}).least_memory()
        return error * needed <= HEADROOM * option.hardware.chip.usable_gib

    def fewest_freed(option: Estimate) -> tuple[str, ...] | None:
        """Find the fewest settings that must be auto for the option to fit, or None if it cannot fit."""
        fixed = [key for key, value in AUTO.items() if _with_keys(option, {key: value}) != option]
        subsets = (keys for count in range(len(fixed) + 1) for keys in itertools.combinations(fixed, count))
        return next((keys for keys in subsets if fits(option, keys)), None)

    def in_words(freed: tuple[str, ...]) -> str:
        return " and ".join(f"{key}: auto" for key in freed)

    found = []
    if freed_alone := fewest_freed(estimate):
        found.append(in_words(freed_alone))
    for options in _kinds_of_change(estimate):
        for name, option in options.items():
            freed = fewest_freed(option)
            if freed is None:
                continue
            if not fits(estimate, freed):
                found.append(f"{name}, with {in_words(freed)}" if freed else name)
                break
    return found


def _kinds_of_change(estimate: Estimate) -> list[dict[str, Estimate]]:
    """List each kind of change that the recipe could take, with the mildest first."""
    work = estimate.work
    recipe = work.recipe
    kinds = []
    if recipe.model.lora:
        coarser = {None: ["int8", "int4"], "int8": ["int4"], "int4": []}[recipe.model.quantize]
        kinds.append({f"model.quantize: {kind}": _with_keys(estimate, {"model.quantize": kind}) for kind in coarser})
    if not recipe.model.lora and not recipe.model.from_scratch:
        kinds.append({"model.lora": _with_keys(estimate, {"model.lora": Lora()})})
    if not recipe.train.betas:  # Adafactor refuses them.
        kinds.append({"train.optimizer: adafactor": _with_keys(estimate, {"train.optimizer": "adafactor"})})

    longest = min(work.example_length - 1, context_of(work.config) or work.example_length)
    shortest = max(SHORTEST, 2 * recipe.data.completion_length) if work.sampling else SHORTEST
    lengths = [2**power for power in range(longest.bit_length() - 1, 0, -1) if 2**power >= shortest]
    kinds.append({f"data.max_length: {length}": _shortened(estimate, length) for length in lengths})

    noun = "host" if isinstance(estimate.hardware, GpuHost) else "slice"
    larger = {f"{each.name}, the smallest {noun} that would do": each for each in larger_than(estimate.hardware)}
    kinds.append({name: replace(estimate, hardware=hardware) for name, hardware in larger.items()})
    return kinds


def _shortened(estimate: Estimate, max_length: int) -> Estimate:
    work = _with_keys(estimate, {"data.max_length": max_length}).work
    widest = method_of(work.recipe).example_type.widest_row(work.recipe.data)
    return replace(estimate, work=replace(work, prepared_width=max(1, min(widest, work.prepared_width))))


def _with_keys(estimate: Estimate, values: dict[str, Any]) -> Estimate:
    recipe = estimate.work.recipe
    for dotted, value in values.items():
        section, key = dotted.split(".")
        recipe = recipe.model_copy(update={section: getattr(recipe, section).model_copy(update={key: value})})
    return replace(estimate, work=replace(estimate.work, recipe=recipe))
