"""A recipe's error says what to write, and whether to mend the file or an override."""

import re

import pytest

from tests.release.surface import recipe_keys
from tpu_engine.errors import BadInput
from tpu_engine.recipe.hints.foreign_keys import FOREIGN_KEYS
from tpu_engine.recipe.hints.unsupported_keys import UNSUPPORTED_KEYS, why_unsupported
from tpu_engine.recipe.reader import load_recipe, make_recipe


def refusal(overrides, **values):
    with pytest.raises(BadInput) as error:
        make_recipe({"name": "r", "model": {"source": "/none"}, **values}, overrides, "r.yaml")
    return str(error.value)


@pytest.mark.parametrize(
    "key", ["model.lora.use_dora", "model.lora.dora", "peft_use_dora", "train.neftune_noise_alpha", "grpo.vllm_mode"]
)
def test_a_setting_that_podtune_lacks_is_called_unsupported(key):
    message = refusal({key: True})
    assert f"'{key.rpartition('.')[2]}' is not supported" in message and "did you mean" not in message


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("model.lora.rnak", "did you mean 'rank'?"),
        ("compute.secret", "did you mean 'secrets'?"),
        ("train.warmup", "did you mean 'warmup_steps' or 'warmup_ratio' or 'warmup_start'?"),
        ("secrets", "did you mean compute.secrets?"),
        ("lora", "did you mean model.lora?"),
        ("train.seed", "did you mean the top-level seed?"),
        ("grpo.max_completion_length", "did you mean data.max_completion_length?"),
        ("model.network", "podtune has no such setting"),
        ("grpo.num_iterations", "in a recipe, that is grpo.iterations"),
        ("compute.requirements", "podtune has no such setting. The keys here are target, "),
        ("train.log_level", "podtune has no such setting. The keys here are batch_size, "),
    ],
)
def test_only_a_likely_key_is_suggested(key, hint):
    assert hint in refusal({key: 1})


def test_dots_in_a_file_are_explained():
    assert "only an override is written with dots" in refusal({}, **{"train.steps": 1})


def test_the_unsupported_keys_hide_none_that_we_know_and_name_only_ours():
    ours = recipe_keys()
    known = {key.rpartition(".")[2] for key in ours} | {name for entry in FOREIGN_KEYS for name in entry.names}
    assert [name for name in known if why_unsupported(name)] == []
    named = {key for entry in UNSUPPORTED_KEYS for key in re.findall(r"\b[a-z]+(?:\.[a-z_]+)+", entry.reason)}
    assert named and named <= ours.keys()


@pytest.mark.parametrize(
    ("values", "overrides", "start"),
    [
        ({}, {"train.steps": "many"}, "the override of train.steps: Input should be a valid integer"),
        ({"train": {"steps": "many"}}, {"train.steps": "many"}, "the override of train.steps: "),
        ({}, {"train.stpes": 1}, "the override of train.stpes: unknown key 'stpes'"),
        ({}, {"trian.steps": 1}, "the override of trian.steps: unknown key 'trian'"),
        ({}, {"train": {"steps": 0}}, "the override of train: train.steps: "),
        ({}, {"name": "\udc80"}, "an override: name: "),
        ({"data": {"train": {"source": "a/b"}}}, {"data.train.weight": -1}, "the override of data.train.weight: "),
        ({"train": {"steps": "many"}}, {"train.epochs": 1}, "r.yaml: train.steps: "),
        ({"train": {"stpes": 1}}, {"train.steps": 1}, "r.yaml: train: unknown key 'stpes'"),
        ({"trian": {}}, {"trian.steps": 1}, "r.yaml: unknown key 'trian'"),
        ({"compute": {"target": "tpu"}}, {"compute.restarts": 1}, "r.yaml: compute: target: tpu needs"),
        ({"data": {"train": [{"source": ""}, {"source": "a/b"}]}}, {"data.train.1.source": "c/d"}, "r.yaml: data."),
        ({}, {"compute.target": "tpu", "seed": 1}, "r.yaml, with the override of compute.target: compute: target: tpu"),
        ({}, {"publish.private": False}, "r.yaml, with the override of publish.private: publish.repo: "),
    ],
)
def test_a_mistake_is_blamed_on_where_it_was_made(values, overrides, start):
    assert refusal(overrides, **values).startswith(start)


def test_each_of_several_mistakes_has_its_own_source():
    first, second = refusal({"train.steps": "many"}, seed="some").splitlines()
    assert first.startswith("r.yaml: seed: ") and second.startswith("the override of train.steps: ")


def test_a_bundled_recipes_store_is_no_override():
    with pytest.raises(BadInput, match=r"^quickstart, with the override of name: name becomes a folder"):
        load_recipe("quickstart", {"name": "a/b"})
