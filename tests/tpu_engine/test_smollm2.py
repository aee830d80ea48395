"""A real model's files mean to us what they mean to transformers. benchmarks/real_models.py has the long runs."""

import pytest

from tests import tiny
from tests.engine import Engine

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Name a colour."


@pytest.mark.full
def test_its_loss_on_a_chat_and_its_greedy_answer(tmp_path, reference):
    recipe = tiny.write_project(tmp_path, model={"source": SOURCE}, evaluate={"prompts": [PROMPT], "max_new_tokens": 8})
    rows = tiny.chat_rows(1, seed=1)
    tiny.write_rows(tmp_path / "eval.jsonl", rows)
    engine = Engine(recipe)
    engine.train_job = engine.train_job.model_copy(update={"run_dir": ""})
    scores = engine.run("evaluate")["base"]
    assert scores["loss"] == pytest.approx(reference("causal.chat_loss", folder=SOURCE, rows=rows), abs=1e-4)
    expected = reference("causal.greedy_chat", folder=SOURCE, messages=[{"role": "user", "content": PROMPT}], most=8)
    assert expected and scores["answers"] == {PROMPT: expected}
