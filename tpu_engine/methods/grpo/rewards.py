"""GRPO's rewards are gathered here: those of functions from the hosts, and those of reward models on the devices."""

import time
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypedDict

import numpy as np

from tpu_engine.data.chat.format import ChatFormat
from tpu_engine.data.images.columns import ImageShape, image_columns
from tpu_engine.data.images.marks import with_marks
from tpu_engine.data.images.patches import images_of, patches_of
from tpu_engine.errors import PodtuneError, UserCodeFailure
from tpu_engine.generation.episodes.runner import Group, is_own
from tpu_engine.generation.episodes.trajectory import Trajectory
from tpu_engine.generation.graders.rewards import StepFacts, Values
from tpu_engine.hardware.agreement import from_all_hosts
from tpu_engine.hardware.sharding import round_up, shards
from tpu_engine.methods.batches import coarse_width
from tpu_engine.methods.forward import images_in
from tpu_engine.methods.grpo.reward_functions import reward_functions
from tpu_engine.methods.grpo.rollouts import RewardedGroup
from tpu_engine.methods.other_models import last_scores, load_other
from tpu_engine.protocol.job import RunJob
from tpu_engine.weights.sharded_model import ShardedModel, images_for, tokenizer_of


class Graded(NamedTuple):
    groups: list[RewardedGroup]  # They are in the order of their tasks.
    metrics: dict[str, float]  # These are the means of what the functions logged.
    seconds: float  # This leaves out the wait for the episodes.


class _Call(NamedTuple):
    name: str
    groups: list[Group]
    values: Future[Values]


class _HostGrades(TypedDict):
    """A host tells the others this of its own groups. A group's key is its place."""

    problem: str | None
    rewards: dict[str, dict[str, Values]]
    extras: dict[str, list[dict[str, str]]]
    metrics: dict[str, list[float]]


class Rewards:
    def __init__(
        self, job: RunJob, model: ShardedModel, loaded: dict[str, Any], image_shape: ImageShape | None
    ) -> None:
        named = job.recipe.grpo.named_rewards
        self.weights = {each.name: each.weight for each in named}
        self.functions = reward_functions(job.recipe.grpo, loaded)
        self.models = {
            name: RewardModel(job, model, source.model, image_shape)
            for name, _, source in named
            if source and source.model
        }

    def grade(self, parts: Iterable[list[Group]], facts: StepFacts) -> Graded:
        """Give each part to the functions as it comes. The reward models wait for the devices, until the last one.

        Each group goes to one host. So a slow function is spread out, and a random one cannot make hosts disagree.
        """
        groups: list[Group] = []
        calls: list[_Call] = []
        seconds = 0.0
        for part in parts:
            began = time.perf_counter()
            groups += part
            own = [group for group in part if is_own(group.place)]
            for name in sorted(self.functions, key=lambda name: not self.functions[name].is_async):
                has_failed = any(call.values.done() and call.values.exception() for call in calls)
                if own and not has_failed:
                    calls.append(_Call(name, own, self.functions[name].begin(_episodes_of(own), facts)))
            seconds += time.perf_counter() - began

        began = time.perf_counter()
        groups.sort(key=lambda group: group.place)
        by_host: list[_HostGrades] = from_all_hosts(_own_grades(groups, calls, facts))
        if problem := next(filter(None, (grades["problem"] for grades in by_host)), None):
            raise UserCodeFailure(f"reward {problem}")
        scores = {name: model(_episodes_of(groups)).reshape(len(groups), -1) for name, model in self.models.items()}
        rewarded = []
        for place, episodes in groups:
            grades = by_host[place % len(by_host)]
            found = grades["rewards"][str(place)] | {name: values[place].tolist() for name, values in scores.items()}
            rewards = {name: np.array(found[name], np.float32) for name in self.weights}
            rewarded.append(RewardedGroup(episodes, rewards, self._total(rewards), grades["extras"][str(place)]))
        return Graded(rewarded, _mean_metrics(by_host), seconds + time.perf_counter() - began)

    def _total(self, rewards: dict[str, np.ndarray]) -> np.ndarray:
        """Add up the weighted rewards that were given. An episode that got none has NaN."""
        weighted = np.array([self.weights[name] * values.astype(float) for name, values in rewards.items()])
        return np.where(np.isnan(weighted).all(0), np.nan, np.nansum(weighted, 0))


def _episodes_of(groups: list[Group]) -> list[Trajectory]:
    return [episode for group in groups for episode in group.episodes]


def _own_grades(groups: list[Group], calls: list[_Call], facts: StepFacts) -> _HostGrades:
    """Wait for this host's calls. A failure is not raised, since the other hosts must still hear of it."""
    own = [group for group in groups if is_own(group.place)]
    rewards: dict[str, dict[str, Values]] = {str(group.place): {} for group in own}
    problem = None
    try:
        for name, graded, values in calls:
            for group, row in zip(graded, np.reshape(values.result(), (len(graded), -1)).tolist(), strict=True):
                rewards[str(group.place)][name] = row
    except PodtuneError as error:
        problem = str(error)
    extras = {str(group.place): [facts.extras[episode] for episode in group.episodes] for group in own}
    return _HostGrades(problem=problem, rewards=rewards, extras=extras, metrics=facts.metrics)


def _mean_metrics(by_host: list[_HostGrades]) -> dict[str, float]:
    names = sorted({name for grades in by_host for name in grades["metrics"]})
    means = {name: np.mean([x for grades in by_host for x in grades["metrics"].get(name, [])]) for name in names}
    return {name: float(mean) for name, mean in means.items() if np.isfinite(mean)}


class RewardModel:
    """This scores episodes with a sequence classifier. It has its own tokenizer, so it may be of any family."""

    def __init__(self, job: RunJob, policy: ShardedModel, source: str, image_shape: ImageShape | None) -> None:
        self.source = source
        self.model, self.weights = load_other(policy.for_residents(), job.others[source])
        data = job.recipe.data.model_copy(update={"chat_template": None})
        self.chat = ChatFormat(tokenizer_of(job.others[source], data), data, images_for(job.others[source], data))
        self.image_shape = image_shape

    def __call__(self, episodes: list[Trajectory]) -> np.ndarray:
        """Score each prompt with the last turn's answer. Few reward models know calls, so they see none."""
        setup = self.model.setup
        rows = list(map(self._ids, episodes))
        width = coarse_width(max(map(len, rows)), setup)
        count = round_up(len(rows), shards(setup.mesh, "batch"))
        ids = np.zeros((count, width), np.int32)
        lengths = np.zeros(count, np.int32)
        for i, row in enumerate(rows):
            ids[i, : len(row)] = row
            lengths[i] = len(row)
        images = None
        if self.image_shape:
            placed = [*map(images_of, rows), *[()] * (count - len(rows))]
            images = images_in(image_columns(placed, width, self.image_shape))
        scores = np.asarray(last_scores(setup, self.weights, ids, lengths, images))[: len(rows)]
        if not np.isfinite(scores).all():
            raise PodtuneError(f"the reward model {self.source} gave a score that is not finite")
        return scores

    def _ids(self, episode: Trajectory) -> list[int]:
        images = patches_of(episode.prompt_ids)
        prompt = with_marks(episode.prompt, [image.name for image in images])
        return self.chat.answered_ids(prompt, episode.replies[-1].completion, images)
