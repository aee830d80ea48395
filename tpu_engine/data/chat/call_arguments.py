"""Parse the arguments of a tool call, for the formats that write them without quotes or as Python."""

import ast
import json
from typing import Any

from tpu_engine.data.conversations.tools import FunctionJson

Schema = dict[str, Any]
JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
JSON_NAMES = {"true": True, "false": False, "null": None}
MAX_DEPTH = 20  # References may go round in a circle.


def parameters_of(name: str, tools: list[FunctionJson]) -> Schema | None:
    """Return the JSON schema of a tool's parameters, or None if there is no such tool."""
    for tool in tools:
        if tool["function"]["name"] == name:
            parameters = tool["function"].get("parameters")
            return parameters if isinstance(parameters, dict) else {}
    return None


def typed(text: str, key: str, parameters: Schema) -> Any:
    """Return the value that an unquoted argument stands for.

    It stays text if its schema allows text, and not the type of that value.
    """
    properties = parameters.get("properties")
    kinds = _allowed_types(properties.get(key), parameters) if isinstance(properties, dict) else set()
    try:
        value = literal(text)
    except ValueError:
        return text
    is_taken_as_value = _json_type(value) in kinds - {"string"} or (
        _json_type(value) == "integer" and "number" in kinds
    )
    return text if "string" in kinds and not is_taken_as_value else value


def literal(text: str) -> Any:
    """Parse a JSON value that is written as JSON or as Python. Raise `ValueError` for anything else."""
    try:
        return json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return value_of(parse_expression(text))


def parse_expression(text: str) -> ast.expr:
    """Return the syntax tree of a Python expression, which is never run."""
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(str(error)) from None


def value_of(node: ast.expr | None) -> Any:
    """Return the JSON value of a Python literal, which may also use JSON's true, false and null."""
    match node:
        case ast.Name(id=name) if name in JSON_NAMES:
            return JSON_NAMES[name]
        case ast.List(elts=items):
            return [value_of(item) for item in items]
        case ast.Dict(keys=keys, values=values):
            return {str(value_of(key)): value_of(value) for key, value in zip(keys, values, strict=True)}
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.Constant(value=str() | int() | float() | None as value):
            return value
    raise ValueError("it is no JSON value")


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is no JSON value")


def _json_type(value: Any) -> str:
    return JSON_TYPES.get(type(value), "null")


def _allowed_types(schema: Any, root: Schema, depth: int = 0) -> set[str]:
    """Return the JSON types that a schema allows, following its references, unions and lists of values."""
    if not isinstance(schema, dict) or depth > MAX_DEPTH:
        return set()
    declared = schema.get("type")
    kinds = {kind for kind in (declared if isinstance(declared, list) else [declared]) if isinstance(kind, str)}
    kinds.update(map(_json_type, _listed(schema, "enum")))
    if "const" in schema:
        kinds.add(_json_type(schema["const"]))
    if schema.get("nullable"):
        kinds.add("null")
    inner = [*_listed(schema, "anyOf"), *_listed(schema, "oneOf"), *_listed(schema, "allOf")]
    if isinstance(schema.get("$ref"), str):
        inner.append(_resolve_reference(schema["$ref"], root))
    return kinds.union(*(_allowed_types(each, root, depth + 1) for each in inner))


def _listed(schema: Schema, key: str) -> list[Any]:
    return schema[key] if isinstance(schema.get(key), list) else []


def _resolve_reference(pointer: str, root: Schema) -> Any:
    found: Any = root
    for part in pointer.split("/")[1:]:
        found = found.get(part) if isinstance(found, dict) else None
    return found
