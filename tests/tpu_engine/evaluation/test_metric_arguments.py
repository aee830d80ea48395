"""Metrics get what rewards get, and a grader that the rows cannot serve is refused before training."""

import json

import pytest

from tasks.checks.grading import check_graders
from tasks.checks.pinning import pin_recipe
from tests import tiny
from tests.engine import Engine
from tests.tpu_engine.data.workshop import Workshop, assistant, make_model, user
from tpu_engine.data.chat.reply_reader import Reply
from tpu_engine.data.rows import Rows
from tpu_engine.errors import BadInput
from tpu_engine.evaluation import generated
from tpu_engine.generation.graders import functions
from tpu_engine.worker.readiness import check_ready

METRICS = {"evaluate": {"metrics": ["exact_match"]}}
SPY = """
import json, pathlib
def level(completions, prompts, answers, level):
    pathlib.Path(__file__).with_suffix(".json").write_text(json.dumps(sorted(zip(level, prompts, answers))))
    return level
"""


@pytest.fixture
def shop(tmp_path):
    return Workshop(tmp_path, make_model(tmp_path / "tokenizer"))


def test_a_metric_gets_the_rows_own_text_and_columns(tmp_path, monkeypatch):
    recipe = tiny.write_project(tmp_path, evaluate={"metrics": ["spy.py:level", "math"]})
    (tmp_path / "spy.py").write_text(SPY)
    talk = [user("Hi."), assistant("Hello."), user("Half?")]
    rows = [
        {"prompt": "A quarter?", "completion": "1/4"},
        {"messages": [*talk, assistant("<think>Halve.</think>\\frac12")]},
    ]
    replies = [Reply("\\boxed{0.5}")] * 2
    monkeypatch.setattr(generated, "answer", lambda *arguments: replies)
    for first in (1, 5):  # The same tokens with other columns are not scored from the cache.
        tiny.write_rows(tmp_path / "eval.jsonl", [row | {"level": first + i} for i, row in enumerate(rows)])
        engine = Engine(recipe)
        engine.train_job = engine.train_job.model_copy(update={"run_dir": ""})
        scores = engine.run("evaluate")["base"]
        assert (scores["level"], scores["math"]) == (first + 0.5, 0.5)
    assert json.loads((tmp_path / "spy.json").read_text()) == [[5, "A quarter?", "1/4"], [6, talk, "\\frac12"]]


@pytest.mark.parametrize("method", ["sft", "dpo", "kto"])
def test_notes_follow_their_examples_and_change_no_digest(shop, method):
    rows = [{"prompt": f"q{i}", "chosen": f"good {i}" + " so" * (i % 7), "rejected": "bad", "n": i} for i in range(30)]
    data = {"eval": None, "holdout": {"share": 0.4}, "packing": True}
    without = shop.prepare(rows, top={"method": method}, **data)
    prepared = shop.prepare(rows, top={"method": method, **METRICS}, **data)
    assert (prepared.train_digest, prepared.eval_digest) == (without.train_digest, without.eval_digest)
    held_out = Rows(prepared.eval)
    assert len(held_out.noted()) == prepared.audit["eval"]["rows_used"] > 3
    for index in held_out.noted():
        note = held_out.note(index)
        row = rows[note["columns"]["n"]]
        assert (note["prompt"], note["answer"]) == (row["prompt"], row["chosen"])
        assert f"{row['chosen']}<end>" in shop.tokenizer.decode(held_out.example(index)["ids"])


def test_an_example_that_has_lost_its_last_answer_is_not_scored_against_it(shop):
    rows = [{"messages": [user("a"), assistant("first"), user("so " * n), assistant("last " * 30)]} for n in (1, 90)]
    sources = [{"source": shop.write(rows, "eval.jsonl")}]
    held_out = Rows(shop.prepare([], top=METRICS, eval=sources, max_length=64, truncation="keep_start").eval)
    assert held_out.examples == 2
    assert [note["answer"] for note in held_out.notes()] == [("last " * 30).strip()]


def checked(tmp_path, rows, **sections):
    recipe = tiny.write_project(tmp_path, **sections)
    for side in ("train", "eval"):
        tiny.write_rows(tmp_path / f"{side}.jsonl", rows)
    engine = Engine(recipe)
    check_graders(engine.recipe, pin_recipe(engine.recipe).code, engine.data)
    return engine


@pytest.mark.parametrize(
    "sections", [{"evaluate": {"metrics": ["gsm8k"]}}, {"method": "grpo", "grpo": {"rewards": ["gsm8k"]}}]
)
def test_a_reference_that_is_no_number_names_math(tmp_path, sections):
    rows = [{"prompt": "Sum?", "answer": answer} for answer in ("\\frac{1}{2}", "So it is $\\boxed{2\\sqrt{3}}$.")]
    with pytest.raises(BadInput, match=r"in 1 \w+ row.*sqrt.*use `math`"):
        checked(tmp_path, rows, **sections)


def test_what_no_row_can_supply_is_refused_before_training(tmp_path):
    rows = [{"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": "d", "level": 1}]
    (tmp_path / "mine.py").write_text(
        "def typo(completions, *, levle, scale=1): ...\n"
        "wrapped = lambda completions, topic, **rest: ...\n"
        "def sparse(level): return [x is None for x in level]\n"
    )
    with pytest.raises(BadInput, match=r"typo needs the argument levle.*answer, level;"):
        checked(tmp_path, rows, evaluate={"metrics": ["mine.py:typo"]})
    engine = checked(tmp_path, rows, evaluate={"metrics": ["mine.py:sparse", "mine.py:wrapped"]})
    with pytest.raises(BadInput, match="wrapped needs the argument topic"):
        check_ready(engine.job("train"))
    grade = functions.load(engine.recipe.evaluate.metrics[0], engine.train_job.code)
    assert grade([{"prompt": "a", "answer": "b", "columns": {}}], [Reply("b")]) == [1]
    with pytest.raises(BadInput, match="plain text"):
        checked(tmp_path, [{"text": "The tide turns."}], **METRICS)
