from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import tiny
from tests.engine import Engine, assert_same, whole_gradient
from tpu_engine.errors import BadInput, PodtuneError, Stopped
from tpu_engine.methods import graders
from tpu_engine.storage import runs


@pytest.mark.full
def test_the_reward_at_least_doubles(tmp_path):
    grpo = {
        "temperature": 0.6,
        "beta": 0.01,
        "iterations": 2,
        "rewards": ["rewards.py:capitals", {"builtin": "xml_format", "weight": 2}],
    }
    engine = Engine(tiny.write_alignment(tmp_path, "grpo", grpo=grpo, train={"steps": 30, "save_every": 30}))
    scores, rows = engine.run("train", "export", "evaluate"), runs.read_metrics(engine.dir)
    assert scores["tuned"]["reward"] > max(2 * scores["base"]["reward"], 0.5)
    assert max(engine.metrics("sampler_gap")) < 1e-4  # The sampler and the trainer agree, at 0.6.
    assert rows[0]["kl"] < 1e-8 < rows[-1]["kl"] and max(engine.metrics("clipped")) > 0
    assert rows[0]["reward"] == pytest.approx(rows[0]["reward_capitals"] + 2 * rows[0]["reward_xml_format"])
    assert len(rows[0]["sample"]["completions"]) == 4


@pytest.mark.full
def test_no_layout_changes_the_step(tmp_path):
    recipe = tiny.write_alignment(tmp_path, "grpo", 3, grpo={"beta": 0.1}, model={"lora": {"rank": 4}})
    layout = {"model.attention": "splash", "train.accumulation": 2, "compute.mesh": {"fsdp": 2, "tp": 2, "sp": 2}}
    plain, other = whole_gradient(Engine(recipe), 0.02), whole_gradient(Engine(recipe, layout, 8), 0.02)
    assert_same(plain[0] | plain[1], other[0] | other[1], atol=2e-5)


@pytest.mark.full
def test_a_resume_draws_the_same_answers(tmp_path):
    recipe = tiny.write_alignment(tmp_path, "grpo", train={"steps": 3})
    (unbroken := Engine(recipe, {"name": "unbroken"})).run("train")
    with pytest.raises(Stopped):
        Engine(recipe, {"train.time_limit": 1e-6}).run("train")
    (engine := Engine(recipe)).run("train")
    assert [engine.metrics(name) for name in ("sample", "grad_norm")] == [
        unbroken.metrics(name) for name in ("sample", "grad_norm")
    ]


@pytest.mark.parametrize(
    ("fault", "cause"), [("1 / 0", "flaky failed at line 5: ZeroDivisionError"), ("float('nan')", "flaky gave nan")]
)
def test_a_failing_reward_is_named_and_the_checkpoint_is_kept(tmp_path, fault, cause):
    recipe = tiny.write_alignment(tmp_path, "grpo", grpo={"rewards": ["mine.py:flaky"]})
    lines = [
        "calls = []",
        "def flaky(prompts, completions, answers, **columns):",
        "    calls.append(1)",
        "    assert all(answers)",
    ]
    (tmp_path / "mine.py").write_text(
        "\n".join([*lines, f"    return [{fault} if len(calls) > 2 else len(c) for c in completions]"])
    )
    engine = Engine(recipe)
    with pytest.raises(PodtuneError, match=cause):
        engine.run("train")
    assert Path(engine.dir, "checkpoints/2").exists()


def test_a_run_is_named_by_its_reward_code_and_not_by_its_place(tmp_path):
    first, second = (tiny.write_alignment(tmp_path / name, "grpo") for name in "ab")
    assert Path(Engine(first).dir).name == Path(Engine(second).dir).name
    second.with_name("rewards.py").write_text(tiny.REWARDS.replace("/ 8", "/ 9"))
    assert Path(Engine(first).dir).name != Path(Engine(second).dir).name
    with pytest.raises(BadInput, match=r"no function capital$"):
        Engine(first, {"grpo.rewards": ["rewards.py:capital"]})
    with pytest.raises(BadInput, match="not a reward model"):
        Engine(first, {"grpo.rewards": [{"model": "./model"}]})


@settings(derandomize=True)
@given(
    st.integers(-(10**9), 10**9),
    st.sampled_from(["{}", "{:,}", "{}.0", "{:,}.00"]),
    st.sampled_from(["#### {}", "2+2=4, so {}.", "<answer> {} eggs, not 5</answer> 7"]),
)
def test_gsm8k_reads_any_spelling_of_a_number(number, spelling, frame):
    completions = [frame.format(spelling.format(n)) for n in (number, number + 1, -number - 1)]
    assert graders.gsm8k([*completions, "no idea"], [f"3 * 4 = 12\n#### {number:,}"] * 4) == [1, 0, 0, 0]


def test_the_xml_format():
    good = "<think>a < b\n</think>\n<answer>1</answer>"
    assert graders.xml_format([good, good + " bye", good * 2, "<answer>1</answer>", ""]) == [1, 0, 0, 0, 0]
