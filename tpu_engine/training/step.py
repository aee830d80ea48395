"""An optimizer step is one compiled program."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from tpu_engine.hardware.sharding import sharding
from tpu_engine.methods.batches import Batch, columns_and_models
from tpu_engine.methods.objective import Means, Objective, means_of
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.setup import Setup, Weights
from tpu_engine.models.spec.weight_specs import stacked_linears
from tpu_engine.training import optimizer
from tpu_engine.weights.sharded_model import ShardedModel


class TrainState(NamedTuple):
    """Training carries this state, and the step's number, which fixes the data position and the RNG."""

    weights: Any
    optimizer: Any
    reference: Any  # This is an earlier copy of the weights if the objective syncs its reference, and else empty.


def abstract_state(model: ShardedModel, objective: Objective) -> TrainState:
    weights = model.trained()
    moments = optimizer.abstract_state(model.recipe, weights, model.setup.mesh)
    return TrainState(weights, moments, weights if objective.sync_reference_every else {})


def shardings(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding, tree)


def first_state(model: ShardedModel, objective: Objective, weights: Weights) -> TrainState:
    """Make the state before the first step. The optimizer's part is sharded from the start, and never exists whole."""
    placed = shardings(abstract_state(model, objective).optimizer)
    moments = jax.jit(partial(optimizer.init, model.recipe), out_shardings=placed)(weights)
    state = TrainState(weights, moments, {})
    return with_synced_reference(state) if objective.sync_reference_every else state


def with_synced_reference(state: TrainState) -> TrainState:
    return state._replace(reference=jax.tree.map(jnp.copy, state.weights))


def gradients(
    setup: Setup, objective: Objective, weights: Weights, frozen: Weights, batch: Batch, key: Array | None
) -> tuple[dict[str, Array], Weights]:
    """Compute the objective's means and the gradient of its loss, over a batch of [passes, rows, width]."""

    def model_with(weights: Weights) -> Decoder:
        return Decoder(setup, frozen | _stacks_in_compute_type(setup, weights), trained=weights.keys())

    columns, others = columns_and_models(objective.with_step_columns(model_with(weights), batch))

    def total(weights: Weights, part: Batch) -> tuple[Array, Means]:
        sums = jax.tree.map(jnp.sum, means_of(objective, model_with(weights), part | others, key))
        return sums["loss"].total, sums

    one = partial(jax.grad(total, has_aux=True), weights)
    first = jax.tree.map(lambda x: x[0], columns)
    if len(batch["ids"]) == 1:  # One pass needs no second copy of the gradient.
        grads, sums = one(first)
    else:
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, first))
        (grads, sums), _ = jax.lax.scan(
            lambda sums, part: (jax.tree.map(jnp.add, sums, one(part)), None), zeros, columns
        )
    # A step may have nothing to train on, as when all its answers are truncated. Other means of nothing are NaN.
    loss_weight = jnp.where(sums["loss"].weight > 0, sums["loss"].weight, 1)
    means = {name: total / (loss_weight if name == "loss" else weight) for name, (total, weight) in sums.items()}
    return means, jax.tree.map(lambda x: x / loss_weight, grads)


def _stacks_in_compute_type(setup: Setup, weights: Weights) -> Weights:
    """Cast the linear layers before the scan, so that their gradients are stacked in the compute type too."""
    stacks = {f"{name}.weight" for name in stacked_linears(setup.arch)}
    return {name: x.astype(setup.dtype) if name in stacks else x for name, x in weights.items()}


def train_step(model: ShardedModel, objective: Objective) -> Any:
    """Make the jitted `(state, frozen, batch, rate, seed, step) -> (state, metrics)`. It reuses the state's memory."""

    def step(state: TrainState, frozen: Weights, batch: Batch, rate: Array, seed: Array, number: Array) -> Any:
        key = jax.random.fold_in(jax.random.key(seed), number)
        metrics, grads = gradients(model.setup, objective, state.weights, frozen, batch, key)
        weights, moments, norm = optimizer.update(model.recipe, state.weights, state.optimizer, grads, rate)
        real = batch["segments"] > 0
        counts = {
            "examples": batch["segments"].max(-1).sum(),
            "tokens": real.sum(),
            "supervised_tokens": batch["supervised"].sum(),
            "attended": jnp.where(real, batch["positions"] + 1.0, 0).sum(),
        }
        return TrainState(weights, moments, state.reference), {**metrics, "grad_norm": norm, **counts}

    placed = shardings(abstract_state(model, objective)), sharding(model.setup.mesh)
    return jax.jit(step, donate_argnums=0, out_shardings=placed)
