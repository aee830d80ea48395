"""The samples of each prompt become rows here: those that pass the graders or, for pairs, the best and the worst."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple, NotRequired, TypedDict

from tpu_engine.data.chat.format import Prompt
from tpu_engine.data.chat.reply_reader import Reply
from tpu_engine.data.conversations.tools import FunctionJson
from tpu_engine.data.encoding.example_types import ExampleType
from tpu_engine.data.images.marks import with_tags
from tpu_engine.data.layouts.sample import Sample
from tpu_engine.data.record import Row
from tpu_engine.data.rows import PromptNote
from tpu_engine.data.sources.made import HELD_OUT_FILE, ORIGIN, TRAIN_FILE
from tpu_engine.storage import store
from tpu_engine.storage.json_lines import writing_lines

Grades = dict[str, float | None]
"""These are an answer's grades by each grader's name. A grader that gave none has None."""


class Question(TypedDict):
    """A question is a row of a generating source, without its answer."""

    prompt: Prompt  # The model that trains gets this.
    tools: list[FunctionJson] | None
    note: PromptNote
    file: str
    line: int
    is_held_out: bool
    images: NotRequired[list[str]]  # These `data:` URLs hold the files of the images for which the prompt has marks.


class Graded(NamedTuple):
    reply: Reply
    grades: Grades

    @property
    def fault(self) -> str | None:
        """Name the first grader that does not pass it."""
        for name, grade in self.grades.items():
            if grade is None or grade <= 0:
                return f"{'ungraded by' if grade is None else 'failed'} {name}"
        return None

    @property
    def rank(self) -> tuple[bool, float]:
        return self.fault is None, sum(grade or 0 for grade in self.grades.values())


class AnswerCounts(NamedTuple):
    """These count the answers to the training prompts."""

    rows: int
    kept: int
    dropped: Counter[str]


def flaws_of(replies: list[Reply]) -> list[str | None]:
    """Say for each reply to one prompt why it is not worth grading, or give None."""
    seen = set()
    flaws: list[str | None] = []
    for reply in replies:
        said = repr([reply.content.strip(), reply.reasoning.strip(), reply.calls])
        if reply.is_cut:
            flaws.append("cut_off")
        elif not (reply.content.strip() or reply.calls):
            flaws.append("empty")
        else:
            flaws.append("copy" if said in seen else None)
            seen.add(said)
    return flaws


def write_rows(
    folder: str,
    answered: Iterable[tuple[Question, list[Reply], list[Grades]]],
    own_held_out: Iterable[Row],
    example_type: ExampleType,
) -> AnswerCounts:
    """Write the folder's two files. Each question comes with its replies, and the grades of those without a flaw."""
    rows = 0
    kept = 0
    dropped = Counter[str]()
    with (
        writing_lines(store.join(folder, TRAIN_FILE)) as write_train,
        writing_lines(store.join(folder, HELD_OUT_FILE)) as write_held_out,
    ):
        for row in own_held_out:
            write_held_out(row)
        for question, replies, grades in answered:
            flaws = flaws_of(replies)
            sound = [reply for reply, flaw in zip(replies, flaws, strict=True) if not flaw]
            graded = [Graded(*pair) for pair in zip(sound, grades, strict=True)]
            chosen = _choose(graded, example_type, question["is_held_out"])
            for answers in chosen:
                sample = with_replies(question["prompt"], question["tools"], [each.reply for each in answers])
                row = as_row(question, sample, example_type, [each.grades for each in answers])
                (write_held_out if question["is_held_out"] else write_train)(row)
            if not question["is_held_out"]:
                used = [each for answers in chosen for each in answers]
                rows += len(chosen)
                kept += len(used)
                dropped.update(filter(None, flaws))
                dropped.update(each.fault or "not_in_a_pair" for each in graded if each not in used)
    return AnswerCounts(rows, kept, dropped)


def _choose(graded: list[Graded], example_type: ExampleType, is_held_out: bool) -> list[list[Graded]]:
    """Return the answers of each row that a prompt makes. A held-out one is scored even if no answer passes."""
    if not graded:
        return []
    best = max(graded, key=lambda each: each.rank)
    if not example_type.learns_from_pairs:
        return [[best]] if is_held_out else [[each] for each in graded if not each.fault]
    # A missing grade is no proof that an answer is bad.
    worst = min((each for each in graded if None not in each.grades.values()), key=lambda x: x.rank, default=best)
    return [[best, worst]] if not best.fault and worst.rank < best.rank else []


def with_replies(prompt: Prompt, tools: list[FunctionJson] | None, replies: list[Reply]) -> Sample:
    if isinstance(prompt, str):
        return Sample(prompt, [reply.content for reply in replies])
    return Sample(prompt, [[reply.as_message()] for reply in replies], tools)


def as_row(question: Question, sample: Sample, example_type: ExampleType, grades: Iterable[Grades] = ()) -> Row:
    """Write a sample in a layout that any recipe can read."""
    if "images" in question:
        answers = [answer if isinstance(answer, str) else with_tags(answer) for answer in sample.answers]
        sample = replace(sample, prompt=with_tags(sample.prompt), answers=answers)
    if len(sample.answers) == 2:
        row: Row = {"prompt": sample.prompt, "chosen": sample.answers[0], "rejected": sample.answers[1]}
    elif sample.prompt:
        row = {"prompt": sample.prompt, "completion": sample.answers[0]}
    else:
        row = {"messages": sample.answers[0]}
    if sample.tools:
        row["tools"] = sample.tools
    if "images" in question:
        row["images"] = question["images"]
    if example_type.is_judged and len(sample.answers) == 1:
        row["label"] = sample.is_desirable
    origin: Row = {"file": question["file"], "line": question["line"], "reference": question["note"]["answer"]}
    if given := [each for each in grades if each]:
        origin["grades"] = given
    if question["is_held_out"]:
        origin |= {"prompt": question["note"]["prompt"], "columns": question["note"]["columns"]}
    return row | {ORIGIN: origin}
