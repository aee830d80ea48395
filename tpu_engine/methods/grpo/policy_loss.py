"""Group-relative policy optimisation. A row is one group: its prompt once, then each sampled answer."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tpu_engine.data.rows import Rows
from tpu_engine.hardware.sharding import constrain
from tpu_engine.methods.batches import Batch, load_batch, row_width
from tpu_engine.methods.grpo.rollouts import Groups, Roller
from tpu_engine.methods.objective import Feed, Mean, Means, Objective, by_example, run
from tpu_engine.methods.sft import Sft
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.inputs import Branches
from tpu_engine.models.scorer import score
from tpu_engine.models.setup import Setup, Weights
from tpu_engine.protocol.job import Job
from tpu_engine.recipe import Recipe
from tpu_engine.weights.sharded_model import ShardedModel


@dataclass(frozen=True)
class Grpo(Objective):
    group_size: int
    span: int
    completion_length: int
    temperature: float
    normalisation: str
    beta: float
    clip: tuple[float, float]

    @classmethod
    def of(cls, recipe: Recipe) -> "Grpo":
        grpo, lengths = recipe.grpo, (recipe.data.max_length, recipe.data.completion_length)
        clip = 1 - grpo.epsilon, 1 + (grpo.epsilon_high or grpo.epsilon)
        return cls(grpo.group_size, *lengths, grpo.temperature, grpo.loss, grpo.beta, clip)

    def log_probs(self, model: Decoder, batch: Batch, key: Array | None) -> tuple[Array, Array]:
        """At the sampler's temperature: they are the policy's that drew the answers."""
        hidden, penalty = run(model, batch, key, Branches(batch["branches"], self.group_size, self.span))
        return score(model, hidden, batch["ids"], batch["supervised"], self.temperature), penalty

    def loss(self, model: Decoder, batch: Batch, key: Array | None) -> Means:
        log_probs, penalty = self.log_probs(model, batch, key)
        labels, advantage = batch["supervised"], batch["advantage"]
        ratio = jnp.exp(log_probs - batch["sampled"])
        gain = jnp.minimum(ratio * advantage, ratio.clip(*self.clip) * advantage)
        values = {"clipped": gain < ratio * advantage, "sampler_gap": jnp.abs(log_probs - batch["sampled"])}
        if self.beta:
            drift = batch["reference"] - log_probs
            values["kl"] = (jnp.expm1(drift) - drift) * ratio
            gain -= self.beta * values["kl"]
        tokens, answers = by_example(labels, batch), by_example(batch["share"], batch)
        share, weight = {
            "grpo": (batch["share"], answers),
            "dr_grpo": (labels, answers * self.completion_length),
            "dapo": (labels, tokens),
        }[self.normalisation]
        logged = {name: Mean(by_example(value * labels, batch), tokens) for name, value in values.items()}
        return {"loss": Mean(penalty * weight - by_example(gain * share, batch), weight), **logged}

    def feed(self, job: Job, model: ShardedModel, rows: Rows, training: bool = False) -> Feed:
        return Rollouts(self, job, model, rows, training)

    def export_feed(self, job: Job, model: ShardedModel, rows: Rows) -> Feed:
        return Prompts(Sft(), model, rows)

    @property
    def extra_columns(self) -> tuple[str, ...]:
        return ("advantage", "sampled", "share", *["reference"] * bool(self.beta))


class Rollouts(Feed):
    objective: Grpo

    def __init__(self, objective: Grpo, job: Job, model: ShardedModel, rows: Rows, training: bool) -> None:
        super().__init__(objective, model, rows)
        self.roller, self.updates = Roller(job, model, rows), model.recipe.grpo.iterations
        self.shape = self.shape[0], row_width(full_row(model.recipe, rows.width), model.setup)
        # Under LoRA the start model is the frozen base, which is on the devices anyway.
        needs_copy = training and objective.beta and not model.recipe.model.lora
        self.start = model.other(job.converted)[1] if needs_copy else None

    def load(self, indices: np.ndarray, passes: int = 1) -> Any:
        return indices, passes

    def complete(self, loaded: Any, weights: Weights, reference: Weights, step: int) -> tuple[Batch, dict[str, Any]]:
        (indices, passes), setup = loaded, self.model.setup
        groups = self.roller.roll(indices, weights, step, passes * self.shape[0])
        # Four widths at most, so that short answers cost little and few programs are compiled.
        quarter = row_width(max(128, -(-self.shape[1] // 4)), setup)
        width = min(self.shape[1], -(-groups.width // quarter) * quarter)
        batch = load_batch(groups, np.arange(len(indices)), (passes, self.shape[0], width), setup)
        if self.objective.beta:
            start = self.start or {name: weights[name] for name in self.model.frozen()}
            batch["reference"] = _reference_log_probs(setup, self.objective, start, batch)
        logged = {name: float(values.mean()) for name, values in _scores(groups).items()}
        return batch, logged | {"sample": groups.sample}

    def measure(self, loaded: Any, weights: Weights) -> Means:
        groups = self.roller.roll(loaded[0], weights, 0, self.shape[0])
        return {name: Mean(values.mean(1), np.ones(len(values))) for name, values in _scores(groups).items()}


def full_row(recipe: Recipe, prompt_length: int) -> int:
    return prompt_length - 1 + recipe.grpo.group_size * (recipe.data.completion_length + 1)


def _scores(groups: Groups) -> dict[str, np.ndarray]:
    lengths = np.array([[len(answer.ids) for answer in group] for group in groups.answers])
    parts = {f"reward_{name}": values for name, values in groups.rewards.items()}
    return {"reward": groups.total, **parts, "completion_length": lengths}


@partial(jax.jit, static_argnums=(0, 1))
def _reference_log_probs(setup: Setup, objective: Grpo, weights: Weights, batch: Batch) -> Array:
    found = jax.lax.map(lambda part: objective.log_probs(Decoder(setup, weights), part, None)[0], batch)
    return constrain(found, setup.mesh, None, "batch", "length")


class Prompts(Feed):
    """The prompts' own tokens as labels: fixed text, where sampled answers would differ between two models."""

    def take(self, indices: np.ndarray, width: int) -> dict[str, np.ndarray]:
        columns = super().take(indices, width)
        return columns | {"supervised": columns["positions"] > 0}
