import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import tiny
from tests.engine import Engine, assert_same, tensors, unshared
from tpu_engine.data.rows import Rows
from tpu_engine.errors import BadInput, Stopped
from tpu_engine.evaluation.held_out import measure
from tpu_engine.methods.objective import objective_for
from tpu_engine.methods.orpo.objective import log_odds
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.inputs import Branches, Tokens
from tpu_engine.models.scoring.scorer import score
from tpu_engine.protocol.progress import reporting_progress


@pytest.mark.full
@pytest.mark.parametrize(("kernel", "devices"), [("vanilla", 1), ("sdpa", 1), ("splash", 8)])
def test_sharing_a_prompt_changes_no_score_and_no_gradient(tmp_path, kernel, devices):
    mesh = {"fsdp": 2, "tp": 2, "sp": 2} if devices > 1 else "auto"
    recipe = tiny.write_alignment(tmp_path, "dpo", 4, data={"max_length": 64}, compute={"mesh": mesh})
    engine, plain = Engine(recipe, {"model.attention": kernel}, devices), Engine(recipe, {"compute.mesh": "auto"})
    shared = Rows(engine.data.train).take([0, 1], 128)
    sides = [side for row in engine.examples()[:2] for example in row for side in unshared(example)]
    separate = {name: np.array([np.pad(side[name], (0, 64 - len(side[name]))) for side in sides]) for name in shared}
    assert len(sides) > 4  # So some row is packed too.

    def scores(engine, batch, answers):
        def total(weights):
            model = Decoder(engine.model().setup, weights)
            branches = Branches(batch["branches"], answers, 128) if answers else None
            hidden = model(Tokens(batch["ids"], batch["positions"], batch["segments"], branches))
            log_probs = score(model, hidden, batch["ids"], batch["supervised"])
            return (log_probs * batch["branches"]).sum() / batch["supervised"].sum(), log_probs

        grads, log_probs = jax.jit(jax.grad(total, has_aux=True))(engine.start_weights())
        return {**grads, "scores": np.asarray(log_probs)[batch["supervised"]]}

    assert_same(scores(engine, shared, 2), scores(plain, separate, 0), atol=2e-5)


@pytest.mark.parametrize(("method", "lora"), [("dpo", None), ("orpo", None), ("reward", {"rank": 4})])
@pytest.mark.full
def test_each_method_learns_and_exports(tmp_path, method, lora):
    train = {"steps": 30, "save_every": 30, "learning_rate": 0.01 if lora else 0.003}
    engine = Engine(tiny.write_alignment(tmp_path, method, model={"lora": lora}, train=train))
    scores = engine.run("train", "export", "evaluate")
    assert scores["tuned"]["accuracy"] > 0.9 > scores["base"]["accuracy"]
    assert engine.run("export")["reloaded_loss"] == pytest.approx(scores["tuned"]["loss"], abs=1e-4)
    if method != "orpo":
        assert [engine.metrics()[0], scores["base"]["loss"]] == pytest.approx([math.log(2)] * 2, abs=1e-5)
        assert scores["base"]["accuracy"] == 0.5


@pytest.mark.parametrize("dpo", [{}, {"reference_sync_every": 2}], ids=["fixed", "following"])
@pytest.mark.full
def test_the_reference_survives_a_resume(tmp_path, dpo):
    recipe = tiny.write_alignment(tmp_path, "dpo", dpo=dpo, train={"steps": 4, "learning_rate": 0.003})
    unbroken, engine, events = Engine(recipe, {"name": "unbroken"}), Engine(recipe, {"train.time_limit": 1e-6}), []
    with reporting_progress(events.append):
        unbroken.run("train")
        for _ in range(3):
            with pytest.raises(Stopped):
                engine.run("train")
        engine.run("train")
    assert engine.metrics() == unbroken.metrics()
    assert [abs(loss - math.log(2)) < 1e-5 for loss in engine.metrics()] == [True, False, bool(dpo), False]
    assert sum("with the reference" in event.work and not event.done for event in events) == (0 if dpo else 1)


def test_a_reference_with_another_vocabulary_is_refused(tmp_path):
    other = tiny.write_model(tmp_path / "other") / "tokenizer.json"
    other.write_text(other.read_text().replace("<|endoftext|>", "<|other|>"))
    with pytest.raises(BadInput, match=r"dpo\.reference.*vocabulary"):
        Engine(tiny.write_alignment(tmp_path, "dpo", dpo={"reference": "./other"}))


def test_orpo_is_finite_for_a_certain_answer():
    for log_prob in (0.0, -1e-12, -1e-3, -200.0):
        assert np.isfinite(jax.value_and_grad(log_odds)(jnp.float32(log_prob))).all()
    assert log_odds(jnp.log(0.8)) == pytest.approx(math.log(4))


@pytest.mark.full
def test_orpo_imitates_the_chosen_answer_as_sft_does(tmp_path):
    recipe = tiny.write_alignment(tmp_path, "orpo", orpo={"beta": 0})
    engines = [Engine(recipe, {"method": method, "train.steps": 2}) for method in ("orpo", "sft")]
    orpo, sft = (engine.run("train", "export", "evaluate")["base"] for engine in engines)
    assert orpo["loss"] == pytest.approx(sft["loss"], abs=1e-5)


def test_the_reward_responds_to_the_last_turn(tmp_path):
    recipe = tiny.write_alignment(tmp_path, "reward", train={"steps": 2})
    (trained := Engine(recipe)).run("train", "export")
    assert "score.weight" in tensors(Path(trained.dir, "model"))
    turns = [{"role": role, "content": "hi"} for role in ("user", "assistant", "user")]
    tiny.write_rows(tmp_path / "eval.jsonl", [{"prompt": turns, "chosen": "YES", "rejected": "no"}])
    engine = Engine(recipe, {"model.source": trained.dir})
    source = objective_for(engine.recipe).batch_source(engine.job("evaluate"), engine.model(), Rows(engine.data.eval))
    assert abs(measure(source, engine.start_weights())["margin"].total.item()) > 1e-3
