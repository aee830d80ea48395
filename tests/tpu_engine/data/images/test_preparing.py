"""Rows with images, from the data file to the batch."""

import base64
import json
import random

import datasets
import pytest

from tasks.checks.pinning import pin_recipe
from tasks.reporting.audit_report import markdown
from tests import images, tiny
from tests.images import chat, question
from tests.reference.environment import trl_templates
from tests.tpu_engine.models import cases
from tpu_engine.data.chat.tokenizer import load_tokenizer
from tpu_engine.data.images.patches import patches_of
from tpu_engine.data.preparation import prepare
from tpu_engine.data.rows import Rows
from tpu_engine.errors import BadInput
from tpu_engine.methods.registry import method_of
from tpu_engine.recipe import load_recipe
from tpu_engine.recipe.data import Data


def pinned(recipe, rows=None, top=None, **data):
    if rows:
        tiny.write_rows(recipe.with_name("train.jsonl"), rows)
    return pin_recipe(load_recipe(recipe, {f"data.{key}": value for key, value in data.items()} | (top or {})))


def prepared(*arguments, **data):
    return pinned(*arguments, **data).prepare()


def image_tokens(data):
    return data.audit["train"]["images"]["tokens"]


def test_every_way_to_give_an_image_gives_the_same_rows(tmp_path):
    recipe = images.write_project(tmp_path)
    content = (tmp_path / "wide.png").read_bytes()
    encoded = base64.b64encode(content).decode()
    gemini = [{"inlineData": {"mimeType": "image/png", "data": encoded}}, {"text": "what"}]
    ways = [
        {"messages": chat({"image": "wide.png"}, "what")},
        {"messages": chat({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}, "what")},
        {"messages": chat({}, "what"), "images": ["wide.png"]},
        {"messages": chat({}, "what"), "images": '["wide.png"]'},
        {"contents": [{"role": "user", "parts": gemini}, {"role": "model", "parts": [{"text": "ok"}]}]},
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
    assert image_tokens(found[0]) == 3 * 5 and found[0].audit["train"]["supervised_tokens"] == len("ok") + 1

    assert prepared(recipe).cached
    images.draw(tmp_path / "wide.png", images.SIZES["wide.png"], seed=1)
    assert prepared(recipe).train_digest != found[0].train_digest
    assert image_tokens(prepared(recipe, max_image_tokens=6)) == 1 * 3


def test_rows_with_images_keep_the_digest_that_names_their_released_runs(tmp_path):
    assert prepared(images.write_project(tmp_path, "qwen2_5_vl"), packing=True).train_digest == "13c8483f0d388c8b"


def test_text_alone_gives_the_rows_of_a_model_that_takes_no_images(tmp_path):
    rows = [{"prompt": "<image> in <svg>?", "completion": "<|image_pad|>", "meta": {"type": "image", "url": "a"}}]
    model = pinned(images.write_project(tmp_path), rows)
    as_text = prepare(
        model.recipe.model_copy(update={"store": str(tmp_path / "other")}),
        model.model,
        method_of(model.recipe).example_type,
    )
    assert model.prepare().train_digest == as_text.train_digest
    assert not model.job(model.prepare()).has_images


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": chat({"image": "absent.png"})}, "no image at absent.png"),
        ({"messages": chat({"image": "recipe.yaml"})}, "recipe.yaml cannot be read"),
        ({"messages": chat({"url": "https://images.invalid/a.png"})}, "not downloaded"),
        ({"messages": chat({}, {}), "images": ["wide.png"]}, "1 images, and places for 2"),
        ({"messages": chat("<image>"), "image": None}, "0 images, and places for 1"),
        ({"messages": chat("a") + chat("x" * 470, {"image": "wide.png"})}, "would cut an image"),
        (
            {"messages": chat("a", answer=[{"type": "image", "image": "wide.png"}])},
            "in the text to train on",
        ),
        ({"text": "a", "image": "thin.png"}, r"thin.png cannot be resized from \(300, 1\)"),
        ({"messages": chat({"type": "video", "video": "a.mp4"})}, "type 'video', and podtune takes no video or audio"),
        ({"messages": chat({"type": "input_audio", "input_audio": {"data": "AA=="}})}, "takes no video or audio"),
        ({"messages": chat({"url": "data:video/mp4;base64,AA=="})}, "takes no video or audio"),
        ({"messages": chat("a"), "audio": "a.wav"}, "takes no video or audio"),
    ],
)
def test_bad_images_are_named(tmp_path, row, message):
    images.draw(tmp_path / "thin.png", (1, 300))
    with pytest.raises(BadInput, match=message):
        prepared(images.write_project(tmp_path), [row])


@pytest.mark.parametrize(
    ("name", "limit", "outcome"),
    [
        ("gemma3", 15, "gives every image 16 tokens"),
        ("gemma4", 69, "least budget"),
        ("gemma4", 200, 9 * 15),
        ("mistral3", 9, 2 * 3),
    ],
)
def test_each_processor_keeps_to_the_limit_or_refuses_it(tmp_path, name, limit, outcome):
    model = pinned(images.write_project(tmp_path, name), [{"text": "a", "image": "wide.png"}], max_image_tokens=limit)
    if isinstance(outcome, int):
        assert image_tokens(model.prepare()) == outcome
        return
    with pytest.raises(BadInput, match=outcome):
        model.prepare()


@pytest.mark.parametrize("seed", range(8))
def test_each_example_gets_its_own_images_however_rows_are_made(tmp_path, seed):
    rng = random.Random(seed)
    method, name = ["sft", "dpo", "kto", "reward"][seed % 4], ["qwen3_5", "mistral3"][seed // 4]
    recipe = images.write_project(tmp_path, name)
    shown = {}
    rows = []
    for number in range(12):
        shown[chr(65 + number)] = files = rng.choices(list(images.SIZES), k=rng.randint(0, 3))
        prompt = question(f"<{chr(65 + number)}", *({"image": file} for file in files))
        rows.append({"prompt": prompt, "chosen": "yes" * rng.randint(1, 9), "rejected": "no"})
    model = pinned(recipe, rows, {"method": method}, packing=True)
    data, tokenizer = model.prepare(), load_tokenizer(tmp_path / "model", Data())
    stored = Rows(data.train)
    batch = stored.take([*range(len(stored)), -1], stored.width)
    assert stored.is_packed and data.audit["train"]["images"]["count"] == 3
    assert ((batch["image_at"] >= 0) == (batch["ids"] == cases.IMAGE_ID)).all()

    reader = images.reader_of(tmp_path / "model")
    for row, segments in enumerate(batch["segments"]):
        for mask in (segments == number for number in range(1, segments.max() + 1)):
            files = shown[tokenizer.decode(batch["ids"][row][mask]).partition("user\n<")[2][0]]
            expected = b"".join(reader(tmp_path / file).pixels.tobytes() for file in files)
            at = batch["image_at"][row][mask]
            assert batch["patches"][row][at[at >= 0]].tobytes() == expected


def test_a_prompt_has_its_images_and_a_note_with_tags(tmp_path):
    rows = [
        {"prompt": "a<image>b", "answer": "1", "image": "wide.png"},
        {"prompt": question({"image": "small.png"}, "c")},
    ]
    top = {"method": "grpo", "grpo.rewards": ["xml_tags"]}
    stored = Rows(prepared(images.write_project(tmp_path), rows, top).train)
    assert [note["prompt"] for note in stored.notes()] == ["a<image>b", [{"role": "user", "content": "<image>c"}]]
    assert "\\ufdd3" not in json.dumps(list(stored.notes()))
    for index, tokens in enumerate([15, 1]):
        (image,) = patches_of(stored.prompt(index))
        assert (image.tokens, [image.name]) == (tokens, stored.note(index)["images"])


def test_the_audit_counts_image_tokens_and_shows_thumbnails(tmp_path):
    shown = markdown(prepared(images.write_project(tmp_path)).audit)
    assert "<|image_pad|>\u00d715<|vision_end|>" in shown and "| train | 3 | 37 " in shown
    assert shown.count("](data:image/jpeg;base64,") == 3 and "![40 x 24 pixels, 15 tokens]" in shown


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "template", "tokens"),
    [
        ("qwen3_5", "qwen3_5_think", []),
        ("qwen3_vl", "qwen3_vl", []),
        ("gemma3", "gemma3", ["<start_of_turn>", "<end_of_turn>"]),
        ("gemma4", "gemma4", ["<|turn>", "<turn|>"]),
        ("gemma4", "gemma4_v10", ["<|turn>", "<turn|>"]),
        ("mistral3", "mistral_medium_3_5", ["[INST]", "[/INST]", "</s>"]),
    ],
)
@pytest.mark.parametrize("parts", [("look ", {}), ({}, " a\n", {}), ({},)])
def test_a_familys_own_template_places_the_images(tmp_path, name, template, tokens, parts):
    """These trim the text beside an image, add line breaks, or move the image to the front."""
    recipe = images.write_project(tmp_path, name)
    tokenizer = load_tokenizer(tmp_path / "model", Data())
    tokenizer.add_special_tokens(
        {"bos_token": "<|endoftext|>", "extra_special_tokens": tokens, "eos_token": (tokens or ["<|im_end|>"])[-1]}
    )
    tokenizer.chat_template = (trl_templates() / f"{template}.jinja").read_text()
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "model/generation_config.json").unlink()
    config = json.loads((tmp_path / "model/config.json").read_text())
    config["text_config"] |= {"vocab_size": 300, "eos_token_id": tokenizer.eos_token_id}
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    messages = chat(*parts) + chat(*parts, answer="end")
    row = {"messages": messages, "images": ["small.png"] * 2 * parts.count({})}

    stored = Rows(prepared(recipe, [row], max_length=8192, max_image_tokens=70, packing=False).train)
    processor = images.processor_of(tmp_path / "model")
    image = patches_of(stored.prompt(0))[0]
    written = processor.tokens_text(tokenizer, image.height, image.width)
    expected = tokenizer.apply_chat_template(messages[:-1], tokenize=False, add_generation_prompt=True)
    assert tokenizer.decode(stored.prompt(0)).startswith(expected.replace(processor.placeholder(tokenizer), written))
    labels = [tokenizer.decode(example["ids"][example["supervised"]]) for example in stored.each_example()]
    assert "ok" in "".join(labels) and "end" in labels[0] and written not in "".join(labels)
