"""The commands `init`, `recipes` and `schema` help with a first recipe."""

import json as json_format
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flows.cli import terminal
from flows.cli.pod import Flag, Words
from flows.cli.recipes import override
from tasks.reporting import warnings
from tpu_engine.errors import BadInput, printable

if TYPE_CHECKING:
    from tasks.first_recipe import Draft

SCHEMA_FILE = "podtune.schema.json"
SECTION_ORDER = ["method", "model", "data", "train"]


def init(*, model: str, data: str, output: str = "recipe.yaml", set: Words = (), json: Flag = False) -> None:
    """Look at a model and a data set, and write a commented recipe that runs.

    Args:
        model: A Hub id or a folder. Its weights are not loaded.
        data: A file, a folder, a glob or a Hub data set.
        output: The recipe to write. podtune.schema.json, for editors, goes beside it.
        set: A key of your own choice, as in --set method=orpo. May be repeated.
        json: Print one JSON object on stdout, and everything else on stderr.
    """
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    from tasks.first_recipe import Draft, choose_settings
    from tpu_engine.recipe.json_schema import json_schema
    from tpu_engine.storage import store

    with terminal.reporting(json) as report:
        path = store.absolute(output)
        if store.exists(path):
            raise BadInput(f"{output} exists; choose another --output")
        folder = path.rpartition("/")[0]
        values = {
            "model": {"source": _seen_from(folder, model)},
            "data": {"train": [{"source": _seen_from(folder, data)}]},
        }
        draft = Draft(values, dict(map(override, set)), folder)
        for note in choose_settings(draft)["notes"]:
            warnings.warn(f"{note[0].upper()}{note[1:]}.")
        text = _commented(draft)
        try:
            store.write_json(store.join(folder, SCHEMA_FILE), json_schema())
            store.write_bytes(path, text.encode())
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise BadInput(f"--output: cannot write {output}: {error.strerror}") from None
        message = f"{text}\nThat is {output}. `podtune data` shows what it would train on, and `podtune run` trains."
        report({"status": "completed", "recipe": path, "settings": draft.written(), "message": message})


def recipes(*, json: Flag = False) -> None:
    """List the bundled recipes."""
    from tpu_engine.recipe import load_recipe
    from tpu_engine.recipe.reader import bundled

    found = []
    for name, path in bundled().items():
        recipe = load_recipe(path)
        summary = Path(path).read_text("utf-8").partition("\n")[0].removeprefix("# ")
        found.append(
            {"name": name, "method": recipe.method, "model": recipe.model.source, "summary": summary, "path": path}
        )
    if json:
        print(json_format.dumps({"recipes": found, "warnings": []}))
        return
    for entry in found:
        print("{name}: {method} of {model}\n    {summary}".format(**entry))
    print(f"\nThey are in {Path(found[0]['path']).parent}. `podtune run NAME` runs one.")


def schema() -> None:
    """Print the recipe's JSON Schema, for an editor."""
    from tpu_engine.recipe.json_schema import json_schema

    print(json_format.dumps(json_schema(), indent=2))


def _seen_from(folder: str, source: str) -> str:
    """Rewrite a path as the recipe's folder sees it. A Hub id or a URI stays as it is."""
    from tpu_engine.data.readers.formats import format_of
    from tpu_engine.paths import absolute, is_local
    from tpu_engine.storage.model_files import is_hub_id

    if not is_local(source) or (is_hub_id(source) and not os.path.exists(source) and not format_of(source)):
        return source
    path = absolute(source)
    return f"./{os.path.relpath(path, folder)}" if path.startswith(f"{folder}/") else path


def _commented(draft: "Draft") -> str:
    values = draft.written()
    lines = [f"# yaml-language-server: $schema={SCHEMA_FILE}"]
    for key in dict.fromkeys([*SECTION_ORDER, *values]):
        if not isinstance(values[key], dict) or not values[key]:
            lines += _entry(draft, key, values[key])
            continue
        lines.append(f"{key}:")
        for name, value in values[key].items():
            lines += [f"  {line}" for line in _entry(draft, f"{key}.{name}", value)]
    return "\n".join(lines) + "\n"


def _entry(draft: "Draft", key: str, value: Any) -> list[str]:
    """Write a key on one line, under the reasons for it and for the keys inside it."""
    import yaml

    reasons = [reason for chosen, reason in draft.reasons.items() if reason and f"{chosen}.".startswith(f"{key}.")]
    in_a_list = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, sort_keys=False, width=math.inf)
    comments = [f"# {' '.join(printable(reason).split())}" for reason in reasons]
    return [*comments, f"{key.rpartition('.')[2]}: {in_a_list.strip()[1:-1]}"]
