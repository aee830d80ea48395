"""Finding a recipe's adapter and its base, and what the adapter changes in the base's config and tokenizer."""

import shutil
from dataclasses import replace
from pathlib import Path

from tpu_engine.errors import BadInput
from tpu_engine.models.families import Config, architecture, family, module_names
from tpu_engine.models.spec import reward_head
from tpu_engine.models.spec.config import read_config, read_written, with_vocabulary
from tpu_engine.recipe.schema import Lora, Model
from tpu_engine.storage import exports, store
from tpu_engine.storage.model_files import (
    ADAPTER_CONFIG,
    PinnedAdapter,
    PinnedModel,
    blaming,
    cached_folder,
    copy_side_files,
    is_hub_id,
    pin_adapter,
    pin_model,
)
from tpu_engine.weights.files.read import differ
from tpu_engine.weights.peft.config import PeftConfig, read_peft_config
from tpu_engine.weights.peft.read import AdapterTensors

# These files of a base would override, or add to, an adapter's tokenizer_config.json.
TOKENIZER_EXTRAS = ("chat_template.jinja", "chat_template.json", "special_tokens_map.json", "added_tokens.json")


def pin_with_adapter(settings: Model) -> tuple[PinnedModel, PinnedAdapter | None]:
    """Pin the files of the full weights, and the adapter that the recipe names or that the source brings."""
    model = pin_model(settings.source, settings.revision, needs_config=False)
    adapter = None
    if settings.adapter:
        adapter = pin_adapter(_adapter_of(settings.adapter), settings.adapter_revision)
    elif ADAPTER_CONFIG in model.names:
        adapter = PinnedAdapter(model)
        model = _base_of(adapter)
    if adapter and ADAPTER_CONFIG in model.names and model.source != adapter.files.source:
        raise BadInput(f"model.source: {model.source} has an adapter of its own, and takes no second one")
    if "config.json" not in model.names:
        raise BadInput(f"model.source: {model.source} has no config.json")
    return model, adapter


def _adapter_of(source: str) -> str:
    """Find the adapter that a source names. A run stands for the adapter that it exported."""
    model = exports.model_of(source)
    if model == source:
        return source
    folder = store.join(model.rpartition("/")[0], exports.ADAPTER)
    if not store.exists(store.join(folder, ADAPTER_CONFIG)):
        raise BadInput(f"model.adapter: {source} has exported no adapter; make it the model.source")
    return folder


def _base_of(adapter: PinnedAdapter) -> PinnedModel:
    """Pin an adapter's base as transformers finds it: beside it in a folder, and on the Hub under the name it gives."""
    own = adapter.files
    settings = read_peft_config(adapter)
    named = settings.base_model_name_or_path
    is_whole = "config.json" in own.names and own.has_weight_files()
    if is_whole and (not is_hub_id(own.source) or not named):
        return own
    remedy = f"Make the base the model.source, and {own.source} the model.adapter"
    if not named:
        raise BadInput(f"model.source: {own.source} is an adapter that names no base. {remedy}")
    base = Model(source=named).source
    try:
        with blaming("base_model_name_or_path", "revision"):
            return pin_model(base, settings.revision if is_hub_id(base) else None)
    except BadInput as error:
        raise BadInput(f"model.source: {own.source} is an adapter, with {error}. {remedy}") from None


def lora_to_continue(asked: Lora, adapter: PinnedAdapter, config: Config, trains_vision: bool) -> Lora:
    """Fill the LoRA settings that the recipe leaves out with the adapter's own. What it holds in full trains on too."""
    tensors = AdapterTensors(adapter)
    if not trains_vision:
        tensors.drop_towers()
    own = read_peft_config(adapter).lora().model_dump() | {"targets": tensors.targets(config) or asked.targets}
    for key in sorted(asked.model_fields_set & {"rank", "alpha", "rslora", "gate_up_rank"}):
        if getattr(asked, key) != own[key]:
            raise BadInput(
                f"model.lora.{key} is {getattr(asked, key)}, and the adapter {adapter.files.source} has {own[key]}. "
                "With `lora: {}` it goes on training as it is"
            )
    in_full = sorted({*asked.also_train, *tensors.whole_modules()} - {"score"})
    return Lora.model_validate(own | asked.model_dump(exclude_unset=True) | {"also_train": in_full})


def with_adapter(model: PinnedModel, adapter: PinnedAdapter) -> PinnedModel:
    """Return the model with the adapter's tokenizer, if it was saved with one, and with the config that it implies."""
    settings = read_peft_config(adapter)
    stored_config = model.uri("config.json")

    def write(folder: Path) -> None:
        copy_side_files(model, folder)
        if "tokenizer_config.json" in adapter.side_files():
            for name in TOKENIZER_EXTRAS:
                (folder / name).unlink(missing_ok=True)
            shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
        copy_side_files(adapter, folder)
        changed = _adapted_config(read_written(stored_config), read_config(stored_config), adapter, settings)
        store.write_json(str(folder / "config.json"), changed)

    folder = cached_folder(store.digest([model.side_digest(), "adapter", adapter.digest()]), write)
    return replace(model, changed=str(folder), adapter=adapter, stored_config=stored_config)


def _adapted_config(written: Config, config: Config, adapter: PinnedAdapter, settings: PeftConfig) -> Config:
    """Change a config for what an adapter brings: a reward model's head, resized embeddings, or an untied head."""
    arch = architecture(config)
    tensors = AdapterTensors(adapter)
    head_name = f"{module_names(config)['head']}.weight"
    embeddings = tensors.take_embeddings(config)
    head = tensors.take(config, head_name)
    tables = [*embeddings, head] if head else embeddings
    if tables and len(tables[0].shape) == 2:
        written = with_vocabulary(written, tables[0].shape[0])
    if settings.task_type == "SEQ_CLS" and not arch.scores:
        return written | reward_head.head_settings(config)

    # PEFT trains a copy of each module to save, which unties it from those that were tied to it.
    saved = {name.rpartition(".")[2] for name in settings.modules_to_save or ()}
    is_copied = bool(saved & {*AdapterTensors(adapter).whole_modules()} & _table_names(config))
    is_copied = is_copied and not settings.ensure_weight_tying
    copies = family(config).copies
    if copies and embeddings and (differ(embeddings) or (is_copied and len(embeddings) <= len(copies))):
        raise BadInput(f"{adapter.files.source}: modules_to_save unties the encoder's and the decoder's embeddings")
    is_alone = not (embeddings and head)
    is_untied = tensors.take_pair(config, head_name) or differ(tables) or (is_copied and is_alone)
    if not (arch.tied and is_untied) or arch.scores:
        return written
    if architecture(config | {"tie_word_embeddings": False}).tied:
        raise BadInput(f"{adapter.files.source} unties the head, which {config['model_type']} cannot do")
    return written | {"tie_word_embeddings": False}


def _table_names(config: Config) -> set[str]:
    """Return the last parts of the names of the embedding and the head."""
    modules = module_names(config)
    return {name.rpartition(".")[2] for name in (modules["embed"], modules["head"], *family(config).copies)}
