"""Adding the tokens of `model.add_tokens` to a model's tokenizer and config."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import AddedToken

from tpu_engine.data.chat.tokenizer import load_tokenizer
from tpu_engine.models.families import architecture
from tpu_engine.models.spec.config import read_config, read_written, with_vocabulary
from tpu_engine.recipe.data import Data
from tpu_engine.storage import store
from tpu_engine.storage.model_files import PinnedModel, cached_folder, copy_side_files
from tpu_engine.weights.convert.hf_checkpoint import peek, peek_base
from tpu_engine.weights.convert.weight_edits import BY_TOKEN
from tpu_engine.weights.files.read import numpy_dtype

NEW_IDS = "new_ids.json"  # It is kept beside the changed files, because loading a tokenizer takes seconds.


def with_tokens(model: PinnedModel, tokens: list[str]) -> PinnedModel:
    """Return the model with these tokens added.

    A token that the tokenizer has keeps its id and its rows. New ones take spare rows first, if there are any.
    """
    config_file = model.uri("config.json")

    def write(folder: Path) -> None:
        copy_side_files(model, folder)
        tokenizer = load_tokenizer(model.side_folder(), Data())
        first = max(tokenizer.get_vocab().values()) + 1
        added = [AddedToken(token, special=True, normalized=False) for token in tokens]
        tokenizer.add_tokens(added, special_tokens=True)
        end = max(tokenizer.get_vocab().values()) + 1
        _write_added_tokens(tokenizer, folder)
        if end > max(first, architecture(read_config(config_file)).vocab):
            store.write_json(str(folder / "config.json"), with_vocabulary(read_written(config_file), end))
        store.write_json(str(folder / NEW_IDS), [first, end])

    folder = cached_folder(store.digest([model.side_digest(), "add_tokens", tokens]), write)
    new_tokens = range(*store.read_json(str(folder / NEW_IDS)))
    stored_config = model.stored_config or config_file
    changed = replace(model, changed=str(folder), new_tokens=new_tokens, stored_config=stored_config)
    trained = _trained_by_adapter(model, new_tokens)
    if not trained:
        return changed
    # The folder's name is part of the model's digest, and these weights are not those that start at the mean.
    folder = cached_folder(store.digest([folder.name, "trained rows"]), partial(copy_side_files, changed))
    return replace(changed, changed=str(folder), new_tokens=range(max(trained) + 1, new_tokens.stop))


def _trained_by_adapter(model: PinnedModel, new_tokens: range) -> set[int]:
    """Find the new tokens whose rows the adapter brings. It is often saved without the tokens that it learned.

    Those are rows past the base's last, and spare rows that moved, unless its own tokenizer shows them unused.
    """
    if not (model.adapter and new_tokens):
        return set()
    adapted = peek(model)
    base = peek_base(model)
    base_size = base["embed.weight"].shape[0]
    trained = {token for token in new_tokens if base_size <= token < adapted["embed.weight"].shape[0]}
    if new_tokens.start >= base_size or "tokenizer_config.json" in model.adapter.side_files():
        return trained
    for name in base.keys() & adapted.keys() & {*BY_TOKEN}:
        tables = [weights[name].parts[()] for weights in (base, adapted)]
        before, after = (table.rows(new_tokens.start, new_tokens.stop).astype(numpy_dtype("BF16")) for table in tables)
        trained |= {token for token, old, new in zip(new_tokens, before, after, strict=False) if np.any(old != new)}
    return trained


def _write_added_tokens(tokenizer: Any, folder: Path) -> None:
    """Patch the source's files. `save_pretrained` would rewrite them in a form that transformers 4 cannot read."""
    backend = json.loads(tokenizer.backend_tokenizer.to_str())
    added = backend["added_tokens"]
    tokenizer_file = folder / "tokenizer.json"
    written = store.read_json(str(tokenizer_file)) if tokenizer_file.exists() else backend
    tokenizer_file.write_text(json.dumps(written | {"added_tokens": added}, ensure_ascii=False), "utf-8")

    settings_file = folder / "tokenizer_config.json"
    settings = store.read_json(str(settings_file)) if settings_file.exists() else {}
    by_id = {str(token["id"]): {key: value for key, value in token.items() if key != "id"} for token in added}
    store.write_json(str(settings_file), settings | {"added_tokens_decoder": by_id})
