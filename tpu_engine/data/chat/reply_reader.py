"""Parse a sampled turn into its reasoning, its answer and its calls, all at once or as it is streamed."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tpu_engine.data.chat.call_formats import ToolCall
from tpu_engine.data.chat.dialect import BREAK
from tpu_engine.data.chat.reply_syntax import MarkedText, ReplySyntax
from tpu_engine.data.conversations.tools import FunctionJson


@dataclass(frozen=True)
class Reply:
    """A reply is what the model wrote in one turn."""

    content: str
    """This is the answer alone, without reasoning or calls."""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    full_text: str = ""
    """This is the whole turn without special tokens and channels' names, led by a `<think>` that the prompt opened."""
    completion: str = ""
    """A user's grader gets this text: the answer or, where the template knows nothing of reasoning, the full text."""
    is_cut: bool = False
    """This is true if the turn reached its token limit without a stop token."""

    @property
    def finish_reason(self) -> str:
        """Say why the turn ended, in the words of OpenAI's API."""
        if self.is_cut:
            return "length"
        return "tool_calls" if self.calls else "stop"

    def as_message(self) -> dict[str, Any]:
        """Return the turn as chat templates read it."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [{"type": "function", "function": call._asdict()} for call in self.calls]
        return message


class Delta(NamedTuple):
    """A delta is what the newest tokens added to a turn. It is never taken back."""

    reasoning: str
    content: str


class _Phase(enum.Enum):
    START = enum.auto()  # It is not known yet whether reasoning opens.
    HEADER = enum.auto()
    REASONING = enum.auto()
    ANSWER = enum.auto()
    CALLS = enum.auto()
    ENDED = enum.auto()


class _Text:
    """This collects one part of a reply. It holds trailing white space back, since that may be the template's."""

    def __init__(self, trims_start: bool) -> None:
        self.trims_start = trims_start
        self.pieces: list[str] = []
        self.space = ""
        self._taken = 0

    def add(self, text: str) -> None:
        text = self.space + text
        if self.trims_start and not self.pieces:
            text = text.lstrip()
        kept = text.rstrip()
        self.space = text[len(kept) :]
        if kept:
            self.pieces.append(kept)

    def take_new(self) -> str:
        new = self.pieces[self._taken :]
        self._taken = len(self.pieces)
        return "".join(new)


class ReplyReader:
    """A reader parses one turn, which it is fed as `MarkedText` decodes it.

    It reads calls only if there are tools, or the template has no place for a list of them.
    """

    def __init__(self, syntax: ReplySyntax, text: MarkedText, prompt_end: str, tools: list[FunctionJson]) -> None:
        self.syntax = syntax
        self.text = text
        self.tools = tools
        self.calls: list[ToolCall] = []
        self._opening, self._closing = map(text.marked, syntax.reasoning or ("", ""))
        self._body = text.marked(syntax.body or "")
        self._end = text.marked(syntax.end or "")
        openings = syntax.calls.openings if syntax.calls and (tools or not syntax.lists_tools) else ()
        self._call_openings = [text.marked(mark) for mark in openings]
        self._reasoning = _Text(trims_start=True)
        self._answer = _Text(trims_start=syntax.pads_answer)
        self._unread = ""
        self._fed: list[str] = []
        self._is_finished = False
        self._is_cut = False
        self._phase = self._before_calls = _Phase.HEADER if self._body else _Phase.START
        # An opening with a special token in it is a header, and any word in that is a channel's name.
        self._shows_opening = text.shown(self._opening) == text.spelled(self._opening)
        if self._opening and prompt_end.rstrip().endswith(self._opening):
            opened = prompt_end[prompt_end.rindex(self._opening) :]
            self._fed.append(opened if self._shows_opening else opened.removeprefix(self._opening))
            self._phase = _Phase.REASONING

    def feed(self, marked: str) -> Delta:
        """Read more of the turn's marked text, and return what that adds for certain."""
        self._fed.append(marked)
        self._unread += marked
        return self._read()

    def finish(self, is_cut: bool) -> Delta:
        """Read what was held back. In a turn that was cut short, calls are text."""
        self._is_finished = True
        self._is_cut = is_cut
        delta = self._read()
        if self.calls or self.syntax.pads_answer or not self._answer.space:
            return delta
        self._answer.pieces.append(self._answer.space)
        return Delta(delta.reasoning, delta.content + self._answer.take_new())

    @property
    def held_space(self) -> str:
        """Return the white space after the answer so far. It belongs to the answer unless a call or the end follows."""
        return self._answer.space

    def reply(self) -> Reply:
        content = "".join(self._answer.pieces)
        full_text = self.text.shown("".join(self._fed))
        return Reply(
            content=content,
            reasoning="".join(self._reasoning.pieces),
            calls=self.calls,
            full_text=full_text,
            completion=content if self.syntax.knows_reasoning else full_text,
            is_cut=self._is_cut,
        )

    def _read(self) -> Delta:
        readers = {
            _Phase.START: self._read_start,
            _Phase.HEADER: self._read_header,
            _Phase.REASONING: self._read_reasoning,
            _Phase.ANSWER: self._read_answer,
            _Phase.CALLS: self._read_calls,
        }
        while self._phase is not _Phase.ENDED:
            following = readers[self._phase]()
            if following is None:
                break
            if following is _Phase.CALLS:
                self._before_calls = self._phase
            self._phase = following
        return Delta(self._reasoning.take_new(), self._answer.take_new())

    # Each of these returns the phase that follows, or None if it needs more text.

    def _read_start(self) -> _Phase | None:
        begun = self._unread.lstrip()
        if not self._opening:
            return _Phase.ANSWER
        if begun.startswith(self._opening):
            if self._shows_opening:
                self._unread = begun.removeprefix(self._opening)
            else:
                self._drop_header(self._unread.index(self._opening) + len(self._opening))
            return _Phase.REASONING
        return None if self._opening.startswith(begun) and not self._is_finished else _Phase.ANSWER

    def _read_header(self) -> _Phase | None:
        position, mark = _first_mark(self._unread, [self._opening, self._body, *self._call_openings])
        if not mark:
            if not self._is_finished:
                return None
            has_no_marks = self.text.spelled(self._unread) == self._unread
            if has_no_marks and self._unread == "".join(self._fed):
                return _Phase.ANSWER
            self._fed = ["".join(self._fed).removesuffix(self._unread)]  # The turn ended within a header.
            return None
        if mark in self._call_openings:
            self._drop_header(position)
            return _Phase.CALLS
        self._drop_header(position + len(mark))
        return _Phase.REASONING if mark == self._opening else _Phase.ANSWER

    def _drop_header(self, length: int) -> None:
        """Pass over a header, and take it out of the full text. There a line break sets its message off."""
        before = "".join(self._fed).removesuffix(self._unread)
        self._unread = self._unread[length:]
        self._fed = [before, "\n" if self.text.shown(before) else "", self._unread]

    def _read_reasoning(self) -> _Phase | None:
        self._answer.trims_start = True
        if not self._read_into(self._reasoning, [self._closing]):
            return None
        self._unread = self._unread.removeprefix(self._closing)
        return _Phase.HEADER if self._body else _Phase.ANSWER

    def _read_answer(self) -> _Phase | None:
        call_openings = self._call_openings
        if self.syntax.calls and self.syntax.calls.leads_the_answer:
            may_lead = not self._answer.pieces and self._unread.lstrip().startswith(tuple(call_openings))
            call_openings = call_openings if may_lead else []
        message_end = self._closing if self._body else ""
        mark = self._read_into(self._answer, [self._end, message_end, *call_openings])
        if not mark:
            return None
        if mark in call_openings:
            return _Phase.CALLS
        self._unread = self._unread.removeprefix(mark)
        return _Phase.ENDED if mark == self._end else _Phase.HEADER

    def _read_calls(self) -> _Phase | None:
        assert self.syntax.calls
        if not self._is_finished:
            return None
        spelled = self.text.spelled(self._unread)
        try:
            if self._is_cut:
                raise ValueError("more calls may have been coming")
            calls, end = self.syntax.calls.read(spelled, self.tools)
        except ValueError:
            if self._before_calls is _Phase.ANSWER:
                self._answer.add(self.text.shown(self._unread[0]))
            self._unread = self._unread[1:]
            return self._before_calls
        self.calls += [ToolCall(call.name, _unescaped(call.arguments)) for call in calls]
        self._unread = self.text.marked(spelled[end:])
        self._answer.trims_start = True
        return _Phase.ANSWER

    def _read_into(self, part: _Text, marks: list[str]) -> str:
        """Add the text before the first of the marks to `part`, and return that mark, or nothing if none has come.

        Text that may be the start of a mark is held back.
        """
        position, mark = _first_mark(self._unread, marks)
        if not mark and not self._is_finished:
            position -= partial_match_length(self._unread, marks)
        part.add(self.text.shown(self._unread[:position]))
        self._unread = self._unread[position:]
        return mark


def partial_match_length(text: str, marks: Iterable[str]) -> int:
    """Return how many characters at the end of the text may be the start of one of the marks."""
    lengths = [length for mark in marks for length in range(len(mark)) if text.endswith(mark[:length])]
    return max(lengths, default=0)


def _first_mark(text: str, marks: Iterable[str]) -> tuple[int, str]:
    """Return the position of the earliest mark in the text, and that mark. Without one, return the text's end."""
    found = [(text.index(mark), mark) for mark in marks if mark and mark in text]
    return min(found, default=(len(text), ""))


def _unescaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {_unescaped(key): _unescaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_unescaped(item) for item in value]
    return value.replace(BREAK, "") if isinstance(value, str) else value
