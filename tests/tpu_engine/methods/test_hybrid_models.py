"""The methods that share prompts, sample or change the head, on a model with delta nets and a tower."""

import numpy as np
import pytest

from tests import tiny
from tests.engine import Engine
from tests.tpu_engine.models import cases

pytestmark = pytest.mark.full


def write_project(folder, reference, method, **sections):
    recipe = tiny.write_alignment(folder, method, 6, train={"batch_size": 2, "steps": 2}, **sections)
    reference("families.write", folder=str(folder / "model"), config=cases.shallow("qwen3_5"))
    return recipe


def test_grpo_scores_shared_prompts_as_the_sampler_did(tmp_path, reference):
    engine = Engine(write_project(tmp_path, reference, "grpo", model={"lora": {"rank": 2}}))
    engine.run("train")
    assert max(engine.metrics("sampler_gap")) < 1e-4


def test_a_reward_model_loads_in_transformers(tmp_path, reference):
    engine = Engine(write_project(tmp_path, reference, "reward", data={"eval": [{"source": "train.jsonl"}]}))
    scores, folder = engine.run("train", "export", "evaluate")["tuned"], f"{engine.dir}/model"
    rows = tiny.pair_rows(6)
    chats = [[{"role": "user", "content": r["prompt"]}, {"role": "assistant", "content": r["chosen"]}] for r in rows]
    found = reference("alignment.classify", folder=folder, conversations=chats)
    assert np.mean(found) == pytest.approx(scores["chosen_reward"], abs=1e-4)
    assert abs(np.mean(found)) > 1e-3
