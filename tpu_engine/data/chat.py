"""Renders a conversation with any chat template, and finds the assistant's turns in the result.

Few templates say where those turns are, and some rewrite earlier turns, so rendering one prefix after another does
not work. Instead the conversation is rendered a second time with a numbered mark at the edges of each message.
"""

import bisect
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import jinja2

from tpu_engine.data.messages import Turn, shared_start
from tpu_engine.data.record import BadRow
from tpu_engine.errors import BadInput

# Unicode sets these code points aside for a program's own use.
MARK = re.compile("\ufdd0(\\w+)\ufdd1")
BREAK = "\ufdd2"  # Put inside a special token that somebody typed, so that it is tokenised as text.
_ASK, _ANSWER = {"role": "user", "content": "Qq"}, {"role": "assistant", "content": "Zz"}


@dataclass(frozen=True, slots=True)
class Passage:
    """Text to tokenise, and the character spans in it that are supervised."""

    text: str
    spans: list[tuple[int, int]]
    is_raw: bool = False


class Chat:
    def __init__(self, tokenizer: Any, options: dict[str, Any]) -> None:
        self.tokenizer, self.options = tokenizer, options
        self.notes: Counter[str] = Counter()
        specials = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        probes = [([_ASK], False), ([_ASK], True), ([_ASK, _ANSWER], False), ([_ASK, _ANSWER, _ASK, _ANSWER], False)]
        try:  # What follows the first question in each.
            asked, prompted, answered, continued = (self._render(t, prompt=p).partition("Qq")[2] for t, p in probes)
        except BadRow as error:
            raise BadInput(f"the chat template fails on a plain conversation: {error}") from None
        before, found, after = answered.partition("Zz")
        before_earlier, _, after_earlier = continued.partition("Zz")
        if not found:
            raise BadInput("the chat template leaves out the user's or the assistant's text; see data.chat_template")

        opening = shared_start(shared_start(prompted, before), before_earlier)
        own_part = opening.removeprefix(shared_start(asked, opening))
        # What opens an assistant's turn. Mistral has no such thing, so the end of the user's turn serves.
        self._header, self._has_header = own_part or opening, bool(own_part)
        # What the template may put between that and the text, such as Qwen 3's empty reasoning. Longest first.
        self._fillers = sorted({text.removeprefix(opening) for text in (before, before_earlier, prompted)}, key=len)[
            ::-1
        ]

        ends = _any_of(specials).search(after), _any_of(specials).match(after_earlier)
        self.end_of_turn = ends[0][0] if ends[0] else after.strip()
        if not self.end_of_turn:
            raise BadInput(
                "the chat template puts nothing after the assistant's text, so the model could not learn to stop; "
                "give data.chat_template with {{ eos_token }} there"
            )
        self._special = _any_of(specials | {self.end_of_turn})
        # A few templates end the last turn with one token and earlier turns with another.
        self._end = _any_of(set(filter(None, [self.end_of_turn, tokenizer.eos_token, ends[1] and ends[1][0]])))

    def text(self, turns: list[Turn], tools: list[Any] | None = None, prompt: bool = False) -> str:
        """With no search for turns. `prompt` opens the assistant's next one."""
        return self._render(self._escaped(turns), self._escaped(tools), prompt)

    def passage(self, context: list[Turn], answer: list[Turn], tools: list[Any] | None) -> Passage:
        """The whole conversation, in which the assistant's turns of `answer` are supervised."""
        turns, tools = self._escaped(context + answer), self._escaped(tools)
        text = self._render(turns, tools)
        marked_tools = tools and [_with_marked_name(tool, f"tool{i}") for i, tool in enumerate(tools)]
        pieces = MARK.split(self._render([_marked(turn, i) for i, turn in enumerate(turns)], marked_tools))
        if "".join(pieces[::2]) != text:
            raise BadRow("template_error", "the chat template rewrites this row so that its turns cannot be found")
        at, position = {}, 0
        for piece, mark in zip(pieces[::2], pieces[1::2], strict=False):
            at[mark] = position = position + len(piece)
        _refuse_losses(turns, tools, at)

        spans, previous, places = [], 0, [*sorted(at.values()), len(text) + 1]
        for i, turn in enumerate(turns):
            marks = [at[mark] for mark in _marks(turn, i)]
            if turn["role"] == "assistant" and marks:
                start = self._start(text, turn, at.get(f"start{i}"), previous, min(marks))
                following = places[bisect.bisect(places, max(marks))]
                end = self._end.search(text, max(marks), following)
                if not end and i == len(turns) - 1:
                    end = [None, *self._special.finditer(text, max(marks))][-1]  # A tool call may have its own.
                if not end and (i == len(turns) - 1 or "tool_calls" in turn):
                    raise BadRow(
                        "template_error", f"the chat template does not end turn {i + 1} with {self.end_of_turn}"
                    )
                marks.append(end.end() if end else max(marks))
                if i >= len(context) and "weight" not in turn:
                    spans.append((start, marks[-1]))
                    self._note_lost_reasoning(turn, text[start : marks[-1]])
            previous = max(marks, default=previous)
        if BREAK in text:
            self.notes["rows have a special token typed in a message, which is trained on as plain text"] += 1
        return Passage(text, spans)

    def _start(self, text: str, turn: Turn, mark: int | None, previous: int, limit: int) -> int:
        if mark is not None:
            space = turn["content"][: -len(turn["content"].lstrip())]
            was_trimmed = text.endswith(tuple(self._header + filler for filler in self._fillers), 0, mark)
            return mark - len(space) if not was_trimmed and text.endswith(space, 0, mark) else mark
        if (start := text.find(self._header, previous, limit)) >= 0:
            start += len(self._header)
        elif not self._has_header and (closing := self._special.search(text, previous, limit)):
            start = closing.end()
        else:
            raise BadRow("template_error", "the start of an assistant's turn cannot be found in the template's text")
        return start + next((len(filler) for filler in self._fillers if text.startswith(filler, start, limit)), 0)

    def _note_lost_reasoning(self, turn: Turn, rendered: str) -> None:
        inline = "</think>" if "</think>" in turn["content"] else ""
        if turn.get("reasoning_content", inline).strip() not in rendered:
            self.notes["assistant turns have reasoning that the chat template leaves out, so it is not trained on"] += 1

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda match: match[0][0] + BREAK + match[0][1:], value)
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return [self._escaped(item) for item in value] if isinstance(value, list) else value

    def _render(self, turns: list[Any], tools: list[Any] | None = None, prompt: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                turns, tools=tools, add_generation_prompt=prompt, tokenize=False, **self.options
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise BadRow("template_error", f"the chat template says: {error}") from None


def _any_of(tokens: set[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _marks(turn: Turn, i: int) -> list[str]:
    """The marks of a turn that any faithful rendering holds."""
    calls = [f"call{i}_{n}" for n in range(len(turn.get("tool_calls", ())))]
    return [f"end{i}", *calls] if turn["content"].strip() else calls


def _with_marked_name(entry: dict[str, Any], mark: str) -> dict[str, Any]:
    return {**entry, "function": {**entry["function"], "name": f"{entry['function']['name']}\ufdd0{mark}\ufdd1"}}


def _marked(turn: Turn, i: int) -> Turn:
    """Marks go inside any outer whitespace, so that a template trims the same with them as without."""
    content, turn = turn["content"], dict(turn)
    if core := content.strip():
        # Templates take reasoning and calls apart, so the start of such a turn is found by its header.
        is_plain = "tool_calls" not in turn and "reasoning_content" not in turn and "</think>" not in content
        start = f"\ufdd0start{i}\ufdd1" if turn["role"] == "assistant" and is_plain else ""
        turn["content"] = content.replace(core, f"{start}{core}\ufdd0end{i}\ufdd1", 1)
    if "tool_calls" in turn:
        turn["tool_calls"] = [_with_marked_name(call, f"call{i}_{n}") for n, call in enumerate(turn["tool_calls"])]
    return turn


def _refuse_losses(turns: list[Turn], tools: list[Any] | None, at: dict[str, int]) -> None:
    lost = [
        f"the {'tool call' if mark.startswith('call') else 'text'} of turn {i + 1} ({turn['role']})"
        for i, turn in enumerate(turns)
        for mark in _marks(turn, i)
        if mark not in at
    ]
    lost += ["the list of tools" for i in range(len(tools or ())) if f"tool{i}" not in at]
    if lost:
        raise BadInput(f"the chat template would silently drop {lost[0]}; set data.chat_template to one that has it")
