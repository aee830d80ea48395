"""Rewrite the rows of xlam, SQuAD, HelpSteer3 and glaive into the columns and the shapes that the layouts know."""

import json
import re
from collections.abc import Callable
from typing import Any

from tpu_engine.data.columns import as_list, fold_name, maybe_from_json, named_columns
from tpu_engine.data.conversations.fields import fold_key
from tpu_engine.data.conversations.tools import calling, holds_calls
from tpu_engine.data.record import BadRow, Row
from tpu_engine.errors import BadInput
from tpu_engine.recipe.data import ROLE_OF, DataSource

_GLAIVE_ROLES = {"USER": "user", "ASSISTANT": "assistant", "FUNCTION RESPONSE": "tool"}
_GLAIVE_END = "<|endoftext|>"
_QUOTED_ARGUMENTS = re.compile(r"""(.*?"arguments":\s*)'(.*)'(\s*\})""", re.DOTALL)
_TOOL_START = re.compile(r'\{\s*"name"')
_RESPONSES = ("response1", "response2")


class _Columns:
    """This is a row that is being rewritten.

    Columns go by their normalised names, and the recipe's word comes first.
    """

    def __init__(self, row: Row, source: DataSource, prompts_only: bool) -> None:
        self.row = dict(row)
        self.source = source
        self.prompts_only = prompts_only
        ignored = set(map(fold_key, source.ignore))
        self.names = {fold_key(name): name for name, value in row.items() if value is not None}
        self.names = {key: name for key, name in self.names.items() if key not in ignored}

    def get(self, column: str) -> Any:
        return self.row.get(self.names.get(column, ""))

    def explicit_column(self, part: str) -> str:
        """Return the column that the recipe names for a part, or an empty string if it names none."""
        return fold_key(self.source.columns.get(part, ""))

    def is_open(self, *parts: str) -> bool:
        """Return whether neither the recipe nor a column's name gives one of these parts."""
        given = {*self.source.columns, *self.source.template, *(ROLE_OF.get(fold_name(n)) for n in self.names.values())}
        return given.isdisjoint(parts)

    def may_hold(self, column: str, part: str, *rivals: str) -> bool:
        """Return whether the recipe names the column for the part, or nothing else gives the part or its rivals."""
        is_named = column in {fold_key(name.split(".")[0]) for name in named_columns(self.source)}
        return self.explicit_column(part) == column or (self.is_open(part, *rivals) and not is_named)

    def put(self, column: str, part: str, value: Any) -> None:
        """Replace a column with `value`, which was made of it, and have that read as the part."""
        name = self.names[column]
        del self.row[name]
        self.row[name if self.explicit_column(part) == column else part] = value


def in_known_shapes(row: Row, source: DataSource, prompts_only: bool) -> tuple[str | None, Row]:
    """Return the data set whose format the row has, or None, and the row as the layouts read it."""
    for column in sorted(_READERS.keys() & map(fold_key, row)):
        columns = _Columns(row, source, prompts_only)
        if label := _READERS[column](columns):
            return label, columns.row
    return None, row


def _answers(columns: _Columns) -> str | None:
    """Read an `answers` column, which has xlam's calls or SQuAD's spans. Of several spans, the first is read."""
    has_prompt = not columns.is_open("prompt")
    if not (has_prompt and columns.may_hold("answers", "completion", "messages", "chosen", "text")):
        return None
    answers = maybe_from_json(columns.get("answers"))
    if "tools" in map(fold_key, columns.row) and holds_calls(answers):
        columns.put("answers", "completion", columns.get("answers") if columns.prompts_only else calling(answers))
        return "xlam"
    spans = as_list(answers)
    if all(isinstance(span, dict) and {"text", "answer_start"} <= span.keys() for span in spans):
        texts = [text for span in spans for text in as_list(span["text"])]
        columns.put("answers", "completion", texts[0] if texts else "")
        return "squad"
    return None


def _glaive(columns: _Columns) -> str | None:
    chat = columns.get("chat")
    if not (_is_glaive_chat(chat) and columns.may_hold("chat", "messages", "prompt", "chosen", "text")):
        return None
    columns.put("chat", "messages", _glaive_messages(chat))
    system = columns.get("system")
    if isinstance(system, str) and system.lstrip().startswith("SYSTEM:"):
        words, tools = _split_glaive_system(system)
        columns.row[columns.names["system"]] = words
        if tools and columns.is_open("tools"):
            columns.row["tools"] = tools
    return "glaive"


def _is_glaive_chat(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("USER:")


def _glaive_messages(chat: str) -> list[Row]:
    """Convert one of glaive's transcripts into messages."""
    # Where turns begin on lines of their own, a "USER:" within a line is something that was said.
    gap = r"\n" if "\nASSISTANT:" in chat else r"\s"
    pieces = re.split(rf"(?:^|{gap}|{re.escape(_GLAIVE_END)} *)({'|'.join(_GLAIVE_ROLES)}):", chat.strip())
    texts = [text.strip().removesuffix(_GLAIVE_END).strip() for text in pieces[2::2]]
    return [_glaive_message(_GLAIVE_ROLES[speaker], text) for speaker, text in zip(pieces[1::2], texts, strict=True)]


def _split_glaive_system(system: str) -> tuple[str, list[Row]]:
    """Split glaive's system prompt into its own words, and the tools that it lists after them as JSON objects."""
    rest = system.strip().removeprefix("SYSTEM:")
    words = []
    tools = []
    while start := _TOOL_START.search(rest):
        try:
            tool, end = json.JSONDecoder().raw_decode(rest, start.start())
        except ValueError as error:
            raise BadRow("bad_messages", f"system lists a function that is not JSON: {error}") from None
        words.append(rest[: start.start()].strip().removesuffix(" -"))
        tools.append(tool)
        rest = rest[end:]
    return "\n".join(filter(None, [*words, rest.strip()])), tools


def _glaive_message(role: str, text: str) -> Row:
    said, *calls = text.split("<functioncall>")
    if role != "assistant" or not calls:
        return {"role": role, "content": text}
    return {"role": role, "content": said.strip(), "tool_calls": [_glaive_call(call) for call in calls]}


def _glaive_call(call: str) -> str:
    """Return one of glaive's calls as JSON text. It puts the arguments' JSON between single quotes."""
    call = call.strip().removesuffix("</functioncall>").strip()
    if quoted := _QUOTED_ARGUMENTS.fullmatch(call):
        return quoted[1] + quoted[2].replace("\\'", "'") + quoted[3]
    return call


def _helpsteer3(columns: _Columns) -> str | None:
    """Read HelpSteer3's graded pair. A grade below 0 prefers the first response, and one above 0 the second."""
    grade = columns.get("overallpreference")
    if columns.prompts_only or grade is None or not columns.names.keys() >= set(_RESPONSES):
        return None
    if columns.explicit_column("chosen") in _RESPONSES:
        name = columns.names["overallpreference"]
        raise BadInput(
            f"{name} says which response is better in each row, so neither is always the chosen one; "
            f"take chosen and rejected out of the source's `columns` or, if it means something else, `ignore: [{name}]`"
        )
    if not columns.is_open("chosen", "rejected", "completion", "text"):
        return None
    if str(grade).strip().removesuffix(".0") not in {str(number) for number in range(-3, 4)}:
        raise BadRow("not_a_pair", f"overall_preference is {grade!r:.60}, not a whole number from -3 to 3")
    if float(grade) == 0:
        raise BadRow("tie", "overall_preference is 0, so neither response is better")
    better, worse = _RESPONSES if float(grade) < 0 else _RESPONSES[::-1]
    columns.put(better, "chosen", columns.get(better))
    columns.put(worse, "rejected", columns.get(worse))
    del columns.row[columns.names["overallpreference"]]
    return "helpsteer3"


# A reader is tried only on rows that have its column.
_READERS: dict[str, Callable[[_Columns], str | None]] = {
    "answers": _answers,
    "chat": _glaive,
    "overallpreference": _helpsteer3,
}
