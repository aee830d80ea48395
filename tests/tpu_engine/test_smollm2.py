"""A real model against PyTorch."""

import pytest

from tests import tiny
from tests.engine import Engine
from tpu_engine.models.sampler import Sampling, generate
from tpu_engine.training.row_order import step_rows

pytestmark = pytest.mark.full
SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT = tiny.chat_rows(3, seed=1)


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
