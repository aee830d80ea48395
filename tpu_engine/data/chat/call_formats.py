"""Model families write tool calls in several formats, and each format has a function here that parses it.

Such a function gets a turn's text from where a call opens, with its special tokens. It returns the calls that are
complete there and where they end, and raises `ValueError` if there are none.
"""

import ast
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from tpu_engine.data.chat.call_arguments import literal, parameters_of, parse_expression, typed, value_of
from tpu_engine.data.conversations.tools import FunctionJson

GEMMA_QUOTE = '<|"|>'
NAME = r"([\w.-]+)"
_V3_CALLS, _V3_CALL, _V3_BETWEEN, _V3_CALL_END, _V3_CALLS_END = (
    f"<\uff5c{words}\uff5c>".replace(" ", "\u2581")
    for words in ("tool calls begin", "tool call begin", "tool sep", "tool call end", "tool calls end")
)
_BARE_KEY = re.compile(r"([{,])\s*([^{}\[\],:]+):")


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]

    def as_json(self, call_id: str) -> FunctionJson:
        """Return the call as OpenAI's API gives it."""
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": call_id, "type": "function", "function": function}


class ReadCalls(NamedTuple):
    calls: list[ToolCall]
    end: int


class CallFormat(NamedTuple):
    """A call format has the marks that open a call, and the function that parses what follows."""

    openings: tuple[str, ...]
    inner_marks: str
    """This text holds every other mark that may be a special token inside a call."""
    read: Callable[[str, list[FunctionJson]], ReadCalls]
    leads_the_answer: bool = False
    """If true, a call counts as one only where no text comes before it."""


def _tagged_json(text: str, tools: list[FunctionJson]) -> ReadCalls:
    """Parse JSON after a tag, as `chatml`, Qwen 2.5 and 3, SmolLM3, `mistral` and Mistral up to Nemo write it."""
    opening = _match(r"(?:<tool_call>|\[TOOL_CALLS\])\s*", text)
    value, end = _json_at(text, opening.end())
    objects = value if isinstance(value, list) and value else [value]
    closing = _match(r"(?:\s*</tool_call>)?", text, end)
    return ReadCalls([_as_call(call) for call in objects], closing.end())


def _bare_json(text: str, tools: list[FunctionJson]) -> ReadCalls:
    """Parse a bare JSON call, as Llama 3.1 and later write it. Only its name tells it from an answer in JSON."""
    value, end = _json_at(text, 0)
    call = _as_call(value)
    if parameters_of(call.name, tools) is None:
        raise ValueError("there is no such tool")
    return ReadCalls([call], end)


def _name_then_json(text: str, tools: list[FunctionJson]) -> ReadCalls:
    """Parse Mistral 3's call, which is a name and then the arguments as JSON."""
    head = _match(rf"\[TOOL_CALLS\]\s*{NAME}\s*(?:\[CALL_ID\]\s*\w+\s*)?\[ARGS\]\s*", text)
    arguments, end = _json_at(text, head.end())
    return ReadCalls([_as_call({"name": head[1], "arguments": arguments})], end)


def _harmony(text: str, tools: list[FunctionJson]) -> ReadCalls:
    """Parse gpt-oss's call, which is named in the header of a message."""
    head = _match(rf"to=functions\.{NAME}.{{0,80}}?<\|message\|>\s*", text)
    arguments, end = _json_at(text, head.end())
    return ReadCalls([_as_call({"name": head[1], "arguments": arguments})], end)


def _invoked_json(text: str, tools: list[FunctionJson]) -> ReadCalls:
    """Parse Inkling's call, which is a JSON object after one token."""
    value, end = _json_at(text, text.index(">") + 1)
    return ReadCalls([_as_call(value)], end)


def _gemma(text: str, tools: list[FunctionJson]) -> ReadCalls:
    """Parse Gemma 4's call, which is JSON with bare keys and with a token for the quotation mark."""
    found = _match(rf"<\|tool_call>call:{NAME}(\{{.*?\}})<tool_call\|>", text)
    pieces = found[2].split(GEMMA_QUOTE)
    as_json = ""
    for number, piece in enumerate(pieces):
        is_quoted = number % 2 == 1
        as_json += json.dumps(piece, ensure_ascii=False) if is_quoted else _BARE_KEY.sub(r'\1"\2":', piece)
    return ReadCalls([_as_call({"name": found[1], "arguments": literal(as_json)})], found.end())


def _deepseek_v3(text: str, tools: list[FunctionJson]) -> ReadCalls:
    """Parse DeepSeek-V3's calls. Each has a name and then JSON, which was in a code block before V3.1."""
    calls: list[ToolCall] = []
    position = len(_V3_CALLS)
    while not (calls and (position == len(text) or text.startswith(_V3_CALLS_END, position))):
        head = _match(rf"\s*{_V3_CALL}(?:function{_V3_BETWEEN}{NAME}\n```json\n|{NAME}{_V3_BETWEEN})", text, position)
        arguments, end = _json_at(text, head.end())
        calls.append(_as_call({"name": head[1] or head[2], "arguments": arguments}))
        position = _match(rf"\s*(?:```)?(?:{_V3_CALL_END}\s*|$)", text, end).end()  # One template stops at that mark.
    return ReadCalls(calls, _match(f"(?:{_V3_CALLS_END})?", text, position).end())


def _python(opening: str, closing: str) -> CallFormat:
    """Make the format of calls that are Python expressions, in a list or one on each line."""

    def read(text: str, tools: list[FunctionJson]) -> ReadCalls:
        for ending in re.finditer(re.escape(closing), text):  # An argument may hold the closing tag too.
            try:
                return ReadCalls(_python_calls(text[len(opening) : ending.start()]), ending.end())
            except ValueError:
                continue
        raise ValueError("no call is whole")

    return CallFormat((opening,), closing, read)


def _python_calls(source: str) -> list[ToolCall]:
    listed = parse_expression(source) if source.lstrip().startswith("[") else None
    nodes = listed.elts if isinstance(listed, ast.List) else map(parse_expression, source.strip().split("\n"))
    calls = []
    for node in nodes:
        if not isinstance(node, ast.Call) or node.args:
            raise ValueError("it is no call with named arguments")
        name = ast.unparse(node.func).replace(" ", "")  # A name with a hyphen parses as a difference.
        calls.append(ToolCall(name, {str(keyword.arg): value_of(keyword.value) for keyword in node.keywords}))
    if not calls:
        raise ValueError("the list is empty")
    return calls


class _Tags(NamedTuple):
    """These patterns describe a format that puts each argument, unquoted, in tags of its own."""

    opening: str  # This is plain text, and comes before the first call.
    call: str  # This matches up to a call's first argument, and captures the tool's name.
    argument: str  # This matches up to an argument's value, and captures its key.
    argument_end: str
    call_end: str
    closing: str  # This follows the last call.


def _tagged(tags: _Tags, inner_marks: str) -> CallFormat:
    """Make the format of calls whose arguments are in tags.

    A value ends only at a closing tag that is followed by another argument, or by the complete end of the call.
    """
    ends_call = rf"\s*{tags.call_end}\s*(?:{tags.call}|{tags.closing})" if tags.call_end else rf"\s*{tags.closing}"
    argument = re.compile(rf"\s*{tags.argument}(.*?){tags.argument_end}(?=\s*{tags.argument}|{ends_call})", re.DOTALL)
    closing = re.compile(rf"\s*{tags.closing}")

    def read(text: str, tools: list[FunctionJson]) -> ReadCalls:
        calls: list[ToolCall] = []
        position = len(tags.opening)
        while not (calls and (end := closing.match(text, position))):
            head = _match(rf"\s*{tags.call}", text, position)
            parameters = parameters_of(head[1], tools) or {}
            arguments: dict[str, Any] = {}
            position = head.end()
            while found := argument.match(text, position):
                arguments[found[1]] = typed(found[2], found[1], parameters)
                position = found.end()
            position = _match(rf"\s*{tags.call_end}", text, position).end()
            calls.append(ToolCall(head[1], arguments))
        return ReadCalls(calls, end.end())

    return CallFormat((tags.opening,), inner_marks, read)


_QWEN = _Tags(
    opening="<tool_call>",
    call=f"<function={NAME}>",
    argument=r"<parameter=([^>\n]+)>\n?",
    argument_end=r"\n?</parameter>",
    call_end="</function>",
    closing="</tool_call>",
)
_GLM = _Tags(
    opening="<tool_call>",
    call=NAME,
    argument=r"<arg_key>([^<\n]+)</arg_key>\s*<arg_value>",
    argument_end="</arg_value>",
    call_end="",
    closing="</tool_call>",
)
_MUSE = _Tags(
    opening="<atem:function_calls>",
    call=f'<atem:invoke name="{NAME}">',
    argument='<atem:parameter name="([^"\n]+)">',
    argument_end="</atem:parameter>",
    call_end="</atem:invoke>",
    closing="</atem:function_calls>",
)
_DSML = "\uff5cDSML\uff5c"
_DEEPSEEK = _Tags(
    opening=f"<{_DSML} calls>",
    call=f'<{_DSML} invoke name="{NAME}">',
    argument=f'<{_DSML} parameter name="([^"\n]+)" string="\\w+">',
    argument_end=f"</{_DSML} parameter>",
    call_end=f"</{_DSML} invoke>",
    closing=f"</{_DSML} calls>",
)

FORMATS = (
    CallFormat(("<tool_call>", "[TOOL_CALLS]"), "</tool_call>", _tagged_json),
    CallFormat(("{",), "", _bare_json, leads_the_answer=True),
    CallFormat(("[TOOL_CALLS]",), "[CALL_ID][ARGS]", _name_then_json),
    CallFormat(("to=functions.",), "<|channel|><|constrain|><|message|>", _harmony),
    CallFormat(("<|content_invoke_tool_json|>",), "", _invoked_json),
    CallFormat(("<|tool_call>",), f"{GEMMA_QUOTE}<tool_call|>", _gemma),
    CallFormat((_V3_CALLS,), _V3_CALL + _V3_BETWEEN + _V3_CALL_END + _V3_CALLS_END, _deepseek_v3),
    _python("<|tool_call_start|>", "<|tool_call_end|>"),
    _python("<function_calls>", "</function_calls>"),
    _tagged(_QWEN, "<function=</function><parameter=</parameter></tool_call>"),
    _tagged(_GLM, "<arg_key></arg_key><arg_value></arg_value></tool_call>"),
    _tagged(_MUSE, "</atem:parameter></atem:invoke></atem:function_calls>"),
    _tagged(_DEEPSEEK, f"</{_DSML} parameter></{_DSML} invoke></{_DSML} calls>"),
)
"""A chat template's format is the first of these that reads back a call which it has written."""


def _match(pattern: str, text: str, position: int = 0) -> re.Match[str]:
    if found := re.compile(pattern, re.DOTALL).match(text, position):
        return found
    raise ValueError("no call is whole")


def _json_at(text: str, position: int) -> tuple[Any, int]:
    try:
        return json.JSONDecoder(strict=False).raw_decode(text, position)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _as_call(call: Any) -> ToolCall:
    """Return the call that a JSON object describes. Raise `ValueError` if it describes none."""
    if isinstance(call, dict) and isinstance(call.get("name"), str):
        arguments: Any = next((call[key] for key in ("arguments", "parameters", "args") if key in call), {})
        if isinstance(arguments, dict):
            return ToolCall(call["name"], arguments)
    raise ValueError("it is no call")
