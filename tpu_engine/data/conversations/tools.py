"""Convert tools, calls and results, as OpenAI, Anthropic, Gemini and Bedrock write them, into OpenAI's format."""

from typing import Any

from tpu_engine.data.columns import as_json, as_list, as_text, from_json, is_empty, maybe_from_json
from tpu_engine.data.conversations.fields import Fields, fold_key
from tpu_engine.data.conversations.python_types import as_schema
from tpu_engine.data.record import BadRow

FunctionJson = dict[str, Any]
"""This is a tool, or a call of one, in OpenAI's format."""

CALL_ID = ("callid", "id", "toolcallid", "tooluseid")  # A Responses item has an `id` of its own beside the call's.
_ARGUMENTS = ("arguments", "parameters", "args", "input", "params", "kwargs")
_SCHEMA = ("parameters", "inputschema", "parametersjsonschema")
_TEXT_TYPES = ("text", "input_text", "output_text")


def as_tools(value: Any) -> list[FunctionJson] | None:
    listed = as_list(from_json(value or None, "tools") or [])
    functions = [function for tool in listed for function in _declared(from_json(tool, "tools"))]
    return [{"type": "function", "function": _definition(function)} for function in functions] or None


def _declared(tool: Any) -> list[Any]:
    """Return the functions that one entry of `tools` declares. Gemini lists several in one."""
    if not isinstance(tool, dict):
        return [tool]
    inside = {fold_key(key): value for key, value in tool.items()}
    if isinstance(inside.get("functiondeclarations"), list):
        return inside["functiondeclarations"]
    return [inside.get("function") or inside.get("toolspec") or tool]


def _definition(function: Any) -> FunctionJson:
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("bad_messages", "tools has a function without a name")
    definition = {}
    for key, value in function.items():
        if fold_key(key) in _SCHEMA:
            is_wrapped = isinstance(value, dict) and list(value) == ["json"]  # Bedrock wraps the schema so.
            definition["parameters"] = as_schema(maybe_from_json(value["json"] if is_wrapped else value))
        elif (key, value) != ("type", "function"):  # The Responses API has no `function` around the rest.
            definition[key] = value
    return definition


def holds_calls(value: Any) -> bool:
    """Return whether the value is a call or a list of calls, each with a name and arguments and nothing else."""
    return bool(value) and all(map(_is_call, as_list(value)))


def calling(calls: Any) -> dict[str, Any]:
    """Return a turn of the assistant's that makes these calls, and says nothing."""
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _is_call(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    function = value["function"] if isinstance(value.get("function"), dict) else value
    keys = set(map(fold_key, function)) - {"type", *CALL_ID}
    return isinstance(function.get("name"), str) and len(keys) == 2 and not keys.isdisjoint(_ARGUMENTS)


def as_call(call: Fields) -> FunctionJson:
    """Read a tool call, whose name and arguments may be beside its id or inside `function`."""
    call.take("type", "index")
    call_id = call.take(*CALL_ID)
    inside = maybe_from_json(call.take("function"))
    function = call.inner(inside, "function") if isinstance(inside, dict) and inside else call
    name = function.take("name", "toolname") or inside
    if not isinstance(name, str):
        raise BadRow("bad_messages", f"{call.place} has a function without a name")

    arguments = function.take(*_ARGUMENTS)
    if arguments is None:
        arguments = call.take(*_ARGUMENTS)
    if arguments is None and (unknown := function.left()):
        raise BadRow("bad_messages", f"{function.place} has no `arguments`; if {unknown[0]!r} holds them, rename it")
    # OpenAI's arguments are JSON text, which most templates would quote a second time. Some files have done so too.
    while isinstance(arguments, str) and arguments:
        arguments = from_json(arguments, f"{function.place}.arguments")
    function.report_unused()
    call.report_unused()

    made = {"type": "function", "function": {"name": name, "arguments": arguments or {}}}
    if call_id:
        made["id"] = call_id
    return made


def result_text(content: Any, place: str) -> str:
    """Return a tool's result as text. Text parts are joined, and anything else is data, which is written as JSON."""
    if not isinstance(content, list | dict):
        return as_text(content, place)
    if isinstance(content, list) and content and all(_is_text_part(part, len(content) == 1) for part in content):
        return "".join(part["text"] if "text" in part else part["value"] for part in content)
    for part in as_list(content):
        if _is_media_part(part):
            raise BadRow("not_text", f"{place} has an image or a file in a tool's result, and only text is read")
    return as_json(content)


def _is_text_part(part: Any, is_alone: bool) -> bool:
    """Return whether a part holds text and no other data.

    Without a type, only a lone part counts, since `text` is a common key.
    """
    if not isinstance(part, dict):
        return False
    keys = {key for key, value in part.items() if key == "text" or not is_empty(value)} - {"type", "cache_control"}
    if part.get("type") in _TEXT_TYPES and keys in ({"text"}, {"value"}):
        return isinstance(part[keys.pop()], str)
    return is_alone and list(part) == ["text"] and isinstance(part["text"], str)


def _is_media_part(part: Any) -> bool:
    is_typed = isinstance(part, dict) and part.get("type") in ("image", "image_url", "input_image", "document")
    return is_typed and (isinstance(part.get("source"), dict) or "image_url" in part)
