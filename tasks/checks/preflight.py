"""These checks of the recipe against the model need no weights, no accelerator and no JAX."""

import importlib.util

from tasks.checks.pinning import Pinned
from tasks.checks.trained_weights import check_lora
from tpu_engine.data.chat.tokenizer import load_tokenizer
from tpu_engine.errors import BadInput
from tpu_engine.methods.registry import method_of
from tpu_engine.models.families import Config, architecture, for_images, image_processor
from tpu_engine.models.spec import lora
from tpu_engine.models.spec.config import read_config
from tpu_engine.models.spec.kernel_choice import choose_kernel
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.data import Data
from tpu_engine.storage.model_files import PinnedModel
from tpu_engine.weights.convert.model_source import pin_source


def check_models(pinned: Pinned) -> Config:
    """Check the model to train and the method's others. Returns the config of the first."""
    recipe = pinned.recipe
    config = with_trained_tower(recipe, _config(pinned.model))
    check_model(recipe, config)
    check_lora(recipe, pinned.model, config)
    for other in method_of(recipe).other_models(recipe):
        model = pinned.others[other.source]
        arch = architecture(_config(model))
        is_classifier = arch.scores
        named = f"{other.source_key}: {other.source}"
        if other.is_classifier and not is_classifier:
            raise BadInput(f"{named} is not a reward model (a sequence classifier with one label)")
        if not other.is_classifier and (is_classifier or not _has_tokens_of(model, pinned.model)):
            raise BadInput(f"{named} is not a language model with the vocabulary of model.source")
        if arch.encoder and not other.is_classifier:
            raise BadInput(f"{named} has an encoder, so it cannot score a decoder's rows")
        longest = min(recipe.data.max_length, architecture(config).position_limit or recipe.data.max_length)
        if other.stays_loaded and not other.is_classifier and 0 < (arch.position_limit or 0) < longest:
            raise BadInput(f"{named} is {arch.limit}; set data.max_length to that")
    return config


def check_champion(recipe: Recipe, champion: PinnedModel) -> None:
    """Check that the champion can be scored on this run's tokens."""
    same_head = architecture(_config(champion)).scores == method_of(recipe).trains_classifier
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


def _has_tokens_of(other: PinnedModel, model: PinnedModel) -> bool:
    """Say whether `other` has each token of `model` under the same id. It may have more."""
    return _vocabulary(model).items() <= _vocabulary(other).items()


def with_trained_tower(recipe: Recipe, config: Config) -> Config:
    """Return the config with its vision tower if the recipe trains that, and otherwise as it is."""
    if recipe.model.vision == "frozen":
        return config
    if image_processor(config) is None:
        raise BadInput(f"model.vision: {config['model_type']} has no vision tower that podtune can train")
    return for_images(config)


def check_model(recipe: Recipe, config: Config) -> None:
    asked = recipe.model
    config = with_trained_tower(recipe, config)
    arch = architecture(config)
    method = method_of(recipe)
    if arch.encoder and method.decoders_only:
        raise BadInput(f"method: {config['model_type']} models train with sft, not {recipe.method}")
    if asked.from_scratch and arch.vision and asked.vision == "frozen":
        raise BadInput("model.vision: a tower that starts from scratch must be trained")
    choose_kernel(arch, asked.attention, "tpu", asked.dtype, method.uses_dropout)
    if asked.lora:
        lora.adapter_specs(config, asked.lora, asked.vision == "trained")
    if arch.scores and not method.trains_classifier:
        raise BadInput(f"model.source is a reward model, and method {recipe.method} needs a language model")
    if method.trains_classifier and (recipe.evaluate.prompts or recipe.evaluate.answers_rows or recipe.evaluate.tasks):
        raise BadInput("evaluate: a reward model writes no answers for prompts, metrics, tasks or a judge to compare")
    if recipe.evaluate.tasks and arch.encoder:
        raise BadInput("evaluate.tasks: the harness adapter is for decoders")
    if recipe.evaluate.tasks and not importlib.util.find_spec("lm_eval"):
        raise BadInput("evaluate.tasks needs lm-evaluation-harness: install podtune with its benchmarks extra")
