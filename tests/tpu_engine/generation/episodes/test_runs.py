"""Whole runs of a tiny model that calls tools."""

from pathlib import Path

import pytest

from tasks.reporting.answers import sampled_answers
from tests import tiny
from tests.engine import Engine
from tests.tpu_engine.generation.episodes.agents import COUNTER, COUNTER_TURNS, call_of, write_agent, write_caller
from tpu_engine.data.rows import Rows
from tpu_engine.errors import BadInput
from tpu_engine.methods.registry import method_of
from tpu_engine.recipe import load_recipe
from tpu_engine.storage import rollouts, runs

AGENT = {"environment": "agent.py:Counter", "max_turns": 4}


@pytest.mark.full
def test_an_agent_learns_and_its_episodes_are_scored_and_logged(tmp_path):
    train = {"steps": 8, "save_every": 8, "learning_rate": 0.003}
    trackers = {"tensorboard": {}, "wandb": {"project": "tests"}}
    engine = Engine(write_agent(tmp_path, COUNTER, COUNTER_TURNS, grpo=AGENT, train=train, **trackers))
    scores = engine.run("train", "export", "evaluate")
    assert max(engine.metrics("sampler_gap")) < 1e-4
    for name, sign in {"reward": 1, "turns": 1, "tool_calls": 1, "tool_errors": -1}.items():
        assert sign * (scores["tuned"][name] - scores["base"][name]) > 0
        assert len(scores["base"]["intervals"][name]) == 2

    episodes = rollouts.read_episodes(engine.dir, 1)
    results = [message["content"] for each in episodes for message in each["messages"] if message["role"] == "tool"]
    first = runs.read_metrics(engine.dir)[0]
    assert len(results) == 16 * first["tool_calls"] > 0
    assert results.count("{'error': \"'no'\"}") == 16 * first["tool_errors"] > 0
    assert first["supervised_tokens"] == 16 * 2 * first["turns"]  # A turn has two tokens, and no result is among them.
    (events,) = Path(engine.dir, "tensorboard").iterdir()
    assert b"\n    [call] up {}\n    [tool] " in events.read_bytes()
    assert any("[call] up {}" in table.read_text() for table in tmp_path.rglob("*.table.json"))
    assert "[call] up {}\\n[tool] " in repr(list(sampled_answers(engine.dir, runs.read_metrics(engine.dir))))


@pytest.mark.full
def test_episodes_with_their_own_prompts_combine_with_lora_quantizing_filters_and_a_mesh(tmp_path):
    code = COUNTER.replace("self.count = seed", "self.count = seed\n        return '!' * random.randrange(150)")
    grpo = AGENT | {"top_k": 2, "beta": 0.1, "iterations": 2}
    sections = {"model": {"lora": {"rank": 2}, "quantize": "int8"}, "compute": {"mesh": {"dp": 2, "fsdp": 2}}}
    engine = Engine(write_agent(tmp_path, code, COUNTER_TURNS, grpo=grpo, train={"steps": 1}, **sections), devices=4)
    engine.run("train")
    (row,) = runs.read_metrics(engine.dir)
    assert row["sampler_gap"] < 1e-4 and row["kl"] < 1e-8 and row["tool_calls"] > 0
    assert len({each["messages"][0]["content"] for each in rollouts.read_episodes(engine.dir, 1)}) > 4


@pytest.mark.full
def test_a_slow_call_holds_up_only_its_own_episode(tmp_path):
    """The first call returns only when another episode has made its second."""
    code = '''
import itertools, threading
numbers = itertools.count()
released = threading.Event()

class Gate:
    def reset(self, **columns):
        self.calls = 0

    def enter(self) -> bool:
        """Enter."""
        self.calls += 1
        if self.calls == 2:
            released.set()
        return next(numbers) > 0 or released.wait(60)

    def get_reward(self):
        return 0
'''
    grpo = {"environment": "agent.py:Gate", "max_turns": 3}
    engine = Engine(write_agent(tmp_path, code, [call_of("enter")], grpo=grpo, train={"steps": 1}))
    engine.run("train")
    for episode in rollouts.read_episodes(engine.dir, 1):
        assert [message["content"] for message in episode["messages"][2::2]] == ["True", "True"]
        assert episode["finish_reason"] == "tool_calls"


@pytest.mark.full
def test_distillation_learns_only_from_the_students_own_turns(tmp_path):
    distill = {"teacher": "./teacher", "on_policy": True, **AGENT}
    recipe = write_agent(tmp_path, COUNTER, COUNTER_TURNS, "distill", distill=distill, train={"steps": 2})
    write_caller(tmp_path / "teacher", COUNTER_TURNS)
    engine = Engine(recipe)
    scores = engine.run("train", "export", "evaluate")
    first = runs.read_metrics(engine.dir)[0]
    assert first["supervised_tokens"] == 4 * 2 * first["turns"] > 8
    assert first["loss"] == pytest.approx(0, abs=1e-5)
    assert scores["base"]["tool_calls"] == scores["base"]["turns"] - 1


def test_tasks_differ_by_their_columns_and_need_no_prompt(tmp_path):
    recipe = write_agent(tmp_path, COUNTER, COUNTER_TURNS, grpo=AGENT, data={"eval": None, "remove_duplicates": True})
    tiny.write_rows(tmp_path / "train.jsonl", [{"seed": seed} for seed in range(60)])
    data = Engine(recipe).data
    train, held_out = ([note["columns"]["seed"] for note in Rows(side).notes()] for side in (data.train, data.eval))
    assert held_out and sorted(train + held_out) == list(range(60))
    assert Rows(data.train).note(0)["prompt"] == [{"role": "user", "content": ""}]


def test_a_run_is_named_by_its_tools_code(tmp_path):
    recipe = write_agent(tmp_path, COUNTER, COUNTER_TURNS, grpo=AGENT)
    first = Engine(recipe).dir
    assert Engine(recipe, {"grpo.reward_timeout": 5}).dir == first
    (tmp_path / "agent.py").write_text(COUNTER.replace("+= 1", "+= 2"))
    assert Engine(recipe).dir != first


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"grpo": {"rewards": ["xml_tags"], "max_turns": 2}}, "need grpo.tools or grpo.environment"),
        ({"grpo": AGENT, "evaluate": {"metrics": ["bleu"]}}, "without its tools"),
        ({"grpo": AGENT, "data": {"chat": False}}, "data.chat"),
        ({"method": "distill", "distill": {"teacher": "./model", **AGENT}}, "on_policy"),
    ],
)
def test_keys_that_could_not_take_effect_are_refused(tmp_path, settings, cause):
    recipe = load_recipe(write_agent(tmp_path, COUNTER, COUNTER_TURNS, **settings))
    with pytest.raises(BadInput, match=cause):
        method_of(recipe).check(recipe)
