"""A user's own optimizer: a function that takes `learning_rate`, and returns an Optax transformation.

The model stacks its layers' weights along a first axis. The transformation gets each layer's tensor by itself, so that
whatever it does with a tensor's rank, shape or norm is what it would do in a model with separate layers.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpu_engine.errors import BadInput, PodtuneError
from tpu_engine.hardware.sharding import sharding
from tpu_engine.models.setup import Weights
from tpu_engine.models.spec.architecture import STACKED
from tpu_engine.recipe import Recipe
from tpu_engine.storage.user_modules import call_user_code, load_named, read_code
from tpu_engine.weights.loading import AbstractWeights

T = TypeVar("T")
CONTRACT = "It is called with a schedule as `learning_rate`, which Optax's optimizers take in place of a number"


class UserOptimizer:
    """Its state is kept as a flat list of plain arrays, which any checkpoint can hold."""

    def __init__(self, recipe: Recipe) -> None:
        self.name = recipe.train.optimizer
        code = recipe.code or read_code([self.name])
        self.function = _load(self.name, tuple(code.items()))
        self.at_peak = self._transformation(lambda count: jnp.float32(recipe.train.peak_rate))

    def init(self, weights: Weights) -> list[Array]:
        return [_as_stored(x) for x in jax.tree.leaves(self._first_state(weights))]

    def abstract_state(self, weights: AbstractWeights, mesh: Mesh) -> list[jax.ShapeDtypeStruct]:
        """Describe the state. An array with a tensor's name and shape is sharded like it; others are replicated."""
        tensors = {layer: _one_layer(name, x) for name, x in weights.items() for layer in _layer_names(name, x)}
        described = []
        for path, x in jax.tree.leaves_with_path(jax.eval_shape(self._first_state, weights)):
            named = [tensors[part.key] for part in path if getattr(part, "key", None) in tensors]
            where = named[0].sharding if named and named[0].shape == x.shape else sharding(mesh)
            stored = jax.eval_shape(_as_stored, x)
            described.append(jax.ShapeDtypeStruct(stored.shape, stored.dtype, sharding=where))
        return described

    def update(self, grads: Weights, stored: list[Array], weights: Weights, rate: Array) -> tuple[Weights, list[Array]]:
        """Return the changes to add to the weights, and the new state. The schedule gives this step's `rate`."""
        rate_was_read = False

        def schedule(count: Any) -> Array:
            nonlocal rate_was_read
            rate_was_read = True
            return rate

        transformation = self._transformation(schedule)
        leaves, structure = jax.tree.flatten(jax.eval_shape(self._first_state, weights))
        state = jax.tree.unflatten(structure, map(_from_stored, stored, leaves))
        tensors = _unstacked(weights)
        changes, state = self._call(lambda: transformation.update(_unstacked(grads), state, tensors))
        if not rate_was_read:
            raise self._refusal("does not use its learning_rate, so the recipe's rate and schedule would do nothing")
        if jax.tree.map(jnp.shape, changes) != jax.tree.map(jnp.shape, tensors):
            raise self._refusal("must give updates with the names and the shapes of the weights")
        new = [_as_stored(x) for x in jax.tree.leaves(state)]
        if [(x.shape, x.dtype) for x in new] != [(x.shape, x.dtype) for x in stored]:
            raise self._refusal("must keep the shapes and the types of its state from `init` to `update`")
        return {name: _stacked(name, x, changes) for name, x in weights.items()}, new

    def _first_state(self, weights: Weights) -> Any:
        return self._call(lambda: self.at_peak.init(_unstacked(weights)))

    def _transformation(self, schedule: Callable[[Any], Array]) -> optax.GradientTransformation:
        made = self._call(lambda: self.function(learning_rate=schedule))
        if not isinstance(made, optax.GradientTransformation):
            raise self._refusal(f"must return an Optax transformation, and returned a {type(made).__name__}")
        return made

    def _call(self, action: Callable[[], T]) -> T:
        try:
            return call_user_code(self.name, action)
        except PodtuneError as error:
            raise BadInput(f"train.optimizer: {error}. {CONTRACT}") from error.__cause__

    def _refusal(self, problem: str) -> BadInput:
        return BadInput(f"train.optimizer: {self.name} {problem}")


@functools.lru_cache(maxsize=16)
def _load(name: str, code: tuple[tuple[str, str], ...]) -> Callable[..., Any]:
    try:
        function = load_named(name, dict(code))
    except PodtuneError as error:
        raise BadInput(f"train.optimizer: {error}") from error.__cause__
    if not callable(function):
        found = type(function).__name__
        raise BadInput(f"train.optimizer: {name} is of type {found}, and must be a function of learning_rate")
    return function


def _layer_names(name: str, weight: Any) -> list[str]:
    """Name the tensors in a weight. A stacked `layers.q.weight` holds `layers.0.q.weight`, and so on."""
    if not name.startswith(STACKED):
        return [name]
    return [f"{STACKED}{layer}.{name.removeprefix(STACKED)}" for layer in range(weight.shape[0])]


def _unstacked(weights: Weights) -> Weights:
    tensors: Weights = {}
    for name, x in weights.items():
        parts = jnp.unstack(x) if name.startswith(STACKED) else [x]
        tensors |= dict(zip(_layer_names(name, x), parts, strict=True))
    return tensors


def _stacked(name: str, weight: Array, tensors: Weights) -> Array:
    if not name.startswith(STACKED):
        return tensors[name]
    return jnp.stack([tensors[layer] for layer in _layer_names(name, weight)])


def _one_layer(name: str, weight: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    if not name.startswith(STACKED):
        return weight
    where = NamedSharding(weight.sharding.mesh, PartitionSpec(*weight.sharding.spec[1:]))
    return jax.ShapeDtypeStruct(weight.shape[1:], weight.dtype, sharding=where)


def _as_stored(leaf: Any) -> Array:
    """A checkpoint's checksum reads numbers, so random keys and booleans are kept as integers."""
    x = jnp.asarray(leaf)
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(x)
    return x.astype(jnp.uint8 if x.dtype == bool else x.dtype)


def _from_stored(x: Array, like: jax.ShapeDtypeStruct) -> Array:
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(x, dtype=like.dtype)
    return x.astype(like.dtype)
