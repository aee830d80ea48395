"""Detect a row's layout, and which column holds each of its parts, going by the columns' names alone."""

from typing import NamedTuple

from tpu_engine.data.columns import fold_name, named_columns
from tpu_engine.data.conversations.fields import fold_key
from tpu_engine.data.encoding.example_types import ExampleType
from tpu_engine.data.layouts.sample import FINAL_ANSWERS
from tpu_engine.data.record import BadRow
from tpu_engine.errors import BadInput
from tpu_engine.recipe.data import ROLE_OF, TOLD_ONLY, DataSource


class Parts(NamedTuple):
    needed: tuple[str, ...]
    optional: tuple[str, ...]


LAYOUTS = {
    "preference": Parts(("chosen", "rejected"), ("prompt", "messages", "input", "system", "history", "tools")),
    "messages": Parts(("messages",), ("system", "tools", "completion", "reasoning", "label")),
    "prompt/completion": Parts(("prompt", "completion"), ("input", "system", "history", "tools", "reasoning", "label")),
    "text": Parts(("text",), ()),
    "prompt": Parts(("prompt",), ("input", "system", "history", "tools")),
}
# A layout is known by this name if its prompt or its messages are in this column.
FAMILIAR_NAMES = {"instruction": "alpaca", "question": "question/answer", "conversations": "sharegpt"}
# These hints show, for each example type, how to name columns with which its methods can train.
PAIR_HINT = "`columns: {prompt: COLUMN, chosen: COLUMN, rejected: COLUMN}`"
HINTS_BY_ANSWERS = {
    0: "`columns: {prompt: COLUMN}` or, with a reference, `columns: {prompt: COLUMN, completion: COLUMN}`",
    1: "`columns: {prompt: COLUMN, completion: COLUMN}`, `columns: {messages: COLUMN}` or `columns: {text: COLUMN}`",
    2: PAIR_HINT,
}
JUDGED_HINT = f"`columns: {{prompt: COLUMN, completion: COLUMN, label: COLUMN}}` or {PAIR_HINT}"


class DetectedLayout(NamedTuple):
    name: str
    """This is a key of `LAYOUTS`."""
    label: str
    """The audit gives the layout this name."""
    columns: dict[str, str]
    """This maps each part of the layout to its column."""
    other_columns: list[str]


def detect_layout(names: tuple[str, ...], source: DataSource, example_type: ExampleType) -> DetectedLayout:
    """Return the layout of a row with these columns, for a method that makes examples of this type."""
    listing = f"the columns are {', '.join(map(str, names))[:300] or 'all empty'}"
    explicit = _explicit_columns(names, source)
    ignored = set(map(fold_key, source.ignore))
    candidates = _candidate_columns(tuple(name for name in names if fold_key(name) not in ignored), source, explicit)
    asked_for = explicit.keys() | source.template.keys()
    fitting = _fitting_layouts(set(candidates), asked_for, prompts_only=example_type.prompts_only)
    if not fitting:
        raise BadRow(
            "unknown_layout", f"{listing}, which fit no layout; {_hint(names, set(candidates), source, example_type)}"
        )

    layout = fitting[0]
    main_column = (candidates.get("prompt") or candidates.get("messages") or [""])[0]
    familiar_name = FAMILIAR_NAMES.get(fold_name(main_column))
    # Published pairs often repeat the chosen side as messages, and Alpaca repeats its rows as text.
    is_repeat = layout == "preference" or (familiar_name == "alpaca" and fitting == ["prompt/completion", "text"])
    if layout == "preference" and "prompt" in candidates:
        candidates.pop("messages", None)
    if layout == "messages" and "completion" not in asked_for:  # Beside messages, it is most often a copy.
        candidates.pop("completion", None)
    needed, optional = LAYOUTS[layout]
    used = {role: candidates[role] for role in needed + optional if candidates.get(role)}
    ambiguous = [role for role, choices in used.items() if len(choices) > 1]
    if ambiguous or (len(fitting) > 1 and not is_repeat):
        if example_type.answers == 2 and layout != "preference":
            raise BadRow("not_a_pair", f"{listing}, which are no pair; give the source {PAIR_HINT}")
        to_name = [role for role in used if role in needed or role in ambiguous or role in explicit]
        line = ", ".join(f"{role}: {_likeliest(used[role], example_type)}" for role in to_name)
        raise BadInput(f"{listing}, which can be read in more than one way; say which, as in `columns: {{{line}}}`")

    columns = {role: choices[0] for role, choices in used.items()}
    taken = _outer_names([*named_columns(source), *columns.values()])
    label = layout
    if source.languages:
        label = "translation"
    elif familiar_name and layout in ("messages", "prompt/completion"):
        label = familiar_name
    return DetectedLayout(layout, label, columns, [name for name in names if fold_name(name) not in taken])


def _hint(names: tuple[str, ...], present: set[str], source: DataSource, example_type: ExampleType) -> str:
    """Say what to add to the recipe so that rows with these columns suit the method."""
    hint = JUDGED_HINT if example_type.is_judged else HINTS_BY_ANSWERS[example_type.answers]
    is_unmapped = not (source.languages or source.columns or source.template)
    if "translation" in map(fold_name, names) and is_unmapped and hint != PAIR_HINT:
        return "give the source `languages: [FROM, TO]`, such as `languages: [en, fr]`"
    has_only_prompt = "prompt" in present and present.isdisjoint({"completion", "chosen", "rejected"})
    if has_only_prompt and not example_type.prompts_only:
        return f"give the source {hint}. Prompts without answers are for `method: grpo`"
    return f"give the source {hint}"


def _likeliest(columns: list[str], example_type: ExampleType) -> str:
    """Pick the column to suggest. A reward compares with a final answer, and other methods learn from a worked one."""
    final = [name for name in columns if fold_key(name) in FINAL_ANSWERS]
    others = [name for name in columns if name not in final]
    return (final + others if example_type.prompts_only else others + final)[0]


def _explicit_columns(names: tuple[str, ...], source: DataSource) -> dict[str, str]:
    """Return the column of each part for which the recipe names one."""
    if not source.languages:
        return source.columns
    inside = "translation." if "translation" in map(fold_name, names) else ""
    original, translated = source.languages
    return {"prompt": inside + original, "completion": inside + translated} | source.columns


def _candidate_columns(names: tuple[str, ...], source: DataSource, explicit: dict[str, str]) -> dict[str, list[str]]:
    """Return the columns that could hold each part that the row has. A part that the template builds has none."""
    found: dict[str, list[str]] = {role: [] for role in source.template}
    taken = _outer_names(named_columns(source))
    for name in names:
        role = ROLE_OF.get(fold_name(name))
        if role and role not in TOLD_ONLY and fold_name(name) not in taken and role not in source.template:
            found.setdefault(role, []).append(name)
    found |= {role: [name] for role, name in explicit.items()}
    # Without `target` beside it, `source` says where a row is from.
    has_source_and_target = {"source", "target"} <= set(map(fold_name, names))
    if has_source_and_target and not found.keys() & {"prompt", "input", "messages", "text"}:
        found["prompt"] = [name for name in names if fold_name(name) == "source"]
    if "input" in found and not found.keys() & {"prompt", "messages"}:
        found["prompt"] = found.pop("input")
    return found


def _fitting_layouts(present: set[str], asked_for: set[str], prompts_only: bool) -> list[str]:
    """Return the layouts whose needed parts are all present, and that read all those that the recipe asks for."""
    fitting = [
        layout
        for layout, (needed, optional) in LAYOUTS.items()
        if set(needed) <= present and asked_for - {"input"} <= {*needed, *optional}
    ]
    if "completion" in asked_for and "prompt/completion" in fitting and "messages" not in asked_for:
        return ["prompt/completion"]
    if prompts_only and "prompt" in fitting and fitting[0] in ("prompt", "text"):
        return ["prompt"]
    return [layout for layout in fitting if layout != "prompt"]


def _outer_names(columns: list[str]) -> set[str]:
    return {fold_name(column.split(".")[0]) for column in columns}
