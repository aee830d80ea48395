"""What data preparation needs to know of a model, read from its config.json."""

import os
from typing import Any, NamedTuple

from tpu_engine.errors import BadInput
from tpu_engine.storage import store

ModelConfig = dict[str, Any]
"""A model's config.json."""


class PositionLimit(NamedTuple):
    """A sequence can have at most this many tokens, and 0 is no limit."""

    tokens: int
    cause: str

    def __str__(self) -> str:
        return f"limited to {self.tokens} positions by {self.cause}"


NO_LIMIT = PositionLimit(0, "nothing")


def model_config(folder: str | os.PathLike[str]) -> ModelConfig:
    """The config as it is written. It is not checked, since data can be audited for a model that cannot be trained."""
    try:
        return store.read_json(os.path.join(folder, "config.json"))
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise BadInput(f"model.source: config.json is not valid JSON: {error}") from None


def listed_stop_ids(folder: str) -> list[int]:
    """The tokens at which transformers stops."""
    settings_file = os.path.join(folder, "generation_config.json")
    settings = (
        store.read_json(settings_file) if os.path.exists(settings_file) else with_text_tokens(model_config(folder))
    )
    listed = settings.get("eos_token_id")
    if listed is None:
        return []
    return listed if isinstance(listed, list) else [listed]


def with_text_tokens(config: ModelConfig) -> ModelConfig:
    """A config with the special tokens that it leaves to its text model's."""
    text = config.get("text_config") or {}
    return config | {key: value for key, value in text.items() if key.endswith("_token_id") and config.get(key) is None}


def has_encoder(config: ModelConfig) -> bool:
    return config.get("model_type") == "t5"


def start_id(config: ModelConfig) -> int:
    """The token with which the decoder of an encoder-decoder model starts."""
    return config.get("decoder_start_token_id") or 0


def context_length(folder: str | os.PathLike[str]) -> int | None:
    return context_of(model_config(folder))


def context_of(config: ModelConfig) -> int | None:
    """Return the most tokens that the model was made for, if its config says."""
    text = config | (config.get("text_config") or {})
    return text.get("max_position_embeddings") or text.get("n_positions") or text.get("max_seq_len")


def vocab_size(folder: str | os.PathLike[str]) -> int | None:
    return _text_config(folder).get("vocab_size")


def _text_config(folder: str | os.PathLike[str]) -> ModelConfig:
    config = model_config(folder)
    return config | (config.get("text_config") or {})
