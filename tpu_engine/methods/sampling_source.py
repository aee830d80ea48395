"""These batch sources serve the methods that train on the model's own answers."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import jax
import numpy as np

from tpu_engine.data.rows import Rows
from tpu_engine.generation.sampler import Shape, as_finished, engine_for, sequences_of
from tpu_engine.generation.sequences import Completion, Sampling
from tpu_engine.generation.weights import for_decoding
from tpu_engine.hardware.sharding import round_up
from tpu_engine.methods.batches import Batch, RowTable, load_batch, row_width
from tpu_engine.methods.objective import BatchSource, Means, Objective
from tpu_engine.models.setup import Weights
from tpu_engine.storage.runs import MetricsRow
from tpu_engine.weights.sharded_model import ShardedModel

WIDTHS = 4  # A batch has one of so many, so that short answers cost little and few programs are compiled.
PARTS = 4  # A step's answers are handed out in so many parts, since a grader may cost as much for one as for many.


class ChosenPrompts(NamedTuple):
    indices: np.ndarray
    passes: int


class AnsweredPrompt(NamedTuple):
    prompt: list[int]
    answers: list[Completion]
    place: int = 0  # It is this one of the step's prompts.


class SamplingSource(BatchSource):
    """This source makes a step's batch of the answers that the step's own weights give to prepared prompts."""

    waits_for_devices = True

    def __init__(
        self, objective: Objective, model: ShardedModel, rows: Rows, stop_ids: list[int], others: Batch | None = None
    ) -> None:
        super().__init__(objective, model, rows, others)
        sampling = objective.sampling(model.recipe, tuple(stop_ids))
        assert sampling
        self.sampling: Sampling = sampling
        self.sampling_seconds = 0.0  # The latest answers took this long.

    def load(self, indices: np.ndarray, passes: int = 1) -> ChosenPrompts:
        return ChosenPrompts(indices, passes)

    def sample(self, chosen: ChosenPrompts, weights: Weights, step: int) -> list[AnsweredPrompt]:
        return sorted(self._as_answered(chosen, weights, step), key=lambda answered: answered.place)

    def sample_in_parts(self, chosen: ChosenPrompts, weights: Weights, step: int) -> Iterator[list[AnsweredPrompt]]:
        """Yield the prompts in the order that their answers end, while another thread samples the rest.

        The parts do not depend on the clock, so a run that resumes has the same ones.
        """
        answered = self._as_answered(chosen, weights, step)
        size = math.ceil(len(chosen.indices) / PARTS)
        with ThreadPoolExecutor(1) as sampler:
            sizes = [size] * (PARTS - 1) + [None]
            parts = [sampler.submit(list, islice(answered, each)) for each in sizes]
            yield from filter(None, (part.result() for part in parts))

    def _as_answered(self, chosen: ChosenPrompts, weights: Weights, step: int) -> Iterator[AnsweredPrompt]:
        """Yield each prompt when its last answer ends.

        The draws depend on the seed, the step and the rows alone.
        """
        began = time.perf_counter()
        ids = self.rows.take(chosen.indices, self.rows.width)["ids"]
        prompts = [row[:length].tolist() for row, length in zip(ids, self.rows.lengths[chosen.indices], strict=True)]
        key = jax.random.fold_in(jax.random.key(self.model.recipe.seed), 2**31 + step)  # Dropout has another key.
        sequences = list(sequences_of(zip(chosen.indices.tolist(), prompts, strict=True), self.sampling, key))
        size = self.sampling.group
        groups = [sequences[first : first + size] for first in range(0, len(sequences), size)]

        shape = Shape(chosen.passes * self.shape.rows, self.rows.width)
        engine = engine_for(for_decoding(self.model.setup, weights), self.sampling, shape)
        for finished in as_finished(engine, sequences):
            for place in sorted({each.number // size for each in finished}):
                if all(each.finish_reason for each in groups[place]):
                    yield AnsweredPrompt(prompts[place], [each.answer for each in groups[place]], place)
        self.sampling_seconds = time.perf_counter() - began

    def as_batch(self, chosen: ChosenPrompts, table: RowTable, longest: int) -> Batch:
        """Make the batch of a table that has a row for each chosen prompt, of up to `longest` tokens."""
        setup = self.model.setup
        narrowest = row_width(max(128, round_up(self.shape.width, WIDTHS) // WIDTHS), setup)
        width = min(self.shape.width, round_up(longest, narrowest))
        shape = (chosen.passes, self.shape.rows, width)
        return load_batch(table, np.arange(len(chosen.indices)), shape, setup) | self.others


class OwnAnswerSource(SamplingSource):
    """This source gives one plain row for each prompt, in which the model's own answer is supervised."""

    def complete(
        self, loaded: ChosenPrompts, weights: Weights, reference: Weights, step: int
    ) -> tuple[Batch, MetricsRow]:
        answered = self.sample(loaded, weights, step)
        lengths = [len(each.answers[0].ids) for each in answered]
        longest = max(len(each.prompt) + length for each, length in zip(answered, lengths, strict=True))
        is_cut = [each.answers[0].ids[-1] not in self.sampling.stop_ids for each in answered]
        logged = {"completion_length": float(np.mean(lengths)), "truncated": float(np.mean(is_cut))}
        logged["sampling_seconds"] = self.sampling_seconds
        return self.as_batch(loaded, _AnsweredRows(answered), longest), logged

    def measure(self, loaded: ChosenPrompts, weights: Weights) -> Means:
        batch, _ = self.complete(loaded, weights, {}, 0)
        return super().measure(batch, weights)


@dataclass(frozen=True)
class _AnsweredRows:
    answered: list[AnsweredPrompt]

    def take(self, indices: np.ndarray, width: int) -> dict[str, np.ndarray]:
        ids = np.zeros((len(indices), width), np.int32)
        segments = np.zeros(ids.shape, np.int32)
        supervised = np.zeros(ids.shape, bool)
        for row in np.flatnonzero(indices >= 0):
            prompt, (answer,), _ = self.answered[indices[row]]
            end = len(prompt) + len(answer.ids)
            ids[row, :end] = prompt + answer.ids
            segments[row, :end] = 1
            supervised[row, len(prompt) : end] = True
        positions = np.arange(width, dtype=np.int32) * segments
        return {"ids": ids, "positions": positions, "segments": segments, "supervised": supervised}
