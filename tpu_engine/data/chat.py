"""Renders a conversation with any chat template, and finds the assistant's turns in the result.

Few templates say where those turns are, and some rewrite earlier turns, so rendering one prefix after another does
not work. Instead the conversation is rendered a second time with a numbered mark at the edges of each message.
"""

import bisect
import itertools
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jinja2

from tpu_engine.data.messages import FunctionJson, Message, shared_start
from tpu_engine.data.record import BadRow
from tpu_engine.errors import BadInput

# Unicode sets these code points aside for a program's own use.
MARK = re.compile("\ufdd0(\\w+)\ufdd1")
BREAK = "\ufdd2"  # Put inside a special token that somebody typed, so that it is tokenised as text.
_QUESTION = {"role": "user", "content": "Qq"}
_ANSWER = {"role": "assistant", "content": "Zz"}


@dataclass(frozen=True, slots=True)
class Passage:
    """Text to tokenise, and the character spans in it that are supervised."""

    text: str
    spans: list[tuple[int, int]]
    is_raw: bool = False


class ChatRenderer:
    """A tokenizer's chat template. How it opens and ends the assistant's turns is learnt from a few renderings."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.options = options
        self.notes: Counter[str] = Counter()
        asked = self._after_question([_QUESTION])
        prompted = self._after_question([_QUESTION], prompt=True)
        before, found, after = self._after_question([_QUESTION, _ANSWER]).partition("Zz")
        before_earlier, _, after_earlier = self._after_question([_QUESTION, _ANSWER] * 2).partition("Zz")
        if not found:
            raise BadInput("the chat template leaves out the user's or the assistant's text; see data.chat_template")

        opening = shared_start(shared_start(prompted, before), before_earlier)
        own_part = opening.removeprefix(shared_start(asked, opening))
        # What opens an assistant's turn. Mistral has no such thing, so the end of the user's turn serves.
        self._header = own_part or opening
        self._has_header = bool(own_part)
        # What the template may put between that and the text, such as Qwen 3's empty reasoning.
        fillers = {text.removeprefix(opening) for text in (before, before_earlier, prompted)}
        self._fillers = sorted(fillers, key=len, reverse=True)

        specials = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        last_end = _any_of(specials).search(after)
        earlier_end = _any_of(specials).match(after_earlier)
        self.end_of_turn = last_end[0] if last_end else after.strip()
        if not self.end_of_turn:
            raise BadInput(
                "the chat template puts nothing after the assistant's text, so the model could not learn to stop; "
                "give data.chat_template with {{ eos_token }} there"
            )
        self._special = _any_of(specials | {self.end_of_turn})
        # A few templates end the last turn with one token and earlier turns with another.
        ends = [self.end_of_turn, tokenizer.eos_token, earlier_end and earlier_end[0]]
        self._end = _any_of(set(filter(None, ends)))

    def text(self, turns: list[Message], tools: list[FunctionJson] | None = None, prompt: bool = False) -> str:
        """The conversation as the template writes it. `prompt` opens the assistant's next turn."""
        return self._render(self._escaped(turns), self._escaped(tools), prompt)

    def passage(self, context: list[Message], answer: list[Message], tools: list[FunctionJson] | None) -> Passage:
        """The whole conversation, in which the assistant's turns of `answer` are supervised."""
        turns = self._escaped(context + answer)
        tools = self._escaped(tools)
        text = self._render(turns, tools)
        at = self._find_marks(turns, tools, text)
        _refuse_losses(turns, tools, at)

        spans = []
        previous_end = 0
        places = [*sorted(at.values()), len(text) + 1]
        for i, turn in enumerate(turns):
            marks = [at[mark] for mark in _marks(turn, i)]
            if not marks:
                continue
            end = max(marks)
            if turn["role"] == "assistant":
                start = self._turn_start(text, turn, at.get(f"start{i}"), previous_end, min(marks))
                next_mark = places[bisect.bisect(places, end)]
                end = self._turn_end(text, turns, i, end, next_mark)
                if i >= len(context) and "weight" not in turn:
                    spans.append((start, end))
                    self._note_lost_reasoning(turn, text[start:end])
            previous_end = end
        if BREAK in text:
            self.notes["rows have a special token typed in a message, which is trained on as plain text"] += 1
        return Passage(text, spans)

    def _after_question(self, turns: list[Message], prompt: bool = False) -> str:
        """What the template writes after the text of the first question."""
        try:
            return self._render(turns, prompt=prompt).partition("Qq")[2]
        except BadRow as error:
            raise BadInput(f"the chat template fails on a plain conversation: {error}") from None

    def _find_marks(self, turns: list[Message], tools: list[FunctionJson] | None, text: str) -> dict[str, int]:
        """Where in `text` each mark would lie, by the mark's name."""
        marked_tools = tools and [_with_marked_name(tool, f"tool{i}") for i, tool in enumerate(tools)]
        pieces = MARK.split(self._render([_marked(turn, i) for i, turn in enumerate(turns)], marked_tools))
        stretches = pieces[::2]
        names = pieces[1::2]
        if "".join(stretches) != text:
            raise BadRow("template_error", "the chat template rewrites this row so that its turns cannot be found")
        return dict(zip(names, itertools.accumulate(map(len, stretches)), strict=False))

    def _turn_end(self, text: str, turns: list[Message], i: int, last_mark: int, limit: int) -> int:
        """Where the assistant's turn `i` ends, with its end-of-turn token."""
        if end := self._end.search(text, last_mark, limit):
            return end.end()
        is_last = i == len(turns) - 1
        specials = list(self._special.finditer(text, last_mark)) if is_last else []
        if specials:  # A tool call may end with a token of its own.
            return specials[-1].end()
        if is_last or "tool_calls" in turns[i]:
            raise BadRow("template_error", f"the chat template does not end turn {i + 1} with {self.end_of_turn}")
        return last_mark

    def _turn_start(self, text: str, turn: Message, mark: int | None, previous: int, limit: int) -> int:
        """Where the assistant's own text starts: at its mark or, without one, after the header."""
        if mark is not None:
            space = turn["content"][: -len(turn["content"].lstrip())]
            was_trimmed = text.endswith(tuple(self._header + filler for filler in self._fillers), 0, mark)
            return mark - len(space) if not was_trimmed and text.endswith(space, 0, mark) else mark
        start = text.find(self._header, previous, limit)
        if start >= 0:
            start += len(self._header)
        elif not self._has_header and (closing := self._special.search(text, previous, limit)):
            start = closing.end()
        else:
            raise BadRow("template_error", "the start of an assistant's turn cannot be found in the template's text")
        return start + next((len(filler) for filler in self._fillers if text.startswith(filler, start, limit)), 0)

    def _note_lost_reasoning(self, turn: Message, rendered: str) -> None:
        inline = "</think>" if "</think>" in turn["content"] else ""
        if turn.get("reasoning_content", inline).strip() not in rendered:
            self.notes["assistant turns have reasoning that the chat template leaves out, so it is not trained on"] += 1

    def _escaped(self, value: Any) -> Any:
        """The value with `BREAK` inside every special token that was typed in it."""
        if isinstance(value, str):
            return self._special.sub(lambda match: match[0][0] + BREAK + match[0][1:], value)
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return [self._escaped(item) for item in value] if isinstance(value, list) else value

    def _render(self, turns: list[Message], tools: list[FunctionJson] | None = None, prompt: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                turns, tools=tools, add_generation_prompt=prompt, tokenize=False, **self.options
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise BadRow("template_error", f"the chat template says: {error}") from None


def _any_of(tokens: set[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _marks(turn: Message, i: int) -> list[str]:
    """The marks of a turn that any faithful rendering holds."""
    calls = [f"call{i}_{n}" for n in range(len(turn.get("tool_calls", ())))]
    return [f"end{i}", *calls] if turn["content"].strip() else calls


def _with_marked_name(entry: FunctionJson, mark: str) -> FunctionJson:
    return {**entry, "function": {**entry["function"], "name": f"{entry['function']['name']}\ufdd0{mark}\ufdd1"}}


def _marked(turn: Message, i: int) -> Message:
    """A copy with marks. They go inside any outer whitespace, so that a template trims the same as without them."""
    content = turn["content"]
    turn = dict(turn)
    if core := content.strip():
        # Templates take reasoning and calls apart, so the start of such a turn is found by its header.
        is_plain = "tool_calls" not in turn and "reasoning_content" not in turn and "</think>" not in content
        start = f"\ufdd0start{i}\ufdd1" if turn["role"] == "assistant" and is_plain else ""
        turn["content"] = content.replace(core, f"{start}{core}\ufdd0end{i}\ufdd1", 1)
    if "tool_calls" in turn:
        turn["tool_calls"] = [_with_marked_name(call, f"call{i}_{n}") for n, call in enumerate(turn["tool_calls"])]
    return turn


def _refuse_losses(turns: list[Message], tools: list[FunctionJson] | None, at: dict[str, int]) -> None:
    lost = [
        f"the {'tool call' if mark.startswith('call') else 'text'} of turn {i + 1} ({turn['role']})"
        for i, turn in enumerate(turns)
        for mark in _marks(turn, i)
        if mark not in at
    ]
    lost += ["the list of tools" for i in range(len(tools or ())) if f"tool{i}" not in at]
    if lost:
        raise BadInput(f"the chat template would silently drop {lost[0]}; set data.chat_template to one that has it")
