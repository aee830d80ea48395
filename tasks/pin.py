"""The first stage fixes the model's and the data's revisions, and refuses what cannot work."""

import os
from collections.abc import Mapping
from typing import Any

from prefect import get_run_logger

from tasks.checks import preflight
from tasks.checks.host_libraries import check_libraries
from tasks.checks.host_secrets import check_secrets
from tasks.checks.hub_access import check_access, storage_warning
from tasks.checks.pinning import Pinned, pin_recipe
from tasks.checks.store_access import check_writable, least_export_bytes
from tasks.dispatch import check_target, lease
from tasks.dispatch.launch.tokens import load_tokens, load_wandb_key
from tasks.dispatch.targets import target_for
from tasks.reporting.labels import label_flow_run
from tasks.reporting.warnings import warn
from tasks.stage import Relay, stage
from tasks.synthetic.generation import with_rows_so_far
from tpu_engine.data.preparation import pin_data
from tpu_engine.errors import BadInput
from tpu_engine.methods.registry import method_of
from tpu_engine.methods.user_imports import user_functions
from tpu_engine.models.families import architecture
from tpu_engine.models.spec.mesh_sizes import mesh_sizes
from tpu_engine.protocol.progress import reporting_progress
from tpu_engine.protocol.stages.plan import DevicesJob
from tpu_engine.recipe import Recipe, load_recipe
from tpu_engine.recipe.endpoint import EndpointKeys
from tpu_engine.recipe.reader import read_values, reset_warnings
from tpu_engine.recipe.schema import METHODS
from tpu_engine.recipe.user_code import short_name


def read_recipe(recipe: str, overrides: Mapping[str, Any] | None) -> Recipe:
    """Load a recipe and name the flow run after it. Warn of each override that resets keys which it does not name."""
    loaded = load_recipe(recipe, overrides)
    label_flow_run(loaded.name, [f"recipe:{loaded.name}", f"method:{short_name(loaded.method)}"])
    values, _ = read_values(os.fspath(recipe))
    for sentence in reset_warnings(values, overrides or {}):
        warn(sentence, get_run_logger())
    return loaded


@stage(retry_delays=(2, 10))
def pin(recipe: Recipe, *stages: str) -> Pinned:
    """Pin the recipe, and check what the named later stages will need. With `chain`, an earlier run will add to it."""
    load_tokens([*recipe.compute.secrets, *_endpoint_keys(recipe)])
    method = method_of(recipe)
    if "train" in stages and not recipe.data.train:
        raise BadInput("data.train: name at least one source")
    if "prepare" in stages:
        recipe = pin_data(recipe, method.example_type)
    pinned = pin_recipe(recipe)
    for unused in sorted(set(METHODS) - {method.section}):
        section = getattr(recipe, unused, None)
        if section and section.model_dump(exclude_defaults=True):
            warn(f"The {unused} section does not apply, because the method is {recipe.method}.", get_run_logger())
    if "convert" in stages:
        config = preflight.check_models(pinned)
        if "chain" not in stages:
            method.check(recipe)
        if {"train", "evaluate"} & set(stages) and (devices := _devices(recipe)):
            mesh_sizes(recipe, architecture(config), devices)
    if "train" in stages:
        load_wandb_key(recipe)
    if "publish" in stages and recipe.publish:
        check_access(recipe.publish)
        if "train" in stages and (sentence := storage_warning(recipe.publish, least_export_bytes(pinned))):
            warn(sentence, get_run_logger())
    if {"train", "evaluate"} & set(stages):
        check_libraries(pinned, user_functions(recipe))
        for sentence in check_secrets(pinned):
            warn(sentence, get_run_logger())
    if stages:
        check_writable(recipe.store)
    if "prepare" not in stages or not recipe.data.generations:
        return pinned
    with reporting_progress(Relay()):
        return with_rows_so_far(pinned)


def _endpoint_keys(recipe: Recipe) -> list[str]:
    """Name the variables that hold the keys of the recipe's endpoints."""
    endpoints: list[EndpointKeys | None] = [recipe.evaluate.judge, *recipe.data.generations.values()]
    return [name for each in endpoints if each and each.url and (name := each.key_variable())]


def _devices(recipe: Recipe) -> int | None:
    """Count the target's devices, if that is cheap. Every job checks its mesh again before it loads."""
    compute = check_target(recipe)
    if compute.tpu and compute.wanted_platform() == "tpu":
        return compute.tpu.devices() if compute.mesh else None  # For `auto`, the plan finds a mesh that divides.
    if target_for(compute).is_remote:
        return None
    if compute.devices_per_process:
        return compute.processes * compute.devices_per_process
    if not compute.mesh and compute.processes == 1:
        return None
    with lease(recipe, "") as workers:
        return workers.run(DevicesJob(recipe=recipe), Relay())["devices"]
