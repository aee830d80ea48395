"""A sample is a row's content, whatever layout it came in. The functions here fit it to each kind of method."""

import hashlib
import math
from dataclasses import dataclass, replace
from typing import Any

from tpu_engine.data.columns import as_bool, as_text, maybe_from_json
from tpu_engine.data.conversations.fields import fold_key
from tpu_engine.data.conversations.messages import split_reasoning
from tpu_engine.data.conversations.tools import FunctionJson
from tpu_engine.data.record import BadRow, Row
from tpu_engine.data.rows import PromptNote

# These columns hold a final answer, and the others what may be a worked one. The likeliest come first.
FINAL_ANSWERS = ("answer", "groundtruth", "referenceanswer", "finalanswer", "expectedanswer", "goldanswer", "target")
OTHER_ANSWERS = ("reference", "gold", "solution", "completion", "output", "response")


@dataclass(frozen=True, slots=True)
class Sample:
    """A sample has a prompt and the answers that are trained on: all raw strings, or all messages. A pair has two."""

    prompt: Any
    answers: list[Any]
    tools: list[FunctionJson] | None = None
    margin: float = 0.0
    note: PromptNote | None = None
    is_desirable: bool = True
    cells: Row | None = None  # A prompt was made of these columns, which rewards can take by name too.
    is_task: bool = False

    @property
    def is_text(self) -> bool:
        """Return whether the sample is plain text, all of which is trained on."""
        return self.prompt == ""

    def key(self) -> int:
        """Return a hash of the content, which is the same whatever layout it came in."""
        content = [self.prompt + answer for answer in self.answers] or self.prompt
        if self.is_task and self.note:
            content = [content, self.note["answer"], sorted(self.note["columns"].items(), key=lambda cell: cell[0])]
        return self._hash(content, "" if self.is_desirable else "undesirable")

    def keys(self) -> tuple[int, int, int]:
        """Return the keys that the row has as a prompt, as a prompt with its first answer, and as it is."""
        key = self.key()
        if not self.answers or self.is_text:
            return key, key, key
        answered = self.prompt + self.answers[0]
        prompt = self.prompt if isinstance(answered, str) else answered[:-1]
        is_all = len(self.answers) == 1 and self.is_desirable
        return self._hash(prompt), key if is_all else self._hash([answered]), key

    def _hash(self, content: Any, suffix: str = "") -> int:
        text = repr([self.tools, content]) + suffix
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def check_answers(sample: Sample) -> None:
    """Refuse a sample from which there is nothing to learn."""
    for answer in sample.answers:
        if isinstance(answer, str):
            said = [answer.strip()]
        else:
            trained = [turn for turn in answer if turn["role"] == "assistant" and "weight" not in turn]
            if any(turn["role"] == "user" and not turn["content"].strip() for turn in sample.prompt + answer):
                raise BadRow("empty_prompt", "a user's turn is empty")
            said = [turn["content"].strip() or turn.get("tool_calls") for turn in trained]
        if not said:
            raise BadRow("no_answer", "there is no assistant turn to train on")
        if not all(said):
            raise BadRow("empty_answer", "the text to train on is empty")


def with_reasoning(sample: Sample, reasoning: str) -> Sample:
    """Return the sample with this reasoning in its last turn."""
    (answer,) = sample.answers
    if not answer or answer[-1]["role"] != "assistant":
        raise BadRow("no_answer", "the row has reasoning, and does not end with the assistant's turn")
    last = split_reasoning(answer[-1])
    if last.get("reasoning_content", "").strip() not in ("", reasoning.strip()):
        raise BadRow("bad_messages", "the last turn has other reasoning than the column; keep one of the two")
    return replace(sample, answers=[[*answer[:-1], last | {"reasoning_content": reasoning}]])


def with_margin(sample: Sample, cell: Any) -> Sample:
    try:
        margin = float(cell or 0)
        if math.isfinite(margin):
            return replace(sample, margin=margin)
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadRow("bad_margin", f"the margin is {cell!r:.60}, not a number")


def with_label(sample: Sample, cell: Any) -> Sample:
    """Return the sample marked as good or bad.

    In a conversation the label judges the last reply, and earlier ones are context.
    """
    is_desirable = as_bool(cell)
    if is_desirable is None:
        raise BadRow("bad_label", f"the label is {cell!r:.60}, not true or false, or 1 or 0")
    if sample.is_text:
        raise BadRow("empty_prompt", "a label judges an answer to a prompt, and the row is plain text")
    prompt = sample.prompt
    (answer,) = sample.answers
    if not isinstance(answer, str):
        replies = [place for place, turn in enumerate(answer) if turn["role"] == "assistant"]
        asked = [place for place, turn in enumerate(answer[: max(replies, default=0)]) if turn["role"] == "user"]
        start = asked[-1] + 1 if asked else 0
        prompt = prompt + answer[:start]
        answer = answer[start:]
    return replace(sample, prompt=prompt, answers=[answer], is_desirable=is_desirable)


def as_prompt(sample: Sample, was_text: bool, columns: Row) -> Sample:
    """Return the sample without its last answer, which goes in the note for reward functions to compare with."""
    prompt = sample.prompt
    answer = sample.answers[0]
    if not isinstance(prompt, str):
        prompt = [turn for turn in prompt + answer if turn != {"role": "assistant", "content": ""}]
        answer = prompt.pop()["content"] if prompt and prompt[-1]["role"] == "assistant" else None
        if not prompt or not prompt[-1]["content"].strip():
            raise BadRow("empty_prompt", "the prompt is empty")
    return Sample(prompt, [], sample.tools, note=_note(prompt, answer, was_text, columns))


def with_answer_note(sample: Sample, was_text: bool, columns: Row) -> Sample:
    """Add the note that metrics need of a sample's last answer, unless it is plain text or its answer is a bad one."""
    if sample.is_text or not sample.is_desirable:
        return sample
    answer = sample.answers[0]
    if isinstance(answer, str):
        return replace(sample, note=_note(sample.prompt, answer.strip(), was_text, columns))
    last = max(place for place, turn in enumerate(answer) if turn["role"] == "assistant" and "weight" not in turn)
    text = None if "tool_calls" in answer[last] else split_reasoning(answer[last])["content"].strip()
    return replace(sample, note=_note(sample.prompt + answer[:last], text, was_text, columns))


def _note(prompt: Any, answer: str | None, was_text: bool, columns: Row) -> PromptNote:
    as_given = prompt[0]["content"] if was_text and isinstance(prompt, list) and len(prompt) == 1 else prompt
    return {"prompt": as_given, "answer": answer or None, "columns": columns}


def find_reference(columns: Row, names: tuple[str, ...]) -> str | None:
    """Return the reference answer in the first of these columns that holds one.

    verl keeps `ground_truth` inside `reward_model`.
    """
    cells = {fold_key(name): value for name, value in columns.items()}
    reward_model = maybe_from_json(cells.get("rewardmodel"))
    if isinstance(reward_model, dict):
        cells.setdefault("groundtruth", reward_model.get("ground_truth"))
    return next(filter(None, (as_reference(cells.get(name)) for name in names)), None)


def as_reference(value: Any) -> str | None:
    """Return a cell as a reference answer's text.

    Several answers, or test cases, give None: a function reads their column.
    """
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    return None if isinstance(value, list | dict | bytes) else as_text(value, "the reference")
