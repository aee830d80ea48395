"""Answer a file of prompts into a JSON Lines file from which the work resumes. Nothing here loads JAX."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Protocol

from filelock import FileLock, Timeout

from tpu_engine.data.chat.prompting import Prompter
from tpu_engine.data.chat.reply_reader import Reply
from tpu_engine.data.conversations.training_keys import NOT_OF_PROMPTS
from tpu_engine.data.encoding.example_types import PROMPT
from tpu_engine.data.images.references import ImageFiles
from tpu_engine.data.layouts.generated_answers import ADDED, ANSWER, answer_columns
from tpu_engine.data.layouts.sample import Sample
from tpu_engine.data.layouts.to_sample import RowParser
from tpu_engine.data.layouts.with_images import read_with_images, with_portable_images
from tpu_engine.data.record import BadRow, Row
from tpu_engine.data.sources.locate import LocatedSource, SourceReader, locate
from tpu_engine.errors import BadInput
from tpu_engine.generation.synthetic.samples import NumberedPrompt, with_images
from tpu_engine.protocol.stages.generate import Draws
from tpu_engine.recipe.data import DataSource
from tpu_engine.serving.output_file import OutputFile
from tpu_engine.storage import store

SAMPLE = "sample"


@dataclass(frozen=True)
class AnswerSettings:
    """These settings decide the answers. They are kept beside the output, so that no file has those of two models."""

    model: str
    adapter: str | None
    dtype: str
    prompt_column: str | None
    chat: bool | None
    max_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float
    seed: int
    split: str | None = None
    config: str | None = None
    samples: int = 1

    @property
    def draws(self) -> Draws:
        return Draws(**{name: getattr(self, name) for name in Draws.model_fields})


class AnswerCounts(NamedTuple):
    rows: int
    answered_before: int


Prompts = Callable[[], Iterator[NumberedPrompt]]
"""Each call reads the prompts anew."""


class Answerer(Protocol):
    """An answerer is the model: on this machine's devices, or on a recipe's hosts."""

    def digest(self) -> str:
        """Return a digest of the model's content."""

    def prompter(self, has_images: bool) -> Prompter:
        """Return the model's prompter. If no prompt has an image, the model needs no vision tower."""

    def replies(self, prompts: Prompts) -> Iterator[list[Reply]]:
        """Check every prompt, and return an iterator over the replies to each."""

    def discard_work(self) -> None:
        """Remove what was kept to resume from, now that the output is whole."""


class _Question(NamedTuple):
    place: str
    row: Row
    sample: Sample
    files: ImageFiles
    file: str


def as_named(source: str) -> str:
    """Return a model's or an adapter's name as the settings hold it: a path is absolute, and a Hub id stays."""
    return store.absolute(source) if store.exists(source) else source


def usual_temperature(samples: int) -> float:
    return 1.0 if samples > 1 else 0.0


def answer_file(source: str, output: str, settings: AnswerSettings, answerer: Answerer) -> AnswerCounts:
    """Answer the rows of `source` that `output` lacks. Every row is checked before the first is answered."""
    if settings.samples > 1 and settings.temperature == 0:
        raise BadInput("--samples: at temperature 0 all samples are the same")
    try:
        with FileLock(store.cache_dir("locks") / f"generate-{store.digest(store.real(output))}", timeout=0):
            rows = _locate_input(source, output, settings)
            with OutputFile(output) as file:
                counts = _answer_rest(rows, file, settings, answerer)
            answerer.discard_work()
            return counts
    except Timeout:
        raise BadInput(f"another podtune process is writing {output}") from None


def _answer_rest(rows: LocatedSource, file: OutputFile, settings: AnswerSettings, answerer: Answerer) -> AnswerCounts:
    by_having_images = Counter(bool(question.files) for question in _questions(rows))
    total = settings.samples * by_having_images.total()
    if not total:
        raise BadInput(f"--input: {rows.settings.source} has no rows")
    begun_with = asdict(settings) | {"model_digest": answerer.digest()}
    before = file.resume(begun_with, _rows_to_answer(rows, settings, file.uri), rows.settings.source)
    if before == total:
        return AnswerCounts(total, before)
    prompter = answerer.prompter(has_images=by_having_images[True] > 0)
    as_chat = not prompter.chat.is_raw("", settings.chat)
    first, written = divmod(before, settings.samples)

    def prompts() -> Iterator[NumberedPrompt]:
        unanswered = itertools.islice(enumerate(_questions(rows, as_chat)), first, None)
        return (_encode(prompter, number, question, settings) for number, question in unanswered)

    replies = itertools.islice(itertools.chain.from_iterable(answerer.replies(prompts)), written, None)
    unanswered_rows = itertools.islice(_rows_to_answer(rows, settings, file.uri), before, None)
    file.append(begun_with, (row | answer_columns(reply) for row, reply in zip(unanswered_rows, replies, strict=True)))
    return AnswerCounts(total, before)


def _locate_input(source: str, output: str, settings: AnswerSettings) -> LocatedSource:
    """Find the input, and pin a Hub data set to one commit. An output in the input's folder is not read as input."""
    columns = {"prompt": settings.prompt_column} if settings.prompt_column else {}
    entry: dict[str, Any] = {"source": source, "columns": columns, "split": settings.split, "config": settings.config}
    located = locate("--input", DataSource.model_validate(entry | {"ignore": NOT_OF_PROMPTS}))
    others = tuple(uri for uri in located.files if store.real(uri) != store.real(output))
    if located.files and not others:
        raise BadInput(f"--output: {output} is the input; choose another file")
    return replace(located, files=others)


def _questions(rows: LocatedSource, as_chat: bool = True) -> Iterator[_Question]:
    """Yield the rows' prompts as training reads them, without a row's own answer or a last turn of the assistant's."""
    parser = RowParser(rows.settings, chat=as_chat, example_type=PROMPT)
    for file, record in SourceReader(rows).records():
        place = f"{file}, line {record.line}"
        try:
            if isinstance(record.value, BadRow):
                raise record.value
            _, sample, files = read_with_images(parser, record.value, file)
        except (BadRow, BadInput) as error:
            is_unclear = isinstance(error, BadInput) or error.reason == "unknown_layout"
            hint = ". Here, name the prompts' column with --prompt-column" if is_unclear else ""
            raise BadInput(f"{place}: {error}{hint}") from None
        if ANSWER in record.value:
            raise BadInput(f"{place} has a column `{ANSWER}`, which its answer would replace; rename it")
        yield _Question(place, record.value, sample, files, file)


def _rows_to_answer(rows: LocatedSource, settings: AnswerSettings, output: str) -> Iterator[Row]:
    """Yield each row of the output as it is before its answer. A column that would be replaced becomes input_NAME."""
    added = (*ADDED, SAMPLE) if settings.samples > 1 else ADDED
    for question in _questions(rows):
        cells = with_portable_images(question.row, question.file, output) if question.files else question.row
        row = {f"input_{name}" if name in added else name: value for name, value in cells.items()}
        for number in range(settings.samples):
            yield row | {SAMPLE: number} if settings.samples > 1 else row


def _encode(prompter: Prompter, number: int, question: _Question, settings: AnswerSettings) -> NumberedPrompt:
    prompt = question.sample.prompt
    tools = question.sample.tools
    try:
        ids = prompter.encode(prompt, settings.chat, tools, images=prompter.read_images(question.files))
        prompter.check_room(ids, settings.max_new_tokens)
    except (BadInput, BadRow) as error:
        raise BadInput(f"{question.place}: {error}") from None
    is_raw = prompter.chat.is_raw(prompt, settings.chat)
    encoded = NumberedPrompt(
        number=number, prompt=prompt, tools=tools, ids=ids, is_raw=is_raw, room=settings.max_new_tokens
    )
    return with_images(encoded, question.files, prompter.chat.images)
