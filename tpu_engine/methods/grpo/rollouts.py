"""Sampling groups of answers, rewarding them, and laying them out as rows."""

from dataclasses import dataclass
from typing import Any, TypedDict

import jax
import numpy as np

from tpu_engine.data.rows import Rows
from tpu_engine.data.tokenizer import stop_ids
from tpu_engine.methods.grpo.rewards import Rewards
from tpu_engine.models.sampler import Completion, Sampling, generate
from tpu_engine.models.setup import Weights
from tpu_engine.protocol.job import Job
from tpu_engine.recipe import Recipe
from tpu_engine.weights.sharded_model import ShardedModel, tokenizer_of

COLUMN_TYPES = {
    "ids": "int32",
    "positions": "int32",
    "segments": "int32",
    "branches": "int32",
    "supervised": "bool",
    "advantage": "float32",
    "sampled": "float32",  # The sampler's log-probability.
    "share": "float32",  # One over the answer's length.
}


class LoggedGroup(TypedDict):
    prompt: Any
    completions: list[str]
    rewards: list[float]


@dataclass(frozen=True)
class Groups:
    """A step's prompts with their sampled answers. Every array is [groups, answers]."""

    prompts: list[list[int]]
    answers: list[list[Completion]]
    rewards: dict[str, np.ndarray]
    total: np.ndarray
    advantages: np.ndarray
    sample: LoggedGroup

    @property
    def width(self) -> int:
        pairs = zip(self.prompts, self.answers, strict=True)
        return max(len(prompt) - 1 + sum(len(answer.ids) + 1 for answer in group) for prompt, group in pairs)

    def scores(self) -> dict[str, np.ndarray]:
        lengths = np.array([[len(answer.ids) for answer in group] for group in self.answers])
        parts = {f"reward_{name}": values for name, values in self.rewards.items()}
        return {"reward": self.total, **parts, "completion_length": lengths}

    def take(self, indices: np.ndarray, width: int) -> dict[str, np.ndarray]:
        """The groups as rows, laid out like pairs: the prompt's last token leads each answer, to predict its first."""
        columns = {name: np.zeros((len(indices), width), kind) for name, kind in COLUMN_TYPES.items()}

        def put(row: int, start: int, size: int, **values: Any) -> None:
            for name, value in values.items():
                columns[name][row, start : start + size] = value

        for row in np.flatnonzero(indices >= 0).tolist():
            *shared, last = self.prompts[indices[row]]
            at = len(shared)
            put(row, 0, at, ids=shared, positions=range(at), segments=1)
            for number, answer in enumerate(self.answers[indices[row]]):
                size = len(answer.ids)
                advantage = self.advantages[indices[row], number]
                positions = len(shared) + np.arange(size + 1)
                put(row, at, size + 1, ids=[last, *answer.ids], positions=positions, segments=1, branches=number + 1)
                put(row, at + 1, size, supervised=True, sampled=answer.log_probs, advantage=advantage, share=1 / size)
                at += size + 1
        return columns


def sampling_for(recipe: Recipe, stop_ids: tuple[int, ...]) -> Sampling:
    grpo = recipe.grpo
    return Sampling(
        max_new_tokens=recipe.data.completion_length,
        stop_ids=stop_ids,
        temperature=grpo.temperature,
        top_k=grpo.top_k,
        top_p=grpo.top_p,
        group=grpo.group_size,
        int8_cache=grpo.int8_cache,
    )


class RolloutSampler:
    def __init__(self, job: Job, model: ShardedModel, rows: Rows) -> None:
        self.model = model
        self.rows = rows
        self.rewards = Rewards(job, model)
        self.tokenizer = tokenizer_of(job.converted, job.recipe.data)
        self.sampling = sampling_for(job.recipe, tuple(stop_ids(self.tokenizer)))

    def sample(self, indices: np.ndarray, weights: Weights, step: int, most: int) -> Groups:
        """Answer and reward these rows. The draws depend on the seed, the step and the rows alone.

        Calls with up to `most` rows share one compiled program.
        """
        recipe = self.model.recipe
        size = self.sampling.group
        ids = self.rows.take(indices, self.rows.width)["ids"]
        prompts = [row[:length].tolist() for row, length in zip(ids, self.rows.lengths[indices], strict=True)]
        key = jax.random.fold_in(jax.random.key(recipe.seed), 2**31 + step)  # Not dropout's key for the step.
        shape = (most, self.rows.width)
        flat = generate(self.model.setup, weights, prompts, self.sampling, key, shape, names=indices)
        texts = [self.tokenizer.decode(answer.ids, skip_special_tokens=True) for answer in flat]
        notes = [self.rows.note(index) for index in indices]
        found = self.rewards([note for note in notes for _ in range(size)], texts)
        rewards = {name: values.reshape(-1, size) for name, values in found.items()}
        total = np.tensordot([source.weight for source in recipe.grpo.rewards], list(rewards.values()), axes=1)
        sample = LoggedGroup(prompt=notes[0]["prompt"], completions=texts[:size], rewards=total[0].tolist())
        answers = [flat[start : start + size] for start in range(0, len(flat), size)]
        return Groups(prompts, answers, rewards, total, advantages(total, recipe.grpo.scale_rewards), sample)


def advantages(rewards: np.ndarray, scale: bool) -> np.ndarray:
    centred = rewards - rewards.mean(1, keepdims=True)
    return centred / (rewards.std(1, ddof=1, keepdims=True) + 1e-4) if scale else centred
