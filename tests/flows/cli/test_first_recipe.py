"""`podtune init`, the schema, completion, and the hints for other tools' keys."""

import json
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import datasets
import jsonschema
import pytest
import yaml

from flows.cli import first_recipe
from flows.stages import train_flow
from tests import tiny
from tests.command import PODTUNE, podtune
from tests.engine import Engine
from tests.release.surface import recipe_keys
from tpu_engine.errors import BadInput
from tpu_engine.recipe import load_recipe
from tpu_engine.recipe.hints.foreign_keys import FOREIGN_KEYS
from tpu_engine.recipe.json_schema import json_schema
from tpu_engine.recipe.reader import bundled

CALL = {"role": "assistant", "tool_calls": [{"name": "tide", "arguments": {"port": "Leith"}}]}
DATA = {
    "answers": (tiny.chat_rows(30), "sft", None),
    "pairs": (tiny.pair_rows(30), "dpo", None),
    "thumbs": ([row | {"label": i % 2 == 0} for i, row in enumerate(tiny.chat_rows(30))], "kto", None),
    "text": ([{"text": row["completion"]} for row in tiny.chat_rows(30)], "sft", None),
    "translations": ([{"translation": {"no": f"ja {i}", "en": f"yes {i}"}} for i in range(30)], "sft", None),
    "calls": ([{"messages": [{"role": "user", "content": f"{i}?"}, CALL]} for i in range(30)], "sft", "chatml"),
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    tiny.write_model(tmp_path / "my #1 model")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def init(rows, *settings, output="recipes/first.yaml"):
    tiny.write_rows(Path("a: b.jsonl"), rows)
    first_recipe.init(model="my #1 model", data="a: b.jsonl", output=output, set=settings)
    jsonschema.validate(
        yaml.safe_load(Path(output).read_text()), json.loads(Path(output).with_name("podtune.schema.json").read_text())
    )
    return load_recipe(output)


@pytest.mark.parametrize("kind", DATA)
def test_the_method_and_the_template_follow_from_the_rows(folder, kind):
    rows, method, template = DATA[kind]
    recipe = init(rows)
    assert (recipe.method, recipe.data.chat_template, recipe.data.max_length) == (method, template, 128)
    assert recipe.model.lora and not recipe.model.add_tokens
    assert recipe.data.train[0].source == str(folder / "a: b.jsonl")
    assert list(recipe.data.train[0].languages or []) == (["no", "en"] if kind == "translations" else [])


@pytest.mark.full
def test_a_base_model_gets_a_template_and_the_recipe_runs(folder, quick_flows):
    model = folder / "my #1 model"
    (model / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}'
    )
    (model / "tokenizer.json").write_text((model / "tokenizer.json").read_text().replace("<|im_", "<|no_"))
    recipe = init(tiny.chat_rows(30), "train.steps=1", output="first.yaml")
    assert (recipe.data.chat_template, recipe.model.add_tokens) == ("chatml", ["<|im_start|>", "<|im_end|>"])
    assert yaml.safe_load(Path("first.yaml").read_text())["model"]["source"] == "./my #1 model"
    assert train_flow("first.yaml")["train"]["steps"] == 1


def test_it_names_the_choice_that_it_needs_and_overwrites_nothing(folder):
    with pytest.raises(BadInput, match=r"prompts and no answers.*--set method=grpo"):
        init([{"prompt": f"{i}?"} for i in range(30)])
    odd = [{"ask": f"{i}?", "said": "so"} for i in range(30)]
    with pytest.raises(BadInput, match=r"the columns are ask, said(?s:.*)--set 'data.train.0.columns"):
        init(odd)
    assert not Path("recipes").exists()
    recipe = init(odd, "data.train.0.columns={prompt: ask, completion: said}", "model.lora=null")
    assert recipe.model.lora is None and "it is 0.0002." in Path("recipes/first.yaml").read_text()
    with pytest.raises(BadInput, match="exists"):
        init(odd)


def test_it_says_the_values_that_a_run_then_chooses(folder):
    init(tiny.chat_rows(200))
    text = Path("recipes/first.yaml").read_text()
    said = re.findall(r"For this model and data it is (\S+)\. .*\n +(\w+): auto", text)
    run = Engine("recipes/first.yaml").recipe
    settings = run.train.model_dump() | run.data.model_dump()
    assert {"learning_rate", "batch_size", "epochs", "warmup_steps", "packing"} <= {key for _, key in said}
    assert [json.loads(value) for value, _ in said] == [settings[key] for _, key in said]


@pytest.mark.parametrize(
    ("column", "labels"), [("text", [0, 1]), ("text", ["spam", "ham", "other"]), ("question", [True, False])]
)
def test_a_label_beside_a_text_is_its_answer(folder, column, labels):
    recipe = init([{column: f"mail {i}", "label": labels[i % len(labels)]} for i in range(30)])
    assert recipe.method == "sft"
    assert recipe.data.train[0].columns == {"prompt": column, "completion": "label"}


def test_a_class_beside_an_answer_is_not_taken_for_a_thumb(folder):
    def classed(classes):
        return [row | {"label": classes[i % len(classes)]} for i, row in enumerate(tiny.chat_rows(30))]

    assert init(classed([0, 1, 2]), output="three.yaml").method == "sft"
    with pytest.raises(BadInput, match=r"a thumb or a class.*method=kto.*ignore=\[label\]"):
        init(classed([0, 1]))
    assert init(classed([0, 1]), "method=kto", output="kto.yaml").method == "kto"
    assert init(classed([0, 1]), "data.train.0.ignore=[label]", output="sft.yaml").method == "sft"


def test_it_reads_a_folder(folder):
    (folder / "rows").mkdir()
    tiny.write_rows(folder / "rows/train.jsonl", tiny.pair_rows(30))
    tiny.write_rows(folder / "rows/test.jsonl", tiny.chat_rows(30))
    first_recipe.init(model="my #1 model", data="rows")
    assert load_recipe("recipe.yaml").method == "dpo"


def test_it_reads_a_hub_data_set(folder, monkeypatch):
    splits = {"train": datasets.Dataset.from_list(tiny.pair_rows(30))}
    monkeypatch.setattr("huggingface_hub.dataset_info", lambda name, revision: SimpleNamespace(sha="a" * 40))
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config, split, revision: splits)
    first_recipe.init(model="my #1 model", data="owner/set")
    recipe = load_recipe("recipe.yaml")
    assert (recipe.method, recipe.data.train[0].source) == ("dpo", "owner/set")


def test_the_schema_takes_what_recipes_take_and_finds_a_typo():
    validator = jsonschema.Draft202012Validator(json_schema())
    short = {
        "data": {"train": "a.jsonl", "eval": {"source": "b"}},
        "train": {"time_limit": "7h", "accumulation": "auto"},
    }
    for values in [
        *(yaml.safe_load(Path(path).read_text()) for path in bundled().values()),
        {"model": {"source": "m"}, **short},
    ]:
        validator.validate(values)
    for wrong in ({"train": {"stepz": 1}}, {"train": {"steps": "many"}}, {"method": "ppo"}):
        assert not validator.is_valid({"model": {"source": "m"}, **wrong})


def test_the_bundled_recipes_are_listed_and_bash_completes(tmp_path):
    assert [entry["name"] for entry in podtune("recipes")["recipes"]] == list(bundled())
    script = (
        'source <("$0" completion bash); COMP_WORDS=(podtune generate m --max); COMP_CWORD=3; _podtune; echo $COMPREPLY'
    )
    assert subprocess.check_output(["bash", "-c", script, PODTUNE], text=True) == "--max-new-tokens\n"


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("train.gradient_accumulation_steps", r"that is train.batch_size\. .* does not multiply"),
        ("sequence_len", "that is data.max_length"),
        ("model.lora.r", "that is model.lora.rank"),
        ("train.beta", "did you mean 'betas'"),
    ],
)
def test_another_tools_key_is_answered_with_ours(key, hint):
    with pytest.raises(BadInput, match=hint):
        load_recipe("quickstart", {key: 4})


def test_the_table_names_only_keys_that_we_have():
    assert {entry.ours for entry in FOREIGN_KEYS} <= recipe_keys().keys()
