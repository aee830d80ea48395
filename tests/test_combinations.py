"""Where features meet: every way of asking a tuned model gives the same prompt ids and the same greedy answer.

Each seed draws a recipe. `COMBINATIONS=100` runs so many seeds in place of the usual few. A new feature joins `draw`.
"""

import itertools
import json
import os
import random
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
from fastapi.testclient import TestClient
from tokenizers import Tokenizer

from flows.cli.generate import generate
from tasks.checks.pinning import pin_recipe
from tasks.checks.trained_weights import check_stop_is_learnable
from tests import images, tiny
from tests.engine import Engine
from tests.examples import MUON, SIMPO, write_examples
from tests.tpu_engine.models import cases
from tpu_engine import inference
from tpu_engine.data.images.references import load_image
from tpu_engine.errors import BadInput
from tpu_engine.evaluation import generated
from tpu_engine.generation.batcher import Batcher
from tpu_engine.generation.sampler import in_order
from tpu_engine.generation.synthetic import on_devices
from tpu_engine.models.families.multimodal import TOWERS
from tpu_engine.serving.api import make_api

pytestmark = pytest.mark.full

# They all train, and differ the most. Among them are images, and a user's optimizer and method.
USUAL_SEEDS = [0, 9, 24, 28, 453]
SEEDS = range(int(os.environ["COMBINATIONS"])) if "COMBINATIONS" in os.environ else USUAL_SEEDS
NEW_TOKENS = 6
FAMILIES = [name for name in cases.FAMILIES if name not in (*cases.PRESETS, "t5") and "_vl" not in name]
TABLES = ["embed_tokens", "lm_head"]
OPEN_THOUGHT = tiny.TEMPLATE.replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}")
WITH_OPTION = "{{ motto }}" + tiny.TEMPLATE
OWN_MARKS = tiny.TEMPLATE.replace("<|im_start|>", "<|turn|>").replace("<|im_end|>", "<|stop|>")
PROMPTINGS = {
    "its own": {},
    "chatml": {"data.chat_template": "chatml"},
    "open thought": {"data.chat_template": OPEN_THOUGHT},
    "an option": {"data.chat_template": WITH_OPTION, "data.chat_options": {"motto": "Go"}},
    "new marks": {"data.chat_template": OWN_MARKS},
    "raw": {"data.chat": False},
}
METHODS = {
    "sft": {},
    "dpo": {},
    "orpo": {},
    "kto": {},
    "grpo": {"grpo.rewards": ["rewards.py:capitals"], "grpo.group_size": 2, "data.max_completion_length": 4},
    "distill": {"distill.teacher": "./teacher"},
}
CONFIG_CHANGES = {"rms_norm_eps": 0.05, "layer_norm_epsilon": 0.05, "layer_norm_eps": 0.05}
RECORDER = """
import json

def seen(completions, full_completions):
    if len(completions) == 1:
        with open({path!r}, "w") as file:
            json.dump(full_completions, file)
    return [0] * len(completions)
"""


class Drawn(NamedTuple):
    family: str
    method: str
    prompting: str
    lora: bool
    quantize: str | None
    own_token: bool
    input_adapter: bool
    system: bool
    changes_config: bool
    muon: bool
    simpo: bool  # It takes the place of the drawn method, if that trains on pairs.
    remat: str
    resamples: bool  # GRPO then samples among a few candidates, and replaces groups.
    generates: bool  # An endpoint then writes the training answers, if the method learns from written ones.
    names_set: bool  # The held-out row then has a name, and is sampled for pass@k too.
    images: bool  # Each prompt then has an image, and the family is one that takes them.
    trains_tower: bool


def draw(seed):
    rng = random.Random(seed)
    lora = rng.random() < 0.6
    drawn = Drawn(
        family=rng.choice(FAMILIES),
        method=rng.choice(list(METHODS)),
        prompting=rng.choice(list(PROMPTINGS)),
        lora=lora,
        quantize=rng.choice([None, None, "int8", "int4"]) if lora else None,
        own_token=rng.random() < 0.4,
        input_adapter=rng.random() < 0.3,
        system=rng.random() < 0.5,
        changes_config=rng.random() < 0.25,
        muon=rng.random() < 0.3,
        simpo=rng.random() < 0.5,
        remat=rng.choice(["none", "dots", "full"]),
        resamples=rng.random() < 0.5,
        generates=rng.random() < 0.5,
        names_set=rng.random() < 0.5,
        images=rng.random() < 0.3,
        trains_tower=rng.random() < 0.5,
    )
    if not drawn.images:
        return drawn
    # transformers can be asked about an image only through a template that takes parts.
    return drawn._replace(family=rng.choice(list(images.CONFIGS)), prompting="its own")


def write_project(folder, drawn, reference, endpoint):
    """The recipe, its overrides, and the one held-out row."""
    config = images.CONFIGS[drawn.family] if drawn.images else cases.CASES[drawn.family]
    recipe = cases.write_project(folder, config, reference, train={"steps": 2, "batch_size": 2})
    if drawn.images:
        images.write_side_files(folder / "model", config["model_type"])
        images.draw(folder / "wide.png", images.SIZES["wide.png"])
    shutil.copytree(folder / "model", folder / "teacher")
    (folder / "rewards.py").write_text(tiny.REWARDS)
    (folder / "recorder.py").write_text(RECORDER.format(path=str(folder / "seen.json")))
    rows = tiny.pair_rows(7)
    for row in rows:
        row |= {"system": "Be brief."} if drawn.system else {}
        row |= {"image": "wide.png"} if drawn.images else {}
        if drawn.own_token:
            row |= {"prompt": f"<mark>{row['prompt']}", "chosen": f"{row['chosen']}<mark>"}
    tiny.write_rows(folder / "train.jsonl", rows[1:])
    tiny.write_rows(folder / "eval.jsonl", rows[:1])

    overrides = {"method": drawn.method, **METHODS[drawn.method], **PROMPTINGS[drawn.prompting]}
    overrides["train.remat"] = drawn.remat
    if drawn.images:
        overrides |= {"model.vision": "trained" if drawn.trains_tower else "frozen", "data.max_length": 192}
        overrides["data.max_image_tokens"] = 70 if "gemma" in drawn.family else 6
    if drawn.resamples and drawn.method == "grpo":
        overrides |= {"grpo.top_k": 5, "grpo.resample": 1}
    if drawn.generates and drawn.method != "grpo":
        replies = itertools.cycle(["LOUD<mark>" if drawn.own_token else "LOUD", "quiet"])
        endpoint.reply = lambda text: next(replies)
        teacher = {"url": endpoint.url, "model": "m", "concurrency": 1}
        overrides["data.train.0.generate"] = teacher | {"samples": 2, "keep": ["rewards.py:capitals"]}
    if drawn.names_set:
        overrides |= {"data.eval.0.name": "one", "evaluate.samples": 2}
    write_examples(folder)
    if drawn.muon:
        overrides["train.optimizer"] = MUON
    if drawn.simpo and drawn.method in ("dpo", "orpo"):
        overrides["method"] = SIMPO
    overrides |= {"evaluate.metrics": ["recorder.py:seen"], "evaluate.max_new_tokens": NEW_TOKENS}
    tokens = ["<mark>"] * drawn.own_token + ["<|turn|>", "<|stop|>"] * (drawn.prompting == "new marks")
    overrides["model.add_tokens"] = tokens
    of_teacher = Tokenizer.from_file(str(folder / "teacher/tokenizer.json"))
    of_teacher.add_special_tokens(tokens)
    of_teacher.save(str(folder / "teacher/tokenizer.json"))
    if drawn.lora:
        has_layer_table = "hidden_size_per_layer_input" in json.dumps(config)
        has_layer_table &= '"hidden_size_per_layer_input": 0' not in json.dumps(config)
        tables = [*TABLES, "embed_tokens_per_layer"] if has_layer_table else TABLES
        overrides |= {"model.lora": {"also_train": tables if tokens else []}, "model.quantize": drawn.quantize}
    if drawn.input_adapter:
        settings = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
        if drawn.family == "nemotron_h":  # PEFT refuses its own all-linear there.
            settings["target_modules"] = ["in_proj", "q_proj", "up_proj"]
        if "vision_config" in config:
            settings["kind"] = "AutoModelForImageTextToText"
            settings["idle"] = TOWERS if drawn.lora else None  # Only an adapter that saw no images goes on training.
        reference("causal.make_adapter", base=str(folder / "model"), folder=str(folder / "peft"), **settings)
        overrides["model.adapter"] = "./peft"
    if drawn.changes_config:
        saved = json.loads((folder / "model/config.json").read_text())
        overrides["model.config"] = {key: value for key, value in CONFIG_CHANGES.items() if key in saved}
    return recipe, overrides, rows[0]


def as_asked(row, drawn, folder):
    """The row's prompt as a person would give it to the tuned model."""
    if drawn.prompting == "raw":
        return "\n\n".join(filter(None, [row.get("system"), row["prompt"]]))
    system = [{"role": "system", "content": row["system"]}] if drawn.system else []
    if drawn.images:
        url = load_image(str(folder / row["image"])).as_url()
        return [*system, *images.question({"image": url}, row["prompt"])]
    return [*system, {"role": "user", "content": row["prompt"]}]


def spy_on_sampler(monkeypatch, module):
    """A list that gains each prompt's ids with those of its answer."""
    seen = []

    def spy(engine, sequences):
        sequences = list(sequences)
        prompts = [list(each.tokens) for each in sequences]
        for prompt, completion in zip(prompts, in_order(engine, sequences), strict=True):
            seen.append((prompt, list(completion.ids)))
            yield completion

    monkeypatch.setattr(module, "in_order", spy)
    return seen


def served(model, prompt):
    """The prompt's ids with the answer's, and the message."""
    batcher = Batcher(model.decoding, model.context, max_running=1, max_waiting=1)
    seen = []
    submit = batcher.submit

    def spy(requests):
        (request,) = requests
        seen.extend([list(request.sequence.tokens), request.sequence.answer.ids])
        return submit(requests)

    batcher.submit = spy
    body = {"temperature": 0, "max_tokens": NEW_TOKENS}
    with TestClient(make_api(model, batcher, "model")) as client:
        if isinstance(prompt, str):
            (choice,) = client.post("/v1/completions", json=body | {"prompt": prompt}).json()["choices"]
            return tuple(seen), {"content": choice["text"]}
        (choice,) = client.post("/v1/chat/completions", json=body | {"messages": prompt}).json()["choices"]
        return tuple(seen), choice["message"]


@pytest.mark.parametrize("seed", SEEDS)
def test_every_way_of_asking_agrees(seed, tmp_path, reference, endpoint, monkeypatch):
    drawn = draw(seed)
    print(drawn)
    recipe, overrides, row = write_project(tmp_path, drawn, reference, endpoint)
    try:
        engine = Engine(recipe, overrides)
        check_stop_is_learnable(engine.job("train"), pin_recipe(engine.recipe).model)
    except BadInput as refusal:
        print("Refused:", refusal)
        plain = drawn._replace(lora=False, quantize=None, own_token=False, input_adapter=False, changes_config=False)
        assert drawn != plain, "a plain recipe must train"
        assert seed not in USUAL_SEEDS, "the usual draws must train"
        return

    in_evaluation = spy_on_sampler(monkeypatch, generated)
    scores = engine.run("train", "export", "evaluate")["tuned"]
    assert ("one/pass@2" in scores) == drawn.names_set
    expected = in_evaluation[-3 if drawn.names_set else -1]
    (scored,) = json.loads((tmp_path / "seen.json").read_text())
    prompt = as_asked(row, drawn, tmp_path)

    in_generate = spy_on_sampler(monkeypatch, on_devices)
    in_inference = spy_on_sampler(monkeypatch, inference)
    output = tmp_path / "answers.jsonl"
    generate(engine.dir, input=str(tmp_path / "eval.jsonl"), output=str(output), max_new_tokens=NEW_TOKENS)
    answered = json.loads(output.read_text())
    model = inference.load(engine.dir)
    content = model.generate(prompt, max_new_tokens=NEW_TOKENS)
    in_server, message = served(model, prompt)
    asked = {"prompt": prompt, "most": NEW_TOKENS}
    found = {
        "generate": in_generate[0],
        "load": in_inference[0],
        "serve": in_server,
        "transformers": reference("shipped.export_answer", folder=f"{engine.dir}/model", **asked),
    }
    if Path(engine.dir, "adapter").exists():
        found["PEFT"] = reference("shipped.adapter_answer", folder=f"{engine.dir}/adapter", **asked)
    assert found == dict.fromkeys(found, expected)
    assert "PEFT" in found or not drawn.lora or overrides.get("model.config")

    assert answered["generated"] == content == message["content"]
    assert answered.get("reasoning") == message.get("reasoning_content")
    assert scored.removeprefix("<think>").strip() == (content + answered.get("reasoning", "")).strip()
    assert ("<mark>" in model.tokenizer.convert_ids_to_tokens(expected[0])) == drawn.own_token
