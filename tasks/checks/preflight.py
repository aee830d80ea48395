"""Checks of the recipe against the model that need no weights, no accelerator and no JAX."""

import importlib.util
import math
import netrc
import os

from tasks.checks.pinning import Pinned
from tpu_engine.data.tokenizer import load_tokenizer
from tpu_engine.errors import BadInput
from tpu_engine.models import lora
from tpu_engine.models.architecture import Architecture
from tpu_engine.models.config import read_config
from tpu_engine.models.families import Config, architecture
from tpu_engine.models.kernel_choice import choose_kernel
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.compute import Mesh
from tpu_engine.recipe.data import Data
from tpu_engine.storage.model_files import PinnedModel
from tpu_engine.weights.model_source import pin_source


def check_models(pinned: Pinned) -> Config:
    """Returns the config of the model to train."""
    recipe, config = pinned.recipe, _config(pinned.model)
    check_model(recipe, config)
    for source, other in pinned.others.items():
        is_judge = architecture(_config(other)).scores
        if recipe.method == "grpo" and not is_judge:
            raise BadInput(f"grpo.rewards: {source} is not a reward model (a sequence classifier with one label)")
        if recipe.method == "dpo" and (is_judge or _vocabulary(other) != _vocabulary(pinned.model)):
            raise BadInput(f"dpo.reference: {source} is not a language model with the vocabulary of model.source")
    return config


def check_champion(recipe: Recipe, champion: PinnedModel) -> None:
    """It is scored on this run's tokens."""
    same_head = architecture(_config(champion)).scores == (recipe.method == "reward")
    if not same_head or _vocabulary(champion) != _vocabulary(pin_source(recipe.model)):
        raise BadInput(
            f"gate.champion: {champion.source} has another vocabulary or head, so the two cannot be compared; "
            "use another name, or set `gate.champion: {}`"
        )


def _config(model: PinnedModel) -> Config:
    config = read_config(model.uri("config.json"))
    model.weight_files()
    return config


def _vocabulary(model: PinnedModel) -> dict[str, int]:
    return load_tokenizer(model.side_folder(), Data()).get_vocab()


def check_model(recipe: Recipe, config: Config) -> None:
    asked, arch = recipe.model, architecture(config)
    if (arch.encoder or arch.vision) and recipe.method != "sft":
        raise BadInput(f"method: {config['model_type']} models train with sft, not {recipe.method}")
    if asked.vision == "trained" and not arch.vision:
        raise BadInput(f"model.vision: {config['model_type']} has no vision tower")
    if asked.from_scratch and arch.vision and asked.vision == "frozen":
        raise BadInput("model.vision: a tower that starts from scratch must be trained")
    choose_kernel(arch, asked.attention, "tpu", asked.dtype, recipe.method == "sft")
    if asked.lora:
        lora.targets(config, asked.lora, asked.vision == "trained")
    if arch.scores and recipe.method != "reward":
        raise BadInput(f"model.source is a reward model, and method {recipe.method} needs a language model")
    if recipe.method == "reward" and (recipe.evaluate.prompts or recipe.evaluate.metrics or recipe.evaluate.tasks):
        raise BadInput("evaluate: a reward model writes no answers, so it has no prompts, metrics or tasks")
    if recipe.evaluate.tasks and arch.encoder:
        raise BadInput("evaluate.tasks: the harness adapter is for decoders")
    if recipe.evaluate.tasks and not importlib.util.find_spec("lm_eval"):
        raise BadInput("evaluate.tasks needs lm-evaluation-harness: install podtune with its benchmarks extra")


def mesh_sizes(recipe: Recipe, arch: Architecture, devices: int, training: bool = True) -> dict[str, int]:
    """Without a plan, `auto` shards the weights as far as they divide."""
    sizes = (recipe.compute.mesh or Mesh(dp=-1, fsdp=math.gcd(devices, arch.hidden))).sizes(devices)
    if arch.heads % sizes["tp"]:
        raise BadInput(f"compute.mesh: tp = {sizes['tp']} does not divide the model's {arch.heads} attention heads")
    if arch.hidden % sizes["fsdp"]:
        raise BadInput(
            f"compute.mesh: fsdp = {sizes['fsdp']} does not divide the hidden size {arch.hidden}; use dp too"
        )
    rows, shards = recipe.train.batch_size // recipe.train.passes, sizes["dp"] * sizes["fsdp"]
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
