"""Render a conversation with any chat template, and find the assistant's turns in the result.

Few templates say where those turns are, and some rewrite earlier turns, so rendering one prefix after another does not
work. Instead the conversation is rendered a second time with a numbered mark at the end of each message.

A turn is trained as it will be prompted. One that the template writes differently once more turns follow gets a passage
of its own, in which it is the last.
"""

import bisect
import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tpu_engine.data.chat.dialect import BREAK, HIDE, REMEDY, ChatDialect, any_of, common_prefix
from tpu_engine.data.chat.marks import Rendering, marks_of, refuse_losses, with_marked_name, with_marks, without_marks
from tpu_engine.data.chat.turns import for_template, one_call_a_turn, reasoning_of, without_template_tags, without_text
from tpu_engine.data.conversations.messages import Message
from tpu_engine.data.conversations.tools import FunctionJson
from tpu_engine.data.images.processor import ImageProcessor
from tpu_engine.data.record import BadRow
from tpu_engine.errors import BadInput

Span = tuple[int, int]
Tools = list[FunctionJson] | None


@dataclass(frozen=True, slots=True)
class Passage:
    """A passage is text to tokenise, with the character spans in it that are supervised."""

    text: str
    spans: list[Span]
    is_raw: bool = False
    earlier: tuple["Passage", ...] = ()
    """Each earlier turn that this passage does not hold as it was prompted has a passage here."""
    images: tuple[str, ...] = ()
    """The text holds the tokens of the images of these names."""


class _Conversation(NamedTuple):
    """This holds the messages as they were given, and as the template takes them, without and with marks."""

    given: list[Message]
    turns: list[Message]
    marked: list[Message]
    tools: Tools
    marked_tools: Tools


class _Start(NamedTuple):
    position: int
    is_prompted: bool  # This is true if all of the generation prompt comes before the position.


class ChatRenderer:
    """A renderer writes conversations with a tokenizer's chat template, and finds what is supervised in them.

    An assistant's turn reaches from the end of its generation prompt through its stop token.
    """

    def __init__(self, tokenizer: Any, options: Mapping[str, Any], images: ImageProcessor | None = None) -> None:
        self.dialect = ChatDialect(tokenizer, options, images)
        self.end_of_turn = self.dialect.end_of_turn
        self.notes: Counter[str] = Counter()
        self._special = any_of(self.dialect.specials | {self.end_of_turn})
        self._turn_end = any_of(self.dialect.turn_ends)

    @functools.cached_property
    def thinking(self) -> "ChatRenderer":
        """Return the renderer for answers that have reasoning, which has the template's thinking switched on."""
        switch = self.dialect.thinking_switch
        if switch is None:
            return self
        renderer = ChatRenderer(self.dialect.tokenizer, {**self.dialect.options, switch: True}, self.dialect.images)
        renderer.notes = self.notes
        return renderer

    def text(self, turns: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        """Return the conversation as the template writes it. `prompt` opens the assistant's next turn."""
        turns = self._with_calls_fitted(self._with_system_folded(turns))
        text = self.dialect.render(self._template_turns(turns), self._escaped(tools), prompt)
        return text if prompt else text + self._missing_end(turns)

    def check(self, turns: list[Message], tools: Tools) -> None:
        """Refuse a conversation of which the template would leave something out."""
        turns = self._with_calls_fitted(self._with_system_folded(turns))
        self._whole(self._conversation(turns, tools))

    def passage(self, context: list[Message], answer: list[Message], tools: Tools, prompted: bool = True) -> Passage:
        """Render the whole conversation, with the assistant's turns of `answer` supervised.

        If `prompted` is false, the model will only read the text, so it stays just as the template writes it.
        """
        given = self._with_system_folded(context + answer)
        context_length = max(len(given) - len(answer), 0)
        context = self._with_calls_fitted(given[:context_length])
        given = context + self._with_calls_fitted(given[context_length:])
        pending = [i for i in range(len(context), len(given)) if _is_trained(given[i])]
        passages: list[Passage] = []
        while pending or not passages:
            turns = given[: pending[-1] + 1] if passages else given
            text, spans = self._spans(self._conversation(turns, tools), pending, prompted)
            if passages and pending[-1] not in spans:  # It is the last turn now, so no shorter passage can hold it.
                raise BadRow("template_error", f"turn {pending[-1] + 1} is empty as the chat template writes it")
            passages.append(Passage(text, [span for own in spans.values() for span in own]))
            pending = [i for i in pending if i not in spans]
        if BREAK in passages[0].text:
            self.notes["rows have a special token typed in a message, which is trained on as plain text"] += 1
        last, *earlier = [passage for passage in passages if passage.spans] or passages
        return replace(last, earlier=tuple(reversed(earlier)))

    def _spans(
        self, conversation: _Conversation, wanted: list[int], prompted: bool
    ) -> tuple[str, dict[int, list[Span]]]:
        """Return the conversation's text, and the spans of those wanted turns that it holds as they were prompted."""
        last = len(conversation.turns) - 1
        whole = self._whole(conversation)
        last_start = None
        if prompted and last in wanted:
            whole, last_start = self._as_prompted(conversation, whole)

        found = {}
        previous_end = 0
        places = [*sorted(whole.at.values()), len(whole.text) + 1]
        for i, turn in enumerate(conversation.turns):
            marks = [whole.at[mark] for mark in marks_of(turn, i) if mark in whole.at]
            if not marks:
                continue
            late_text = self._text_after_results(whole, turn, i)
            if late_text:
                marks.remove(late_text[1])
            end = max(marks)
            if turn["role"] == "assistant":
                next_mark = places[bisect.bisect(places, end)]
                end = self._end(whole.text, conversation.turns, i, end, limit=next_mark)
            if i in wanted:
                room = range(previous_end, min(marks))
                start = last_start if i == last and last_start else self._start(whole, conversation, i, room)
                marks_inside = bisect.bisect(places, end - 1) - bisect.bisect(places, start.position)
                if marks_inside > len(marks):
                    raise BadRow("template_error", f"the chat template puts other turns inside turn {i + 1}; {REMEDY}")
                first_call = whole.at.get(f"call{i}_0", end)
                before_calls = whole.text[start.position : first_call]
                has_reasoning = self._check_reasoning(conversation.given[i], before_calls, is_last=i == last)
                ends_with_stop = whole.text.endswith(self.dialect.stops, 0, end)
                is_as_prompted = start.is_prompted and has_reasoning and ends_with_stop
                if is_as_prompted or i == last or not prompted:
                    found[i] = [(start.position, end)]
                    if late_text:
                        found[i].append(late_text)
            previous_end = max(previous_end, end, late_text[1] if late_text else 0)
        return whole.text, found

    def _conversation(self, given: list[Message], tools: Tools) -> _Conversation:
        turns = self._template_turns(given)
        tools = self._escaped(tools)
        marked = [with_marks(turn, i) for i, turn in enumerate(turns)]
        marked_tools = tools and [with_marked_name(tool, f"tool{i}") for i, tool in enumerate(tools)]
        return _Conversation(given, turns, marked, tools, marked_tools)

    def _whole(self, conversation: _Conversation) -> Rendering:
        """Render all of the conversation and locate its marks. Refuse it if the template loses any of it."""
        text = self.dialect.render(conversation.turns, conversation.tools)
        unmarked = without_marks(self.dialect.render(conversation.marked, conversation.marked_tools))
        if unmarked.text != text:
            raise BadRow("template_error", f"the chat template rewrites this row, and its turns are lost; {REMEDY}")
        refuse_losses(conversation.turns, conversation.tools, unmarked.at)
        return Rendering(text + self._missing_end(conversation.turns), unmarked.at)

    def _as_prompted(self, conversation: _Conversation, whole: Rendering) -> tuple[Rendering, _Start | None]:
        """Render the last turn after its own generation prompt, and return that with where the turn starts."""
        last = len(conversation.turns) - 1
        own_marks = marks_of(conversation.turns[last], last)
        if not (last and own_marks) or self._follows_late_text(whole, conversation.turns, last):
            return whole, None
        prompt = without_marks(self.dialect.render(conversation.marked[:last], conversation.marked_tools, prompt=True))
        if whole.text.startswith(prompt.text):
            return whole, _Start(len(prompt.text), is_prompted=True)

        start = self._start_of_last(whole, conversation)
        if not start.is_prompted and reasoning_of(conversation.given[last]) and self.dialect.prompts_past_reasoning:
            raise BadInput(
                "the last turn has reasoning, and the chat template prompts for an answer without any; switch its "
                f"reasoning on in data.chat_options, give the source `ignore: [messages.reasoning]`, or {REMEDY}"
            )
        if not start.is_prompted and not reasoning_of(conversation.given[last]):
            # A prompt that opens the reasoning needs an answer that closes it.
            with_empty_block = conversation.given[last] | {"reasoning_content": HIDE}
            empty = self._conversation([*conversation.given[:last], with_empty_block], None)
            empty = empty._replace(tools=conversation.tools, marked_tools=conversation.marked_tools)
            closed = self._whole(empty)
            if (after_block := self._start_of_last(closed, empty)).is_prompted:
                whole, start = closed, after_block
        shift = len(prompt.text) - start.position
        marks = prompt.at | {mark: whole.at[mark] + shift for mark in own_marks}
        return Rendering(prompt.text + whole.text[start.position :], marks), _Start(len(prompt.text), True)

    def _start_of_last(self, whole: Rendering, conversation: _Conversation) -> _Start:
        last = len(conversation.turns) - 1
        first_mark = min(whole.at[mark] for mark in marks_of(conversation.turns[last], last))
        before = max((place for place in whole.at.values() if place < first_mark), default=0)
        return self._start(whole, conversation, last, range(before, first_mark))

    def _with_system_folded(self, turns: list[Message]) -> list[Message]:
        """Put the system prompt before the user's first text, if the template refuses that role as Gemma 2's does."""
        if [turn["role"] for turn in turns[:2]] != ["system", "user"] or not self.dialect.refuses_system:
            return turns
        self.notes["system prompts lead the user's first turn, since the chat template has no such role"] += 1
        system, question, *rest = turns
        return [question | {"content": f"{system['content']}\n\n{question['content']}"}, *rest]

    def _with_calls_fitted(self, turns: list[Message]) -> list[Message]:
        """Fit the calls to the model's own format, which may have one call a turn, and no text beside it."""
        if not any("tool_calls" in turn for turn in turns):
            return turns
        fitted = one_call_a_turn(turns) if self.dialect.takes_one_call else list(turns)
        for i, turn in enumerate(fitted):
            if "tool_calls" in turn and turn["content"].strip() and self.dialect.drops_text_of_call:
                fitted[i] = without_text(turn, self.dialect)
                if not self.dialect.keeps_reasoning_of_call:
                    self.notes["calls are trained without the text beside them, which the model's format lacks"] += 1
        return fitted

    def _template_turns(self, turns: list[Message]) -> list[Message]:
        """Return the turns as the template takes them, with typed special tokens escaped."""
        last_user = max((i for i, turn in enumerate(turns) if turn["role"] == "user"), default=-1)
        untagged = [self._escaped(without_template_tags(turn, self.dialect)) for turn in turns]
        return [for_template(turn, self.dialect, i > last_user) for i, turn in enumerate(untagged)]

    def _missing_end(self, turns: list[Message]) -> str:
        """Return the stop token that an open-ended template leaves out after the last answer, or else nothing."""
        if not self.dialect.is_open_ended or turns[-1]["role"] != "assistant":
            return ""
        return self.dialect.end_of_call if "tool_calls" in turns[-1] else self.end_of_turn

    def _text_after_results(self, whole: Rendering, turn: Message, i: int) -> Span | None:
        """Return the span of a calling turn's text, if the template writes it after the results as Gemma 4's does."""
        if "tool_calls" not in turn or not whole.at.keys() >= {f"end{i}", f"call{i}_0"}:
            return None
        end = whole.at[f"end{i}"]
        start = end - len(turn["content"].strip())
        return (start, end) if self.dialect.end_of_call in whole.text[whole.at[f"call{i}_0"] : start] else None

    def _follows_late_text(self, whole: Rendering, turns: list[Message], i: int) -> bool:
        """Return whether turn `i` continues text that was written after tool results, with no generation prompt."""
        earlier = next((n for n in reversed(range(i)) if turns[n]["role"] != "tool"), None)
        return earlier is not None and self._text_after_results(whole, turns[earlier], earlier) is not None

    def _start(self, whole: Rendering, conversation: _Conversation, i: int, room: range) -> _Start:
        """Find where the generation prompt of turn `i` ends, as far as the whole conversation has it.

        `room` reaches from the end of the turn before it to the turn's own first mark.
        """
        if self._follows_late_text(whole, conversation.turns, i):
            return _Start(room.start, is_prompted=True)
        before = _leading_to(conversation.marked, i)
        prompt = Rendering("", {})
        if before:
            prompt = without_marks(self.dialect.render(before, conversation.tools, prompt=True))
        position = 0
        rest = prompt.text
        if shared_marks := [mark for mark in prompt.at if mark in whole.at]:
            last_mark = max(shared_marks, key=prompt.at.__getitem__)
            position = whole.at[last_mark]
            rest = prompt.text[prompt.at[last_mark] :]
        if before and whole.text.startswith(rest, position) and position + len(rest) >= room.start:
            return _Start(position + len(rest), is_prompted=True)

        matched = len(common_prefix(rest, whole.text[position : position + len(rest)]))
        header = whole.text.find(self.dialect.header, room.start, room.stop)
        if header < 0 and not before:
            raise BadRow("template_error", f"the start of the assistant's first turn cannot be found; {REMEDY}")
        start = max(position + matched, room.start, header + len(self.dialect.header) if header >= 0 else 0)
        return _Start(start, is_prompted=not before)

    def _end(self, text: str, turns: list[Message], i: int, last_mark: int, limit: int) -> int:
        """Find where the assistant's turn `i` ends, including the token that stops generation."""
        has_calls = "tool_calls" in turns[i]
        end = self._turn_end.search(text, last_mark, limit)
        if has_calls:
            call_end = text.find(self.dialect.end_of_call, last_mark, end.start() if end else limit)
            if call_end >= 0:
                return call_end + len(self.dialect.end_of_call)
        if end:
            return end.end()
        if has_calls or i == len(turns) - 1:
            problem = f"the chat template does not end turn {i + 1} with {self.end_of_turn}"
            raise BadRow("template_error", f"{problem}; {REMEDY}")
        return last_mark

    def _check_reasoning(self, turn: Message, written: str, is_last: bool) -> bool:
        """Return whether the turn is written with its reasoning, if it has any. Refuse a last turn that is not."""
        reasoning = reasoning_of(turn)
        is_kept = reasoning in written.replace(BREAK, "")
        if is_last and not is_kept:
            raise BadInput(
                "the chat template would silently drop the reasoning of the last turn; switch its reasoning on in "
                f"data.chat_options, give the source `ignore: [messages.reasoning]`, or {REMEDY}"
            )
        if reasoning and is_kept and "reasoning_content" in turn and not self.dialect.reasoning_key:
            self.notes["turns have reasoning that the chat template has no place for, so it goes in <think>"] += 1
        return is_kept

    def _escaped(self, value: Any) -> Any:
        """Return the value with `BREAK` inside every special token that was typed in it."""
        if isinstance(value, str):
            return self._special.sub(lambda match: match[0][0] + BREAK + match[0][1:], value)
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return [self._escaped(item) for item in value] if isinstance(value, list) else value


def _is_trained(turn: Message) -> bool:
    return turn["role"] == "assistant" and "weight" not in turn and bool(marks_of(turn, 0))


def _leading_to(turns: list[Message], i: int) -> list[Message]:
    """Return a short conversation that ends as the turns before turn `i` do.

    Rendering all of them for each turn would take quadratic time.
    """
    question = next((n for n in reversed(range(i)) if turns[n]["role"] == "user"), None)
    if question is None:
        return turns[:i]
    system = turns[:1] if turns[0]["role"] == "system" else []
    last_call = next((n for n in reversed(range(question, i)) if turns[n]["role"] == "assistant"), question + 1)
    return [*system, turns[question], *turns[last_call:i]]
