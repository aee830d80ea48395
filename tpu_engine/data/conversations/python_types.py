"""Convert a tool's parameters as xlam lists them, by name and with Python's types, into a JSON schema."""

import ast
import functools
import re
from typing import Any

_JSON_TYPES = {
    **dict.fromkeys(("str", "string", "callable"), "string"),
    **dict.fromkeys(("int", "integer"), "integer"),
    **dict.fromkeys(("float", "number"), "number"),
    **dict.fromkeys(("bool", "boolean"), "boolean"),
    **dict.fromkeys(("list", "tuple", "set", "array"), "array"),
    **dict.fromkeys(("dict", "object"), "object"),
}
_MAY_BE_LEFT_OUT = re.compile(r",\s*(?:optional|default).*", re.IGNORECASE | re.DOTALL)


def as_schema(parameters: Any) -> Any:
    """Return the JSON schema of parameters that are listed by name. Anything else, such as a schema, stays as it is."""
    if not (isinstance(parameters, dict) and parameters and all(map(_is_parameter, parameters.values()))):
        return parameters
    properties = {name: _property(parameter) for name, parameter in parameters.items()}
    required = [name for name, parameter in parameters.items() if _is_required(parameter)]
    return {"type": "object", "properties": properties, "required": required}


def _is_parameter(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("type"), str)


def _is_required(parameter: dict[str, Any]) -> bool:
    """Return whether a parameter is required.

    A `default` is no sign: xlam gives most required ones an example there.
    """
    if isinstance(parameter.get("required"), bool):
        return parameter["required"]
    return not (_MAY_BE_LEFT_OUT.search(parameter["type"]) or parameter["type"].startswith("Optional["))


def _property(parameter: dict[str, Any]) -> dict[str, Any]:
    rest = {key: value for key, value in parameter.items() if key != "type"}
    if isinstance(rest.get("required"), bool):
        del rest["required"]
    return _schema_of_text(_MAY_BE_LEFT_OUT.sub("", parameter["type"]).strip()) | rest


@functools.lru_cache(256)
def _schema_of_text(annotation: str) -> dict[str, Any]:
    """Return the schema of a type such as `List[int]`. One that cannot be parsed allows any value."""
    try:
        return _schema_of(ast.parse(annotation[:200], mode="eval").body)
    except (SyntaxError, ValueError):
        return {}


def _schema_of(node: ast.expr) -> dict[str, Any]:
    outer = node
    inner: list[ast.expr] = []
    if isinstance(node, ast.Subscript):
        outer = node.value
        inner = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    name = outer.id.lower() if isinstance(outer, ast.Name) else ""
    members = [_schema_of(member) for member in inner]
    if name == "optional" and members:
        return members[0]
    if name == "union" and members and all(members):
        return {"anyOf": members}
    schema: dict[str, Any] = {"type": _JSON_TYPES[name]} if name in _JSON_TYPES else {}
    if schema == {"type": "array"} and members and members[0] and all(each == members[0] for each in members):
        schema["items"] = members[0]
    return schema
