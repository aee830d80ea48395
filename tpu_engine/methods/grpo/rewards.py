"""GRPO's rewards: built-in checks, the user's functions, and reward models."""

from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import multihost_utils

from tpu_engine.data.chat.format import ChatFormat
from tpu_engine.data.chat.reply_reader import Reply
from tpu_engine.data.rows import PromptNote
from tpu_engine.errors import PodtuneError
from tpu_engine.generation.graders import functions
from tpu_engine.hardware.sharding import round_up, shards
from tpu_engine.methods.batches import coarse_width
from tpu_engine.methods.grpo.settings import RewardSource
from tpu_engine.methods.other_models import last_scores, load_other
from tpu_engine.protocol.job import RunJob
from tpu_engine.weights.sharded_model import ShardedModel, tokenizer_of

Notes = list[PromptNote]
"""Each completion has the `Rows.note` of its row."""


class Rewards:
    def __init__(self, job: RunJob, model: ShardedModel) -> None:
        self.sources: dict[str, Callable[[Notes, list[Reply]], np.ndarray]] = {}
        for number, source in enumerate(job.recipe.grpo.rewards, 1):
            name = f"{source.name}_{number}" if source.name in self.sources else source.name
            self.sources[name] = RewardModel(job, model, source.model) if source.model else _function(job, source)

    def __call__(self, notes: Notes, replies: list[Reply]) -> dict[str, np.ndarray]:
        rewards = {name: source(notes, replies) for name, source in self.sources.items()}
        for name, values in rewards.items():
            if (bad := np.flatnonzero(~np.isfinite(values))).size:
                raise PodtuneError(f"reward {name} gave {values[bad[0]]} for {replies[bad[0]].full_text[:200]!r}")
        return rewards


def _function(job: RunJob, source: RewardSource) -> Callable[[Notes, list[Reply]], np.ndarray]:
    grade = functions.load(source.builtin or source.function or "", job.code)

    def on_all_hosts(notes: Notes, replies: list[Reply]) -> np.ndarray:
        """Each host grades a part. So a slow function is spread out, and a random one cannot make hosts disagree."""
        mine = np.array_split(np.arange(len(notes)), jax.process_count())[jax.process_index()]
        values = np.zeros(len(notes), np.float32)
        problem = ""
        try:
            values[mine] = grade([notes[i] for i in mine], [replies[i] for i in mine]) if len(mine) else []
        except PodtuneError as error:
            problem = str(error)
        if jax.process_count() > 1:
            text = np.frombuffer(problem.encode()[:1000].ljust(1000), np.uint8)
            parts, texts = multihost_utils.process_allgather((values, text))
            values = parts.sum(0)
            problem = max(bytes(text).decode(errors="ignore").strip() for text in texts)
        if problem:
            raise PodtuneError(f"reward {problem}")
        return values

    return on_all_hosts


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
