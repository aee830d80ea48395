"""A run's `answers/MODEL.jsonl` has every answer that was scored, one on each line."""

from collections.abc import Iterable
from typing import Any, NotRequired

from typing_extensions import TypedDict  # Before Python 3.12, pydantic refuses the standard one.

from tpu_engine.storage import store
from tpu_engine.storage.json_lines import plain_json, read_lines, write_lines

FOLDER = "answers"


class ScoredAnswer(TypedDict):
    prompt: Any  # This is the row's text or messages, or all that a task asked.
    reference: str | None
    generated: str
    scores: dict[str, float | None]
    finish_reason: NotRequired[str]  # A task's answers have none.
    reasoning: NotRequired[str]
    tool_calls: NotRequired[list[dict[str, Any]]]
    messages: NotRequired[list[Any]]  # An episode of several turns has them all here.
    images: NotRequired[list[str]]  # Each of the prompt's images has the first 32 digits of its file's SHA-256 here.
    set: NotRequired[str]
    sample: NotRequired[int]  # A sampled answer has its number among those to its prompt.
    task: NotRequired[str]
    document: NotRequired[int]  # This is the number of the task's document.


def answers_uri(folder: str, model: str) -> str:
    return store.join(folder, FOLDER, f"{model}.jsonl")


def write_answers(folder: str, model: str, answers: Iterable[ScoredAnswer]) -> None:
    write_lines(answers_uri(folder, model), map(plain_json, answers))


def read_answers(folder: str, model: str) -> list[ScoredAnswer]:
    """Read a model's answers. There are none if the file is missing or damaged."""
    try:
        rows = list(read_lines(answers_uri(folder, model)))
    except (FileNotFoundError, store.DamagedFile):
        return []
    is_whole = all(isinstance(row, dict) and row.keys() >= ScoredAnswer.__required_keys__ for row in rows)  # type: ignore[misc]
    return rows if is_whole else []
