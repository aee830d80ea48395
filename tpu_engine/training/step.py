"""One optimizer step, as one compiled program."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from tpu_engine.model import Model
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.layers import Setup, Weights
from tpu_engine.objectives.base import Batch, Loss, Objective
from tpu_engine.sharding import sharding
from tpu_engine.training import optimizer


class State(NamedTuple):
    """With the step's number, which fixes the data position and the RNG, this is all that training carries."""

    weights: Any
    optimizer: Any


def abstract_state(model: Model) -> State:
    weights = model.trained()
    return State(weights, optimizer.abstract_state(model.recipe.train, weights, model.setup.mesh))


def shardings(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding, tree)


def first_state(model: Model, weights: Weights) -> State:
    """The optimizer's state is born sharded: it never exists whole."""
    placed = shardings(abstract_state(model).optimizer)
    return State(weights, jax.jit(optimizer.direction(model.recipe.train).init, out_shardings=placed)(weights))


def gradients(
    setup: Setup, objective: Objective, weights: Weights, frozen: Weights, batch: Batch, key: Array | None
) -> tuple[dict[str, Array], Weights]:
    """The mean loss with its metrics, and its gradient, over a batch of [passes, rows, width]."""

    def total(weights: Weights, part: Batch) -> tuple[Array, Loss]:
        loss = objective.loss(Decoder(setup, frozen | weights), part, key)
        return loss.total, loss

    one = partial(jax.grad(total, has_aux=True), weights)
    first = jax.tree.map(lambda x: x[0], batch)
    if len(batch["ids"]) == 1:  # No second copy of the gradient.
        grads, loss = one(first)
    else:
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, first))
        (grads, loss), _ = jax.lax.scan(lambda sums, part: (jax.tree.map(jnp.add, sums, one(part)), None), zeros, batch)
    return jax.tree.map(lambda x: x / jnp.maximum(loss.weight, 1), ({"loss": loss.total, **loss.metrics}, grads))


def train_step(model: Model, objective: Objective) -> Any:
    """A jitted `(state, frozen, batch, rate, seed, step) -> (state, metrics)`, which reuses the state's memory."""

    def step(state: State, frozen: Weights, batch: Batch, rate: Array, seed: Array, number: Array) -> Any:
        key = jax.random.fold_in(jax.random.key(seed), number)
        metrics, grads = gradients(model.setup, objective, state.weights, frozen, batch, key)
        weights, moments, norm = optimizer.update(model.recipe.train, state.weights, state.optimizer, grads, rate)
        real = batch["segments"] > 0
        counts = {
            "examples": batch["segments"].max(-1).sum(),
            "tokens": real.sum(),
            "supervised_tokens": batch["supervised"].sum(),
            "attended": jnp.where(real, batch["positions"] + 1.0, 0).sum(),
        }
        return State(weights, moments), {**metrics, "grad_norm": norm, **counts}

    return jax.jit(step, donate_argnums=0, out_shardings=(shardings(abstract_state(model)), sharding(model.setup.mesh)))
