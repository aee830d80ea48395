"""A reward function is called here on whole groups of episodes, and is tried again if it fails. Nothing loads JAX."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

from tpu_engine.data.chat.format import as_turns
from tpu_engine.errors import PodtuneError
from tpu_engine.generation.episodes.trajectory import Trajectory
from tpu_engine.generation.graders.functions import Grader
from tpu_engine.generation.user_calls import is_async, retried, retried_async, start, time_limit, within
from tpu_engine.storage.user_modules import blaming_user_code

Values = list[float]
"""Each episode has a value. It is NaN where the function gave None."""


@dataclass
class StepFacts:
    """TRL tells a reward where training stands, and lets it log. This holds both."""

    done: int = 0
    steps: int = 0
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    extras: dict[Trajectory, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))

    def arguments(self, episodes: list[Trajectory]) -> dict[str, Any]:
        def log_metric(name: str, value: float) -> None:
            self.metrics[str(name)].append(float(value))

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for episode, value in zip(episodes, values, strict=True):
                self.extras[episode][str(column)] = str(value)

        state = SimpleNamespace(global_step=self.done, max_steps=self.steps)
        return {"trainer_state": state, "log_metric": log_metric, "log_extra": log_extra}


class RewardFunction(Protocol):
    is_async: bool

    def begin(self, episodes: list[Trajectory], facts: StepFacts) -> Future[Values]:
        """Grade the episodes. Unless the function is async, that is done when this returns."""


class GraderReward:
    """This reward is a built-in grader or a function of the user's."""

    def __init__(self, grader: Grader, takes_messages: bool, timeout: float) -> None:
        self.grader = grader
        self.takes_messages = takes_messages
        self.timeout = timeout
        self.is_async = is_async(grader.function)

    def begin(self, episodes: list[Trajectory], facts: StepFacts) -> Future[Values]:
        if self.is_async:
            return start(retried_async(partial(self.try_async, episodes, facts)))
        done: Future[Values] = Future()
        try:
            done.set_result(retried(partial(self.try_plain, episodes, facts)))
        except PodtuneError as error:
            done.set_exception(error)
        return done

    def try_plain(self, episodes: list[Trajectory], facts: StepFacts) -> Values:
        arguments = self._arguments(episodes, facts)
        with blaming_user_code(self.grader.name), time_limit(self.timeout):
            values = list(self.grader.function(**arguments))
        return _checked(self.grader.name, values, episodes)

    async def try_async(self, episodes: list[Trajectory], facts: StepFacts) -> Values:
        arguments = self._arguments(episodes, facts)
        with blaming_user_code(self.grader.name):
            values = list(await within(self.timeout, self.grader.function(**arguments)))
        return _checked(self.grader.name, values, episodes)

    def _arguments(self, episodes: list[Trajectory], facts: StepFacts) -> dict[str, Any]:
        more = facts.arguments(episodes) | {"completion_ids": [list(each.ids) for each in episodes]}
        environments = [each.session and each.session.environment for each in episodes]
        if any(each is not None for each in environments):
            more["environments"] = environments
        if any("images" in each.note for each in episodes):
            more["images"] = [each.pictures for each in episodes]
        if self.takes_messages:
            more["prompts"] = [as_turns(each.prompt) for each in episodes]
            more["completions"] = [deepcopy(each.messages) for each in episodes]
        elif "environments" in more:
            more["prompts"] = [each.prompt for each in episodes]
        return self.grader.arguments([each.note for each in episodes], [each.replies[-1] for each in episodes], more)


class EnvironmentReward:
    """This reward is each environment's own `get_reward`. One that has none gives None."""

    is_async = True

    def __init__(self, name: str, timeout: float) -> None:
        self.name = name
        self.timeout = timeout

    def begin(self, episodes: list[Trajectory], facts: StepFacts) -> Future[Values]:
        return start(self._of_all(episodes))

    async def _of_all(self, episodes: list[Trajectory]) -> Values:
        return await asyncio.gather(*(retried_async(partial(self.try_one, each)) for each in episodes))

    async def try_one(self, episode: Trajectory) -> float:
        get_reward = getattr(episode.session.environment, "get_reward", None)
        with blaming_user_code(self.name):
            value = await episode.session.call(get_reward, {}, self.timeout) if get_reward else None
        return _checked(self.name, [value], [episode])[0]


def _checked(name: str, values: list[Any], episodes: list[Trajectory]) -> Values:
    if len(values) != len(episodes):
        raise PodtuneError(f"{name} gave {len(values)} numbers for {len(episodes)} completions")
    with blaming_user_code(name):
        numbers = [math.nan if value is None else float(value) for value in values]
    for value, number, episode in zip(values, numbers, episodes, strict=True):
        if value is not None and not math.isfinite(number):
            raise PodtuneError(f"{name} gave {number} for {episode.replies[-1].full_text[:200]!r}")
    return numbers
