"""Fuzzes the reading of recipes: a file's bytes, its values, and overrides. Only `BadInput` may come out.

    python -m benchmarks.fuzz.recipes --seconds 600 --seed 0

Each case is a bundled recipe with a few random changes. The keys come from the schema, so a new one is tried at once.
"""

import argparse
import json
import random
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

import tests.offline  # noqa: F401
from flows.cli.recipes import override
from tpu_engine.errors import BadInput
from tpu_engine.recipe import Recipe, load_recipe
from tpu_engine.recipe.reader import bundled, read_values, reset_warnings

SLOW_SECONDS = 2
WORDS = [
    "", " ", "auto", "null", "~", "~nobody/x", "~\0", ".", "..", "/", "a/b", "a b", "a\0b", "a\nb", "\ud800",
    "\udc80", "-1", "0", "1", "2", "007", "1e999", "nan", "inf", "0.5", "5%", "1.2.3%", ".%", "²", "٣", "9" * 400,
    "9" * 5000, "1h30m", "1h 30", "9" * 400 + "d", "1" + " " * 20_000 + "x", "1" * 20_000 + "x", "a" * 5000,
    "a/" * 3000, "é😀", "gs://bucket/x", "s3://bucket/x", "://", "r.py:f", "r.py:", "\0.py:f", "v4-8", "v5e-0",
    "v4-" + "9" * 5000, "{{ x }}", "{%", "text", "prompt", "source", "fsdp", "utf-16", "idna", "hex", "undefined",
    "*", "true", "no", "numpy>=2", "a[b]==1; os_name=='x'", "a @ https://[", "a @ file:///x", "-e .",
    "a;" + "(" * 3000,
]  # fmt: skip
NUMBERS = [None, True, False, -1, 0, 1, 2, 3, 2**31, 10**17, 10**400, 0.5, -0.0, 1e308, float("nan"), float("inf")]
TAGS = [
    "int", "float", "bool", "null", "str", "binary", "timestamp", "set", "omap", "pairs", "seq", "map", "merge",
    "value",
]  # fmt: skip
SYNTAX = [
    *(f"!!{tag} " for tag in TAGS), "&a ", "*a", "<<: ", "? ", "- ", ": ", "[", "]", "{", "}", ",", "'", '"', "|\n",
    ">-\n", "|9\n", "#", "!", "!<%ff> ", "\n", "\r", "\t", "  ", "\x85", "\x0c", "\u2028", "\ufeff", "\0", "---\n",
    "...\n", "%YAML 1.1\n", "%TAG ! x\n", '"\\ud800"', '"\\UFFFFFFFF"', '"\\U00110000"', '"\\0"', '"\\x',
    "2024-13-45", "1:2:3", "0x", "=", "YQ==", "_", "1:" * 200 + "1.0", "!!int 0x" + "f" * 5000, "!!timestamp {=: x}",
    "!!binary /w==", "!!set {a}",
]  # fmt: skip
ENCODINGS = ["utf-8"] * 12 + ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252", "cp1251"]


@dataclass(frozen=True)
class Case:
    content: bytes
    overrides: dict[str, Any]  # As Python or a deployment's form gives them.
    assignments: list[str]  # As --set gives them.
    name: str = ""  # What is asked for, if not the file with that content.


@dataclass(frozen=True)
class SchemaKey:
    dotted: str
    examples: list[Any]  # Its default and its choices.


def schema_keys(node: dict[str, Any], definitions: dict[str, Any], dotted: str = "") -> Iterator[SchemaKey]:
    if "$ref" in node:
        node = definitions[node["$ref"].rpartition("/")[2]]
    if dotted:
        yield SchemaKey(dotted, [node.get("default"), *node.get("enum", ())])
    for choice in node.get("anyOf", ()):
        yield from schema_keys(choice, definitions, dotted)
    if "items" in node:
        yield from schema_keys(node["items"], definitions, f"{dotted}.0")
    for name, child in node.get("properties", {}).items():
        yield from schema_keys(child, definitions, f"{dotted}.{name}".lstrip("."))


class CaseMaker:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        schema = Recipe.model_json_schema()
        self.keys = list(schema_keys(schema, schema["$defs"]))
        self.texts = [Path(path).read_text() for path in bundled().values()]
        self.texts.append("model: {source: a/b}\ncompute: {target: tpu, tpu: {project: p, zone: z, type: v4-8}}\n")
        self.values = [json.dumps(yaml.safe_load(text)) for text in self.texts]

    def case(self) -> Case:
        kind = self.random.choice(["text", "values", "values", "overrides", "assignments"])
        text = self._changed_values() if kind == "values" else self.random.choice(self.texts)
        if kind == "text" or self.random.random() < 0.1:
            text = self._changed_text(text)
        content = text.encode(self.random.choice(ENCODINGS), "replace")
        if self.random.random() < 0.03:
            cut = self.random.randrange(len(content) + 1)
            content = content[:cut] + self.random.randbytes(2) + content[cut:]
        changes = dict(self._change() for _ in range(self.random.randint(1, 3)))
        if self.random.random() < 0.02:
            names = [word for word in WORDS if not word.startswith("gs://")]  # That would be fetched.
            name = self.random.choice(["quickstart", self.random.choice(names)])
            return Case(content, {"store": self._value()}, [], name)
        if kind == "assignments":
            return Case(content, {}, [f"{key}={self._typed(value)}" for key, value in changes.items()])
        return Case(content, changes if kind == "overrides" else {}, [])

    def _change(self) -> tuple[str, Any]:
        key = self.random.choice(self.keys)
        dotted = key.dotted
        if self.random.random() < 0.1:
            dotted = dotted.removesuffix(".0") + "." + self.random.choice([*WORDS, "a." * 2000])
        return dotted, self.random.choice(key.examples) if self.random.random() < 0.2 else self._value()

    def _value(self, depth: int = 0) -> Any:
        kind = self.random.choice(["word"] * 4 + ["number"] * 2 + (["list", "mapping"] if depth < 3 else []))
        if kind == "word":
            return "".join(self.random.choices(WORDS, k=self.random.choice([1, 1, 1, 2])))
        if kind == "number":
            return self.random.choice(NUMBERS)
        items = [self._value(depth + 1) for _ in range(self.random.randrange(3))]
        if kind == "list":
            return items
        names = [self.random.choice(self.keys).dotted.rpartition(".")[2], self._value(3), self._value(3)]
        return {self.random.choice(names): item for item in items}

    def _changed_values(self) -> str:
        values = json.loads(self.random.choice(self.values))
        for _ in range(self.random.choice([1, 1, 2, 3])):
            dotted, value = self._change()
            values = _placed(values, dotted.split(".")[:20], value)
        return _as_yaml(values)

    def _changed_text(self, text: str) -> str:
        for _ in range(self.random.choice([1, 1, 2, 5])):
            starts_of_values = [at + 2 for at in range(len(text)) if text.startswith(": ", at)]
            anywhere = self.random.randint(0, len(text))
            start = self.random.choice([anywhere, self.random.choice(starts_of_values or [0])])
            line_end = (text + "\n").index("\n", start)
            end = self.random.choice([start, start, start + 1, line_end, line_end, len(text)])
            text = text[:start] + self._syntax() + text[end:]
        return text

    def _syntax(self) -> str:
        pools = self.random.choices([SYNTAX, SYNTAX, WORDS], k=self.random.randrange(4))
        return "".join(map(self.random.choice, pools))

    def _typed(self, value: Any) -> str:
        return self.random.choice([str(value), _as_yaml(value), self._syntax(), f"[{self._syntax()}]"])


def _placed(holder: Any, parts: list[str], value: Any) -> Any:
    """`holder` with `value` at that path, and whatever sections and lists the path needs."""
    if not parts:
        return value
    if parts[0] == "0":
        return [_placed(holder[0] if isinstance(holder, list) and holder else None, parts[1:], value)]
    section = holder if isinstance(holder, dict) else {}
    return {**section, parts[0]: _placed(section.get(parts[0]), parts[1:], value)}


def _as_yaml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"? {_as_yaml(key)}: {_as_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_yaml, value)) + "]"
    return json.dumps(value)


def read(case: Case, path: Path) -> str:
    """Read the case as a command would. A recipe that is accepted must also reach the hosts unchanged."""
    path.write_bytes(case.content)
    name = case.name or str(path)
    try:
        overrides = case.overrides | dict(map(override, case.assignments))
        recipe = load_recipe(name, overrides)
        reset_warnings(read_values(name)[0], overrides)
    except BadInput:
        return "refused"
    assert Recipe.model_validate_json(recipe.model_dump_json()) == recipe
    if recipe.compute.tpu:
        recipe.compute.tpu.devices()
    return "accepted"


def fuzz(seed: int, folder: Path) -> Iterator[tuple[Case, str]]:
    """Cases without end, each with `accepted`, `refused`, or what went wrong and where."""
    maker = CaseMaker(seed)
    while True:
        case = maker.case()
        started = time.process_time()
        try:
            outcome = read(case, folder / "recipe.yaml")
        except Exception as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "site-packages" not in frame[0]]
            outcome = f"{type(error).__name__} at {Path(frames[-1].filename).name}:{frames[-1].lineno}"
        yield case, "slow" if time.process_time() - started > SLOW_SECONDS else outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="of CPU")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for case, outcome in fuzz(arguments.seed, Path(folder)):
            counts[outcome] += 1
            if outcome not in ("accepted", "refused") and counts[outcome] <= 5:
                print(outcome, case, flush=True)
            if time.process_time() > arguments.seconds:
                break
    print(json.dumps(counts, indent=1))
    raise SystemExit(bool(counts.keys() - {"accepted", "refused"}))


if __name__ == "__main__":
    main()
