"""A row's content, whatever layout it came in, and what each kind of method needs it to hold."""

import hashlib
import math
from dataclasses import dataclass, replace
from typing import Any

from tpu_engine.data.record import BadRow


@dataclass(frozen=True, slots=True)
class Sample:
    """Context, and the answers that are trained on: all raw strings, or all turns. A pair has two, a prompt none."""

    prompt: Any
    answers: list[Any]
    tools: list[dict[str, Any]] | None = None
    margin: float = 0.0
    note: dict[str, Any] | None = None

    def key(self) -> int:
        """Names the content, whatever layout it came in."""
        content = repr([self.tools, [self.prompt + answer for answer in self.answers] or self.prompt]).encode()
        return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def with_answers(sample: Sample) -> Sample:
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
    return sample


def with_margin(sample: Sample, cell: Any) -> Sample:
    try:
        if math.isfinite(margin := float(cell or 0)):
            return replace(sample, margin=margin)
    except (TypeError, ValueError):
        pass
    raise BadRow("bad_margin", f"the margin is {cell!r:.60}, not a number")


def as_prompt(sample: Sample, was_text: bool, columns: dict[str, Any]) -> Sample:
    """Without its last answer, which goes in the note for reward functions to compare with."""
    prompt, answer = sample.prompt, sample.answers[0]
    if not isinstance(prompt, str):
        prompt = [turn for turn in prompt + answer if turn != {"role": "assistant", "content": ""}]
        answer = prompt.pop()["content"] if prompt and prompt[-1]["role"] == "assistant" else None
        if not prompt or not prompt[-1]["content"].strip():
            raise BadRow("empty_prompt", "the prompt is empty")
    given = prompt[0]["content"] if was_text and isinstance(prompt, list) and len(prompt) == 1 else prompt
    return Sample(prompt, [], sample.tools, note={"prompt": given, "answer": answer or None, "columns": columns})
