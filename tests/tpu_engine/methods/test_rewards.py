"""Rewards may be async, give None, fail and hang, and groups that teach nothing may be replaced."""

import re
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tasks.checks.pinning import pin_recipe
from tasks.checks.user_trial import try_user_code
from tests import tiny
from tests.engine import Engine, assert_same, whole_gradient
from tests.tpu_engine.generation.episodes.agents import COUNTER, COUNTER_TURNS, write_agent
from tests.tpu_engine.models import cases
from tpu_engine.errors import BadInput, PodtuneError
from tpu_engine.generation import user_calls
from tpu_engine.methods.grpo.rollouts import advantages
from tpu_engine.methods.grpo.settings import Grpo
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.scoring import tiled_head
from tpu_engine.models.scoring.scorer import score
from tpu_engine.storage import rollouts, runs


@pytest.fixture(autouse=True)
def no_delays(monkeypatch):
    monkeypatch.setattr(user_calls, "RETRY_DELAYS", (0, 0))


def project(folder, code, grpo=None, **sections):
    names = re.findall(r"def (\w+)\(", code)
    grpo = {"rewards": [f"mine.py:{name}" for name in names], **(grpo or {})}
    recipe = tiny.write_alignment(folder, "grpo", grpo=grpo, **sections)
    (folder / "mine.py").write_text(code)
    return recipe


def test_equal_rewards_and_missing_ones_give_exactly_no_advantage():
    assert not advantages(np.full(3, 0.1), Grpo()).any()
    assert not advantages(np.array([np.nan, 2]), Grpo()).any()
    assert advantages(np.array([1, np.nan, 3]), Grpo(scale_rewards=False)).tolist() == [-1, 0, 1]


@pytest.mark.full
def test_rewards_take_any_column_and_are_tried_again(tmp_path):
    code = """
import asyncio, time
tries = []
waits = [600]
def slow_at_first(question, answer, level, log_extra):
    tries.append(1)
    try:
        time.sleep(600 * (len(tries) == 1))
    except Exception:
        time.sleep(600)
    log_extra("asked", question)
    return [wanted + 1 if each else None for wanted, each in zip(answer, level)]
async def fails_at_first(completions, log_metric):
    await asyncio.sleep(waits.pop() if waits else 0)
    log_metric("size", len(completions))
    return [None] * len(completions)
"""
    recipe = project(tmp_path, code, {"reward_timeout": 1}, train={"steps": 1})
    rows = [{"question": f"q{number}", "answer": number, "level": number % 2} for number in range(4)]
    for side in ("train", "eval"):
        tiny.write_rows(tmp_path / f"{side}.jsonl", [row | {"question": side + row["question"]} for row in rows])
    engine = Engine(recipe)
    scores = engine.run("train", "export", "evaluate")["tuned"]
    (row,) = runs.read_metrics(engine.dir)
    assert (row["reward"], row["unscored"], row["logged/size"]) == (3, 0.5, 4)
    assert scores["reward"] == 3 and scores["intervals"]["reward"] == [2, 4]
    assert "reward_fails_at_first" not in row | scores
    logged = {(each["extras"]["asked"], each["reward"]) for each in rollouts.read_episodes(engine.dir, 1)}
    assert logged == {("trainq0", None), ("trainq1", 2), ("trainq2", None), ("trainq3", 4)}


@pytest.mark.full
@pytest.mark.parametrize(
    ("fault", "cause"), [("1 / 0", "flaky failed at line 2: ZeroDivisionError"), ("float('nan')", "flaky gave nan")]
)
def test_a_lasting_failure_saves_and_the_mended_run_goes_on_as_an_unbroken_one(tmp_path, fault, cause):
    code = "def flaky(completions, trainer_state):\n"
    code += " return [FAULT if trainer_state.global_step == 3 else len(set(c)) for c in completions]"
    recipe = project(tmp_path, code.replace("FAULT", fault), train={"steps": 5, "save_every": 2})
    with pytest.raises(PodtuneError, match=f"{cause}.* Step 3 of 5 is saved") as failure:
        Engine(recipe).run("train")
    (checkpoint,) = re.findall(r"set train.start_from to (\S+) and", str(failure.value))

    (tmp_path / "mine.py").write_text(code.replace("FAULT", "len(set(c))"))
    mended = Engine(recipe, {"train.start_from": checkpoint, "train.keep_schedule": True})
    unbroken = Engine(recipe)
    results = [each.run("train") for each in (mended, unbroken)]
    assert results[0]["resumed_from"] == 3 and results[0]["digest"] == results[1]["digest"]
    for name in ("step", "learning_rate", "grad_norm"):
        assert mended.metrics(name) == unbroken.metrics(name)


@pytest.mark.full
def test_groups_with_equal_rewards_are_replaced_within_the_bound(tmp_path):
    code = "def some(completions, level):\n return [i % 4 * each for i, each in enumerate(level)]"
    recipe = project(tmp_path, code, {"resample": 3}, train={"steps": 2, "shuffle": False})
    rows = [{"prompt": f"p{number}", "level": number >= 4} for number in range(12)]
    tiny.write_rows(tmp_path / "train.jsonl", rows)
    (engine := Engine(recipe)).run("train")
    assert [engine.metrics(name) for name in ("no_signal", "replaced", "reward")] == [[1, 0], [1, 0], [0, 1.5]]
    assert min(engine.metrics("grad_norm")) > 0

    tiny.write_rows(tmp_path / "train.jsonl", rows[:4])
    (engine := Engine(recipe)).run("train")
    assert engine.metrics("replaced") == engine.metrics("grad_norm") == [0, 0]


@pytest.mark.full
@pytest.mark.parametrize("masks", ["token", "episode"])
def test_what_the_sampler_got_wrong_is_left_out_and_counted(tmp_path, masks):
    engine = Engine(tiny.write_alignment(tmp_path, "grpo", 3, grpo={"mismatch_masks": masks, "loss": "dr_grpo"}))
    shares = []

    def altered(column):
        def alter(batch):
            columns = {name: np.array(x) for name, x in batch.items()}
            second = columns["supervised"] & (columns["branches"] == 2)
            first_token = second & ~np.roll(second, 1, -1)
            left_out = first_token if masks == "token" else second
            shares.append(left_out.sum() / columns["supervised"].sum())
            if column == "sampled":
                return columns | {"sampled": columns["sampled"] - 500 * first_token.astype(np.float32)}
            return columns | {"advantage": columns["advantage"] * ~left_out}

        return whole_gradient(engine, noise=0, alter=alter)

    (metrics, masked), (_, expected) = altered("sampled"), altered("advantage")
    assert metrics["mismatched"] == pytest.approx(shares[0])
    assert_same(masked, expected, atol=1e-6)


@pytest.mark.full
@pytest.mark.parametrize("grpo", [{"top_k": 3, "iterations": 2}, {"top_p": 0.55, "beta": 0.1}])
def test_the_ratio_is_over_the_samplers_candidates(tmp_path, grpo):
    recipe = tiny.write_alignment(tmp_path, "grpo", 3, grpo=grpo)
    seen = []
    engine = Engine(recipe, {"compute.mesh": {"fsdp": 2, "tp": 2}}, 4)
    metrics, _ = whole_gradient(engine, noise=0, alter=lambda batch: seen.append(batch) or batch)
    ids, candidates, sampled = (
        np.array(seen[0][name])[seen[0]["supervised"]] for name in ("ids", "candidates", "sampled")
    )
    assert metrics["sampler_gap"] < 1e-5 and (candidates == ids[:, None]).any(-1).all()
    assert (sampled.mean() > -np.log(3)) == ("top_k" in grpo)


@pytest.mark.full
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("self.count = seed", "self.count = sead", "Counter failed at line 6: NameError"),
        ('"""Count up."""', "", "Counter.up cannot be described"),
        ("def get_reward", "def _get_reward", "has no get_reward"),
        ("self.count = seed", "return 'x' * 999", "raise data.max_length"),
    ],
)
def test_code_that_fails_is_refused_before_any_lease(tmp_path, old, new, cause):
    recipe = write_agent(tmp_path, COUNTER.replace(old, new), COUNTER_TURNS, grpo={"environment": "agent.py:Counter"})
    engine = Engine(recipe)
    with pytest.raises(BadInput, match=cause):
        try_user_code(engine.train_job, pin_recipe(engine.recipe).model)
    assert not Path(engine.dir, "checkpoints").exists()


@pytest.mark.full
def test_a_library_that_only_the_hosts_have_is_a_warning(tmp_path):
    recipe = project(tmp_path, "import only_on_hosts\ndef mine(completions): ...")
    engine = Engine(recipe, {"compute": {"target": "ssh", "hosts": ["unused"]}})
    (warning,) = try_user_code(engine.train_job, pin_recipe(engine.recipe).model)
    assert "No module named 'only_on_hosts'" in warning


def test_the_scorer_among_candidates_has_the_gradient_of_a_plain_softmax_over_them(monkeypatch):
    monkeypatch.setitem(tiled_head.WEIGHTS_PER_TILE, "cpu", 2**11)
    setup, weights = cases.random_model(cases.FAMILIES["llama"])
    rng = np.random.default_rng(0)
    hidden = rng.standard_normal((2, 6, setup.arch.hidden), np.float32)
    candidates = np.array([rng.permutation(setup.arch.vocab)[:4] for _ in range(12)], np.int32).reshape(2, 6, 4)
    ids = candidates[..., 0].copy()
    candidates[0, :, 3] = -1
    candidates[1, 2] = -1
    is_allowed = (candidates[..., None] == np.arange(setup.arch.vocab)).any(-2) | (candidates[..., :1] < 0)
    supervised = np.tile(np.arange(6) > 0, (2, 1))

    def tiled(weights, hidden):
        return score(Decoder(setup, weights), hidden, ids, supervised, 0.7, candidates).sum()

    def plain(weights, hidden):
        logits = Decoder(setup, weights).head(hidden[:, :-1]) / 0.7
        log_probs = jax.nn.log_softmax(jnp.where(is_allowed[:, 1:], logits, -1e9))
        return jnp.take_along_axis(log_probs, ids[:, 1:, None], -1).sum()

    found, expected = (jax.jit(jax.value_and_grad(each, (0, 1)))(weights, hidden) for each in (tiled, plain))
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4), found, expected)
