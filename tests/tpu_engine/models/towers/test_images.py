"""Qwen2.5-VL with images: reading them, and training on them."""

import base64
from dataclasses import replace

import datasets
import jax
import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer

from tests import tiny
from tests.engine import Engine, tensors
from tests.tpu_engine.models import cases
from tpu_engine.data.encoding import example_types
from tpu_engine.data.preparation import prepare
from tpu_engine.data.rows import Rows
from tpu_engine.errors import BadInput
from tpu_engine.evaluation.shown_answers import choose_questions
from tpu_engine.methods.forward import run_model
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.spec.config import read_config
from tpu_engine.recipe import load_recipe
from tpu_engine.weights.convert.model_source import pin_source
from tpu_engine.weights.peft.write import write_adapter
from tpu_engine.weights.sharded_model import ShardedModel

TEMPLATE = tiny.TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text or '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}{% endif %}",
)
# Neither is a whole number of windows, and the second is resized.
SIZES = {"wide.png": (24, 40), "tall.png": (43, 17), "small.png": (8, 8)}


def draw(path, size, seed=0):
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)).save(path)


def chat(*parts, answer="ok"):
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image", **part} for part in parts]
    return [{"role": "user", "content": content}, {"role": "assistant", "content": answer}]


def write_project(folder, reference=None, **sections):
    sections = {"data": {"max_length": 256, "eval": []}} | sections
    recipe = cases.write_project(folder, cases.FAMILIES["qwen2_5_vl"], reference, **sections)
    tokenizer = Tokenizer.from_file(str(folder / "model/tokenizer.json"))
    tokenizer.add_special_tokens(["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"])
    tokenizer.save(str(folder / "model/tokenizer.json"))
    (folder / "model/chat_template.jinja").write_text(TEMPLATE)
    (folder / "model/preprocessor_config.json").write_text('{"patch_size": 4, "min_pixels": 64, "max_pixels": 4096}')
    for name, size in SIZES.items():
        draw(folder / name, size)
    wide, tall, small = ({"image": str(folder / name)} for name in SIZES)
    talks = [chat("a", wide, "b", tall, "?", answer="two"), chat(small, "what"), chat("text"), chat(tall, small)]
    tiny.write_rows(folder / "train.jsonl", [{"messages": messages} for messages in talks])
    return recipe, talks


def prepared(recipe, rows=None, **data):
    if rows:
        tiny.write_rows(recipe.with_name("train.jsonl"), rows)
    recipe = load_recipe(recipe, {f"data.{key}": value for key, value in data.items()})
    return prepare(recipe, pin_source(recipe.model), example_types.SINGLE)


def batch_of(data, width=256):
    return Rows(data.train).take(range(data.train_rows), width)


def logits(setup, weights, batch):
    def compute(weights, batch):
        return (model := Decoder(setup, weights)).head(run_model(model, batch, None)[0])

    return np.asarray(jax.jit(compute)(weights, batch))


def test_every_way_to_give_an_image_gives_the_same_rows(tmp_path):
    recipe, _ = write_project(tmp_path)
    content = (tmp_path / "wide.png").read_bytes()
    url = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(content).decode()}}
    ways = [
        {"messages": chat({"image": "wide.png"}, "what")},
        {"messages": chat(url, "what")},
        {"messages": chat({}, "what"), "images": ["wide.png"]},
        {
            "conversations": [{"from": "human", "value": "<image>what"}, {"from": "gpt", "value": "ok"}],
            "image": "wide.png",
        },
        {"prompt": "what", "completion": "ok", "image": "wide.png"},
    ]
    found = [prepared(recipe, [row]) for row in ways]
    table = datasets.Dataset.from_list([{"prompt": "what", "completion": "ok", "image": {"bytes": content}}])
    table.cast_column("image", datasets.Image()).to_parquet(tmp_path / "rows.parquet")
    assert {data.train_digest for data in found} == {prepared(recipe, train="rows.parquet").train_digest}
    batch = batch_of(found[0])
    assert (batch["ids"] == cases.IMAGE_ID).sum() == 3 * 5 and batch["supervised"].sum() == len("ok") + 1

    assert prepared(recipe).cached
    draw(tmp_path / "wide.png", SIZES["wide.png"], seed=1)
    assert prepared(recipe).train_digest != found[0].train_digest
    assert (batch_of(prepared(recipe, max_image_tokens=6))["ids"] == cases.IMAGE_ID).sum() == 1 * 3


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": chat({"image": "absent.png"})}, "no image at absent.png"),
        ({"messages": chat({"image": "recipe.yaml"})}, "recipe.yaml cannot be read"),
        ({"messages": chat({"url": "https://images.invalid/a.png"})}, "not downloaded"),
        ({"messages": chat({}, {}), "images": ["wide.png"]}, "1 images, and places for 2"),
        ({"messages": chat("a") + chat("x" * 230, {"image": "wide.png"})}, "would cut an image"),
    ],
)
def test_bad_images_are_named(tmp_path, row, message):
    with pytest.raises(BadInput, match=message):
        prepared(write_project(tmp_path)[0], [row])


def test_metrics_that_need_generation_are_refused_before_training(tmp_path):
    recipe, _ = write_project(
        tmp_path, model={"from_scratch": True, "vision": "trained"}, evaluate={"metrics": ["bleu"]}
    )
    with pytest.raises(BadInput, match="the sampler takes no images"):
        Engine(recipe, {"data.eval": ["train.jsonl"]})
    engine = Engine(recipe, {"data.eval": ["train.jsonl"], "evaluate": {}})
    assert engine.recipe.evaluate.shown_answers and not choose_questions(engine.recipe, Rows(engine.data.eval))


def test_packed_and_sharded_images_change_nothing(tmp_path):
    recipe, _ = write_project(tmp_path)
    setup, weights = cases.random_model(cases.FAMILIES["qwen2_5_vl"])
    alone, packed = batch_of(prepared(recipe, packing=False)), batch_of(prepared(recipe))
    expected = logits(setup, weights, alone)[alone["supervised"]]
    found = logits(replace(setup, mesh=cases.mesh(tp=2, sp=2)), weights, packed)[packed["supervised"]]
    assert len(packed["ids"]) == 1
    np.testing.assert_allclose(np.sort(found, axis=0), np.sort(expected, axis=0), atol=3e-5)


@pytest.mark.full
def test_two_images_of_different_sizes_give_transformers_logits(tmp_path, reference):
    recipe, talks = write_project(tmp_path, reference)
    ids, expected = reference("vision.logits", folder=str(tmp_path / "model"), messages=talks[0])
    batch = batch_of(prepared(recipe, [{"messages": talks[0]}]), 128)
    assert batch["ids"][batch["segments"] > 0].tolist() == ids
    setup, weights = cases.read_model(tmp_path / "model")
    for kernel in ("vanilla", "splash"):
        found = logits(replace(setup, attention=kernel), weights, batch)[0, : len(ids)]
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


@pytest.mark.full
def test_an_adapter_for_the_tower_loads_in_peft(tmp_path, reference):
    recipe, talks = write_project(tmp_path, reference, model={"vision": "trained", "lora": {"rank": 2, "alpha": 3}})
    source, adapter, rng = str(tmp_path / "model"), str(tmp_path / "adapter"), np.random.default_rng(0)
    setup, weights = cases.read_model(source)
    model = ShardedModel.on(setup.mesh, load_recipe(recipe), read_config(f"{source}/config.json"))
    weights |= {key: 0.1 * rng.standard_normal(spec.shape, np.float32) for key, spec in model.added_specs().items()}
    write_adapter(model, weights, str(tmp_path), adapter)
    ids, expected = reference("vision.logits", folder=source, messages=talks[0], adapter=adapter)
    found = logits(model.setup, weights, batch_of(prepared(recipe, [{"messages": talks[0]}]), 128))
    assert "layers.vision.qkv.lora_A" in weights
    np.testing.assert_allclose(found[0, : len(ids)], expected, rtol=0, atol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("vision", ["frozen", "trained"])
def test_training_with_images(tmp_path, reference, vision):
    recipe, talks = write_project(tmp_path, reference, model={"vision": vision}, train={"steps": 2})
    (engine := Engine(recipe, devices=2)).run("train", "export")
    source, folder = str(tmp_path / "model"), f"{engine.dir}/model"
    expected = reference("vision.first_step", folder=source, conversations=talks, frozen=vision == "frozen")
    for name in expected:
        assert engine.metrics(name)[0] == pytest.approx(expected[name], rel=1e-4)

    before, after = tensors(source), tensors(folder)
    name = "visual.blocks.0.attn.qkv.weight"
    assert before.keys() == after.keys() and np.array_equal(before[name], after[name]) == (vision == "frozen")
    ids, exported = reference("vision.logits", folder=folder, messages=talks[0])
    found = logits(*cases.read_model(folder), batch_of(prepared(recipe, [{"messages": talks[0]}]), 128))
    np.testing.assert_allclose(found[0, : len(ids)], exported, rtol=0, atol=1e-4)
