"""Real models against PyTorch, transformers and PEFT. These tests take too long for CI.

make test-real-models
"""

# ruff: noqa: ANN001, ANN201

from pathlib import Path

import tests.offline  # noqa: F401

# isort: split
import numpy as np
import pytest

from tests import tiny
from tests.engine import Engine, unshared
from tests.tpu_engine.models import cases
from tests.tpu_engine.serving.test_serve import serving, user
from tpu_engine.data.chat.format import ChatFormat
from tpu_engine.data.chat.tokenizer import load_tokenizer, stop_ids
from tpu_engine.generation.sampler import generate
from tpu_engine.generation.sequences import Sampling
from tpu_engine.recipe.data import Data
from tpu_engine.storage.model_files import pin_model
from tpu_engine.training.row_order import step_rows

pytest_plugins = ["tests.reference.fixture"]

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT = tiny.chat_rows(3, seed=1)
PROSE = "The old lighthouse keeper climbed the stairs every evening, and from the top he counted the ships. " * 7
PROMPTS = ["translate English to French: A girl in a red coat feeds the ducks.", "summarize: " + PROSE]


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2")
    train = {"batch_size": 1, "steps": 4, "learning_rate": 1e-4, "weight_decay": 0.1, "save_every": 4}
    path = tiny.write_project(folder, model={"source": SOURCE}, train=train, export={"dtype": "float32"})
    tiny.write_rows(folder / "eval.jsonl", HELD_OUT)
    return path


def test_evaluation_training_and_export(recipe, reference):
    engine = Engine(recipe)
    scores, rows = engine.run("train", "export", "evaluate"), engine.examples()
    steps = [rows[step_rows(step, len(rows), 1, 0)[0]] for step in range(1, 5)]
    expected = reference("causal.train", folder=SOURCE, steps=steps, rate=1e-4, weight_decay=0.1)
    gaps = {
        "base": scores["base"]["loss"] - reference("causal.chat_loss", folder=SOURCE, rows=HELD_OUT),
        "export": scores["tuned"]["loss"] - reference("causal.chat_loss", folder=f"{engine.dir}/model", rows=HELD_OUT),
        "steps": max(abs(ours - theirs["loss"]) for ours, theirs in zip(engine.metrics(), expected, strict=True)),
    }
    print(gaps)
    assert abs(gaps["base"]) < 1e-4 and abs(gaps["export"]) < 1e-4 and gaps["steps"] < 2e-3
    assert engine.metrics("grad_norm") == pytest.approx([row["grad_norm"] for row in expected], rel=2e-3)
    assert scores["tuned"]["loss"] < scores["base"]["loss"] - 0.1


def test_the_adapter_and_the_merged_model_give_the_trainers_loss(recipe, reference):
    engine = Engine(recipe, {"model.lora": {"rank": 8, "alpha": 4, "dropout": 0.1}, "train.learning_rate": 5e-3})
    scores = engine.run("train", "export", "evaluate")
    examples = [example for row in engine.examples("eval") for example in row]
    adapted = reference("causal.loss", folder=SOURCE, adapter=f"{engine.dir}/adapter", examples=examples)
    merged = reference("causal.loss", folder=f"{engine.dir}/model", examples=examples)
    print(scores["tuned"]["loss"] - adapted, scores["tuned"]["loss"] - merged)
    assert [adapted, merged] == pytest.approx([scores["tuned"]["loss"]] * 2, abs=1e-4)
    assert scores["tuned"]["loss"] < scores["base"]["loss"] - 0.1


def test_greedy_output_is_that_of_transformers(recipe, reference):
    engine = Engine(recipe)
    prompts = [row["ids"][: row["supervised"].index(True)] for rows in engine.examples("eval") for row in rows][:2]
    prompts[1] = prompts[1][:-9]
    found = generate(engine.model().setup, engine.start_weights(), prompts, Sampling(10, (2,)))
    for use_cache in (True, False):
        expected = reference(
            "causal.greedy", folder=SOURCE, prompts=prompts, most=10, stop_ids=[2], use_cache=use_cache
        )
        assert [completion.ids for completion in found] == expected

    rough = generate(engine.model().setup, engine.start_weights(), prompts, Sampling(10, (2,), int8_cache=True))
    gaps = [
        abs(a.log_probs[i] - b.log_probs[i])
        for a, b in zip(rough, found, strict=True)
        for i in range(1, min(len(a.ids), len(b.ids)))  # The first token comes from the prompt, not from the cache.
        if a.ids[: i + 1] == b.ids[: i + 1]
    ]
    print(f"int8: {len(gaps)} equal tokens; log-probabilities differ by {sum(gaps) / len(gaps)}, at most {max(gaps)}")
    assert len(gaps) >= 6 and 0 < max(gaps) < 0.3


def test_four_dpo_steps_on_smollm2(tmp_path, reference):
    train = {"batch_size": 1, "steps": 4, "learning_rate": 1e-5, "save_every": 4}
    engine = Engine(
        tiny.write_alignment(tmp_path, "dpo", 4, model={"source": SOURCE}, train=train, data={"max_length": 64})
    )
    engine.run("train")
    rows = engine.examples()
    steps = [list(map(unshared, rows[step_rows(step, len(rows), 1, 0)[0]])) for step in range(1, 5)]
    expected = [
        row["loss"] for row in reference("alignment.dpo_steps", folder=SOURCE, steps=steps, rate=1e-5, beta=0.1)
    ]
    print(engine.metrics(), expected)
    assert engine.metrics() == pytest.approx(expected, abs=2e-3) and expected[-1] < 0.65
    assert Path(engine.recipe.store, "references").exists()


def test_smollm2_through_the_openai_client(reference):
    messages = user("Repeat: 你好 😀 你好 😀 你好 😀")
    expected = reference("causal.greedy_chat", folder=SOURCE, messages=messages, most=32)
    with serving(SOURCE) as client:
        options = {"model": SOURCE, "messages": messages, "temperature": 0, "max_tokens": 32}
        pieces = [chunk.choices[0].delta.content for chunk in client.chat.completions.create(**options, stream=True)]
        assert "".join(pieces) == client.chat.completions.create(**options).choices[0].message.content == expected
        assert not expected.isascii() and not any("\ufffd" in piece for piece in pieces[:-2])


def test_distilgpt2_learns_to_chat_and_stops_in_transformers(tmp_path, reference):
    model = {
        "source": "distilbert/distilgpt2",
        "add_tokens": ["<|im_start|>", "<|im_end|>"],
        "lora": {"rank": 8, "also_train": ["embed_tokens", "lm_head"]},
    }
    data = {"chat_template": "chatml", "max_length": 64, "eval": []}
    train = {"batch_size": 2, "steps": 30, "learning_rate": 2e-3, "save_every": 30}
    recipe = tiny.write_project(tmp_path, model=model, data=data, train=train)
    colours = {"grass": "Green.", "the sky": "Blue.", "snow": "White.", "coal": "Black."}
    asked = {f"What colour is {thing}?": colour for thing, colour in colours.items()}
    tiny.write_rows(tmp_path / "train.jsonl", [{"prompt": k, "completion": v} for k, v in asked.items()] * 4)
    engine = Engine(recipe)
    engine.run("train", "export")
    expected = [f"{colour}<|im_end|>" for colour in asked.values()]
    merged = [reference("causal.chat_as_shipped", folder=f"{engine.dir}/model", prompt=x, most=8)[1] for x in asked]
    assert merged == expected
    assert reference("causal.adapter_chat", folder=f"{engine.dir}/adapter", prompts=list(asked), most=8) == expected


@pytest.mark.parametrize(
    "source", ["openai-community/gpt2", "EleutherAI/pythia-70m", "google-t5/t5-small", "google/flan-t5-small"]
)
def test_real_models(source, reference):
    setup, weights = cases.read_model(source)
    tokenizer = load_tokenizer(pin_model(source).side_folder(), Data())
    prompts = [ChatFormat(tokenizer, Data()).prompt_ids(prompt) for prompt in PROMPTS]
    found = generate(setup, weights, prompts, Sampling(20, tuple(stop_ids(tokenizer))))
    assert [answer.ids for answer in found] == reference("families.greedy", folder=source, prompts=PROMPTS, most=20)

    ids = prompts[1] + tokenizer.encode(PROSE) * bool(setup.arch.encoder)  # Past T5's last bucket, on both sides.
    found, expected = cases.logits(setup, weights, ids), reference("families.logits", folder=source, ids=ids)
    print(source, np.abs(found - expected).max(), np.abs(expected).max())
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
