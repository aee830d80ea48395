"""Episodes run side by side here: each samples, has its calls run, and goes on from its cache.

Every host runs the same engine on all the episodes. One host runs an episode's tools, and tells the others what came of
them between two visits. So the hosts take the same steps, and end together.
"""

import concurrent.futures
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NotRequired, TypedDict

import jax

from tpu_engine.data.chat.format import ChatFormat
from tpu_engine.data.chat.tool_results import result_ids
from tpu_engine.data.conversations.messages import Message
from tpu_engine.data.conversations.tools import FunctionJson
from tpu_engine.data.images.patches import as_prompt, images_of, patches_of
from tpu_engine.data.rows import PromptNote
from tpu_engine.errors import PodtuneError, UserCodeFailure
from tpu_engine.generation.decoding import MOST_STEPS
from tpu_engine.generation.engine import Engine
from tpu_engine.generation.episodes.prompts import first_prompt
from tpu_engine.generation.episodes.toolbox import Toolbox
from tpu_engine.generation.episodes.trajectory import Trajectory
from tpu_engine.generation.sequences import TokenSequence
from tpu_engine.generation.user_calls import start
from tpu_engine.hardware.agreement import from_all_hosts

STEPS_WITH_TOOLS = 8  # A call waits for the end of a visit, and so does its result. So visits are this short.
IDLE_SECONDS = 0.02  # With nothing to decode, a host waits so long for its tools before it asks the others.


class Task(NamedTuple):
    """A task is a row, and the sequences of its group of episodes, which begin with the row's prepared prompt."""

    note: PromptNote
    sequences: list[TokenSequence]


class Group(NamedTuple):
    place: int  # It is of this one of the tasks.
    episodes: list[Trajectory]


def is_own(place: int) -> bool:
    """Tell whether this host runs the user's code for the group at this place."""
    return place % jax.process_count() == jax.process_index()


class _News(TypedDict):
    """A host sends this when the user's code is done with an episode: with its start, or with a turn's calls."""

    number: int
    problem: NotRequired[str]
    ids: NotRequired[list[int]]  # These are of the prompt, or of the results.
    prompt: NotRequired[list[Message]]
    tools: NotRequired[list[FunctionJson]]
    results: NotRequired[list[str]]
    errors: NotRequired[int]


@dataclass(eq=False)
class _Running:
    number: int
    place: int
    sequence: TokenSequence
    trajectory: Trajectory
    tools: list[FunctionJson] | None = None
    is_done: bool = False


class EpisodeRunner:
    """A runner plays one set of tasks. The engine must have a row for each episode."""

    def __init__(self, engine: Engine, chat: ChatFormat, toolbox: Toolbox | None, tasks: list[Task]) -> None:
        self.engine = engine
        self.chat = chat
        self.toolbox = toolbox
        self.budget = tasks[0].sequences[0].sampling.max_new_tokens  # It covers all turns, and the results.
        self.episodes: list[_Running] = []
        self.groups: dict[int, list[_Running]] = {place: [] for place in range(len(tasks))}
        for place, task in enumerate(tasks):
            for sequence in task.sequences:
                trajectory = Trajectory(
                    task.note, task.note["prompt"], as_prompt(list(sequence.tokens), sequence.images)
                )
                self.episodes.append(_Running(len(self.episodes), place, sequence, trajectory))
                self.groups[place].append(self.episodes[-1])
        self.awaited = 0  # So many episodes wait for the user's code, on all hosts together.
        self.own_work: dict[concurrent.futures.Future[Any], _Running] = {}

    def groups_as_they_end(self) -> Iterator[Group]:
        by_sequence = {episode.sequence: episode for episode in self.episodes}
        for episode in self.episodes:
            self._begin(episode)
        while self.groups:
            if self.awaited:
                self._hear_news()
            if self.engine.has_work:
                for sequence in self.engine.visit(STEPS_WITH_TOOLS if self.toolbox else MOST_STEPS):
                    self._end_turn(by_sequence[sequence])
            for place in [place for place, group in self.groups.items() if all(each.is_done for each in group)]:
                yield Group(place, [each.trajectory for each in self.groups.pop(place)])

    def _begin(self, episode: _Running) -> None:
        if self.toolbox is None:
            self.engine.add(episode.sequence)
            return
        self.awaited += 1
        if is_own(episode.place):
            self.own_work[start(self.toolbox.open(episode.trajectory.note))] = episode

    def _end_turn(self, episode: _Running) -> None:
        trajectory = episode.trajectory
        answer = episode.sequence.answer
        before = trajectory.prompt_ids + trajectory.ids
        reply = self.chat.read(before, answer.ids, episode.tools, raw=False if self.toolbox else None)
        trajectory.add_turn(answer, reply)
        if not (self.toolbox and reply.calls) or len(trajectory.replies) == self.toolbox.agent.max_turns:
            self._finish(episode)
            return
        self.awaited += 1
        if is_own(episode.place):
            self.own_work[start(trajectory.session.run(reply.calls))] = episode

    def _finish(self, episode: _Running) -> None:
        self.engine.remove(episode.sequence)
        episode.is_done = True

    def _hear_news(self) -> None:
        seconds = 0 if self.engine.has_work else IDLE_SECONDS
        done, _ = concurrent.futures.wait(self.own_work, seconds, concurrent.futures.FIRST_COMPLETED)
        own = [self._news_of(self.own_work.pop(future), future) for future in done]
        heard: list[_News] = [news for sent in from_all_hosts(own) for news in sent]
        for news in sorted(heard, key=lambda news: news["number"]):
            self.awaited -= 1
            if "problem" in news:
                raise UserCodeFailure(news["problem"])
            if "prompt" in news:
                self._take_prompt(self.episodes[news["number"]], news)
            else:
                self._take_results(self.episodes[news["number"]], news)

    def _news_of(self, episode: _Running, work: concurrent.futures.Future[Any]) -> _News:
        trajectory = episode.trajectory
        try:
            if trajectory.session is None:
                trajectory.session, prompt = work.result()
                tools = trajectory.session.schemas
                ids = first_prompt(self.chat, prompt, tools, trajectory.prompt_ids)
                return _News(number=episode.number, ids=ids, prompt=prompt, tools=tools)
            results = [result.text for result in work.result()]
            ids = result_ids(self.chat, trajectory.replies[-1].calls, results, trajectory.ids[-1])
            errors = sum(result.is_error for result in work.result())
            return _News(number=episode.number, ids=ids, results=results, errors=errors)
        except PodtuneError as error:
            return _News(number=episode.number, problem=str(error))

    def _take_prompt(self, episode: _Running, news: _News) -> None:
        episode.tools = news["tools"]
        episode.trajectory.prompt = news["prompt"]
        episode.trajectory.prompt_ids = self.chat.with_images(news["ids"], patches_of(episode.trajectory.prompt_ids))
        episode.sequence.images = images_of(episode.trajectory.prompt_ids)
        episode.sequence.tokens = list(news["ids"])
        episode.sequence.pauses = True
        self.engine.add(episode.sequence)

    def _take_results(self, episode: _Running, news: _News) -> None:
        """Go on with the results or, if they would leave no room for an answer, end without them."""
        trajectory = episode.trajectory
        trajectory.calls += len(news["results"])
        trajectory.errors += news["errors"]
        budget = min(self.budget, self.engine.most_tokens - 1 - len(trajectory.prompt_ids))
        room = budget - len(trajectory.ids) - len(news["ids"])
        if room < 1:
            self._finish(episode)
            return
        trajectory.add_results(news["results"], news["ids"])
        self.engine.resume(episode.sequence, news["ids"], replace(episode.sequence.sampling, max_new_tokens=room))
