"""From a row with any of the usual columns to a `Sample`."""

import functools
import re
from typing import Any

from tpu_engine.data.columns import cell, fill_template, plain
from tpu_engine.data.layout_detection import DetectedLayout, detect_layout
from tpu_engine.data.messages import Message, as_messages, as_text, as_tools, is_transcript, shared_start, unpacked
from tpu_engine.data.record import BadRow, Row
from tpu_engine.data.samples import Sample, as_prompt, check_answers, with_margin
from tpu_engine.recipe.data import ROLE_OF, DataSource

MAX_UNUSED_COLUMNS = 50
_MESSAGES_AS_JSON = re.compile(r'\[\s*\{\s*"(role|from)"|\{\s*"from": ?"gpt"')


class RowParser:
    """Makes samples of one source's rows. With `chat`, a prompt and an answer given as strings become messages."""

    def __init__(self, source: DataSource, chat: bool, form: str = "single") -> None:
        self.source = source
        self.chat = chat
        self.form = form
        self.unused_columns: set[str] = set()
        self._cached_layout = functools.lru_cache(256)(self._layout)

    def read(self, row: Any) -> tuple[str, Sample]:
        """What the audit calls the row's layout, and the row's content."""
        if not isinstance(row, dict):
            raise BadRow("not_a_row", f"a row is an object with named columns, and this is {str(row)[:60]!r}")
        try:
            layout = self._cached_layout(tuple(name for name, value in row.items() if value is not None))
        except BadRow as error:
            if nulls := [name for name, value in row.items() if value is None and plain(name) in ROLE_OF]:
                raise BadRow("missing_value", f"{nulls[0]} is null, so {error}") from None
            raise
        parts = {role: cell(row, name) for role, name in layout.columns.items()}
        for role, template in self.source.template.items():
            parts[role] = fill_template(template, row)
        if self.form == "prompt":
            return layout.label, self._prompt(layout, parts, row)

        sample = self._sample(layout.name, parts)
        check_answers(sample)
        if self.form == "scored":
            margin = next((row[name] for name in layout.other_columns if plain(name) == "margin"), None)
            sample = with_margin(sample, margin)
        if layout.name == "text" and sample.prompt == []:
            return "transcript", sample
        return layout.label, sample

    def _layout(self, names: tuple[str, ...]) -> DetectedLayout:
        layout = detect_layout(names, self.source, prompts_only=self.form == "prompt")
        # A prompt's other columns go to reward functions, and a scored pair's margin is read.
        if self.form != "prompt" and len(self.unused_columns) < MAX_UNUSED_COLUMNS:
            for name in layout.other_columns:
                if not (self.form == "scored" and plain(name) == "margin"):
                    self.unused_columns.add(name)
        return layout

    def _prompt(self, layout: DetectedLayout, parts: Row, row: Row) -> Sample:
        """The row as something to generate from."""
        if layout.name == "text":
            parts = {"prompt": parts["text"]}
            sample = self._sample("prompt", parts)
        else:
            sample = self._sample(layout.name, parts)
        was_text = isinstance(parts.get("prompt"), str)
        return as_prompt(sample, was_text, {name: row[name] for name in layout.other_columns})

    def _sample(self, layout: str, parts: Row) -> Sample:
        if layout == "text":
            if isinstance(parts["text"], list) or (self.chat and is_transcript(parts["text"])):
                return Sample([], [as_messages(parts["text"], "text")])
            return Sample("", [as_text(parts["text"], "text")])
        if layout == "messages":
            messages = _with_system(parts, as_messages(parts["messages"], "messages"))
            return Sample([], [messages], as_tools(parts.get("tools")))
        return self._prompt_and_answers(parts, ["chosen", "rejected"] if layout == "preference" else ["completion"])

    def _prompt_and_answers(self, parts: Row, answer_roles: list[str]) -> Sample:
        prompt: Any
        if "messages" in parts:
            prompt = as_messages(parts["messages"], "messages")
        else:
            prompt = self._text_or_messages(parts.get("prompt"), "prompt")
        answers = [self._text_or_messages(parts.get(role), role) for role in answer_roles]
        if len(answers) == 2 and type(answers[0]) is type(answers[1]):
            prompt, answers = _without_shared_start(prompt, *answers)
        if extra := as_text(parts.get("input"), "input"):
            prompt = _paragraphs(as_text(prompt, "a prompt with an input"), extra)
        if not (prompt.strip() if isinstance(prompt, str) else prompt):
            raise BadRow("empty_prompt", "the prompt is empty")

        history = _history(parts.get("history"))
        tools = as_tools(parts.get("tools"))
        if not (self.chat or history or tools) and all(isinstance(side, str) for side in (prompt, *answers)):
            return Sample(_paragraphs(as_text(parts.get("system"), "system"), prompt), answers)
        prompt = _said_by("user", prompt)
        if prompt[-1] == {"role": "assistant", "content": ""}:  # A transcript that stops at "Assistant:".
            prompt = prompt[:-1]
            answers = [answer.strip() if isinstance(answer, str) else answer for answer in answers]
        answers = [_said_by("assistant", answer) for answer in answers]
        return Sample(_with_system(parts, history + prompt), answers, tools)

    def _text_or_messages(self, value: Any, role: str) -> str | list[Message]:
        is_json = isinstance(value, str) and _MESSAGES_AS_JSON.match(value)
        if is_json or isinstance(value, list | dict) or (self.chat and role != "completion" and is_transcript(value)):
            return as_messages(value, role)
        return as_text(value, role)


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _said_by(role: str, content: str | list[Message]) -> list[Message]:
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def _with_system(parts: Row, messages: list[Message]) -> list[Message]:
    system = {"role": "system", "content": as_text(parts.get("system"), "system")}
    return [system, *messages] if system["content"] and messages[:1] != [system] else messages


def _history(value: Any) -> list[Message]:
    """The earlier messages, which Alpaca gives as [question, answer] lists."""
    pairs = unpacked(value or [], "history")
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        return as_messages(pairs, "history")
    messages = []
    for question, answer in pairs:
        messages += _said_by("user", as_text(question, "history"))
        messages += _said_by("assistant", as_text(answer, "history"))
    return messages


def _without_shared_start(prompt: Any, chosen: Any, rejected: Any) -> tuple[Any, list[Any]]:
    """A pair's prompt and its two answers. Where both sides hold the prompt too, it is taken from there."""
    if chosen == rejected:
        raise BadRow("identical_answers", "chosen and rejected are the same")
    if isinstance(chosen, str):
        if prompt:
            return prompt, [chosen, rejected]
        shared = len(_without_last_word(shared_start(chosen, rejected)))
    else:
        shared = 0
        while shared < min(len(chosen), len(rejected)) and chosen[shared] == rejected[shared]:
            shared += 1
        if any(side[shared:] and side[shared]["role"] != "assistant" for side in (chosen, rejected)):
            raise BadRow("different_prompts", "chosen and rejected differ before the answer")
        if not shared or chosen[0]["role"] == "assistant":
            return prompt, [chosen, rejected]
    return chosen[:shared], [chosen[shared:], rejected[shared:]]


def _without_last_word(text: str) -> str:
    """The text up to the space before its last word, which tokenizers join to that word. A lone word stays."""
    backwards = text[::-1]  # Searching for a pattern at the end would take quadratic time.
    return re.sub(r"^\S*\s+", "", backwards)[::-1]
