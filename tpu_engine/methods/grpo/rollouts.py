"""A step's groups of answers with their rewards, and their layout as rows."""

from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np

from tpu_engine.data.chat.reply_reader import Reply
from tpu_engine.data.rows import PromptNote
from tpu_engine.methods.grpo.settings import Grpo
from tpu_engine.methods.sampling_source import AnsweredPrompt
from tpu_engine.storage.rollouts import Episode

COLUMN_TYPES = {
    "ids": "int32",
    "positions": "int32",
    "segments": "int32",
    "branches": "int32",
    "supervised": "bool",
    "advantage": "float32",
    "sampled": "float32",  # The sampler's log-probability.
    "share": "float32",  # One over the answer's length, even if the answer is left out of the loss.
}


class LoggedGroup(TypedDict):
    prompt: Any
    completions: list[str]
    rewards: list[float]


@dataclass(frozen=True)
class Groups:
    """A step's prompts with their sampled answers. Every array is [groups, answers]."""

    answered: list[AnsweredPrompt]
    notes: list[PromptNote]  # Each group has one.
    replies: list[Reply]  # These are the answers as text, one group after another.
    rewards: dict[str, np.ndarray]
    total: np.ndarray
    settings: Grpo

    @property
    def is_truncated(self) -> np.ndarray:
        return np.reshape([reply.is_cut for reply in self.replies], self.total.shape)

    @property
    def width(self) -> int:
        return max(len(each.prompt) - 1 + sum(len(answer.ids) + 1 for answer in each.answers) for each in self.answered)

    @property
    def is_trained(self) -> np.ndarray:
        return ~(self.is_truncated & self.settings.mask_truncated)

    def scores(self) -> dict[str, np.ndarray]:
        lengths = np.array([[len(answer.ids) for answer in group.answers] for group in self.answered])
        parts = {f"reward_{name}": values for name, values in self.rewards.items()}
        return {"reward": self.total, **parts, "completion_length": lengths}

    def first_group(self) -> LoggedGroup:
        texts = [reply.full_text for reply in self.replies[: self.settings.group_size]]
        return LoggedGroup(prompt=self.notes[0]["prompt"], completions=texts, rewards=self.total[0].tolist())

    def episodes(self) -> list[Episode]:
        return [
            Episode(
                messages=_conversation(self.notes[group], reply),
                reward=float(self.total[group, number]),
                rewards={name: float(values[group, number]) for name, values in self.rewards.items()},
                group=group,
                finish_reason=reply.finish_reason,
            )
            for (group, number), reply in zip(np.ndindex(self.total.shape), self.replies, strict=True)
        ]

    def share_without_signal(self) -> float:
        """Return the share of groups whose rewards are all equal, or whose answers are all left out of the loss."""
        has_signal = (np.ptp(self.total, axis=1) > 0) & self.is_trained.any(axis=1)
        return float((~has_signal).mean())

    def take(self, indices: np.ndarray, width: int) -> dict[str, np.ndarray]:
        """Lay the groups out as rows, like pairs: the prompt's last token leads each answer, to predict its first."""
        columns = {name: np.zeros((len(indices), width), kind) for name, kind in COLUMN_TYPES.items()}

        def put(row: int, start: int, size: int, **values: Any) -> None:
            for name, value in values.items():
                columns[name][row, start : start + size] = value

        advantage = advantages(self.total, self.settings)
        is_trained = self.is_trained
        for row in np.flatnonzero(indices >= 0).tolist():
            group = indices[row]
            *shared, last = self.answered[group].prompt
            at = len(shared)
            put(row, 0, at, ids=shared, positions=range(at), segments=1)
            for number, answer in enumerate(self.answered[group].answers):
                size = len(answer.ids)
                positions = len(shared) + np.arange(size + 1)
                put(row, at, size + 1, ids=[last, *answer.ids], positions=positions, segments=1, branches=number + 1)
                put(row, at + 1, size, share=1 / size)
                if is_trained[group, number]:
                    put(
                        row, at + 1, size, supervised=True, sampled=answer.log_probs, advantage=advantage[group, number]
                    )
                at += size + 1
        return columns


def _conversation(note: PromptNote, reply: Reply) -> list[Any]:
    """Return a prompt and its answer as messages. A prompt that is a string becomes a user's turn."""
    prompt = note["prompt"]
    asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    answer = {"role": "assistant", "content": reply.content}
    if reply.reasoning:
        answer["reasoning_content"] = reply.reasoning
    return [*asked, answer]


def advantages(rewards: np.ndarray, settings: Grpo) -> np.ndarray:
    baseline = rewards.mean(1, keepdims=True)
    if settings.baseline == "leave_one_out":
        baseline = (rewards.sum(1, keepdims=True) - rewards) / (rewards.shape[1] - 1)
    if settings.scale_rewards:
        return (rewards - baseline) / (rewards.std(1, ddof=1, keepdims=True) + 1e-4)
    return rewards - baseline
