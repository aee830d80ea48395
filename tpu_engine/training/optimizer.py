"""The optimizer updates the weights, at the rate that the schedule gives to each step."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh

from tpu_engine.hardware.sharding import sharding
from tpu_engine.models.setup import Weights
from tpu_engine.models.spec.shapes import Spec
from tpu_engine.models.spec.weight_specs import layer_axes
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.schema import Train
from tpu_engine.recipe.user_code import is_users
from tpu_engine.training.user_optimizer import UserOptimizer
from tpu_engine.weights.loading import AbstractWeights


def learning_rate(train: Train, step: int, steps: int) -> float:
    """Return the rate of a step (from 1), as in transformers. It is an input of the compiled step, not a part of it."""
    done = step - 1
    warmup = train.warmup_steps or math.ceil((train.warmup_ratio or 0) * steps)
    if done < warmup:
        first = (train.warmup_start or 0) * train.peak_rate
        return first + (train.peak_rate - first) * done / warmup
    progress = (done - warmup) / (steps - warmup)
    left = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[train.schedule]
    return train.learning_rate_end + (train.peak_rate - train.learning_rate_end) * left


def init(recipe: Recipe, weights: Weights) -> Any:
    """Return the optimizer's state before the first step."""
    if is_users(recipe.train.optimizer):
        return UserOptimizer(recipe).init(weights)
    return _direction(recipe.train).init(weights)


def abstract_state(recipe: Recipe, weights: AbstractWeights, mesh: Mesh) -> Any:
    """Describe the optimizer's state. A moment is sharded like its weight, and the small rest is replicated."""
    if is_users(recipe.train.optimizer):
        return UserOptimizer(recipe).abstract_state(weights, mesh)

    def placed(path: Any, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        weight = weights.get(getattr(path[-1], "key", ""))
        where = weight.sharding if weight is not None and weight.shape == x.shape else sharding(mesh)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where)

    return jax.tree.map_with_path(placed, jax.eval_shape(_direction(recipe.train).init, weights))


def state_bytes_per_weight(recipe: Recipe, trained: dict[str, Spec]) -> float:
    """Count the bytes of the optimizer's state for each of these trained weights."""
    known = recipe.train.optimizer_facts.state_bytes
    if known is not None:
        return known
    weights = {name: jax.ShapeDtypeStruct(spec.shape, jnp.float32) for name, spec in trained.items()}
    state = jax.eval_shape(partial(init, recipe), weights)
    return sum(x.size * x.dtype.itemsize for x in state) / sum(x.size for x in weights.values())


def update(recipe: Recipe, weights: Weights, state: Any, grads: Weights, rate: Array) -> tuple[Weights, Any, Array]:
    """Return the new weights, the new state, and the gradient's norm before clipping."""
    train = recipe.train
    norm = optax.tree.norm(grads)
    if train.max_grad_norm:
        grads = optax.tree.scale(jnp.minimum(1, train.max_grad_norm / (norm + 1e-6)), grads)
    if is_users(train.optimizer):
        changes, state = UserOptimizer(recipe).update(grads, state, weights, rate)
        decayed = {name: x - rate * train.weight_decay * x for name, x in weights.items() if _decays(train, name, x)}
        return {name: x + changes[name].astype(x.dtype) for name, x in (weights | decayed).items()}, state, norm
    moves: Any
    moves, state = _direction(train).update(grads, state, weights)

    def moved(name: str, move: Array) -> Array:
        if train.optimizer == "adafactor":
            move /= jnp.maximum(1, jnp.sqrt(jnp.square(move).mean(layer_axes(name, move.ndim), keepdims=True)))
        if _decays(train, name, move):
            move += train.weight_decay * weights[name]
        return weights[name] - rate * move

    return {name: moved(name, move) for name, move in moves.items()}, state, norm


def _decays(train: Train, name: str, weight: Array) -> bool:
    """Weight decay spares norms and biases."""
    return train.weight_decay > 0 and len(layer_axes(name, weight.ndim)) > 1 and not name.endswith(".bias")


def _direction(train: Train) -> optax.GradientTransformation:
    """Return a built-in optimizer's direction of change, before the learning rate and weight decay."""
    if train.optimizer == "adafactor":
        return optax.scale_by_factored_rms()
    betas = train.betas or ()
    if train.optimizer == "lion":
        return optax.scale_by_lion(*betas)
    return optax.scale_by_adam(*betas)
