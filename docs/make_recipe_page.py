"""Writes docs/recipe.md from the recipe's schema. `make docs` runs it."""

import inspect
import json
import re
import typing
from pathlib import Path
from typing import Any, Literal

from pydantic.fields import FieldInfo

from tpu_engine.recipe import Recipe
from tpu_engine.recipe.hints.foreign_keys import FOREIGN_KEYS
from tpu_engine.recipe.hints.unsupported_keys import UNSUPPORTED_KEYS
from tpu_engine.recipe.section import Auto, Section

PAGE = Path(__file__).with_name("recipe.md")
INTRODUCTION = """\
<!-- `make docs` writes this page from the docstrings in tpu_engine/recipe/ and each settings.py. Edit those. -->
# The recipe

A recipe is one YAML file. Only `model.source` and `data.train` are required. `podtune init` [writes a first
one](commands.md#a-first-recipe), and [the last section](#from-other-tools) maps other tools' keys to these.

```yaml
name: support-bot
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {}
data:
  train: chat.jsonl
publish: {repo: me/support-bot}
```

Relative paths start at the recipe's folder, also when they come from `--set`. An unknown key is an error that suggests
a likely one. `--set a.b=value` overrides a key, and `--set data.train.0.source=x.jsonl` reaches into a list. A
length of time is a number of seconds, or is written as `90s`, `45m` or `1h30m`.

## Top level"""


def sections(section: type[Section] = Recipe, path: str = "") -> dict[type[Section], str]:
    """Every section with the first key that holds it, parents first."""
    found = {section: path}
    for name, field in section.model_fields.items():
        if inner := _section_in(field.annotation):
            for each, key in sections(inner, f"{path}.{name}".lstrip(".")).items():
                found.setdefault(each, key)
    return found


def page() -> str:
    keys = sections()
    blocks = []
    for section, key in keys.items():
        if section is Recipe:
            blocks.append(INTRODUCTION)
        else:
            level = "###" if "." in key else "##"
            blocks += [f"{level} `{key}`", inspect.cleandoc(section.__doc__ or "")]
        rows = [_row(key, name, field, keys) for name, field in section.model_fields.items()]
        if rows:
            blocks.append("\n".join(["| Key | Default | Meaning |", "|---|---|---|", *rows]))
    blocks += ["## From other tools", "An error about one of these keys says the same.", _foreign_table()]
    blocks += ["These are not supported, and are refused by name.", _unsupported_table()]
    return "\n\n".join(blocks) + "\n"


def _foreign_table() -> str:
    lines = ["| Axolotl | TRL | LLaMA-Factory | podtune |", "|---|---|---|---|"]
    for entry in FOREIGN_KEYS:
        theirs = [", ".join(f"`{name}`" for name in names.split()) for names in entry[:3]]
        ours = f"`{entry.ours}`. {entry.note}" if entry.note else f"`{entry.ours}`"
        lines.append(f"| {' | '.join(theirs)} | {ours} |")
    return "\n".join(lines)


def _unsupported_table() -> str:
    lines = ["| Key | In podtune |", "|---|---|"]
    for entry in UNSUPPORTED_KEYS:
        names = ", ".join(f"`{name}`" for name in entry.names.split())
        lines.append(f"| {names} | {entry.reason} |")
    return "\n".join(lines)


def _row(parent: str, name: str, field: FieldInfo, keys: dict[type[Section], str]) -> str:
    label = f"`{name}`"
    if inner := _section_in(field.annotation):
        label = f"[{label}](#{keys[inner].replace('.', '')})"
    # `load_recipe` fills this one in.
    default = "the file's name" if (parent, name) == ("", "name") else _default(field)
    meaning = " ".join((field.description or "").split())
    if choices := [f"`{choice}`" for choice in _choices(field.annotation)]:
        meaning = f"{', '.join(choices[:-1])} or {choices[-1]}. {meaning}"
    return f"| {label} | {default} | {meaning} |"


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default is None:
        return "`auto`" if Auto in field.metadata else "absent"
    if isinstance(field.default, Section):
        return "`{}`"
    as_yaml = json.dumps(field.default).replace('"', "")
    return "`" + re.sub(r"\.0$|(?<=e-)0", "", as_yaml) + "`"


def _section_in(annotation: Any) -> type[Section] | None:
    if inspect.isclass(annotation) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, typing.get_args(annotation))), None)


def _choices(annotation: Any) -> tuple[str, ...]:
    """The values of a key that takes one of a few words."""
    for option in (annotation, *typing.get_args(annotation)):
        if typing.get_origin(option) is Literal:
            return typing.get_args(option)
    return ()


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
