"""Writing an export's side files: its config, its tokenizer and its generation settings.

They are the source's own files, so that settings we do not know survive. What training changed is patched, so that the
model is prompted and stops in transformers as it does here.
"""

import json
from typing import Any

from tpu_engine.data.chat.tokenizer import RAW_PROMPTS, generation_stop_ids, load_tokenizer, own_tokens, with_options
from tpu_engine.data.images.processor import ImageLimit
from tpu_engine.data.model_facts import listed_stop_ids, with_text_tokens
from tpu_engine.models.families import is_for_images
from tpu_engine.models.spec import reward_head
from tpu_engine.models.spec.config import image_reader
from tpu_engine.storage import store
from tpu_engine.storage.model_files import goes_with_adapter, pin_model
from tpu_engine.weights.sharded_model import ShardedModel

Files = dict[str, bytes]
DTYPE_KEYS = ("dtype", "torch_dtype")
NAMED_TEMPLATES = "additional_chat_templates/"
# transformers takes these from config.json only while there is no generation_config.json.
TOKEN_SETTINGS = ("bos_token_id", "pad_token_id", "decoder_start_token_id")


def write_side_files(model: ShardedModel, source: str, folder: str, dtype: str) -> None:
    files = _side_files(model, source, dtype)
    config = files.pop("config.json")
    for name, content in files.items():
        store.write_bytes(store.join(folder, name), content)
    store.write_bytes(store.join(folder, "config.json"), config)  # It makes the folder a model, so it is last.


def write_adapter_side_files(model: ShardedModel, source: str, folder: str) -> None:
    """Write the tokenizer and the generation settings, if the run changed the base's tokens, template or images."""
    recipe = model.recipe
    has_own_prompts = recipe.data.chat_template or recipe.data.chat_options or is_for_images(model.config)
    if recipe.model.add_tokens or recipe.model.adapter or has_own_prompts:
        for name, content in _side_files(model, source, "float32").items():
            if goes_with_adapter(name):
                store.write_bytes(store.join(folder, name), content)


def _side_files(model: ShardedModel, source: str, dtype: str) -> Files:
    data = model.recipe.data
    files = {name: store.read_bytes(store.join(source, name)) for name in store.files(source)}
    tokenizer = load_tokenizer(pin_model(source).side_folder(), data)
    files = _with_dtype(files, dtype)
    files = _with_ordinary_tokens(files, own_tokens(tokenizer, model.recipe))
    has_processor = not files.keys().isdisjoint(("preprocessor_config.json", "processor_config.json"))
    if has_processor and is_for_images(model.config):
        reader = image_reader(pin_model(source).side_folder(), ImageLimit.of(data))
        assert reader
        files = _with_image_settings(files, reader.settings)
    has_raw_prompts = bool(tokenizer.chat_template) and not data.chat
    if has_raw_prompts or tokenizer.init_kwargs.get(RAW_PROMPTS):
        files = _patched(files, "tokenizer_config.json", {RAW_PROMPTS: has_raw_prompts})
    if data.chat_template or data.chat_options:
        templates = {name: with_options(text, data, tokenizer) for name, text in _templates(tokenizer).items()}
        tokenizer.chat_template = templates
        files = _with_templates(files, templates)
    return _as_classifier(files, model, tokenizer) if model.setup.arch.scores else _with_stop_ids(files, tokenizer)


def _with_dtype(files: Files, dtype: str) -> Files:
    config = json.loads(files["config.json"])
    config.pop("quantization_config", None)  # The weights were expanded when they were converted.
    config.pop("auto_map", None)  # It names the source's code, which is not copied.
    for part in (config, config.get("text_config") or {}):
        part.update({key: dtype for key in DTYPE_KEYS if key in part})
    if not config.keys() & DTYPE_KEYS:
        config["dtype"] = dtype
    return _patched(files | {"config.json": b"{}"}, "config.json", config)


def _with_image_settings(files: Files, settings: dict[str, Any]) -> Files:
    """Have images resized as they were in training, in both places where a processor looks."""
    if own := json.loads(files.get("processor_config.json", b"{}")).get("image_processor"):
        files = _patched(files, "processor_config.json", {"image_processor": own | settings})
    return _patched(files, "preprocessor_config.json", settings) if "preprocessor_config.json" in files else files


def _with_ordinary_tokens(files: Files, tokens: list[str]) -> Files:
    """Make these added tokens ordinary ones, which no decoding leaves out."""
    if not tokens:
        return files
    added = json.loads(files["tokenizer.json"])["added_tokens"]
    by_id = json.loads(files["tokenizer_config.json"])["added_tokens_decoder"]
    for token in [*added, *by_id.values()]:
        if token["content"] in tokens:
            token["special"] = False
    files = _patched(files, "tokenizer.json", {"added_tokens": added})
    return _patched(files, "tokenizer_config.json", {"added_tokens_decoder": by_id})


def _templates(tokenizer: Any) -> dict[str, str]:
    found = tokenizer.chat_template
    return {"default": found} if isinstance(found, str) else dict(found or {})


def _with_templates(files: Files, templates: dict[str, str]) -> Files:
    """Put the templates in every place where some version of a tokenizer or a processor looks."""
    files = {name: content for name, content in files.items() if not name.startswith(NAMED_TEMPLATES)}
    for name, text in templates.items():
        path = "chat_template.jinja" if name == "default" else f"{NAMED_TEMPLATES}{name}.jinja"
        files[path] = text.encode()
    listed = [{"name": name, "template": text} for name, text in templates.items()]
    setting = {"chat_template": templates["default"] if list(templates) == ["default"] else listed}
    if "chat_template.json" in files:
        files = _patched(files, "chat_template.json", setting)
    return _patched(files, "tokenizer_config.json", setting)


def _with_stop_ids(files: Files, tokenizer: Any) -> Files:
    """Make generation stop at the token that ends a turn in the template. Qwen's base models do not list theirs."""
    stops = generation_stop_ids(tokenizer)
    if stops == listed_stop_ids(tokenizer.name_or_path):
        return files
    if "generation_config.json" not in files:
        config = with_text_tokens(json.loads(files["config.json"]))
        files = _patched(files, "generation_config.json", {key: config[key] for key in TOKEN_SETTINGS if key in config})
    return _patched(files, "generation_config.json", {"eos_token_id": stops})


def _as_classifier(files: Files, model: ShardedModel, tokenizer: Any) -> Files:
    """Give the config a reward model's head, and both it and the tokenizer the padding that transformers needs."""
    config_changes, tokenizer_changes = reward_head.padding(tokenizer, model.recipe.data)
    text_config = json.loads(files["config.json"]).get("text_config")
    if text_config:  # transformers looks there for the pad token.
        config_changes = config_changes | {"text_config": text_config | config_changes}
    files = _patched(files, "config.json", reward_head.head_settings(model.config) | config_changes)
    for name in {"tokenizer_config.json", "special_tokens_map.json"} & files.keys():
        files = _patched(files, name, tokenizer_changes)
    return files


def _patched(files: Files, name: str, changes: dict[str, Any]) -> Files:
    settings = json.loads(files.get(name, b"{}")) | changes
    return files | {name: json.dumps(settings, indent=2).encode() + b"\n"}
