"""A source's `keep` grades its samples here, a part at a time. Nothing here loads JAX."""

import functools
import itertools
import math
from collections.abc import Iterator

from tpu_engine.data.chat.reply_reader import Reply
from tpu_engine.data.images.decode import SENT_SIDE, Picture, decode
from tpu_engine.data.images.references import load_embedded
from tpu_engine.generation.episodes.trajectory import Trajectory
from tpu_engine.generation.graders.functions import Grader
from tpu_engine.generation.graders.loading import load_graders
from tpu_engine.generation.graders.rewards import GraderReward, StepFacts
from tpu_engine.generation.sequences import Completion
from tpu_engine.generation.synthetic.rows import Grades, Question, flaws_of
from tpu_engine.generation.synthetic.samples import parts_of, read_part
from tpu_engine.protocol.progress import Progress
from tpu_engine.protocol.stages.generate import GradeJob
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.user_code import short_name
from tpu_engine.storage import store
from tpu_engine.storage.json_lines import read_lines, write_lines

PROMPTS_AT_ONCE = 32
TIMEOUT = 1800  # A call of a grader is given up after so many seconds, and tried again.


class Filters:
    """The graders of a source are called as GRPO calls its rewards, with whole groups."""

    def __init__(self, names: list[str], recipe: Recipe) -> None:
        short = [short_name(name) for name in names]
        self.rewards = {}
        for place, (name, function) in enumerate(load_graders(names, recipe).items()):
            label = f"{short[place]}_{place + 1}" if short[place] in short[:place] else short[place]
            self.rewards[label] = GraderReward(Grader(name, function), takes_messages=False, timeout=TIMEOUT)

    def grade(self, groups: list[tuple[Question, list[Reply]]]) -> list[list[Grades]]:
        """Return for each prompt the grades of its replies."""
        episodes = [_as_episode(question, reply) for question, replies in groups for reply in replies]
        if not episodes:
            return [[] for _ in groups]
        values = {name: reward.begin(episodes, StepFacts()).result() for name, reward in self.rewards.items()}
        by_answer = (
            {name: None if math.isnan(found[place]) else found[place] for name, found in values.items()}
            for place in range(len(episodes))
        )
        return [list(itertools.islice(by_answer, len(replies))) for _, replies in groups]


def grade_share(job: GradeJob, process: int, processes: int) -> None:
    """Grade this process's share of the parts, unless their grades are there already."""
    filters = Filters(job.graders, job.recipe)
    parts = parts_of(job.samples)
    done = store.files(job.folder)
    own = {part for part in parts[process::processes] if part.name not in done}
    progress = Progress("grading answers", sum(part.end - part.first for part in own))
    questions: Iterator[Question] = read_lines(str(store.local_file(job.questions)))
    for part in parts:
        asked = list(itertools.islice(questions, part.end - part.first))
        if part not in own:
            continue
        groups = list(zip(asked, map(_without_flaws, read_part(job.samples, part)), strict=True))
        grades = []
        for start in range(0, len(groups), PROMPTS_AT_ONCE):
            some = groups[start : start + PROMPTS_AT_ONCE]
            grades += filters.grade(some)
            progress.advance(len(some))
        write_lines(store.join(job.folder, part.name), grades)


def read_grades(job: GradeJob) -> Iterator[list[Grades]]:
    """Yield for each prompt the grades of those replies that have no flaw."""
    for part in parts_of(job.samples):
        if job.graders:
            yield from read_lines(store.join(job.folder, part.name))
        else:
            for replies in read_part(job.samples, part):
                yield [{} for _ in _without_flaws(replies)]


def _without_flaws(replies: list[Reply]) -> list[Reply]:
    return [reply for reply, flaw in zip(replies, flaws_of(replies), strict=True) if not flaw]


@functools.lru_cache(16)
def _picture(url: str) -> Picture:
    """Decode an image once for all the answers to its prompt, at a size that a batch of them can be held in."""
    picture = decode(load_embedded(url))
    picture.thumbnail((SENT_SIDE, SENT_SIDE))
    return picture


def _as_episode(question: Question, reply: Reply) -> Trajectory:
    episode = Trajectory(question["note"], question["note"]["prompt"], [])
    episode.given_pictures = [_picture(url) for url in question.get("images", [])]
    episode.add_turn(Completion([], []), reply)
    return episode
