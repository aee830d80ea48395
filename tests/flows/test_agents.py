"""An agent's run on two processes, whose tools take their own time."""

from pathlib import Path

import pytest

from tests.command import killed_when
from tests.engine import Engine
from tests.inprocess import podtune_here
from tests.tpu_engine.generation.episodes.agents import COUNTER, COUNTER_TURNS, write_agent
from tpu_engine.storage import rollouts


@pytest.mark.full
@pytest.mark.extra
def test_two_processes_resume_to_the_same_bits_and_play_the_episodes_of_one(tmp_path):
    grpo = {"environment": "agent.py:Counter", "max_turns": 4, "resample": 1}
    train = {"steps": 8, "save_every": 2, "learning_rate": 1e-4}
    compute = {"processes": 2}
    recipe = write_agent(tmp_path, COUNTER, COUNTER_TURNS, grpo=grpo, train=train, data={"eval": []}, compute=compute)
    killed_when(Path(Engine(recipe).dir, "checkpoints/2").exists, "train", recipe)
    resumed = podtune_here("train", recipe)
    unbroken = podtune_here("train", recipe, settings={"name": "unbroken"})
    assert 0 < resumed["train"]["resumed_from"] < 8
    assert resumed["train"]["digest"] == unbroken["train"]["digest"]

    (alone := Engine(recipe, {"name": "alone"})).run("train")
    folders = (resumed["run_dir"], unbroken["run_dir"], alone.dir)
    first, second, third = ([rollouts.read_episodes(folder, step) for step in range(1, 9)] for folder in folders)
    assert first == second == third
