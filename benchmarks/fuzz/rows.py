"""Fuzzes the parsers of rows and of messages. Only `BadInput` may come out, or `BadRow`, which drops one row.

    python -m benchmarks.fuzz.rows rows --seconds 600 --seed 0
    python -m benchmarks.fuzz.rows messages --seconds 600 --seed 0

`rows` changes the values and the bytes of small files, and prepares them. `messages` changes conversations, and renders
them with a chat template. The templates of TRL come from the reference venv, which `make test-full` builds.
"""

import argparse
import copy
import csv
import io
import json
import random
import shutil
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

import tests.offline  # noqa: F401
from tests.reference.environment import trl_templates
from tests.tpu_engine.data.chat import test_trl_templates
from tests.tpu_engine.data.layouts import test_keys
from tests.tpu_engine.data.workshop import WITH_TOOLS, Workshop, make_model, make_tokenizer
from tpu_engine.data.chat.tokenizer import recipe_template
from tpu_engine.data.encoding.example_types import PROMPT, SINGLE
from tpu_engine.data.encoding.text import TextEncoder
from tpu_engine.data.layouts.to_sample import RowParser
from tpu_engine.data.record import BadRow
from tpu_engine.errors import BadInput
from tpu_engine.methods.kto.examples import JUDGED
from tpu_engine.recipe.data import ROLE_OF, Data, DataSource

CONVERSATIONS = [*test_keys.CONVERSATIONS.values(), *test_trl_templates.ROWS.values()]
QUESTION = {"role": "user", "content": "q"}
ANSWER = {"role": "assistant", "content": "a"}
OTHER_ROWS = [
    {"instruction": "q", "input": "i", "output": "a", "history": [["q", "a"]], "label": True},
    {"prompt": "q", "chosen": "a", "rejected": "b", "margin": 1},
    {"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "\n\nHuman: q\n\nAssistant: b"},
    {
        "input": {"messages": [{"role": "user", "content": "q"}]},
        "preferred_output": [ANSWER],
        "non_preferred_output": "b",
    },
    {"contents": [{"parts": [{"text": "q"}]}], "completions": [test_keys.scored("a", 1), test_keys.scored("b", 0)]},
    {"prompt": [QUESTION], "reward_model": {"ground_truth": "4"}},
    {"conversations": [{"from": "human", "value": "q"}, {"from": "function_call", "value": '{"name": "f"}'}]},
    {"text": "the sky is blue " * 9},
]
KEYS = [*ROLE_OF, "role", "content", "type", "parts", "tool_calls", "function", "name", "arguments", "id", "weight"]
KEYS += ["loss", "label", "labels", "images", "thinking", "reasoning_content", "candidates", "toolResult", "json", ""]
WORDS = ["", " ", "\n", "user", "assistant", "tool", "system", "model", "text", "tool_use", "tool_result", "thinking"]
WORDS += ["<think>", "</think>", "<end>", "<r>x</r>", "{", "[", "{}", "[1]", "null", '"x"', "[" * 2000, "Human:", "\0"]
WORDS += ["\ud800", "\ufdd0end0\ufdd1", "\ufdd0", "\ufdd2", "\ufdd3", "\ufdd5", "é😀", "9" * 5000, "nan", "false"]
SCALARS = [None, True, False, 0, 1, -100, 0.5, 10**400, float("nan"), float("inf")]


class Fuzzer:
    def __init__(self, seed: int, folder: Path) -> None:
        self.random = random.Random(seed)
        self.shop = Workshop(folder, make_model(folder / "model", template=WITH_TOOLS))
        templates = [WITH_TOOLS, *(recipe_template(Data(chat_template=name)) for name in ("chatml", "mistral"))]
        templates += [file.read_text() for file in self.random.sample(sorted(trl_templates().glob("*.jinja")), 40)]
        self.encoders = [TextEncoder(make_tokenizer(template), Data()) for template in templates]
        self.case: Any = None

    def messages(self) -> None:
        self.case = self._changed(self.random.choice(CONVERSATIONS))
        encoder = self.random.choice(self.encoders)
        parser = RowParser(
            DataSource(source="a/b"), chat=True, example_type=self.random.choice([SINGLE, PROMPT, JUDGED])
        )
        passages = encoder.passages(parser.read(self.case)[1])
        for passage, encoding in zip(passages, encoder.encode(passages), strict=True):
            encoder.tokens(passage, encoding)

    def rows(self) -> None:
        row = self.random.choice(CONVERSATIONS + OTHER_ROWS * 2)
        suffix = self.random.choice(["jsonl", "jsonl", "json", "csv", "parquet"])
        self.case = self._saved([row, *(self._changed(row) for _ in range(self.random.randint(1, 30)))], suffix)
        if self.random.random() < 0.3:
            cut = self.random.randrange(len(self.case))
            self.case = self.case[:cut] + self.random.randbytes(2) + self.case[cut + self.random.choice([0, 2, 9]) :]
        shutil.rmtree(self.shop.folder / "store", ignore_errors=True)
        method = self.random.choice(["sft", "sft", "dpo", "reward", "grpo"])
        truncation = self.random.choice(["auto", "split", "keep_end", "drop"]) if method == "sft" else "auto"
        settings = {"max_dropped": 1, "max_length": self.random.choice([8, 512]), "truncation": truncation}
        self.shop.prepare(self.shop.write(self.case, f"rows.{suffix}"), top={"method": method}, **settings)

    def _saved(self, rows: list[Any], suffix: str) -> bytes:
        if suffix == "json":
            return json.dumps(self.random.choice([rows, {"data": rows}]), indent=self.random.choice([None, 1])).encode()
        if suffix == "jsonl":
            return "\n".join(map(json.dumps, rows)).encode()
        if suffix == "csv":
            text = io.StringIO()
            cells = [[x if isinstance(x, str) else json.dumps(x) for x in row.values()] for row in rows]
            csv.writer(text).writerows([list(rows[0]), *cells])
            return text.getvalue().encode(errors="replace")
        try:
            table = pa.Table.from_pylist(rows[1:2])
            pq.write_table(table, content := io.BytesIO())
        except (pa.ArrowException, OverflowError, UnicodeError):  # Not every value has a type in Arrow.
            pq.write_table(pa.table({"text": ["a"]}), content := io.BytesIO())
        return content.getvalue()

    def _changed(self, row: dict[str, Any]) -> dict[str, Any]:
        row = copy.deepcopy(row)
        for _ in range(self.random.randint(1, 3)):
            holder = self.random.choice(_containers(row))
            places = list(holder) if isinstance(holder, dict) else list(range(len(holder)))
            action = self.random.choice(["set", "set", "add", "remove", "pack", "copy"]) if places else "add"
            place = self.random.choice(places or [0])
            if action == "add" and isinstance(holder, dict):
                holder[self.random.choice(KEYS)] = self._value()
            elif action == "add":
                holder.insert(place, self._value())
            elif action == "remove":
                del holder[place]
            elif action == "pack":
                holder[place] = json.dumps(holder[place])
            else:
                holder[place] = self._value() if action == "set" else copy.deepcopy(holder[self.random.choice(places)])
        return row

    def _value(self, depth: int = 0) -> Any:
        kind = self.random.choice(["word", "word", "scalar"] + (["list", "object"] if depth < 2 else []))
        if kind == "word":
            return "".join(self.random.choices(WORDS, k=self.random.choice([1, 1, 3])))
        if kind == "scalar":
            return self.random.choice(SCALARS)
        items = [self._value(depth + 1) for _ in range(self.random.randrange(3))]
        return items if kind == "list" else {self.random.choice(KEYS): item for item in items}


def _containers(value: Any) -> list[Any]:
    if not isinstance(value, dict | list):
        return []
    items = value.values() if isinstance(value, dict) else value
    return [value, *(inner for item in items for inner in _containers(item))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=["rows", "messages"])
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    outcomes: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        fuzzer = Fuzzer(options.seed, Path(folder))
        deadline = time.monotonic() + options.seconds
        while time.monotonic() < deadline:
            try:
                getattr(fuzzer, options.target)()
                outcomes["read"] += 1
            except (BadInput, BadRow):
                outcomes["refused"] += 1
            except Exception as error:
                frames = [
                    frame for frame in traceback.extract_tb(error.__traceback__) if "tpu_engine" in frame.filename
                ]
                fault = f"{type(error).__name__} at {Path(frames[-1].filename).name}:{frames[-1].lineno}"
                if not outcomes[fault]:
                    print(f"{fault}: {error!s:.200}\n  {fuzzer.case!r:.600}", flush=True)
                outcomes[fault] += 1
    print(dict(outcomes))
    raise SystemExit(len(outcomes.keys() - {"read", "refused"}))


if __name__ == "__main__":
    main()
