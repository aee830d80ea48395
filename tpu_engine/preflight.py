"""Checks of the recipe against the model that need no weights, no accelerator and no JAX."""

import netrc
import os

from tpu_engine.errors import BadInput
from tpu_engine.models import lora
from tpu_engine.models.architecture import Architecture
from tpu_engine.models.families import Config
from tpu_engine.recipe import Recipe


def check_model(recipe: Recipe, config: Config) -> None:
    if recipe.model.lora:
        lora.targets(config, recipe.model.lora)


def mesh_sizes(recipe: Recipe, arch: Architecture, devices: int, training: bool = True) -> dict[str, int]:
    sizes = recipe.compute.mesh.sizes(devices)
    if arch.heads % sizes["tp"]:
        raise BadInput(f"compute.mesh: tp = {sizes['tp']} does not divide the model's {arch.heads} attention heads")
    if arch.hidden % sizes["fsdp"]:
        raise BadInput(
            f"compute.mesh: fsdp = {sizes['fsdp']} does not divide the hidden size {arch.hidden}; use dp too"
        )
    rows, shards = recipe.train.batch_size // recipe.train.accumulation, sizes["dp"] * sizes["fsdp"]
    if training and rows % shards:
        raise BadInput(
            f"compute.mesh: dp x fsdp = {shards} does not divide train.batch_size / train.accumulation = {rows} rows"
        )
    return sizes


def check_wandb(recipe: Recipe) -> None:
    if not recipe.wandb or os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_MODE") in ("offline", "disabled"):
        return
    host = os.environ.get("WANDB_BASE_URL", "api.wandb.ai").rpartition("//")[2].strip("/")
    try:
        logged_in = netrc.netrc(os.environ.get("NETRC")).authenticators(host)
    except (OSError, netrc.NetrcParseError):
        logged_in = None
    if not logged_in:
        raise BadInput("wandb: no API key; set WANDB_API_KEY, run `wandb login`, or set WANDB_MODE=offline")
    os.environ["WANDB_API_KEY"] = logged_in[2]  # Remote hosts get their tokens from the environment.
