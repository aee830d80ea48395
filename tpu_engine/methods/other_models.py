"""A method's other models, such as reward models and a reference, are loaded once for all that use them."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from tpu_engine.hardware.sharding import constrain
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.inputs import Images, Tokens
from tpu_engine.models.setup import Setup, Weights
from tpu_engine.models.spec.frozen_formats import FrozenFormat
from tpu_engine.weights.sharded_model import ShardedModel

_loaded: ContextVar[dict[tuple[str, FrozenFormat], tuple[ShardedModel, Weights]]] = ContextVar("loaded_models")


@contextlib.contextmanager
def loading_once() -> Iterator[None]:
    """Batch sources that are made in the block share their other models. After it, one that none keeps is freed."""
    token = _loaded.set({})
    try:
        yield
    finally:
        _loaded.reset(token)


def load_other(
    model: ShardedModel, converted: str, frozen_format: FrozenFormat = "plain"
) -> tuple[ShardedModel, Weights]:
    """Load a converted model on the mesh of `model`."""
    loaded = _loaded.get({})
    if (converted, frozen_format) not in loaded:
        loaded[converted, frozen_format] = model.other(converted, frozen_format)
    return loaded[converted, frozen_format]


@partial(jax.jit, static_argnums=0)
def last_scores(setup: Setup, weights: Weights, ids: Array, lengths: Array, images: Images | None = None) -> Array:
    """Return a classifier's score for each row, which it gives at the row's last token."""
    model = Decoder(setup, weights)
    positions = jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape)
    hidden = model(Tokens(ids, positions, (positions < lengths[:, None]).astype(jnp.int32), images=images))
    return constrain(model.head(hidden[jnp.arange(len(ids)), lengths - 1])[:, 0], setup.mesh)
