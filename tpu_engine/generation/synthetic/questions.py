"""A generating source is read here into the prompts to answer, the rows that are held out, and a draft of the result.

Prompts are held out before they are answered, each with all its answers. So the same ones are held out whichever
model answers, and no grader decides what the model is scored on.
"""

import itertools
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from tpu_engine.data.audit.records import DroppedRow
from tpu_engine.data.chat.prompting import Prompter
from tpu_engine.data.chat.reply_reader import Reply
from tpu_engine.data.columns import check_where
from tpu_engine.data.conversations.training_keys import VERDICTS
from tpu_engine.data.encoding.example_types import PROMPT, ExampleType
from tpu_engine.data.images.decode import decode
from tpu_engine.data.images.marks import names_in, with_marks
from tpu_engine.data.images.references import ImageFiles
from tpu_engine.data.layouts.sample import Sample
from tpu_engine.data.layouts.to_sample import RowParser
from tpu_engine.data.layouts.with_images import read_with_images
from tpu_engine.data.packed import holdout
from tpu_engine.data.record import MAX_ROW_CHARS, BadRow, Row
from tpu_engine.data.sources.locate import LocatedSource, SourceReader
from tpu_engine.data.sources.made import HELD_OUT_FILE, TRAIN_FILE
from tpu_engine.data.sources.tally import SourceTally
from tpu_engine.errors import BadInput
from tpu_engine.generation.synthetic import rows
from tpu_engine.generation.synthetic.rows import Question
from tpu_engine.generation.synthetic.samples import NumberedPrompt, with_images, write_prompts
from tpu_engine.protocol.progress import Progress
from tpu_engine.protocol.stages.generate import FORMAT, PromptFile
from tpu_engine.recipe import Recipe
from tpu_engine.storage import store
from tpu_engine.storage.json_lines import plain_json, read_lines, write_lines, writing_lines

PROMPTS_FILE = "prompts.jsonl"
QUESTIONS_FILE = "questions.jsonl"
DRAFT = "draft"
DRAFT_ROWS = 64
MOST_IMAGE_BYTES = MAX_ROW_CHARS // 8 * 5  # As base64 they leave a sixth of a row for its text.
DRAFT_REPLIES = [Reply("This answer is still to be generated."), Reply("So is this one.")]


class Questions(BaseModel):
    """The folder of a source's questions is sealed with this."""

    prompts: PromptFile
    rows_read: int
    held_out: int
    held_out_to_answer: int  # So many of those have no answer of their own that the method could be scored on.
    dropped: dict[str, int]
    dropped_rows: list[DroppedRow]


class _SourceRow(NamedTuple):
    file: str
    line: int
    cells: Row
    asked: Sample
    files: ImageFiles


@dataclass(frozen=True)
class QuestionReader:
    """This reads a source for the model that trains, and for the one that answers."""

    recipe: Recipe
    source: LocatedSource
    evaluation: list[LocatedSource]
    example_type: ExampleType
    uses_chat: bool  # This is true if the model that trains takes a string for a user's turn.
    answerer: Prompter | None  # An endpoint has none.
    max_new_tokens: int

    def write(self, folder: str) -> Questions:
        tally = SourceTally(self.source)
        keys = self._keys(self.source, tally)
        is_copy = holdout.repeats(keys)
        is_scored = np.isin(keys, np.concatenate([keys[:0], *map(self._keys_if_any, self.evaluation)]))
        is_held_out = np.zeros(len(keys), bool)
        if self.recipe.data.eval is None and len(keys):
            is_held_out[~is_copy] = holdout.hold_out(keys[~is_copy], self.recipe.data.holdout, self.recipe.seed)
        left_out = {"duplicate": int(is_copy.sum()), "in_eval": int((is_scored & ~is_copy).sum())}

        is_wanted = ~(is_copy | is_scored)
        wanted = itertools.compress(zip(self._rows(self.source), is_held_out, strict=True), is_wanted)
        progress = Progress(f"Reading {self.source.key}", int(is_wanted.sum()))
        counts = Counter[str]()
        prompts = write_prompts(
            store.join(folder, PROMPTS_FILE), self._prompts(wanted, folder, tally, counts, progress)
        )

        tally.examples = range(sum(left_out.values()) + counts["train"] + counts["held_out"])
        tally.check_losses(self.recipe.data.max_dropped)
        if not counts["train"]:
            raise BadInput(f"{self.source.key}: every prompt is held out or in data.eval, so none is left to answer")
        self._write_draft(folder)
        questions = Questions(
            prompts=prompts,
            rows_read=len(tally.examples) + tally.dropped.total(),
            held_out=counts["held_out"],
            held_out_to_answer=prompts.count - counts["train"],
            dropped=dict(tally.dropped + Counter(left_out)),
            dropped_rows=tally.dropped_rows,
        )
        store.seal(folder, questions.model_dump(), FORMAT)
        return questions

    def _rows(self, source: LocatedSource, tally: SourceTally | None = None) -> Iterator[_SourceRow]:
        settings = source.settings
        # A verdict is on the row's old answer, and says nothing of its prompt.
        parser = RowParser(
            settings.model_copy(update={"ignore": [*settings.ignore, *VERDICTS]}), self.uses_chat, PROMPT
        )
        for file, record in SourceReader(source).records():
            try:
                if isinstance(record.value, BadRow):
                    raise record.value
                if isinstance(record.value, dict):
                    check_where(record.value, settings.where)
                _, asked, files = read_with_images(parser, record.value, file)
            except BadRow as error:
                if tally:
                    tally.drop(file, record.line, error)
                continue
            except BadInput as error:
                raise BadInput(f"{file}, line {record.line}: {error}") from None
            yield _SourceRow(file, record.line, record.value, asked, files)

    def _keys(self, source: LocatedSource, tally: SourceTally | None = None) -> np.ndarray:
        return np.array(array("Q", (row.asked.key() for row in self._rows(source, tally))), np.uint64)

    def _keys_if_any(self, source: LocatedSource) -> np.ndarray:
        """Return an evaluation source's prompts. Preparing it says what is wrong with it, and drops them once more."""
        try:
            return self._keys(source)
        except BadInput:
            return np.zeros(0, np.uint64)

    def _prompts(
        self,
        wanted: Iterator[tuple[_SourceRow, bool]],
        folder: str,
        tally: SourceTally,
        counts: Counter[str],
        progress: Progress,
    ) -> Iterator[NumberedPrompt]:
        """Yield the prompts to answer, and write their questions and the held-out rows that need no answer."""
        own_parser = RowParser(self.source.settings, self.uses_chat, self.example_type)
        numbers = itertools.count()
        with (
            writing_lines(store.join(folder, QUESTIONS_FILE)) as write_question,
            writing_lines(store.join(folder, HELD_OUT_FILE)) as write_held_out,
        ):
            for row, is_held_out in wanted:
                progress.advance()
                question = _question_of(row, bool(is_held_out))
                try:
                    prompt = self._encoded(row.asked, row.files)
                except BadRow as error:
                    tally.drop(row.file, row.line, error)
                    continue
                counts["held_out" if is_held_out else "train"] += 1
                if is_held_out and (own := self._with_own_answer(own_parser, row)):
                    write_held_out(rows.as_row(question, own, self.example_type))
                    continue
                write_question(question)
                prompt["number"] = next(numbers)
                yield prompt

    def _encoded(self, asked: Sample, files: ImageFiles) -> NumberedPrompt:
        assert asked.note
        prompt = with_marks(asked.note["prompt"], asked.note.get("images", [])) if self.uses_chat else asked.prompt
        if sum(len(files[name].content) for name in names_in(prompt)) > MOST_IMAGE_BYTES:
            raise BadRow("too_large", f"a generated row holds its images, which may take {MOST_IMAGE_BYTES:,} bytes")
        encoded = NumberedPrompt(
            number=0, prompt=prompt, tools=asked.tools, ids=[], is_raw=False, room=self.max_new_tokens
        )
        if self.answerer is None:
            for file in files.values():
                decode(file)
            return with_images(encoded, files, None)
        try:
            encoded["ids"] = self.answerer.encode(prompt, tools=asked.tools, images=self.answerer.read_images(files))
        except BadInput as error:
            raise BadRow("bad_prompt", str(error)) from None
        size = len(encoded["ids"])
        if size >= min(self.answerer.context, self.recipe.data.max_length):
            limits = f"data.max_length is {self.recipe.data.max_length}, and the context {self.answerer.context}"
            raise BadRow("too_long", f"the prompt has {size} tokens; {limits}")
        encoded["is_raw"] = self.answerer.chat.is_raw(prompt)
        encoded["room"] = min(self.max_new_tokens, self.answerer.context - size)
        return with_images(encoded, files, self.answerer.chat.images)

    def _with_own_answer(self, parser: RowParser, row: _SourceRow) -> Sample | None:
        """Return the row as the method reads it or, if it only has a reference, with that as its answer."""
        try:
            _, sample, _ = read_with_images(parser, row.cells, row.file)
            if not sample.is_text and len(sample.answers) >= self.example_type.answers:
                return sample if self.example_type.is_judged else _first_answers(sample, self.example_type.answers)
        except (BadRow, BadInput):
            pass
        assert row.asked.note
        reference = row.asked.note["answer"]
        if not reference or self.example_type.answers > 1:
            return None
        return rows.with_replies(row.asked.prompt, row.asked.tools, [Reply(reference)])

    def _write_draft(self, folder: str) -> None:
        replies = DRAFT_REPLIES if self.example_type.learns_from_pairs else DRAFT_REPLIES[:1]

        def drafted(is_held_out: bool) -> Iterator[Row]:
            questions: Iterator[Question] = read_lines(store.join(folder, QUESTIONS_FILE))
            for question in itertools.islice((q for q in questions if q["is_held_out"] == is_held_out), DRAFT_ROWS):
                sample = rows.with_replies(question["prompt"], question["tools"], replies)
                yield rows.as_row(question, sample, self.example_type)

        own = read_lines(store.join(folder, HELD_OUT_FILE))
        write_lines(store.join(folder, DRAFT, TRAIN_FILE), drafted(is_held_out=False))
        write_lines(store.join(folder, DRAFT, HELD_OUT_FILE), itertools.chain(own, drafted(is_held_out=True)))


def read_questions(folder: str) -> Questions | None:
    """Return what a folder of questions was sealed with, or None if it is unfinished or damaged."""
    manifest = store.sealed(folder, FORMAT)
    if manifest is None:
        return None
    questions = Questions.model_validate(manifest)
    questions.prompts.uri = store.join(folder, PROMPTS_FILE)  # The store may have been moved.
    return questions


def _first_answers(sample: Sample, count: int) -> Sample:
    return replace(sample, answers=sample.answers[:count])


def _question_of(row: _SourceRow, is_held_out: bool) -> Question:
    asked = row.asked
    assert asked.note
    columns = plain_json(asked.note["columns"] | (asked.cells or {}))
    question = Question(
        prompt=asked.prompt,
        tools=asked.tools,
        note={**asked.note, "columns": columns},
        file=row.file.rpartition("/")[2],
        line=row.line,
        is_held_out=is_held_out,
    )
    if row.files:
        question["images"] = [row.files[name].as_url() for name in names_in(asked.prompt)]
    return question
