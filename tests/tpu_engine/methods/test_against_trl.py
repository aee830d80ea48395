"""Given the same tokens, each loss and its gradient are TRL's. Ours are packed, shared and accumulated."""

import numpy as np
import pytest

from tests import tiny
from tests.engine import Engine, assert_same, unshared, whole_gradient
from tests.examples import SIMPO, write_examples
from tpu_engine.methods.dpo.settings import Dpo
from tpu_engine.models.families import tensor_table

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


def test_the_docs_simpo(tmp_path, reference):
    write_examples(tmp_path)
    engine = Engine(tiny.write_alignment(tmp_path, SIMPO, 6, train=STEP))
    settings = {"beta": 2.0, "simpo_gamma": 1.0}
    expected = reference("alignment.simpo", folder=str(tmp_path / "model"), pairs=pairs_of(engine), settings=settings)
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


def answers_in(columns, *names):
    """Each sampled answer of a batch of groups, with its prompt and its part of the named columns."""
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*map(np.concatenate, columns.values()), strict=True)]
    answers = []
    for row in rows:
        for number in range(1, row["branches"].max() + 1):
            inside = (row["share"] > 0) & (row["branches"] == number)
            prompt = [*row["ids"][(row["branches"] == 0) & (row["segments"] > 0)], row["ids"][inside.argmax() - 1]]
            answer = {name: row[name][inside].tolist() for name in ("ids", *names)}
            whole = {"advantage": float(row["advantage"][inside][0]), "is_trained": bool(row["supervised"][inside][0])}
            answers.append({"prompt": list(map(int, prompt)), **answer, **whole})
    return answers


@pytest.mark.parametrize(
    ("loss", "ratio", "masked"),
    [("grpo", "sequence", True), ("grpo", "token", False), ("dr_grpo", "token", True), ("dapo", "token", True)],
)
def test_grpo(tmp_path, reference, loss, ratio, masked):
    grpo = {"beta": 0.05, "temperature": 0.6, "epsilon": 0.1, "epsilon_high": 0.12}
    ours = grpo | {"loss": loss, "ratio": ratio, "mismatch_limit": None}
    engine = Engine(tiny.write_alignment(tmp_path, "grpo", 3, grpo=ours, train={"batch_size": 4, "accumulation": 2}))
    answers = []

    def off_policy(batch):
        """So that the clipping and the KL term do something, on answers of unequal lengths, some of them left out."""
        rng, columns = np.random.default_rng(0), {name: np.array(x) for name, x in batch.items()}
        second = columns["branches"] == 2
        columns["supervised"] &= ~second | ~np.roll(columns["branches"] == 3, -3, -1)
        lengths = np.maximum((columns["supervised"] & second).sum(-1, keepdims=True), 1)
        columns["share"] = np.where(second, columns["supervised"] / lengths, columns["share"]).astype(np.float32)
        columns["supervised"] &= (columns["branches"] != 4) | (not masked)
        for name in ("sampled", "reference"):
            columns[name] += rng.normal(0, 0.3, columns[name].shape).astype(np.float32)
            columns[name] *= columns["supervised"]
        answers.extend(answers_in(columns, "sampled", "reference"))
        return columns

    metrics, grads = whole_gradient(engine, noise=0, alter=off_policy)
    settings = grpo | {"loss_type": loss, "importance_sampling_level": ratio}
    settings |= {"max_completion_length": 8, "num_generations": 4}
    expected = reference("alignment.grpo", folder=str(tmp_path / "model"), answers=answers, settings=settings)
    assert metrics["clipped"] > 0.05 and len({len(answer["ids"]) for answer in answers}) > 1
    assert_matches(engine, (metrics, grads), expected)


def test_rloo(tmp_path, reference):
    """TRL's loss is of whole answers, so on its own samples only the gradient is ours, times the longest length."""
    grpo = {"baseline": "leave_one_out", "scale_rewards": False, "loss": "dr_grpo", "rewards": ["rewards.py:squares"]}
    recipe = tiny.write_alignment(tmp_path, "grpo", 3, grpo=grpo)
    (tmp_path / "rewards.py").write_text(
        "def squares(completions): return [(i % 4) ** 2 / 50 for i in range(len(completions))]"
    )
    engine, answers = Engine(recipe), []

    def keep(batch):
        answers.extend(answers_in({name: np.array(x) for name, x in batch.items()}))
        return batch

    _, grads = whole_gradient(engine, noise=0, alter=keep)
    rewarded = [answer | {"reward": (i % 4) ** 2 / 50} for i, answer in enumerate(answers)]
    groups = [rewarded[start : start + 4] for start in (0, 4, 8)]
    advantages, expected = reference(
        "alignment.rloo", folder=str(tmp_path / "model"), groups=groups, settings={"beta": 0}
    )
    assert [answer["advantage"] for answer in answers] == pytest.approx(advantages, abs=1e-5)
    assert_matches(engine, ({"loss": 0}, {name: 8 * grad for name, grad in grads.items()}), expected)


def test_kto(tmp_path, reference):
    """After some training, so that the policy is not the reference and the KL estimate is above zero."""
    kto = {"beta": 0.2, "desirable_weight": 1.4, "undesirable_weight": 0.7}
    recipe = tiny.write_alignment(tmp_path, "kto", 6, kto=kto, train=STEP)
    (tuned := Engine(recipe, {"method": "sft", "kto": {}, "train.steps": 2})).run("train", "export")
    engine = Engine(recipe)
    found = whole_gradient(engine, noise=0, start=Engine(recipe, {"model.source": tuned.dir}).start_weights())
    examples = [example for row in engine.examples() for example in row]
    folders = {"folder": f"{tuned.dir}/model", "start": str(tmp_path / "model")}
    assert found[0]["kl"] > 0.1 and len(examples) == 12
    assert_matches(engine, found, reference("alignment.kto", examples=examples, settings=kto, **folders))


@pytest.mark.parametrize(("beta", "on_policy"), [(0, False), (0.3, False), (1, True)])
def test_distillation(tmp_path, reference, beta, on_policy):
    settings = {"beta": beta, "temperature": 0.7}
    engine = Engine(
        tiny.write_alignment(tmp_path, "distill", 6, distill=settings | {"on_policy": on_policy}, train=STEP)
    )
    answers = []

    def keep(batch):
        columns = (np.concatenate(np.array(batch[name])) for name in ("ids", "segments", "supervised"))
        for ids, segments, labels in zip(*columns, strict=True):
            for inside in (segments == number for number in range(1, segments.max() + 1)):
                prompt = ids[inside][: labels[inside].argmax()]
                answers.append({"prompt": prompt.tolist(), "ids": ids[inside & labels].tolist()})
        return batch

    found = whole_gradient(engine, noise=0, alter=keep)
    folders = {"folder": str(tmp_path / "model"), "teacher": str(tmp_path / "teacher")}
    assert len(answers) == 6
    assert_matches(engine, found, reference("alignment.distill", answers=answers, settings=settings, **folders))
