"""Adapters, new tokens and untied heads as input, and adapters with whole modules as output."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from flows.cli import first_recipe
from flows.stages import train_flow
from tasks.checks import preflight
from tasks.checks.pinning import pin_recipe
from tasks.checks.trained_weights import unlearnable_stop
from tests import tiny
from tests.engine import Engine, tensors
from tests.tpu_engine.weights.export.test_side_files import patch
from tpu_engine.data.rows import Rows
from tpu_engine.errors import BadInput
from tpu_engine.inference import load
from tpu_engine.models.spec.config import read_config
from tpu_engine.recipe import load_recipe
from tpu_engine.storage import runs
from tpu_engine.weights.convert.hf_checkpoint import open_checkpoint

TABLES = ["embed_tokens", "lm_head"]
QUERY = "model.layers.1.self_attn.q_proj"


def write_adapter(folder, base, layers=(0, 1), **settings):
    """An adapter of rank 4 on q_proj. Returns B times A for the second layer."""
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    pairs = {
        f"base_model.model.model.layers.{i}.self_attn.q_proj.lora_{x}.weight": rng.standard_normal(shape, np.float32)
        for i in layers
        for x, shape in (("A", (4, 32)), ("B", (32, 4)))
    }
    save_file(pairs, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "base_model_name_or_path": str(base), **settings}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return pairs[f"base_model.model.{QUERY}.lora_B.weight"] @ pairs[f"base_model.model.{QUERY}.lora_A.weight"]


def checked(recipe, overrides=None):
    pinned = pin_recipe(load_recipe(recipe, overrides))
    preflight.check_models(pinned)
    return pinned


def stored(pinned, name, index=()):
    return open_checkpoint(pinned.model, read_config(pinned.model.uri("config.json")))[name].parts[index].read()


@pytest.mark.parametrize(("rslora", "scale"), [(False, 2), (True, 4)])
def test_an_adapter_is_applied_however_it_is_named(tmp_path, rslora, scale):
    recipe, base = tiny.write_project(tmp_path), tmp_path / "model"
    update = write_adapter(tmp_path / "adapter", base, use_rslora=rslora)
    shutil.copytree(base, tmp_path / "both")
    write_adapter(tmp_path / "both", "someone/else", use_rslora=rslora)
    expected = load_file(base / "model.safetensors")[f"{QUERY}.weight"] + scale * update
    for key, folder in (("adapter", "adapter"), ("source", "adapter"), ("source", "both")):
        pinned = checked(recipe, {f"model.{key}": str(tmp_path / folder)})
        np.testing.assert_allclose(stored(pinned, "layers.q.weight", (1,)), expected, atol=1e-5)
        assert pinned.model.digest() == pin_recipe(pinned.recipe).model.digest() != checked(recipe).model.digest()
    for model in (load(tmp_path / "adapter"), load(tmp_path / "both"), load(base, adapter=tmp_path / "adapter")):
        np.testing.assert_allclose(model.weights["layers.q.weight"][1], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "lora", "message"),
    [
        ({"use_dora": True}, None, "use_dora = true is not supported"),
        ({"peft_type": "IA3"}, None, "peft_type"),
        ({"rank_pattern": {"q_proj": 2}}, None, "rank_pattern"),
        ({"init_lora_weights": "pissa"}, None, "init_lora_weights"),
        ({"a_setting_of_next_year": 3}, None, "a_setting_of_next_year"),
        ({"r": 8}, {}, "its rank and the base"),
        ({"layers": [1]}, {}, "in only some layers"),
        ({}, {"rank": 16}, "model.lora.rank is 16, and the adapter .* has 4"),
        ({}, {"targets": ["q_proj", "v_proj"]}, r"does not adapt model.layers.\*.self_attn.v_proj"),
    ],
)
def test_an_adapter_that_cannot_be_used_as_it_is_gets_refused(tmp_path, settings, lora, message):
    recipe = tiny.write_project(tmp_path, model={"adapter": "./adapter", "lora": lora})
    write_adapter(tmp_path / "adapter", tmp_path / "model", **settings)
    with pytest.raises(BadInput, match=message):
        checked(recipe)


def test_a_head_that_differs_despite_the_flag_is_loaded_untied(tmp_path):
    recipe, file = tiny.write_project(tmp_path), tmp_path / "model/model.safetensors"
    weights = load_file(file)
    save_file(weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}, file)
    assert not checked(recipe).recipe.model.config
    head = weights["model.embed_tokens.weight"] + 0.1
    save_file(weights | {"lm_head.weight": head}, file)
    np.testing.assert_array_equal(stored(checked(recipe), "head.weight"), head)
    np.testing.assert_array_equal(load(file.parent).weights["head.weight"], head)


def test_new_tokens_take_the_spare_rows_first_and_start_at_the_mean(tmp_path):
    recipe = tiny.write_project(tmp_path, model={"add_tokens": ["<|im_end|>", *(f"<{i}>" for i in range(7))]})
    old = load_file(tmp_path / "model/model.safetensors")["model.embed_tokens.weight"][:259]
    new = stored(checked(recipe), "embed.weight")
    np.testing.assert_allclose(new, [*old, *[old.mean(0)] * 7], atol=1e-6)
    with pytest.raises(BadInput, match="also_train"):
        checked(recipe, {"model.lora": {}})
    with pytest.raises(BadInput, match="cannot train embedding here; use some of embed_tokens, lm_head"):
        checked(recipe, {"model.lora": {"also_train": ["embedding"]}})


@pytest.mark.parametrize(("size", "kept"), [(266, 7), (264, 2)])
def test_new_tokens_keep_the_rows_that_an_adapter_trained(tmp_path, size, kept):
    """The adapter has no tokenizer. It has grown the table, or has trained two of the spare rows."""
    tokens = [f"<{i}>" for i in range(9)]
    recipe = tiny.write_project(tmp_path, model={"adapter": "./adapter", "add_tokens": tokens})
    write_adapter(tmp_path / "adapter", tmp_path / "model", modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    table = np.resize(load_file(tmp_path / "model/model.safetensors")["model.embed_tokens.weight"], (size, 32))
    table[259 : 259 + kept] += 1
    file = tmp_path / "adapter/adapter_model.safetensors"
    save_file(load_file(file) | {"base_model.model.model.embed_tokens.weight": table}, file)
    trained = table[: 259 + kept]
    expected = [*trained, *[trained.mean(0)] * (9 - kept)]
    np.testing.assert_allclose(stored(checked(recipe), "embed.weight"), expected, atol=1e-6)


@pytest.mark.full
def test_a_frozen_head_that_cannot_learn_to_stop_is_refused_and_init_trains_it(tmp_path, quick_flows):
    recipe = tiny.write_project(tmp_path, model={"lora": {"rank": 4}}, train={"steps": 1})
    file = tiny.write_model(tmp_path / "model", tie_word_embeddings=False) / "model.safetensors"
    patch(file.with_name("tokenizer_config.json"), eos_token="<|endoftext|>")

    def problem(overrides=None):
        engine = Engine(recipe, overrides)
        return unlearnable_stop(engine.recipe, pin_recipe(engine.recipe).model, Rows(engine.data.train))

    assert problem() is None
    weights = load_file(file)
    weights["lm_head.weight"][[1, 259, 260, 261, 262, 263]] = weights["lm_head.weight"][2]
    save_file(weights, file)
    assert problem({"model.lora.also_train": TABLES}) is problem({"data.chat": False}) is None
    with pytest.raises(BadInput, match=r"cannot learn to stop.*at most 1/7.*lora\.also_train"):
        train_flow(str(recipe))
    assert not list(tmp_path.glob("store/runs/*/*/checkpoints"))

    first_recipe.init(model=str(file.parent), data=str(tmp_path / "train.jsonl"), output=str(tmp_path / "first.yaml"))
    assert load_recipe(tmp_path / "first.yaml").model.lora.also_train == TABLES


@pytest.mark.full
@pytest.mark.parametrize(
    ("is_tied", "settings"),
    [
        (True, {"target_modules": "all-linear", "use_rslora": True}),
        (True, {"target_modules": ["q_proj"], "modules_to_save": TABLES}),
        (True, {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}),
        (True, {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (True, {"target_modules": ["q_proj"], "modules_to_save": TABLES, "new_tokens": [f"<{i}>" for i in range(9)]}),
        (False, {"target_modules": ["v_proj", "lm_head"], "layers_to_transform": [1]}),
        (False, {"target_modules": ["q_proj"], "new_tokens": [f"<{i}>" for i in range(9)]}),
    ],
)
def test_pefts_own_adapters_give_pefts_loss(tmp_path, reference, is_tied, settings):
    recipe = tiny.write_project(tmp_path, model={"source": "./adapter"})
    base, folder = str(tiny.write_model(tmp_path / "model", tie_word_embeddings=is_tied)), str(tmp_path / "adapter")
    reference("causal.make_adapter", base=base, folder=folder, r=4, task_type="CAUSAL_LM", **settings)
    engine = Engine(recipe)
    engine.train_job = engine.train_job.model_copy(update={"run_dir": ""})
    examples = [example for row in engine.examples("eval") for example in row]
    expected = reference("causal.adapter_loss", folder=folder, examples=examples)
    assert engine.run("evaluate")["base"]["loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.full
@pytest.mark.parametrize("is_tied", [True, False])
def test_an_adapter_with_whole_modules_loads_in_peft_and_goes_on_training(tmp_path, reference, is_tied):
    lora = {"rank": 4, "rslora": True, "targets": ["q_proj", "up_proj"], "also_train": [*TABLES, "norm"]}
    recipe = tiny.write_project(tmp_path, model={"lora": lora, "add_tokens": [f"<{i}>" for i in range(7)]})
    tiny.write_model(tmp_path / "model", tie_word_embeddings=is_tied)

    def trained(engine):
        scores = engine.run("train", "export", "evaluate")
        examples = [example for row in engine.examples("eval") for example in row]
        adapted = reference("causal.adapter_loss", folder=f"{engine.dir}/adapter", examples=examples)
        merged = reference("causal.loss", folder=f"{engine.dir}/model", examples=examples)
        assert [adapted, merged] == pytest.approx([scores["tuned"]["loss"]] * 2, abs=1e-5)
        return scores

    first = Engine(recipe)
    before = trained(first)
    second = Engine(recipe, {"model": {"source": str(tmp_path / "model"), "adapter": first.dir, "lora": {}}})
    after = trained(second)
    assert after["base"]["loss"] == pytest.approx(before["tuned"]["loss"], abs=1e-5)
    assert after["tuned"]["loss"] < after["base"]["loss"]
    assert tensors(f"{second.dir}/adapter").keys() == tensors(f"{first.dir}/adapter").keys()


@pytest.mark.full
@pytest.mark.parametrize("method", ["dpo", "grpo"])
def test_the_reference_of_an_adapter_that_goes_on_training_has_the_adapter(tmp_path, method):
    sections = {"grpo": {"beta": 0.1}} if method == "grpo" else {}
    model = {"adapter": "./adapter", "lora": {}}
    recipe = tiny.write_alignment(tmp_path, method, model=model, train={"steps": 1}, **sections)
    write_adapter(tmp_path / "adapter", tmp_path / "model")
    engine = Engine(recipe)
    engine.run("train")
    (first,) = runs.read_metrics(engine.dir)
    assert first["kl"] == pytest.approx(0, abs=1e-6) if method == "grpo" else abs(first["loss"] - np.log(2)) < 1e-5
