"""With scripted turns, episodes have the messages, masks, advantages, loss and gradient that TRL gives them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoTokenizer

from tests import tiny
from tests.engine import Engine, whole_gradient
from tests.marks import extra
from tests.reference.environment import trl_templates
from tests.tpu_engine.generation.episodes.agents import add_tokens, follow
from tests.tpu_engine.methods.test_against_trl import assert_matches
from tpu_engine.methods.grpo.rollouts import Groups

pytestmark = pytest.mark.full
ROWS = [
    {"prompt": [{"role": "user", "content": "Bring her in."}], "ship": "Ada", "answer": 5},
    {"prompt": [{"role": "user", "content": "Find a berth."}], "ship": "Bea", "answer": 7},
]
WEST = ("moor", {"berth": "west"})
# A turn is its text, and then its calls.
EPISODES = [
    [["", ("add", {"a": 2, "b": 3})], ["Next.", WEST], ["It is 5."]],
    [["Both.", WEST, ("tide", {"port": "Leith"})], ["At noon."]],
    [["", ("tide", {"port": "Paris"})], ["", ("sail", {"to": "sea"})], ["", WEST]],  # Its last call is not run.
    [["No call, but 5."]],
    [["", ("moor", {"berth": "far"})]],  # Its result is too long.
    [["", ("add", {"a": 3, "b": 4})], ["7, " * 200]],  # It is cut off.
    [["", ("moor", {"berth": "east"})], ["Moored."]],
    [["", ("add", {"a": 1})], ["Sorry."]],
]


def as_json(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def as_tags(name, arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("template", "write_call", "opening", "loss"),
    [
        extra("qwen3", as_json, "<think>\nHm.\n</think>\n\n", "dapo"),
        ("qwen3_5_think", as_tags, "Hm.\n</think>\n\n", "grpo"),
    ],
    ids=["qwen3", "qwen3.5"],
)
def test_episodes(tmp_path, monkeypatch, reference, template, write_call, opening, loss):
    rewards = [{"function": f"harbour.py:{name}", "takes": "messages"} for name in ("says_answer", "few_messages")]
    grpo = {"tools": ["harbour.py:add", "harbour.py:tide"], "environment": "harbour.py:Berths", "max_turns": 3}
    data = {"eval": [], "max_length": 2800, "max_completion_length": 500}
    recipe = tiny.write_project(tmp_path, method="grpo", grpo=grpo | {"rewards": rewards, "loss": loss}, data=data)
    folder = tiny.write_model(tmp_path / "model", vocab_size=272, max_position_embeddings=4096)
    tags = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
    add_tokens(folder, tags, special=False)
    shutil.copy(trl_templates() / f"{template}.jinja", folder / "chat_template.jinja")
    file = shutil.copy(Path(__file__).with_name("harbour.py"), tmp_path)
    tiny.write_rows(tmp_path / "train.jsonl", ROWS)

    def turn_ids(text, *calls):
        said = "\n".join([*filter(None, [text]), *(write_call(*call) for call in calls)])
        return tokenizer.encode(f"{opening}{said}<|im_end|>", add_special_tokens=False)

    tokenizer = AutoTokenizer.from_pretrained(folder)
    script = [[turn_ids(*turn) for turn in episode] for episode in EPISODES]
    follow(monkeypatch, script)
    played = []
    fill = Groups._fill

    def spy(groups, row, group):
        fill(groups, row, group)
        for number, episode in enumerate(group.episodes, 1):
            own = np.flatnonzero(row["branches"] == number)[-len(episode.ids) :]
            assert row["ids"][row["segments"] > 0][: group.shared_tokens].tolist() == episode.prompt_ids[:-1]
            played.append((episode, row["ids"][own].tolist(), row["supervised"][own], row["advantage"][own][0]))

    monkeypatch.setattr(Groups, "_fill", spy)
    engine = Engine(recipe, {"train.shuffle": False})
    ours = whole_gradient(engine, noise=0)
    settings = {"max_tool_calling_iterations": 2, "max_completion_length": 500, "loss_type": loss}
    episodes, theirs = reference(
        "alignment.episodes", folder=str(folder), file=str(file), rows=ROWS, script=script, settings=settings
    )
    for (episode, ids, mask, advantage), expected in zip(played, episodes, strict=True):
        assert episode.messages == expected["messages"]
        assert (episode.prompt_ids, ids, mask.tolist()) == (expected["prompt"], expected["ids"], expected["mask"])
        assert advantage == pytest.approx(expected["advantage"], abs=1e-4)
    assert [episode.errors for episode, *_ in played] == [0, 0, 2, 0, 0, 0, 0, 1]
    assert_matches(engine, ours, theirs)
