"""Reading config.json as transformers does, so that its defaults and its old spellings are ours too."""

import json
from importlib import metadata
from pathlib import Path

from tpu_engine import store
from tpu_engine.errors import BadInput
from tpu_engine.models.families import Config, architecture, family


def read_config(path: str) -> Config:
    """Refuses, by name, what we do not implement."""
    try:
        written = store.read_json(path)
    except ValueError as error:
        raise BadInput(f"{path} is not valid JSON: {error}") from None
    if not isinstance(written, dict) or "model_type" not in written:
        raise BadInput(f"{path} has no model_type")
    family(written)
    # Importing transformers takes seconds, which a run with nothing to do should not spend.
    memo = store.cache_dir("configs") / store.digest([written, metadata.version("transformers")])
    if not memo.exists():
        _normalise(path, written, memo)
    config = store.read_json(str(memo))
    architecture(config)
    return config


def _normalise(path: str, written: Config, memo: Path) -> None:
    from transformers import AutoConfig

    try:
        config = AutoConfig.for_model(**written)
    except Exception as error:  # Its validators raise many types.
        raise BadInput(f"{path}: {error}") from None
    store.write_json(str(memo), json.loads(config.to_json_string(use_diff=False)))
