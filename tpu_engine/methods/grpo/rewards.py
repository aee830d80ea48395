"""GRPO's rewards: built-in checks, the user's functions, and reward models."""

import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from tpu_engine.data.chat.format import ChatFormat
from tpu_engine.data.chat.reply_reader import Reply
from tpu_engine.data.rows import PromptNote
from tpu_engine.errors import PodtuneError
from tpu_engine.generation.graders import functions
from tpu_engine.hardware.agreement import first_finding
from tpu_engine.hardware.sharding import round_up, shards
from tpu_engine.methods.batches import coarse_width
from tpu_engine.methods.other_models import last_scores, load_other
from tpu_engine.methods.sampling_source import AnsweredPrompt
from tpu_engine.protocol.job import RunJob
from tpu_engine.weights.sharded_model import ShardedModel, tokenizer_of

Notes = list[PromptNote]
"""Each completion has the `Rows.note` of its row."""


class RepliedGroup(NamedTuple):
    answered: AnsweredPrompt
    note: PromptNote
    replies: list[Reply]


class Graded(NamedTuple):
    groups: list[RepliedGroup]  # They are in the order of the step's prompts.
    rewards: dict[str, np.ndarray]  # Each array is [groups, answers].
    seconds: float  # This leaves out the wait for the answers.


class Rewards:
    def __init__(self, job: RunJob, model: ShardedModel) -> None:
        self.names: list[str] = []
        self.functions: dict[str, Callable[[Notes, list[Reply]], list[float]]] = {}
        self.models: dict[str, RewardModel] = {}
        for number, source in enumerate(job.recipe.grpo.rewards, 1):
            name = f"{source.name}_{number}" if source.name in self.names else source.name
            self.names.append(name)
            if source.model:
                self.models[name] = RewardModel(job, model, source.model)
            else:
                self.functions[name] = functions.load(source.builtin or source.function or "", job.code)

    def grade(self, parts: Iterable[list[RepliedGroup]], shape: tuple[int, int]) -> Graded:
        """Give each part to the functions as it comes. The reward models wait for the devices, until the last one.

        Each group goes to one host. So a slow function is spread out, and a random one cannot make hosts disagree.
        """
        rewards = {name: np.zeros(shape, np.float32) for name in self.functions}
        groups: list[RepliedGroup] = []
        problem = None
        seconds = 0.0
        for part in parts:
            began = time.perf_counter()
            numbered = enumerate(part, len(groups))
            mine = [group for number, group in numbered if number % jax.process_count() == jax.process_index()]
            groups += part
            if mine and not problem:
                problem = self._call_functions(mine, rewards)
            seconds += time.perf_counter() - began

        began = time.perf_counter()
        if problem := first_finding(problem):
            raise PodtuneError(f"reward {problem}")
        if jax.process_count() > 1:
            rewards = {name: found.sum(0) for name, found in multihost_utils.process_allgather(rewards).items()}
        groups.sort(key=lambda group: group.answered.place)
        notes, replies = _by_completion(groups)
        rewards |= {name: model(notes, replies).reshape(shape) for name, model in self.models.items()}
        for name, values in rewards.items():
            if (bad := np.flatnonzero(~np.isfinite(values))).size:
                raise PodtuneError(f"reward {name} gave {values.flat[bad[0]]} for {replies[bad[0]].full_text[:200]!r}")
        return Graded(groups, {name: rewards[name] for name in self.names}, seconds + time.perf_counter() - began)

    def _call_functions(self, groups: list[RepliedGroup], rewards: dict[str, np.ndarray]) -> str | None:
        """Write these groups' rewards. A failure is returned, since the other hosts must still hear of it."""
        places = [group.answered.place for group in groups]
        try:
            for name, grade in self.functions.items():
                rewards[name][places] = np.reshape(grade(*_by_completion(groups)), (len(groups), -1))
        except PodtuneError as error:
            return str(error)
        return None


def _by_completion(groups: list[RepliedGroup]) -> tuple[Notes, list[Reply]]:
    notes = [group.note for group in groups for _ in group.replies]
    return notes, [reply for group in groups for reply in group.replies]


class RewardModel:
    """Scores completions with a sequence classifier. It has its own tokenizer, so it may be of any family."""

    def __init__(self, job: RunJob, policy: ShardedModel, source: str) -> None:
        self.model, self.weights = load_other(policy, job.others[source])
        data = job.recipe.data.model_copy(update={"chat_template": None})
        self.chat = ChatFormat(tokenizer_of(job.others[source], data), data)

    def __call__(self, notes: Notes, replies: list[Reply]) -> np.ndarray:
        setup = self.model.setup
        pairs = zip(notes, replies, strict=True)
        rows = [self.chat.answered_ids(note["prompt"], reply.completion) for note, reply in pairs]
        width = coarse_width(max(map(len, rows)), setup)
        count = round_up(len(rows), shards(setup.mesh, "batch"))
        ids = np.zeros((count, width), np.int32)
        lengths = np.zeros(count, np.int32)
        for i, row in enumerate(rows):
            ids[i, : len(row)] = row
            lengths[i] = len(row)
        return np.asarray(last_scores(setup, self.weights, ids, lengths))[: len(rows)]
