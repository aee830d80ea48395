"""Answer a file of prompts into a JSON Lines file from which the work resumes."""

import base64
import itertools
import json
import math
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from tpu_engine.data.chat.reply_reader import Reply
from tpu_engine.data.conversations.training_keys import OFF_SWITCHES, SWITCHES, VERDICTS
from tpu_engine.data.encoding.example_types import PROMPT
from tpu_engine.data.layouts.sample import Sample
from tpu_engine.data.layouts.to_sample import RowParser
from tpu_engine.data.record import BadRow, Row
from tpu_engine.data.sources.locate import LocatedSource, SourceReader, locate
from tpu_engine.errors import BadInput
from tpu_engine.generation.sampler import Shape
from tpu_engine.generation.sequences import Sampling
from tpu_engine.inference import LoadedModel, content_digest, load
from tpu_engine.protocol.events import OnEvent, ProgressEvent
from tpu_engine.recipe.data import DataSource
from tpu_engine.storage import store

ANSWER = "generated"
ADDED = ("finish_reason", "reasoning", "tool_calls")  # An input's column of such a name is kept as input_NAME.
REMEDY = "Choose another --output, or delete it"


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


class AnswerCounts(NamedTuple):
    rows: int
    answered_before: int


class _Question(NamedTuple):
    place: str
    row: Row
    sample: Sample


def answer_file(
    source: str, output: Path, settings: AnswerSettings, batch_size: int, on_event: OnEvent
) -> AnswerCounts:
    """Answer the rows of `source` that `output` lacks. Every row is checked before the first is answered."""
    try:
        with FileLock(store.cache_dir("locks") / f"generate-{store.digest(str(output.resolve()))}", timeout=0):
            return _answer_rest(source, output, settings, batch_size, on_event)
    except Timeout:
        raise BadInput(f"another podtune process is writing {output}") from None


def _answer_rest(
    source: str, output: Path, settings: AnswerSettings, batch_size: int, on_event: OnEvent
) -> AnswerCounts:
    rows = _locate_input(source, output, settings)
    total = sum(1 for _ in _questions(rows))
    if not total:
        raise BadInput(f"--input: {source} has no rows")
    model_digest = content_digest(settings.model, settings.adapter)
    before = _resume(rows, output, settings, model_digest)
    if before == total:
        return AnswerCounts(total, before)
    model = load(settings.model, dtype=settings.dtype, adapter=settings.adapter)
    if content_digest(settings.model, settings.adapter) != model_digest:
        raise BadInput(f"{settings.model} changed while it was being loaded; run the same command again")
    as_chat = not model.chat.is_raw("", settings.chat)

    def unanswered() -> Iterator[tuple[_Question, list[int]]]:
        for question in itertools.islice(_questions(rows, as_chat), before, None):
            yield question, _encode(model, question, settings)

    shape = Shape(min(batch_size, total), max(len(prompt) for _, prompt in unanswered()))
    store.write_json(str(_settings_file(output)), asdict(settings) | {"model_digest": model_digest})

    sampling = Sampling(settings.max_new_tokens, model.stop_ids, settings.temperature, settings.top_k, settings.top_p)
    to_ask, to_write = itertools.tee(unanswered())
    answers = model.sample(enumerate((prompt for _, prompt in to_ask), before), sampling, settings.seed, shape)
    with output.open("a", encoding="utf-8", errors="backslashreplace") as file:
        for done, ((question, prompt), ids) in enumerate(zip(to_write, answers, strict=True), before + 1):
            is_raw = model.chat.is_raw(question.sample.prompt, settings.chat)
            reply = model.chat.read(prompt, ids, question.sample.tools, is_raw)
            file.write(_as_json(question.row | _answer_columns(reply)) + "\n")
            file.flush()
            if (done - before) % batch_size == 0 or done == total:
                on_event(ProgressEvent(work="answering", done=done, total=total))
    return AnswerCounts(total, before)


def _locate_input(source: str, output: Path, settings: AnswerSettings) -> LocatedSource:
    """Find the input, and pin a Hub data set to one commit. An output in the input's folder is not read as input."""
    columns = {"prompt": settings.prompt_column} if settings.prompt_column else {}
    entry: dict[str, Any] = {"source": source, "columns": columns, "split": settings.split, "config": settings.config}
    entry["ignore"] = sorted(VERDICTS | SWITCHES | OFF_SWITCHES)  # They say what to train on, not what to answer.
    located = locate("--input", DataSource.model_validate(entry))
    others = tuple(uri for uri in located.files if store.real(uri) != store.real(str(output)))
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
            _, sample = parser.read(record.value)
        except (BadRow, BadInput) as error:
            is_unclear = isinstance(error, BadInput) or error.reason == "unknown_layout"
            hint = ". Here, name the prompts' column with --prompt-column" if is_unclear else ""
            raise BadInput(f"{place}: {error}{hint}") from None
        if ANSWER in record.value:
            raise BadInput(f"{place} has a column `{ANSWER}`, which its answer would replace; rename it")
        row = {f"input_{name}" if name in ADDED else name: value for name, value in record.value.items()}
        yield _Question(place, row, sample)


def _answer_columns(reply: Reply) -> Row:
    columns: Row = {ANSWER: reply.content, "finish_reason": reply.finish_reason}
    if reply.reasoning:
        columns["reasoning"] = reply.reasoning
    if reply.calls:
        columns["tool_calls"] = [call.as_json(f"call{number:05}") for number, call in enumerate(reply.calls, 1)]
    return columns


def _encode(model: LoadedModel, question: _Question, settings: AnswerSettings) -> list[int]:
    try:
        ids = model.encode(question.sample.prompt, settings.chat, question.sample.tools)
        model.check_room(ids, settings.max_new_tokens)
    except BadInput as error:
        raise BadInput(f"{question.place}: {error}") from None
    return ids


def _resume(rows: LocatedSource, output: Path, settings: AnswerSettings, model_digest: str) -> int:
    """Return how many rows the output has. A last line that a kill cut short is removed, and nothing else ever is."""
    if not output.exists() or not output.stat().st_size:
        return 0
    _check_same_settings(output, settings, model_digest)
    count = 0
    size = 0
    with output.open("rb") as file:
        starts = (_start_of_line(question.row) for question in _questions(rows))
        for line in file:
            start = next(starts, None)
            if not (start and (line.startswith(start) or start.startswith(line))):
                source = rows.settings.source
                raise BadInput(f"line {count + 1} of {output} does not answer that row of {source}. {REMEDY}")
            if line.endswith(b"\n"):
                count += 1
                size += len(line)
    if size == output.stat().st_size:
        return count
    if _is_whole(line):  # An editor may have saved it so, with the user's corrections.
        with output.open("ab") as appended:
            appended.write(b"\n")
        return count + 1
    os.truncate(output, size)
    return count


def _check_same_settings(output: Path, settings: AnswerSettings, model_digest: str) -> None:
    try:
        earlier = store.read_json(str(_settings_file(output)))
    except (FileNotFoundError, ValueError):
        raise BadInput(f"{output} exists, and `podtune generate` did not write it. {REMEDY}") from None
    if changed := [f"{key} {earlier.get(key)}" for key, value in asdict(settings).items() if earlier.get(key) != value]:
        raise BadInput(f"{output} was begun with {', '.join(changed)}. {REMEDY}")
    if "model_digest" not in earlier:
        raise BadInput(f"{output} was begun by a release that did not note which model answered. {REMEDY}")
    if earlier["model_digest"] != model_digest:
        named = " with ".join(filter(None, [settings.model, settings.adapter]))
        raise BadInput(f"{output} was begun with another model: {named} has changed since. {REMEDY}")


def _is_whole(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True


def _start_of_line(row: Row) -> bytes:
    return _as_json(row | {ANSWER: ""}).removesuffix('"}').encode(errors="backslashreplace")


def _as_json(row: Row) -> str:
    return json.dumps(_json_value(row), ensure_ascii=False, default=str)


def _json_value(value: Any) -> Any:
    """Make a value fit for JSON, with null for each number that JSON lacks, and with bytes in base64."""
    if isinstance(value, dict):
        return {key: _json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_value(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _settings_file(output: Path) -> Path:
    return output.with_name(f".{output.name}.settings")
