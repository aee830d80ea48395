"""A model's answers are written to files in these columns, and are read back from them for training.

A row that `podtune generate` answered is never silently trained on with an answer that it had before.
"""

from collections.abc import Mapping
from typing import cast

from tpu_engine.data.chat.reply_reader import Reply
from tpu_engine.data.columns import as_text, fold_name, is_empty, named_columns
from tpu_engine.data.conversations.fields import KeyLog
from tpu_engine.data.conversations.messages import Message
from tpu_engine.data.layouts.sample import Sample
from tpu_engine.data.record import BadRow, Row
from tpu_engine.data.rows import PromptNote
from tpu_engine.errors import BadInput
from tpu_engine.recipe.data import ROLE_OF, DataSource
from tpu_engine.storage.answers import ScoredAnswer

ANSWER = "generated"
ADDED = ("finish_reason", "reasoning", "tool_calls")
_OTHER_ANSWERS = ("completion", "chosen", "text")


def answer_columns(reply: Reply) -> Row:
    """Return the columns in which a file holds a model's reply."""
    columns: Row = {ANSWER: reply.content, "finish_reason": reply.finish_reason}
    if reply.reasoning:
        columns["reasoning"] = reply.reasoning
    if reply.calls:
        columns["tool_calls"] = [call.as_json(f"call{number:05}") for number, call in enumerate(reply.calls, 1)]
    return columns


def scored_answer(
    note: PromptNote, reply: Reply, scores: Mapping[str, float | None], set_name: str, sample: int | None = None
) -> ScoredAnswer:
    """Return a held-out prompt's answer as a run saves it."""
    row: Row = {"prompt": note["prompt"], "reference": note["answer"], **answer_columns(reply), "scores": dict(scores)}
    if "images" in note:
        row["images"] = note["images"]
    if set_name:
        row["set"] = set_name
    if sample is not None:
        row["sample"] = sample
    return cast(ScoredAnswer, row)


def holds_generated_answer(row: Row, source: DataSource, log: KeyLog) -> bool:
    """Tell whether the row has a generated answer to a prompt, and the recipe has not chosen another."""
    if not isinstance(row.get(ANSWER), str) or log.ignores(ANSWER):
        return False
    if is_named(source):
        return True
    given = {*source.columns, *source.template}
    if source.languages or given.intersection(_OTHER_ANSWERS) or ANSWER in map(fold_name, named_columns(source)):
        return False
    parts = given | {ROLE_OF.get(fold_name(name)) for name in row}
    return "finish_reason" in row or not parts.isdisjoint(("prompt", "messages"))


def is_named(source: DataSource) -> bool:
    return fold_name(source.columns.get("completion", "")) == ANSWER


def as_asked(row: Row) -> Row:
    """Return the row as it was before it was answered."""
    return {name: value for name, value in row.items() if name not in (ANSWER, *ADDED)}


def with_generated_answer(row: Row, asked: Sample, source: DataSource, log: KeyLog) -> Row:
    """Return a row of the prompt that was asked, the generated answer and the columns that are neither."""
    assert asked.note
    if asked.note["answer"] and not is_named(source):
        raise BadInput(
            f"the row has a model's answer in `{ANSWER}`, and an answer of its own. Give the source `columns: "
            f"{{completion: {ANSWER}}}` to train on the model's, or `ignore: [{ANSWER}]` to train on its own"
        )
    if row.get("finish_reason") == "length" and not log.ignores("finish_reason"):
        raise BadRow("cut_off", "its finish_reason is length, so the answer has no end")
    turn: Message = {"role": "assistant", "content": as_text(row[ANSWER], ANSWER)}
    for column, key in (("reasoning", "reasoning_content"), ("tool_calls", "tool_calls")):
        if not (is_empty(row.get(column)) or log.ignores(column)):
            turn[key] = row[column]
    others = {name: value for name, value in asked.note["columns"].items() if fold_name(name) not in ROLE_OF}
    labels = {name: value for name, value in row.items() if fold_name(name) == "label"}
    answer = turn["content"] if isinstance(asked.prompt, str) else [turn]
    return others | labels | {"prompt": asked.prompt, "completion": answer, "tools": asked.tools}
