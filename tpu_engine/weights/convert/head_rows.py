"""Inspecting a checkpoint's head by reading a few of its rows, before any of the checkpoint is converted."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tpu_engine.errors import PodtuneError
from tpu_engine.models.families import architecture
from tpu_engine.models.spec.config import read_config
from tpu_engine.storage import store
from tpu_engine.storage.model_files import PinnedModel
from tpu_engine.weights.convert.hf_checkpoint import embedding_copies, peek
from tpu_engine.weights.files.read import differ

NEIGHBOURS = 16  # Unused tokens lie among the special ones, and at the end.
ALIKE = 0.05  # Rows are alike if they are closer than this share of the usual distance between two tokens' rows.


def has_own_head(model: PinnedModel) -> bool:
    """Tell whether a checkpoint whose config ties the head holds a head that differs from the embedding."""
    if not model.has_safetensors():
        return False
    try:
        config = read_config(model.uri("config.json"))
        if not architecture(config).tied or architecture(config | {"tie_word_embeddings": False}).tied:
            return False

        def compare() -> bool:
            return differ(embedding_copies(replace(model, by_ranges=True), config))

        return _cached(["own head", model.revision], compare) if model.revision else compare()
    except PodtuneError:  # Data can be prepared for a model that cannot be loaded. Loading it says why.
        return False


def count_alike(model: PinnedModel, token: int) -> int:
    """Count the tokens that the head cannot tell from `token`, itself included. Only likely ones are looked at."""
    config = read_config(model.uri("config.json"))
    arch = architecture(config)
    head = peek(model)[f"{arch.head}.weight"].parts[()]
    rows: dict[int, np.ndarray] = {}
    for middle in (token, arch.vocab - 1):
        start = max(middle - NEIGHBOURS, 0)
        rows.update(enumerate(head.rows(start, middle + NEIGHBOURS).astype(np.float32), start))
    if token not in rows:
        return 1
    ordinary = head.rows(arch.vocab // 4, arch.vocab // 4 + NEIGHBOURS).astype(np.float32)
    usual = np.median(np.linalg.norm(np.diff(ordinary, axis=0), axis=1))
    return sum(bool(np.linalg.norm(row - rows[token]) <= ALIKE * usual) for row in rows.values())


def _cached(key: list[Any], find: Callable[[], Any]) -> Any:
    """Compute a fact about a model only once, so that a run with nothing to do does not read from the Hub again."""
    memo = store.cache_dir("findings") / store.digest(key)
    if not memo.exists():
        store.write_json(str(memo), find())
    return store.read_json(str(memo))
