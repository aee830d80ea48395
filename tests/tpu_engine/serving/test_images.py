"""A model that is asked about images: from Python, a file, the server and its page."""

import base64
import json
import random

import datasets
import httpx
import openai
import pytest
from PIL import Image, ImageDraw
from playwright.sync_api import expect

from flows.cli.generate import generate
from tasks.checks.pinning import pin_recipe
from tests import images, tiny
from tests.browser import page_at
from tests.engine import Engine
from tests.images import question
from tests.tpu_engine.data.images.test_decode import claiming
from tests.tpu_engine.serving.test_serve import KEY, root, serving
from tpu_engine.errors import BadInput
from tpu_engine.inference import load
from tpu_engine.recipe import load_recipe

COLOURS = ("red", "green", "blue")


def draw_shape(path, colour, rng):
    picture = Image.new("RGB", (rng.randint(30, 60), rng.randint(30, 60)), "white")
    left, top, size = rng.randint(0, 10), rng.randint(0, 10), rng.randint(14, 20)
    pen = ImageDraw.Draw(picture)
    rng.choice([pen.ellipse, pen.rectangle])((left, top, left + size, top + size), fill=colour)
    picture.save(path)


def url_part(content):
    return {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(content).decode()}}


def ask(client, *parts):
    answer = client.chat.completions.create(model="m", messages=question(*parts), temperature=0, max_tokens=8)
    return answer.choices[0].message.content


@pytest.mark.full
@pytest.mark.extra
def test_a_tiny_model_learns_a_shapes_colour_and_tells_it_through_the_openai_client(tmp_path):
    rng = random.Random(0)
    rows = [{"prompt": "Colour?", "completion": COLOURS[i % 3], "image": f"{i}.png"} for i in range(108)]
    recipe = images.write_project(
        tmp_path,
        "qwen3_5",
        model={"from_scratch": True, "vision": "trained"},
        data={"eval": ["eval.jsonl"], "max_image_tokens": 9, "packing": False},
        train={"steps": 300, "batch_size": 12, "learning_rate": 0.004, "warmup_steps": 10},
        evaluate={"metrics": ["exact_match"], "max_new_tokens": 8},
    )
    for row in rows:
        draw_shape(tmp_path / row["image"], row["completion"], rng)
    tiny.write_rows(tmp_path / "train.jsonl", rows[12:])
    tiny.write_rows(tmp_path / "eval.jsonl", rows[:12])
    engine = Engine(recipe)
    assert engine.run("train", "export", "evaluate")["tuned"]["exact_match"] == 1

    with serving(engine.dir) as client:
        parts = [url_part((tmp_path / row["image"]).read_bytes()) for row in rows[:12]]
        assert [ask(client, part, "Colour?") for part in parts] == [row["completion"] for row in rows[:12]]
        refusals = {
            "not a data: URL": [{"type": "image_url", "image_url": {"url": f"{root(client)}a.png"}}],
            "a data: URL, and images are not": [{"image": str(tmp_path / "0.png")}],
            "at most 16 images": parts + parts,
            "more than 64,000,000 pixels": [url_part(claiming(9000))],
            "cannot be read": [url_part(b"text")],
            "no video or audio": [{"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AA=="}}],
        }
        for message, refused in refusals.items():
            with pytest.raises(openai.BadRequestError, match=message):
                ask(client, *refused)
        too_large = httpx.post(f"{client.base_url}chat/completions", content=b" " * (2**25 + 1), auth=("", KEY))
        assert too_large.status_code == 413

        with page_at(root(client), http_credentials={"username": "", "password": KEY}) as page:
            page.get_by_label("Temperature").fill("0")
            page.get_by_label("New tokens").fill("8")
            page.locator("#image-files").set_input_files([tmp_path / "1.png", tmp_path / "2.png", recipe])
            expect(page.get_by_role("alert").last).to_contain_text("cannot read recipe.yaml")
            page.get_by_title("Remove this image").first.click()
            page.get_by_label("Message", exact=True).fill("Colour?")
            page.get_by_role("button", name="Send").click()
            expect(page.get_by_test_id("bot")).to_have_text("blue")
            page.reload()
            expect(page.locator(".exchange img")).to_have_count(1)


@pytest.mark.full
def test_generate_answers_a_files_images_and_its_output_can_be_trained_on(tmp_path):
    recipe = images.write_project(tmp_path, "gemma3")
    source, output = str(tmp_path / "model"), tmp_path / "elsewhere/answers.jsonl"
    output.parent.mkdir()
    rows = [{"prompt": "What?", "image": {"bytes": (tmp_path / name).read_bytes()}} for name in images.SIZES]
    table = datasets.Dataset.from_list([*rows, {"prompt": "What?", "image": {"path": "wide.png"}}, {"prompt": "What?"}])
    table.to_parquet(tmp_path / "asked.parquet")
    for _ in range(2):
        generate(source, input=str(tmp_path / "asked.parquet"), output=str(output), max_new_tokens=6)

    opened = [Image.open(tmp_path / name) for name in images.SIZES]
    prompts = [question({"image": image}, "What?") for image in [*opened, tmp_path / "wide.png"]]
    expected = load(source).generate([*prompts, question("What?")], max_new_tokens=6)
    assert [json.loads(line)["generated"] for line in output.read_text().splitlines()] == expected
    assert expected[0] != expected[-1]
    overrides = {"data.train": [{"source": str(output), "ignore": ["finish_reason"]}], "data.max_dropped": 1}
    assert pin_recipe(load_recipe(recipe, overrides)).prepare().audit["train"]["images"]["count"] == 3


def test_a_model_that_cannot_see_says_why(tmp_path):
    images.write_project(tmp_path)
    prompt, config = question({"image": str(tmp_path / "wide.png")}), images.CONFIGS["qwen3_5"]
    with pytest.raises(BadInput, match="this model takes no images"):
        load(tiny.write_model(tmp_path / "text")).generate(prompt)
    (tmp_path / "model/config.json").write_text(
        json.dumps(config | {"vision_config": config["vision_config"] | {"depth": 2}})
    )
    with pytest.raises(BadInput, match=r"no tensor model\.visual\.blocks\.1"):
        load(tmp_path / "model").generate(prompt)
