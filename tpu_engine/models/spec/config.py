"""config.json is read as transformers reads it, so that its defaults and its old spellings are ours too."""

import json
import os
from importlib import metadata

from tpu_engine.data.images.processor import ImageLimit, ImageReader
from tpu_engine.data.model_facts import NO_LIMIT, PositionLimit, model_config
from tpu_engine.errors import BadInput
from tpu_engine.models.families import FAMILIES, Config, architecture, family, image_processor
from tpu_engine.storage import store

# A preset's config may have these keys beside its own settings.
COMMON = {"model_type", "architectures", "dtype", "id2label", "label2id"}


def read_config(path: str) -> Config:
    """Read a config.json with its defaults. What we do not implement is refused by name."""
    config = with_defaults(read_written(path), path)
    architecture(config)
    return config


def position_limit(path: str) -> PositionLimit:
    """Return the most tokens that a sequence can have under this config.json."""
    try:
        return architecture(read_config(path)).limit
    except (BadInput, FileNotFoundError):  # Data can be audited for a model that cannot be trained.
        return NO_LIMIT


def image_reader(folder: str | os.PathLike[str], limit: ImageLimit) -> ImageReader | None:
    """Return a reader of images for the model with these side files, or None if it takes none."""
    written = model_config(folder)
    entry = FAMILIES.get(str(written.get("model_type")))
    if entry is None or entry.vision is None:
        return None
    processor = image_processor(with_defaults(written, os.path.join(folder, "config.json")))
    return ImageReader(processor, folder, limit) if processor else None


def read_written(path: str) -> Config:
    """Read a config.json as it is in its file."""
    try:
        written = store.read_json(path)
    except ValueError as error:
        raise BadInput(f"{path} is not valid JSON: {error}") from None
    if not isinstance(written, dict) or "model_type" not in written:
        raise BadInput(f"{path} has no model_type")
    return written


def with_defaults(written: Config, where: str) -> Config:
    if defaults := family(written).defaults:
        return _preset(defaults, written, where)
    # Importing transformers takes seconds, which a run with nothing to do should not spend.
    memo = store.cache_dir("configs") / store.digest([written, metadata.version("transformers")])
    if not memo.exists():
        from transformers import AutoConfig

        try:
            config = AutoConfig.for_model(**json.loads(json.dumps(written), object_hook=_with_infinity))
        except Exception as error:  # Its validators raise many types.
            raise BadInput(f"{where}: {error}") from None
        store.write_json(str(memo), json.loads(config.to_json_string(use_diff=False)))
    return store.read_json(str(memo))


def _with_infinity(written: Config) -> Config | float:
    """Read the object that transformers saves in place of a number that JSON lacks."""
    return float(written["__float__"]) if written.keys() == {"__float__"} else written


def causal_lm_class(model_type: str) -> str:
    """Name the class that `AutoModelForCausalLM` gives for a model type. The name is empty if it gives none."""
    # The public mapping holds the classes themselves, and so it needs PyTorch.
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type, "")


def _preset(defaults: Config, written: Config, where: str) -> Config:
    for key, value in written.items():
        if key in COMMON or key.endswith("_token_id") or (key in defaults and value == defaults[key]):
            continue
        if key not in defaults:
            raise BadInput(f"{where}: {written['model_type']} has no setting {key}; it has {', '.join(defaults)}")
        if isinstance(defaults[key], float):
            if not isinstance(value, int | float) or value <= 0:
                raise BadInput(f"{where}: {key} must be a positive number")
        elif not isinstance(value, int) or value <= 0:
            raise BadInput(f"{where}: {key} must be a positive integer")
    return defaults | written


def with_vocabulary(written: Config, size: int) -> Config:
    """Give a config another number of tokens. A model with a vision tower may have that in two places."""
    text = written.get("text_config")
    if not text:
        per_layer = written.get("vocab_size_per_layer_input", size)
        grown = {"vocab_size_per_layer_input": size} if per_layer < size else {}
        return written | {"vocab_size": size} | grown
    outer = {"vocab_size": size} if "vocab_size" in written else {}
    return written | outer | {"text_config": with_vocabulary(text, size)}
