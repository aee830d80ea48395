"""Images in every method: sharing, packing and the mesh change nothing, and each model sees them."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest

from tests import images, tiny
from tests.engine import Engine, assert_same, tensors, whole_gradient
from tests.images import question
from tests.marks import extra, extra_for
from tests.tpu_engine.models import cases
from tpu_engine.data.images.columns import image_columns
from tpu_engine.data.images.patches import PlacedImage
from tpu_engine.data.rows import Rows
from tpu_engine.errors import BadInput
from tpu_engine.inference import load
from tpu_engine.methods.forward import run_model
from tpu_engine.methods.objective import objective_for
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.inputs import Branches
from tpu_engine.models.spec.weight_specs import is_vision
from tpu_engine.storage.answers import read_answers

GRPO = {"grpo.rewards": ["rewards.py:capitals"], "grpo.group_size": 3, "data.max_completion_length": 5}
SEEING = """
def widths(completions, images):
    return [sum(image.width for image in own) for own in images]

class Desk:
    count = 0
    def reset(self, **row):
        Desk.count += 1
        return "!" * (Desk.count % 3)
"""


def write_pairs(folder, name="qwen3_5", **sections):
    recipe = images.write_project(folder, name, **sections)
    prompts = [talk[:1] for talk in images.conversations(folder)]
    rows = [{"prompt": prompt, "chosen": "GOOD" * (1 + i), "rejected": "bad"} for i, prompt in enumerate(prompts)]
    tiny.write_rows(folder / "train.jsonl", rows)
    tiny.write_rows(
        folder / "eval.jsonl",
        [
            {"prompt": question(f"{i}?", {"image": file}), "chosen": "A", "rejected": "b"}
            for i, file in enumerate(images.SIZES)
        ],
    )
    (folder / "rewards.py").write_text(tiny.REWARDS + SEEING)
    return recipe


def hidden_states(setup, weights, batch, answers=0):
    def compute(weights, batch):
        branches = Branches(batch["branches"], answers, batch["ids"].shape[1]) if answers else None
        return run_model(Decoder(setup, weights), batch, None, branches)[0]

    return np.asarray(jax.jit(compute)(weights, batch))


def assert_shared_equals_separate(engine, batch, answers, kernel="vanilla"):
    """Each answer gets a plain row with its own copy of its prompt, and of that row's images."""
    setup, weights = replace(engine.model().setup, attention=kernel), engine.start_weights()
    taken = []
    for row, segments in enumerate(batch["segments"]):
        for segment, answer in np.ndindex(segments.max(), answers):
            taken.append(
                (row, np.flatnonzero((segments == segment + 1) & np.isin(batch["branches"][row], (0, answer + 1))))
            )
    rows = [row for row, _ in taken]
    separate = {name: batch[name][rows] for name in ("places", "patches", "normalization")}
    for name, padding in {"ids": 0, "positions": 0, "segments": 0, "image_at": -1}.items():
        width = max(len(at) for _, at in taken)
        separate[name] = np.stack(
            [np.pad(batch[name][row, at], (0, width - len(at)), constant_values=padding) for row, at in taken]
        )
    expected = hidden_states(replace(setup, attention="vanilla"), weights, separate)
    found = hidden_states(setup, weights, batch, answers)
    for own, (row, at) in zip(expected, taken, strict=True):
        np.testing.assert_allclose(found[row, at], own[: len(at)], atol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize(("name", "kernel"), [("qwen3_5", "vanilla"), ("gemma3", "splash")])
def test_pairs_that_share_their_images_equal_separate_rows(tmp_path, name, kernel):
    engine = Engine(write_pairs(tmp_path, name), {"method": "dpo", "data.packing": True})
    rows = Rows(engine.data.train)
    assert rows.is_packed
    assert_shared_equals_separate(engine, rows.take(range(len(rows)), rows.width), 2, kernel)


@pytest.mark.full
@pytest.mark.parametrize("more", [{}, extra({"grpo.environment": "rewards.py:Desk"})], ids=["plain", "an environment"])
def test_a_group_shares_its_images_and_the_trainer_agrees_with_the_sampler(tmp_path, more):
    recipe = write_pairs(tmp_path)
    engine = Engine(recipe, {"method": "grpo", **GRPO, "grpo.rewards": ["rewards.py:widths"], **more})
    model, rows, weights = engine.model(), Rows(engine.data.train), engine.start_weights()
    source = objective_for(engine.recipe).batch_source(engine.job("train"), model, rows, training=True)
    batch, logged = source.complete(source.load(np.arange(4)), weights, {}, 1)
    assert logged["reward"] == pytest.approx((40 + 16 + 8 + 0 + 16 + 8) / 4)
    scored = np.asarray(source.objective.score_batch(model.setup, weights, batch))
    np.testing.assert_allclose(scored * batch["supervised"], batch["sampled"], atol=1e-4)
    assert (batch["places"][0, ..., 0] > 0).sum(-1).tolist() == [15 + 10, 1, 0, 10 + 1]
    assert_shared_equals_separate(engine, {name: np.asarray(x[0]) for name, x in batch.items()}, 3)


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_changing_one_packed_examples_image_leaves_the_others_alone(tmp_path, name):
    engine = Engine(images.write_project(tmp_path, name, data={"packing": True}))
    rows = Rows(engine.data.train)
    batch = rows.take([0, 0], rows.width)
    wide = next(
        i
        for i in range(rows.examples)
        if len(rows.images.of_example(i)) == 2 and rows.example(i)["supervised"].sum() == 4
    )
    own = batch["image_at"][1][(batch["segments"][1] == wide + 1) & (batch["image_at"][1] >= 0)]
    batch["patches"][1, own[0]] ^= 0xFF
    before, after = hidden_states(engine.model().setup, engine.start_weights(), batch)
    assert set(batch["segments"][0][np.abs(before - after).max(-1) > 1e-6].tolist()) == {wide + 1}


def test_an_image_that_a_row_has_twice_is_encoded_once(tmp_path):
    images.write_project(tmp_path)
    image = images.reader_of(tmp_path / "model")(tmp_path / "wide.png")
    row = [PlacedImage(image, np.arange(15)), PlacedImage(image, np.arange(20, 35))]
    setup, _ = cases.random_model(images.CONFIGS["qwen3_5"], has_images=True)
    (at,) = image_columns([row], 40, setup.arch.vision.image_shape(16))["image_at"]
    assert at[:15].tolist() == at[20:35].tolist() == list(range(15))


@pytest.mark.full
def test_a_mesh_with_accumulation_gives_the_same_gradient(tmp_path):
    recipe = images.write_project(tmp_path, "qwen3_vl", model={"vision": "trained"})
    means, expected = whole_gradient(Engine(recipe, {"data.packing": True}))
    sharded = {"data.packing": False, "train.accumulation": 2, "compute.mesh": {"fsdp": 2, "tp": 2, "sp": 2}}
    found_means, found = whole_gradient(Engine(recipe, sharded, devices=8))
    assert found_means["loss"] == pytest.approx(means["loss"], rel=1e-5)
    assert_same(found, expected, atol=2e-5)


OTHERS = {
    "kto": {"method": "kto", "model.lora": {}, "model.quantize": "int8"},
    "distill": {
        "method": "distill",
        "distill.teacher": "./teacher",
        "distill.on_policy": True,
        "data.max_completion_length": 4,
    },
}


@pytest.mark.full
@pytest.mark.parametrize("name", extra_for(["distill"], OTHERS))
def test_a_method_trains_exports_and_scores_with_images(tmp_path, name):
    evaluate = {"metrics": ["rewards.py:widths"], "max_new_tokens": 3, "shown_answers": 1}
    recipe = write_pairs(tmp_path, "mistral3", data={"eval": ["eval.jsonl"]}, train={"steps": 2}, evaluate=evaluate)
    images.write_model(tmp_path / "teacher", images.CONFIGS["mistral3"], seed=1)
    engine = Engine(recipe, OTHERS[name], devices=2)
    scores = engine.run("train", "export", "evaluate")
    assert (
        scores["tuned"]["widths"] == pytest.approx((24 + 12 + 8) / 3)
        and scores["tuned"]["loss"] != scores["base"]["loss"]
    )
    assert "[IMG]\u00d7" in scores["tuned"]["shown_answers"][0]["prompt"]
    assert all(len(answer["images"]) == 1 for answer in read_answers(engine.dir, "tuned"))
    before, after = tensors(tmp_path / "model"), tensors(f"{engine.dir}/model")
    assert all(np.array_equal(before[key], after[key]) for key in before if "language_model" not in key)


@pytest.mark.full
def test_a_reward_model_learns_from_images_and_sees_them_in_grpo(tmp_path, reference):
    recipe = write_pairs(tmp_path, "gemma3", reference=reference, train={"steps": 1})
    (judge := Engine(recipe, {"method": "reward"})).run("train", "export")
    engine = Engine(recipe, {"method": "grpo", **GRPO, "grpo.rewards": [{"model": judge.dir}], "grpo.top_k": 1})
    source = objective_for(engine.recipe).batch_source(engine.job("train"), engine.model(), Rows(engine.data.train))
    (model,) = source.rewards.models.values()
    (groups,) = source.sample_in_parts(source.load(np.arange(1)), engine.start_weights(), 1)
    episode = groups[0].episodes[0]
    episode.replies[-1] = replace(episode.replies[-1], completion="two")
    asked = {"folder": f"{judge.dir}/model", "conversations": images.conversations(tmp_path)[:1], "scores": True}
    ((_, expected),) = reference("vision.logits", **asked)
    np.testing.assert_allclose(model([episode]), expected, atol=1e-4)


def test_a_run_on_text_alone_never_has_the_tower(tmp_path):
    recipe = images.write_project(tmp_path, "gemma3")
    with_images = Engine(recipe)
    tiny.write_rows(tmp_path / "train.jsonl", tiny.chat_rows(4))
    engine = Engine(recipe)
    assert engine.converted == with_images.converted and any(map(is_vision, with_images.model().frozen()))
    assert not any(map(is_vision, engine.start_weights()))
    assert not any(map(is_vision, load(tmp_path / "model", images=False).weights))
    with pytest.raises(BadInput, match="no training row has an image"):
        Engine(recipe, {"model.vision": "trained"})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"method": "distill", "distill.teacher": "./blind"}, "distill.teacher: .* takes no images"),
        ({"method": "distill", "distill.teacher": "./coarse"}, "has another image processor"),
        ({"model.vision": "trained", "model.lora.targets": ["q_proj"]}, "none of the tower's layers: qkv, proj"),
        ({"model.from_scratch": True}, "must be trained"),
        ({"model.config": {"vision_config": {"depth": 2}}}, "no tensor model.visual.blocks.1"),
        ({"model.config": {"vision_config": {"hidden_act": "tanh"}}}, "hidden_act = 'tanh' is not supported"),
    ],
)
def test_what_cannot_see_the_images_is_refused_before_training(tmp_path, overrides, message):
    recipe, config = write_pairs(tmp_path), images.CONFIGS["qwen3_5"]
    images.write_model(tmp_path / "coarse", config | {"vision_config": config["vision_config"] | {"patch_size": 8}})
    images.write_model(tmp_path / "blind", config).joinpath("config.json").write_text(json.dumps(tiny.CONFIG))
    with pytest.raises(BadInput, match=message):
        Engine(recipe, overrides)
