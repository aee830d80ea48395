"""Move the parts of a row from a provider's tuning file into the columns that the layouts know."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tpu_engine.data.columns import as_bool, maybe_from_json, named_columns
from tpu_engine.data.conversations.fields import fold_key
from tpu_engine.data.conversations.messages import holds_items
from tpu_engine.data.record import BadRow, Row
from tpu_engine.recipe.data import ROLE_OF, DataSource


class ProviderRow(NamedTuple):
    provider: str
    """The audit gives the layout this name."""
    columns: tuple[str, ...]
    """These are the normalised names of the columns that were read."""
    parts: Row


def in_usual_columns(row: Row, source: DataSource) -> tuple[str | None, Row]:
    """Return the provider whose format the row has, or None, and the row with its parts in the usual columns."""
    if _KEY_COLUMNS.isdisjoint(map(fold_key, row)):
        return None, row
    ignored = set(map(fold_key, source.ignore))
    cells = {
        fold_key(name): value for name, value in row.items() if value is not None and fold_key(name) not in ignored
    }
    for read in _READERS:
        if moved := read(cells):
            break
    else:
        return None, row

    # What the recipe itself says of a column or of a part comes first.
    named = {fold_key(column.split(".")[0]) for column in named_columns(source)}
    given = source.columns.keys() | source.template.keys()
    if "prompt" in given:
        given.add("messages")
    kept = {
        name: value for name, value in row.items() if fold_key(name) in named or fold_key(name) not in moved.columns
    }
    return moved.provider, kept | {part: value for part, value in moved.parts.items() if part not in given}


def _openai_preference(cells: Row) -> ProviderRow | None:
    if not {"preferredoutput", "nonpreferredoutput"} <= cells.keys():
        return None
    request = maybe_from_json(cells.get("input"))
    parts = {"chosen": cells["preferredoutput"], "rejected": cells["nonpreferredoutput"]}
    if not isinstance(request, dict):
        return ProviderRow("openai preference", ("preferredoutput", "nonpreferredoutput"), parts)
    parts |= {key if key in ("messages", "tools") else f"input.{key}": value for key, value in request.items()}
    return ProviderRow("openai preference", ("input", "preferredoutput", "nonpreferredoutput"), parts)


def _openai_responses(cells: Row) -> ProviderRow | None:
    """Read a request to the Responses API, whose answer is in `output` or is the last items of `input`."""
    request = maybe_from_json(cells.get("input"))
    if request is None or not (holds_items(request) or holds_items(maybe_from_json(cells.get("output")))):
        return None
    roles = {ROLE_OF.get(name) for name in cells}
    if not roles.isdisjoint({"messages", "prompt"}):
        return None
    earlier = _objects(request) or [{"role": "user", "content": cells["input"]}]
    parts: Row = {"messages" if roles.isdisjoint({"completion", "chosen"}) else "prompt": earlier}
    if "instructions" not in cells or "system" in roles:
        return ProviderRow("openai responses", ("input",), parts)
    return ProviderRow("openai responses", ("input", "instructions"), parts | {"system": cells["instructions"]})


def _gemini(cells: Row) -> ProviderRow | None:
    contents = maybe_from_json(cells.get("contents"))
    if not _objects(contents) or "messages" in cells or not ("parts" in contents[0] or "role" in contents[0]):
        return None
    parts = {"messages": contents}
    if "systeminstruction" in cells:
        parts["system"] = maybe_from_json(cells["systeminstruction"])
    if "completions" in cells:
        completions = maybe_from_json(cells["completions"])
        scored = {as_bool(each.get("score")): each.get("completion") for each in _objects(completions)}
        if scored.keys() != {True, False} or len(completions) != 2:
            raise BadRow("not_a_pair", "completions needs one completion with the score 1, and one with 0")
        parts |= {"chosen": scored[True], "rejected": scored[False]}
    return ProviderRow("gemini", ("contents", "systeminstruction", "completions"), parts)


def _bedrock(cells: Row) -> ProviderRow | None:
    messages = _objects(cells.get("messages"))
    config = maybe_from_json(cells.get("toolconfig"))
    has_tools = isinstance(config, dict) and "tools" in config
    if not (has_tools or str(cells.get("schemaversion")).startswith("bedrock") or _has_candidates(messages)):
        return None
    parts = {}
    if has_tools:
        parts = {key if key == "tools" else f"toolConfig.{key}": value for key, value in config.items()}
    if _has_candidates(messages):
        candidates = _objects(messages[-1]["candidates"])
        labelled = {str(each.get("preferenceLabel")): each for each in candidates}
        if labelled.keys() != {"preferred", "non-preferred"} or len(candidates) != 2:
            raise BadRow("not_a_pair", "candidates needs one answer that is preferred, and one that is non-preferred")
        parts["messages"] = messages[:-1]
        for part, label in (("chosen", "preferred"), ("rejected", "non-preferred")):
            parts[part] = {"role": "assistant", **labelled[label], "preferenceLabel": None}
    return ProviderRow("bedrock", ("schemaversion", "toolconfig") if has_tools else ("schemaversion",), parts)


def _has_candidates(messages: list[Row]) -> bool:
    return bool(messages and messages[-1].get("candidates"))


def _llama_factory_pair(cells: Row) -> ProviderRow | None:
    if "chosen" in cells or not {"chosenmessages", "rejectedmessages"} <= cells.keys():
        return None
    parts = {"chosen": cells["chosenmessages"], "rejected": cells["rejectedmessages"]}
    return ProviderRow("preference", ("chosenmessages", "rejectedmessages"), parts)


def _objects(value: Any) -> list[Row]:
    """Return the value if it is a list of objects, and otherwise an empty list."""
    return value if isinstance(value, list) and all(isinstance(item, dict) for item in value) else []


_READERS: list[Callable[[Row], ProviderRow | None]] = [
    _openai_preference,
    _openai_responses,
    _gemini,
    _bedrock,
    _llama_factory_pair,
]
# No reader applies to a row that has none of these columns.
_KEY_COLUMNS = {"preferredoutput", "input", "contents", "messages", "chosenmessages"}
