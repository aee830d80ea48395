"""Gather what one turn holds from its text or its parts, which may be Anthropic's, Bedrock's or Gemini's."""

import re
from dataclasses import dataclass, field
from typing import Any

from tpu_engine.data.columns import as_bool, as_json, as_list, as_text, from_json
from tpu_engine.data.conversations.fields import Fields
from tpu_engine.data.conversations.tools import CALL_ID, FunctionJson, as_call, result_text
from tpu_engine.data.conversations.training_keys import NO_IMAGES, NO_VIDEO, is_trained
from tpu_engine.data.record import BadRow
from tpu_engine.errors import BadInput

# A part says what it is by its `type` or, in Gemini's and Bedrock's rows, by its one key.
_CALL_TYPES = ("tool_use", "tool_call", "function_call")
_RESULT_TYPES = ("tool_result", "tool_response", "function_call_output")
_REASONING_TYPES = ("thinking", "reasoning", "reasoning_text")
_TEXT_TYPES = ("", "text", "input_text", "output_text", "refusal")
_UNTRAINABLE_TYPES = ("redacted_thinking",)


@dataclass
class ToolResult:
    text: str
    name: Any
    call_id: Any


@dataclass
class TurnContent:
    role: str
    text: str = ""
    reasoning: str = ""
    calls: list[FunctionJson] = field(default_factory=list)
    results: list[ToolResult] = field(default_factory=list)
    """Providers other than OpenAI put the results of tools in the user's turn."""
    _flags: set[bool | None] = field(default_factory=set)

    def add_content(self, content: Any, turn: Fields, key: str) -> None:
        if not isinstance(content, list):
            self._add_text(as_text(content, turn.place))
            return
        for i, part in enumerate(content):
            if isinstance(part, str):
                self._add_text(part)
            elif isinstance(part, dict):
                self._add_part(turn.inner(part, f"{key}[{i}]"))
            else:
                raise BadRow("not_text", f"{turn.place}.{key}[{i}] is {part!r:.60}, which is neither text nor a part")

    def add_calls(self, calls: Any, turn: Fields) -> None:
        for call in as_list(from_json(calls, turn.place)):
            fields = turn.inner(from_json(call, turn.place), "tool_calls[]")
            self._flags.add(is_trained(fields, self.role))
            self.calls.append(as_call(fields))

    def is_trained(self, turn: Fields) -> bool:
        """Return whether the turn is trained on, going by its own keys or else by those of its parts and calls."""
        own = is_trained(turn, self.role)
        flags = {own is not False if flag is None else flag for flag in self._flags}
        if self.role != "assistant" or not flags:
            return own is not False
        if len(flags) > 1:
            raise mixed_flags(turn.place)
        return flags.pop() and own is not False

    def _add_text(self, text: str) -> None:
        self.text += text
        if text:
            self._flags.add(None)

    def _add_part(self, part: Fields) -> None:
        kind = as_text(part.take("type"), part.place).lower()
        if kind in _UNTRAINABLE_TYPES or part.has("cachepoint"):
            part.log.add_unused(f"{part.place}.{kind or 'cachePoint'}")
            return
        if kind in _CALL_TYPES or part.has("functioncall") or part.has("tooluse"):
            self._flags.add(is_trained(part, self.role))
            self.calls.append(as_call(_body(part, "functioncall", "tooluse", "toolcall", "value")))
        elif kind in _RESULT_TYPES or part.has("functionresponse") or part.has("toolresult"):
            is_trained(part, "tool")
            self.results.append(_result(_body(part, "functionresponse", "toolresult")))
        else:
            if kind in _REASONING_TYPES or part.has("reasoningcontent") or as_bool(part.take("thought")):
                self.reasoning += _reasoning(part)
            else:
                self.text += _text(part, kind)
            self._flags.add(is_trained(part, self.role))
        part.report_unused()


def mixed_flags(place: str) -> BadInput:
    return BadInput(
        f"{place} has a part or a call whose weight or loss flag differs from the others', but a turn is trained on "
        "whole or not at all; give them all the same or, to train on every turn, list `messages.KEY` in the source's "
        "`ignore`"
    )


def reasoning_of_item(item: Fields) -> str:
    """Return the text of a reasoning item of the Responses API, or its summary if it has no text."""
    blocks = item.take("content", "text", "summary")
    texts = (_reasoning(item.inner({"text": block}, "content[]")) for block in as_list(blocks))
    return "\n\n".join(filter(None, texts))


def _body(part: Fields, *wrappers: str) -> Fields:
    """Return the object inside the part that holds a call or a result, or else the part itself."""
    inside = part.take(*wrappers)
    return part if inside is None else Fields(from_json(inside, part.place), part.place, part.log)


def _text(part: Fields, kind: str) -> str:
    text = part.take("text", "value", "content", "refusal") if kind in _TEXT_TYPES else part.take("text")
    if text is None:
        what = kind if kind not in _TEXT_TYPES else next(iter(part.left()), kind)
        why = "only text is read"
        if re.search("video|audio", f"{what} {part.peek('inlinedata')!r:.80} {part.peek('filedata')!r:.200}"):
            why = NO_VIDEO
        elif "image" in what:
            why = f"{why}, as {NO_IMAGES}"
        raise BadRow("not_text", f"{part.place} is a part of type {what!r}, and {why}")
    return as_text(text, part.place)


def _reasoning(part: Fields) -> str:
    """Return the text of a part that is reasoning, however deeply its provider wraps it."""
    inside = part.take("thinking", "reasoning", "reasoningcontent", "reasoningtext", "text", "value", "content")
    texts = []
    for item in as_list(inside):
        if isinstance(item, dict):
            inner = Fields(item, part.place, part.log)
            inner.take("type")
            texts.append(_reasoning(inner))
            inner.report_unused()
        else:
            texts.append(as_text(item, part.place))
    return "".join(texts)


def _result(result: Fields) -> ToolResult:
    content = result.take("content", "response", "output", "result", "value")
    if isinstance(content, list):
        content = [_bedrock_text(block) for block in content]
    made = ToolResult(result_text(content, result.place), result.take("name"), result.take(*CALL_ID))
    result.report_unused()
    return made


def _bedrock_text(block: Any) -> Any:
    """Convert a block of a result to a text part, if it is Bedrock's text or JSON."""
    if isinstance(block, dict) and list(block) == ["json"]:
        return {"type": "text", "text": as_json(block["json"])}
    if isinstance(block, dict) and list(block) == ["text"]:
        return {"type": "text", **block}
    return block
