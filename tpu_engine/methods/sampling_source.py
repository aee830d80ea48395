"""These batch sources serve the methods that train on the model's own episodes."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Protocol

import jax
import numpy as np

from tpu_engine.data.images.columns import ImageShape, image_columns
from tpu_engine.data.images.patches import PlacedImage, images_of
from tpu_engine.data.rows import Rows
from tpu_engine.generation.episodes.runner import EpisodeRunner, Group, Task
from tpu_engine.generation.episodes.toolbox import Toolbox
from tpu_engine.generation.episodes.trajectory import Trajectory
from tpu_engine.generation.sampler import Shape, engine_for, sequences_of
from tpu_engine.generation.sequences import Sampling
from tpu_engine.generation.weights import for_decoding
from tpu_engine.hardware.sharding import round_up
from tpu_engine.methods.batches import Batch, RowTable, load_batch, row_width
from tpu_engine.methods.objective import BatchSource, Mean, Means, Objective
from tpu_engine.methods.registry import agent_of, longest_prompt
from tpu_engine.methods.user_imports import load_sampling_code
from tpu_engine.models.setup import Weights
from tpu_engine.protocol.job import RunJob
from tpu_engine.storage.runs import MetricsRow
from tpu_engine.weights.sharded_model import ShardedModel, chat_format_of

WIDTHS = 4  # A batch has one of so many, so that short answers cost little and few programs are compiled.
PARTS = 4  # A step's groups are handed out in so many parts, since a grader may cost as much for one as for many.


class ChosenPrompts(NamedTuple):
    indices: np.ndarray
    passes: int
    round: int = 0  # A step that samples again counts its rounds, for other draws.


class SampledRows(RowTable, Protocol):
    def images(self, index: int) -> list[PlacedImage]:
        """List a row's images, at their tokens' indices in that row."""


@dataclass(frozen=True)
class _WithImages:
    table: SampledRows
    shape: ImageShape

    def images(self, index: int) -> list[PlacedImage]:
        return self.table.images(index) if index >= 0 else []

    def take(self, indices: np.ndarray, width: int) -> dict[str, np.ndarray]:
        return self.table.take(indices, width) | image_columns(list(map(self.images, indices)), width, self.shape)


class SamplingSource(BatchSource):
    """This source makes a step's batch of the episodes that the step's own weights play from prepared prompts."""

    waits_for_devices = True

    def __init__(
        self, objective: Objective, job: RunJob, model: ShardedModel, rows: Rows, others: Batch | None = None
    ) -> None:
        super().__init__(objective, model, rows, others)
        self.chat = chat_format_of(job.converted, job.recipe)
        sampling = objective.sampling(model.recipe, self.chat.stop_ids)
        assert sampling
        self.sampling: Sampling = sampling
        self.user_code = load_sampling_code(job.recipe)
        agent = agent_of(job.recipe)
        self.toolbox = Toolbox(agent, self.user_code, job.recipe.compute.secrets) if agent else None
        self.sampling_seconds = 0.0  # The latest episodes took this long.

    def load(self, indices: np.ndarray, passes: int = 1) -> ChosenPrompts:
        return ChosenPrompts(indices, passes)

    def sample_in_parts(self, chosen: ChosenPrompts, weights: Weights, step: int) -> Iterator[list[Group]]:
        """Yield the groups a part at a time, while another thread samples the rest.

        The parts do not depend on the clock, so a run that resumes has the same ones.
        """
        groups = self._groups_as_they_end(chosen, weights, step)
        if self.toolbox:
            groups = _in_order(groups)
        size = math.ceil(len(chosen.indices) / PARTS)
        with ThreadPoolExecutor(1) as sampler:
            sizes = [size] * (PARTS - 1) + [None]
            parts = [sampler.submit(list, islice(groups, each)) for each in sizes]
            yield from filter(None, (part.result() for part in parts))

    def _groups_as_they_end(self, chosen: ChosenPrompts, weights: Weights, step: int) -> Iterator[Group]:
        """Play the prompts' episodes. The draws depend on the seed, the step and the rows alone."""
        began = time.perf_counter()
        recipe = self.model.recipe
        key = jax.random.fold_in(jax.random.key(recipe.seed), 2**31 + step)  # Dropout has another key.
        if chosen.round:
            key = jax.random.fold_in(key, chosen.round)
        tasks = []
        for index in chosen.indices.tolist():
            sequences = sequences_of([(index, self.rows.prompt(index))], self.sampling, key)
            tasks.append(Task(self.rows.note(index), list(sequences)))

        shape = Shape(chosen.passes * self.shape.rows, longest_prompt(recipe, self.rows.width))
        engine = engine_for(for_decoding(self.model.setup, weights), self.sampling, shape)
        engine.may_shrink = self.toolbox is None  # When it shrinks would depend on the tools' timing.
        yield from EpisodeRunner(engine, self.chat, self.toolbox, tasks).groups_as_they_end()
        self.sampling_seconds = time.perf_counter() - began

    def close_sessions(self, episodes: list[Trajectory]) -> None:
        """Free the environments of episodes that have been graded."""
        for episode in episodes:
            if self.toolbox and episode.session:
                self.toolbox.close(episode.session)

    def as_batch(self, chosen: ChosenPrompts, table: SampledRows, longest: int) -> Batch:
        """Make the batch of a table that has a row for each chosen prompt, of up to `longest` tokens."""
        setup = self.model.setup
        narrowest = row_width(max(128, round_up(self.shape.width, WIDTHS) // WIDTHS), setup)
        width = min(self.shape.width, round_up(longest, narrowest))
        shape = (chosen.passes, self.shape.rows, width)
        if self.rows.images:
            table = _WithImages(table, self.rows.images.shape)
        return load_batch(table, np.arange(len(chosen.indices)), shape, setup) | self.others


def _in_order(groups: Iterator[Group]) -> Iterator[Group]:
    early = {}
    place = 0
    for group in groups:
        early[group.place] = group
        while place in early:
            yield early.pop(place)
            place += 1


def agent_figures(groups: list[list[Trajectory]]) -> dict[str, np.ndarray]:
    """Count what each episode did with its tools, as [groups, episodes]."""
    return {
        "turns": np.array([[len(each.replies) for each in group] for group in groups]),
        "tool_calls": np.array([[each.calls for each in group] for group in groups]),
        "tool_errors": np.array([[each.errors for each in group] for group in groups]),
    }


class OwnAnswerSource(SamplingSource):
    """This source gives one plain row for each prompt, in which what the model wrote is supervised."""

    def complete(
        self, loaded: ChosenPrompts, weights: Weights, reference: Weights, step: int
    ) -> tuple[Batch, MetricsRow]:
        episodes = self._play(loaded, weights, step)
        logged = {name: float(values.mean()) for name, values in self._figures(episodes).items()}
        logged["completion_length"] = float(np.mean([len(each.sampled_at) for each in episodes]))
        logged["truncated"] = float(np.mean([each.is_cut for each in episodes]))
        logged["sampling_seconds"] = self.sampling_seconds
        return self._batch(loaded, episodes), logged

    def measure(self, loaded: ChosenPrompts, weights: Weights) -> Means:
        episodes = self._play(loaded, weights, 0)
        figures = {name: Mean(values[:, 0], np.ones(len(values))) for name, values in self._figures(episodes).items()}
        return super().measure(self._batch(loaded, episodes), weights) | figures

    def _play(self, chosen: ChosenPrompts, weights: Weights, step: int) -> list[Trajectory]:
        episodes = [group.episodes[0] for group in _in_order(self._groups_as_they_end(chosen, weights, step))]
        self.close_sessions(episodes)
        return episodes

    def _figures(self, episodes: list[Trajectory]) -> dict[str, np.ndarray]:
        return agent_figures([[each] for each in episodes]) if self.toolbox else {}

    def _batch(self, chosen: ChosenPrompts, episodes: list[Trajectory]) -> Batch:
        longest = max(len(each.prompt_ids) + len(each.ids) for each in episodes)
        return self.as_batch(chosen, _EpisodeRows(episodes), longest)


@dataclass(frozen=True)
class _EpisodeRows:
    episodes: list[Trajectory]

    def images(self, index: int) -> list[PlacedImage]:
        return list(images_of(self.episodes[index].prompt_ids))

    def take(self, indices: np.ndarray, width: int) -> dict[str, np.ndarray]:
        ids = np.zeros((len(indices), width), np.int32)
        segments = np.zeros(ids.shape, np.int32)
        supervised = np.zeros(ids.shape, bool)
        for row in np.flatnonzero(indices >= 0):
            episode = self.episodes[indices[row]]
            end = len(episode.prompt_ids) + len(episode.ids)
            ids[row, :end] = episode.prompt_ids + episode.ids
            segments[row, :end] = 1
            supervised[row, len(episode.prompt_ids) + np.array(episode.sampled_at)] = True
        positions = np.arange(width, dtype=np.int32) * segments
        return {"ids": ids, "positions": positions, "segments": segments, "supervised": supervised}
