"""Given the same tokens, each loss and its gradient are TRL's. Ours are packed, shared and accumulated."""

from pathlib import Path

import numpy as np
import pytest

from tests import tiny
from tests.engine import Engine, assert_same, unshared, whole_gradient
from tpu_engine.models.families import tensor_table
from tpu_engine.recipe.method_sections import Dpo
from tpu_engine.training.row_order import step_rows

pytestmark = pytest.mark.full
STEP = {"batch_size": 6, "accumulation": 2}


def pairs_of(engine):
    return [unshared(example) for row in engine.examples() for example in row]


def assert_matches(engine, ours, theirs):
    (metrics, grads), (loss, expected) = ours, theirs
    named = {name: grads[tensor.weight][tensor.at] for name, tensor in tensor_table(engine.model().config).items()}
    scale = max(np.abs(grad).max() for grad in expected.values())
    print(
        "loss gap",
        metrics["loss"] - loss,
        "of",
        loss,
        "gradient gap",
        max(np.abs(named[n] - expected[n]).max() for n in named),
        "of",
        scale,
    )
    assert scale > 1e-3
    assert metrics["loss"] == pytest.approx(loss, abs=1e-4, rel=1e-5)
    assert_same(named, expected, atol=max(1e-4, 1e-5 * scale))


@pytest.mark.parametrize("loss", Dpo.model_fields["loss"].annotation.__args__)
def test_dpo(tmp_path, reference, loss):
    smoothing = 0.2 if loss in ("robust", "exo_pair") else 0.0
    dpo = {"loss": loss, "beta": 0.15, "label_smoothing": smoothing, "reference": "./other"}
    other = tiny.write_model(tmp_path / "other", seed=1, num_hidden_layers=3)
    engine = Engine(tiny.write_alignment(tmp_path, "dpo", 6, dpo=dpo, train=STEP))
    settings = {"loss_type": loss, "beta": 0.15, "label_smoothing": smoothing}
    folders = {"folder": str(tmp_path / "model"), "reference": str(other)}
    expected = reference("alignment.dpo", pairs=pairs_of(engine), settings=settings, **folders)
    assert_matches(engine, whole_gradient(engine, noise=0), expected)


def test_orpo(tmp_path, reference):
    engine = Engine(tiny.write_alignment(tmp_path, "orpo", 6, orpo={"beta": 0.3, "nll_on_prompt": True}, train=STEP))
    expected = reference(
        "alignment.orpo", folder=str(tmp_path / "model"), pairs=pairs_of(engine), settings={"beta": 0.3}
    )
    assert_matches(engine, whole_gradient(engine, noise=0), expected)


@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["full", "lora"])
def test_a_reward_model_and_its_export(tmp_path, reference, lora):
    recipe = tiny.write_alignment(tmp_path, "reward", 6, train=STEP, data={"eval": [{"source": "train.jsonl"}]})
    tiny.write_model(tmp_path / "model", tie_word_embeddings=False)
    rows = tiny.pair_rows(6)
    tiny.write_rows(tmp_path / "train.jsonl", [row | {"margin": 0.25} for row in rows])
    first = Engine(recipe, {"model.lora": lora})
    scores, folder = first.run("train", "export", "evaluate")["tuned"], f"{first.dir}/model"
    chats = [[{"role": "user", "content": r["prompt"]}, {"role": "assistant", "content": r["chosen"]}] for r in rows]
    found = reference("alignment.classify", folder=folder, conversations=chats)
    assert np.mean(found) == pytest.approx(scores["chosen_reward"], abs=1e-4) and abs(np.mean(found)) > 0.01
    if lora:
        options = {"base": str(tmp_path / "model"), "adapter": f"{first.dir}/adapter", "num_labels": 1}
        adapted = reference("alignment.classify", folder=folder, conversations=chats, pad_token_id=2, **options)
        assert adapted == pytest.approx(found, abs=1e-4)
        return
    engine = Engine(recipe, {"model.source": first.dir, "reward": {"margin": 2, "center": 0.1}})
    settings = {"center_rewards_coefficient": 0.1}
    expected = reference(
        "alignment.reward", folder=folder, pairs=pairs_of(engine), margins=[2.25] * 6, settings=settings
    )
    assert_matches(engine, whole_gradient(engine, noise=0), expected)


@pytest.mark.parametrize("loss", ["grpo", "dr_grpo", "dapo"])
def test_grpo(tmp_path, reference, loss):
    grpo = {"loss": loss, "beta": 0.05, "temperature": 0.6, "epsilon_high": 0.28}
    engine = Engine(tiny.write_alignment(tmp_path, "grpo", 3, grpo=grpo, train={"batch_size": 4, "accumulation": 2}))
    answers = []

    def off_policy(batch):
        """So that the clipping and the KL term do something, on answers of unequal lengths."""
        rng, columns = np.random.default_rng(0), {name: np.array(x) for name, x in batch.items()}
        columns["supervised"] &= (columns["branches"] != 2) | ~np.roll(columns["branches"] == 3, -3, -1)
        for name in ("sampled", "reference"):
            columns[name] += rng.normal(0, 0.3, columns[name].shape).astype(np.float32) * columns["supervised"]
        for row in zip(*(x.reshape(4, -1)[:3] for x in columns.values()), strict=True):
            row = dict(zip(columns, row, strict=True))
            for number in range(1, 5):
                labels = row["supervised"] & (row["branches"] == number)
                row["share"][row["branches"] == number] = labels[row["branches"] == number] / labels.sum()
                prompt = [*row["ids"][(row["branches"] == 0) & (row["segments"] > 0)], row["ids"][labels.argmax() - 1]]
                answer = {name: row[name][labels].tolist() for name in ("ids", "sampled", "reference")}
                answers.append(
                    {"prompt": list(map(int, prompt)), "advantage": float(row["advantage"][labels][0]), **answer}
                )
        return columns

    metrics, grads = whole_gradient(engine, noise=0, alter=off_policy)
    settings = {"loss_type": loss, "max_completion_length": 8, "num_generations": 4} | {
        k: grpo[k] for k in grpo.keys() - {"loss"}
    }
    expected = reference("alignment.grpo", folder=str(tmp_path / "model"), answers=answers, settings=settings)
    assert metrics["clipped"] > 0.05 and len({len(answer["ids"]) for answer in answers}) > 1
    assert_matches(engine, (metrics, grads), expected)


def test_four_dpo_steps_on_smollm2(tmp_path, reference):
    source, train = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        {"batch_size": 1, "steps": 4, "learning_rate": 1e-5, "save_every": 4},
    )
    engine = Engine(
        tiny.write_alignment(tmp_path, "dpo", 4, model={"source": source}, train=train, data={"max_length": 64})
    )
    engine.run("train")
    rows = engine.examples()
    steps = [list(map(unshared, rows[step_rows(step, len(rows), 1, 0)[0]])) for step in range(1, 5)]
    expected = [
        row["loss"] for row in reference("alignment.dpo_steps", folder=source, steps=steps, rate=1e-5, beta=0.1)
    ]
    print(engine.metrics(), expected)
    assert engine.metrics() == pytest.approx(expected, abs=2e-3) and expected[-1] < 0.65
    assert Path(engine.recipe.store, "references").exists()
