import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import tiny
from tests.engine import Engine, assert_same, whole_gradient
from tests.waiting import wait_for
from tpu_engine.errors import BadInput, Stopped
from tpu_engine.generation.graders import functions
from tpu_engine.methods import sampling_source
from tpu_engine.methods.grpo.warning_signs import WarningSigns
from tpu_engine.methods.sampling_source import SamplingSource
from tpu_engine.methods.user_imports import sampling_code
from tpu_engine.protocol.events import StepEvent, parse_event
from tpu_engine.storage import rollouts, runs
from tpu_engine.training.episode_log import log_episodes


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
def test_groups_are_graded_while_the_rest_are_sampled(tmp_path, monkeypatch):
    """The sampler holds its last prompt back until a grader has been called."""
    recipe = tiny.write_alignment(tmp_path, "grpo", train={"steps": 1, "batch_size": 8})
    calls = []
    as_they_end = SamplingSource._groups_as_they_end

    def held_back(*arguments):
        *first, last = as_they_end(*arguments)
        yield from first
        wait_for(lambda: calls)
        yield last

    def grade(prompts):
        calls.append(prompts)
        return [len(prompt) for prompt in prompts]

    monkeypatch.setattr(SamplingSource, "_groups_as_they_end", held_back)
    monkeypatch.setattr(
        sampling_source, "load_sampling_code", lambda recipe: dict.fromkeys(sampling_code(recipe), grade)
    )
    (engine := Engine(recipe)).run("train")
    assert [len(notes) for notes in calls] == [8] * 4
    assert all(notes == notes[:1] * 4 + notes[-1:] * 4 for notes in calls)
    (row,) = runs.read_metrics(engine.dir)
    assert row["no_signal"] == 1  # Each group got the reward of its own prompt.
    assert min(row["sampling_seconds"], row["grading_seconds"], row["updating_seconds"]) > 0
    assert row["sampling_seconds"] + row["updating_seconds"] < row["seconds"]


@pytest.mark.full
def test_no_layout_changes_the_step(tmp_path):
    recipe = tiny.write_alignment(
        tmp_path, "grpo", 3, grpo={"beta": 0.1, "ratio": "sequence"}, model={"lora": {"rank": 4}}
    )
    layout = {"model.attention": "splash", "train.accumulation": 2, "compute.mesh": {"fsdp": 2, "tp": 2, "sp": 2}}
    plain, other = whole_gradient(Engine(recipe), 0.02), whole_gradient(Engine(recipe, layout, 8), 0.02)
    assert_same(plain[0] | plain[1], other[0] | other[1], atol=2e-5)


@pytest.mark.full
def test_a_resume_draws_and_logs_the_same_answers(tmp_path, capsys):
    recipe = tiny.write_alignment(tmp_path, "grpo", train={"steps": 3})
    (unbroken := Engine(recipe, {"name": "unbroken"})).run("train")
    with pytest.raises(Stopped):
        Engine(recipe, {"train.time_limit": 1e-6}).run("train")
    (engine := Engine(recipe)).run("train")
    assert [engine.metrics(name) for name in ("sample", "grad_norm")] == [
        unbroken.metrics(name) for name in ("sample", "grad_norm")
    ]
    logs = [{path.name: path.read_text() for path in Path(run.dir, "rollouts").iterdir()} for run in (engine, unbroken)]
    assert logs[0] == logs[1] and sorted(logs[0]) == ["1.jsonl", "2.jsonl", "3.jsonl"]
    episodes = [json.loads(line) for line in logs[0]["1.jsonl"].splitlines()]
    assert [[turn["role"] for turn in each["messages"]] for each in episodes] == [["user", "assistant"]] * 16
    answers = [each["messages"][1]["content"] for each in episodes]
    assert [each["reward"] for each in episodes] == [sum("A" <= c <= "Z" for c in text) / 8 for text in answers]
    assert sum(each["finish_reason"] == "length" for each in episodes) / 16 == engine.metrics("truncated")[0]
    *_, last = (each for each in map(parse_event, capsys.readouterr().out.splitlines()) if isinstance(each, StepEvent))
    assert last.figure_in_words() == f"reward {engine.metrics('reward')[-1]:.4f}"


def test_a_long_run_logs_all_of_its_first_step_and_little_else(tmp_path, capsys):
    episodes = [
        {"messages": [], "reward": 0, "rewards": {}, "group": n // 2, "finish_reason": "stop"} for n in range(64)
    ]
    for step in range(1, 1004):
        log_episodes(str(tmp_path), step, 1003, episodes)
    steps = rollouts.logged_steps(str(tmp_path))
    assert [len(rollouts.read_episodes(str(tmp_path), step)) for step in steps] == [64] + [8] * 20
    assert (steps[0], steps[-1]) == (1, 1003)
    log_episodes(str(tmp_path / "rollouts/1.jsonl"), 1, 1, episodes)  # A file is no folder.
    assert "step 1 could not be logged" in capsys.readouterr().out


def test_a_step_whose_answers_are_all_truncated_trains_nothing_and_warns(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr("tpu_engine.methods.grpo.source.emit", lambda event: warnings.append(event.message))
    sections = {"grpo": {"mask_truncated": True, "top_k": 1}, "train": {"steps": 5, "save_every": 5}}
    recipe = tiny.write_alignment(tmp_path, "grpo", **sections)
    listed = Engine(recipe)
    listed.run("train")
    assert min(listed.metrics("truncated")) < 1  # Some answers end at the second stop token that the source lists.
    warnings.clear()
    (tmp_path / "model/generation_config.json").write_text('{"eos_token_id": 2}')
    (engine := Engine(recipe)).run("train")
    assert set(engine.metrics("truncated") + engine.metrics("no_signal")) == {1}
    assert set(engine.metrics() + engine.metrics("grad_norm") + engine.metrics("supervised_tokens")) == {0}
    (warning,) = warnings
    assert "100% of the groups taught nothing" in warning and "raise data.max_completion_length" in warning


def test_a_collapse_is_told_once_and_also_after_a_resume():
    rows = [{"completion_length": n, "no_signal": 0.5} for n in [40] * 5 + [20] * 5 + [2] * 9]
    unbroken, resumed = WarningSigns([]), WarningSigns(rows[:12])
    told = {step: found for step, row in enumerate(rows, 1) if (found := unbroken.add(row))}
    assert list(told) == [13] and "from 40 tokens to 9.2" in told[13][0]
    assert [said[:44] for row in rows[12:] for said in resumed.add(row)] == [
        "The answers have shrunk from 40 tokens to 2."
    ]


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
    assert functions.gsm8k([*completions, "no idea"], [f"3 * 4 = 12\n#### {number:,}"] * 4) == [1, 0, 0, 0]


def test_the_xml_format():
    good = "<think>a < b\n</think>\n<answer>1</answer>"
    assert functions.xml_format([good, good + " bye", good * 2, "<answer>1</answer>", ""]) == [1, 0, 0, 0, 0]
