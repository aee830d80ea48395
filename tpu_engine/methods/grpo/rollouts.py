"""A step's groups of episodes with their rewards, and their layout as rows."""

import math
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple, TypedDict

import numpy as np

from tpu_engine.data.images.patches import PlacedImage, images_of
from tpu_engine.data.layouts.generated_answers import scored_answer
from tpu_engine.generation.episodes.trajectory import Trajectory
from tpu_engine.methods.grpo.settings import Grpo
from tpu_engine.methods.sampling_source import agent_figures
from tpu_engine.storage.answers import ScoredAnswer
from tpu_engine.storage.rollouts import Episode

COLUMN_TYPES = {
    "ids": "int32",
    "positions": "int32",
    "segments": "int32",
    "branches": "int32",
    "supervised": "bool",
    "advantage": "float32",
    "sampled": "float32",  # The sampler's log-probability.
    "share": "float32",  # One over the number of the episode's sampled tokens, even if it is left out of the loss.
}


class LoggedGroup(TypedDict):
    prompt: Any
    completions: list[str]
    rewards: list[float | None]


class RewardedGroup(NamedTuple):
    """Each array has an entry for each episode, which is NaN where it got no reward."""

    episodes: list[Trajectory]
    rewards: dict[str, np.ndarray]
    total: np.ndarray
    extras: list[dict[str, str]]  # The reward functions logged these.

    def is_trained(self, settings: Grpo) -> np.ndarray:
        return np.array([not (each.is_cut and settings.mask_truncated) for each in self.episodes])

    def has_signal(self, settings: Grpo) -> bool:
        """Tell whether an episode that is trained on has an advantage."""
        return bool((advantages(self.total, settings) * self.is_trained(settings)).any())

    @property
    def shared_tokens(self) -> int:
        """Count the tokens that all prompts start with. Each keeps its last, to predict its answer's first."""
        places = zip(*(each.prompt_ids[:-1] for each in self.episodes), strict=False)
        return len(list(takewhile(lambda ids: len(set(ids)) == 1, places)))

    @property
    def width(self) -> int:
        shared = self.shared_tokens
        return shared + sum(len(each.prompt_ids) - shared + len(each.ids) for each in self.episodes)


@dataclass(frozen=True)
class Groups:
    groups: list[RewardedGroup]
    settings: Grpo

    def scores(self) -> dict[str, np.ndarray]:
        """Return each score as [groups, episodes]."""
        episodes = [group.episodes for group in self.groups]
        scores = {"reward": np.array([group.total for group in self.groups])}
        for name in self.groups[0].rewards:
            scores[f"reward_{name}"] = np.array([group.rewards[name] for group in self.groups])
        scores["completion_length"] = np.array([[len(each.sampled_at) for each in group] for group in episodes])
        return scores | (agent_figures(episodes) if self.settings.agent_code else {})

    def figures(self) -> dict[str, float]:
        """Return the means that a step logs. A reward that no episode got has none."""
        scores = self.scores()
        found = {name: float(np.nanmean(values)) for name, values in scores.items() if not np.isnan(values).all()}
        found["truncated"] = float(np.mean([each.is_cut for group in self.groups for each in group.episodes]))
        found["no_signal"] = float(np.mean([not group.has_signal(self.settings) for group in self.groups]))
        if (unscored := np.isnan(scores["reward"])).any():
            found["unscored"] = float(unscored.mean())
        return found

    def first_group(self) -> LoggedGroup:
        episodes, _, total, _ = self.groups[0]
        texts = [each.replies[-1].full_text for each in episodes]
        return LoggedGroup(prompt=episodes[0].prompt, completions=texts, rewards=[_or_none(x) for x in total])

    def episodes(self) -> list[Episode]:
        found = []
        for place, group in enumerate(self.groups):
            for number, each in enumerate(group.episodes):
                episode = Episode(
                    messages=each.conversation,
                    reward=_or_none(group.total[number]),
                    rewards={name: _or_none(values[number]) for name, values in group.rewards.items()},
                    group=place,
                    finish_reason=each.replies[-1].finish_reason,
                )
                if group.extras[number]:
                    episode["extras"] = group.extras[number]
                found.append(episode)
        return found

    def scored_answers(self, set_names: list[str]) -> list[ScoredAnswer]:
        """Return the episodes of held-out prompts as a run saves them, given the set of each group."""
        found = []
        for group, set_name in zip(self.groups, set_names, strict=True):
            for number, each in enumerate(group.episodes):
                scores = {"reward": _or_none(group.total[number])}
                scores |= {f"reward_{name}": _or_none(values[number]) for name, values in group.rewards.items()}
                answer = scored_answer({**each.note, "prompt": each.prompt}, each.replies[-1], scores, set_name, number)
                found.append(answer | {"messages": each.messages} if len(each.messages) > 1 else answer)
        return found

    def take(self, indices: np.ndarray, width: int) -> dict[str, np.ndarray]:
        """Lay each group out as a row: the start that its prompts share, and then a branch for each episode."""
        columns = {name: np.zeros((len(indices), width), kind) for name, kind in COLUMN_TYPES.items()}
        if count := self.settings.candidates:
            columns["candidates"] = np.full((len(indices), width, count), -1, np.int32)
        for row in np.flatnonzero(indices >= 0).tolist():
            self._fill({name: column[row] for name, column in columns.items()}, self.groups[indices[row]])
        return columns

    def images(self, index: int) -> list[PlacedImage]:
        """Place a group's images in its row. Those after the shared start are in each branch."""
        group = self.groups[index]
        shared = group.shared_tokens
        placed = []
        offset = 0
        for episode in group.episodes:
            for image, indices in images_of(episode.prompt_ids):
                placed.append(PlacedImage(image, np.where(indices < shared, indices, indices + offset)))
            offset += len(episode.prompt_ids) - shared + len(episode.ids)
        return placed

    def _fill(self, row: dict[str, np.ndarray], group: RewardedGroup) -> None:
        def put(places: np.ndarray, **values: Any) -> None:
            for name, value in values.items():
                row[name][places] = value

        advantage = advantages(group.total, self.settings)
        is_trained = group.is_trained(self.settings)
        shared = group.shared_tokens
        put(np.arange(shared), ids=group.episodes[0].prompt_ids[:shared], positions=range(shared), segments=1)
        at = shared
        for number, episode in enumerate(group.episodes):
            ids = episode.prompt_ids[shared:] + episode.ids
            offsets = np.arange(len(ids))
            put(at + offsets, ids=ids, positions=shared + offsets, segments=1, branches=number + 1)
            sampled = at + len(episode.prompt_ids) - shared + np.array(episode.sampled_at)
            put(sampled, share=1 / len(sampled))
            if is_trained[number]:
                put(sampled, supervised=True, sampled=episode.log_probs, advantage=advantage[number])
            if episode.candidates:
                put(sampled, candidates=episode.candidates)
            at += len(ids)


def _or_none(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def advantages(rewards: np.ndarray, settings: Grpo) -> np.ndarray:
    """Compare a group's rewards with their baseline. An episode without one has no part in that, and gets 0."""
    is_scored = ~np.isnan(rewards)
    scored = rewards[is_scored]
    found = np.zeros(len(rewards))
    if len(set(scored.tolist())) < 2:  # Their mean might be rounded, and the scale would blow that up.
        return found
    baseline = scored.mean()
    if settings.baseline == "leave_one_out":
        baseline = (scored.sum() - scored) / (len(scored) - 1)
    found[is_scored] = (scored - baseline) / (scored.std(ddof=1) + 1e-4 if settings.scale_rewards else 1)
    return found
