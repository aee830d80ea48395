"""Pinning a recipe's model, and making the changes to it that the recipe's `model` section asks for."""

import difflib
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tpu_engine.data.chat.tokenizer import load_tokenizer
from tpu_engine.errors import BadInput
from tpu_engine.models.families import Config, family
from tpu_engine.models.spec.config import causal_lm_class, read_config, read_written, with_defaults
from tpu_engine.recipe.data import Data
from tpu_engine.recipe.schema import Model
from tpu_engine.storage import runs, store
from tpu_engine.storage.model_files import PinnedModel, cached_folder, copy_side_files, pin_model
from tpu_engine.weights.convert.added_tokens import with_tokens
from tpu_engine.weights.convert.head_rows import has_own_head
from tpu_engine.weights.peft.base import check_base, config_trained_under
from tpu_engine.weights.peft.source import lora_to_continue, pin_with_adapter, with_adapter


class ResolvedSource(NamedTuple):
    """A resolved source is a pinned model, with the settings from which a host finds the very same one."""

    settings: Model  # They spell out all that was found in the files, such as the revision and the adapter.
    model: PinnedModel


def pin_source(settings: Model) -> PinnedModel:
    return resolve_source(settings).model


def resolve_source(settings: Model) -> ResolvedSource:
    resolved = _resolve(settings)
    check_base(resolved.model)
    return resolved


def _resolve(settings: Model) -> ResolvedSource:
    if settings.from_scratch:
        adapter = None
        model = pin_model(settings.source, settings.revision, needs_config="model_type" not in settings.config)
    else:
        model, adapter = pin_with_adapter(settings)
        if adapter:
            settings = settings.model_copy(update={"config": config_trained_under(adapter) | settings.config})
        if "tie_word_embeddings" not in settings.config and has_own_head(model):  # transformers unties these too.
            settings = settings.model_copy(update={"config": settings.config | {"tie_word_embeddings": False}})
    found: dict[str, Any] = {"source": model.source, "revision": model.revision}
    if settings.config or settings.from_scratch:
        model = _with_config(model, settings)
    if adapter:
        found |= {"adapter": adapter.files.source, "adapter_revision": adapter.files.revision}
        model = with_adapter(model, replace(adapter, is_merged=settings.lora is None))
        if settings.lora:
            config = read_config(model.uri("config.json"))
            found["lora"] = lora_to_continue(settings.lora, adapter, config, settings.vision == "trained")
    if settings.add_tokens:
        model = with_tokens(model, settings.add_tokens)
    return ResolvedSource(settings.model_copy(update=found), model)


def _with_config(model: PinnedModel, settings: Model) -> PinnedModel:
    is_new = "model_type" in settings.config  # Then the source gives only its tokenizer.

    def write(folder: Path) -> None:
        if is_new:
            tokenizer = load_tokenizer(model.side_folder(), Data())
            tokenizer.save_pretrained(folder)  # This names its class, which the source's model_type may have implied.
            config = _blank_config(settings.config["model_type"], tokenizer)
        else:
            copy_side_files(model, folder)
            config = read_written(model.uri("config.json"))
        known = with_defaults(config, "model.config")
        if "rope_parameters" in settings.config:  # transformers would prefer the old spelling.
            config.pop("rope_scaling", None)
        config = _changed(config, settings.config, known, "model.config")
        complete = with_defaults(config, "model.config")
        store.write_json(str(folder / "config.json"), config | complete if family(config).defaults else config)

    folder = cached_folder(store.digest([model.side_digest(), settings.config]), write)
    return replace(model, changed=str(folder), has_weights=not settings.from_scratch)


def model_digest_of_run(run_dir: str) -> str:
    """Return the digest of the model that a run started from. Its source is read only if the run used others too."""
    try:
        uses = runs.read_lineage(run_dir).uses
    except FileNotFoundError:
        raise store.DamagedFile(f"{run_dir} has no lineage.json. Run its recipe again to write it anew") from None
    digests = [path.removeprefix("converted/") for path in uses if path.startswith("converted/")]
    if len(digests) == 1:
        return digests[0]
    settings = runs.read_recipe(run_dir).model
    digest = _resolve(settings).model.digest()
    if digest not in digests:
        raise BadInput(f"{settings.source} has changed since the run {run_dir} started from it")
    return digest


def _blank_config(model_type: Any, tokenizer: Any) -> Config:
    """Make the config of a new model of this type, with nothing set but what the tokenizer decides."""
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    config = {"model_type": model_type, "vocab_size": len(tokenizer), **ids}
    is_preset = bool(family(config).defaults)
    if class_name := causal_lm_class(model_type):
        return config | {"architectures": [class_name]}
    if not is_preset:
        raise BadInput(f"model.config.model_type: to train {model_type} from scratch, make such a model the source")
    return config


def _changed(config: Config, changes: Config, known: Config, where: str) -> Config:
    """Apply changes to a config and to those nested in it, and refuse a key that `known` lacks."""
    result = dict(config)
    known = config | known
    for key, value in changes.items():
        if key not in known:
            near = difflib.get_close_matches(key, known, n=1, cutoff=0.5)
            hint = f"; did you mean '{near[0]}'?" if near else ""
            raise BadInput(f"{where}: unknown key '{key}'{hint}")
        if key.endswith("_config") and isinstance(value, dict) and isinstance(known[key], dict):
            value = _changed(config.get(key) or known[key], value, known[key], f"{where}.{key}")
        result[key] = value
    return result
