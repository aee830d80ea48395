"""Named sets, pass@k, the saved answers, and the type in which an export is scored."""

import itertools
import json
import math
from pathlib import Path

import numpy as np
import pytest

from tests import tiny
from tests.engine import Engine
from tpu_engine.data.chat.reply_reader import Reply
from tpu_engine.errors import BadInput
from tpu_engine.evaluation import generated, intervals
from tpu_engine.evaluation.changed_answers import changes_between
from tpu_engine.methods.registry import score_sign
from tpu_engine.protocol.stages.evaluate import numbers
from tpu_engine.recipe import load_recipe
from tpu_engine.storage import runs
from tpu_engine.storage.answers import read_answers

SETS = [
    {"source": "eval.jsonl", "split": "[:4]", "name": "few"},
    {"source": "eval.jsonl", "split": "[4:]", "name": "rest"},
]
ODD = "def odd(completions): return [len(text) % 2 for text in completions]"


def of_base(recipe, overrides):
    engine = Engine(recipe, overrides)
    engine.train_job = engine.train_job.model_copy(update={"run_dir": ""})
    return engine.run("evaluate")["base"]


@pytest.mark.parametrize("method", ["sft", pytest.param("dpo", marks=pytest.mark.full)])
def test_a_named_set_has_the_scores_that_it_has_alone(tmp_path, method):
    recipe = tiny.write_alignment(tmp_path, method)
    together = of_base(recipe, {"data.eval": SETS})
    alone = numbers(of_base(recipe, {"data.eval": [SETS[0] | {"name": None}]}))
    assert {name: together[f"few/{name}"] for name in alone} == pytest.approx(alone, abs=1e-4, rel=1e-4)
    assert together["loss"] == pytest.approx(of_base(recipe, {})["loss"]) and "rest/loss" in together["intervals"]


def test_a_mixs_parts_are_scored_in_training_and_can_choose_the_step(tmp_path):
    train = [{"source": "train.jsonl", "name": "old"}, {"source": "eval.jsonl", "name": "new"}]
    data = {"train": train, "eval": None, "holdout": {"share": 0.3}}
    recipe = tiny.write_project(tmp_path, data=data, evaluate={"every": 3, "keep_best": True, "best_by": "old/loss"})
    engine = Engine(recipe)
    engine.run("train")
    scores = runs.read_metrics(engine.dir)[-1]["eval"]
    assert min(scores["old/loss"], scores["new/loss"]) < scores["loss"] < max(scores["old/loss"], scores["new/loss"])
    assert scores["old/perplexity"] == pytest.approx(math.exp(scores["old/loss"]))
    assert score_sign(engine.recipe, "old/loss") == -1
    with pytest.raises(BadInput, match=r"gate\.base: 'other/loss' will not be measured.*new/loss"):
        Engine(recipe, {"gate.base": {"other/loss": 0}})
    with pytest.raises(BadInput, match="part of the held-out slice"):
        Engine(recipe, {"data.eval": "eval.jsonl", "data.holdout": {}})


def test_a_small_set_is_answered_too_and_references_are_the_files_own_text(tmp_path, monkeypatch):
    monkeypatch.setattr(generated, "answer", lambda *given: [Reply("abc", completion="abc") for _ in given[3]])
    evaluate = {"metrics": ["mine.py:odd"], "max_generated": 4}
    recipe = tiny.write_project(tmp_path, data={"eval": SETS, "max_length": 40}, evaluate=evaluate)
    (tmp_path / "mine.py").write_text(ODD)
    rows = [{"prompt": f"q{i}", "completion": f"{i} is longer than the limit <|im_end|> ."} for i in range(40)]
    tiny.write_rows(tmp_path / "eval.jsonl", rows)
    found = of_base(recipe, {})
    saved = [json.loads(line) for line in Path(found["answers_file"]).read_text().splitlines()]
    assert sorted(row["set"] for row in saved) == ["few"] * 4 + ["rest"] * 4 and found["few/odd"] == 1
    assert all({"prompt": row["prompt"], "completion": row["reference"]} in rows for row in saved)
    assert all((row["generated"], row["scores"]) == ("abc", {"odd": 1}) for row in saved)


@pytest.mark.parametrize(("samples", "passed"), [(5, 0), (5, 2), (6, 1), (4, 4)])
def test_pass_at_k_is_the_mean_over_every_choice_of_k_samples(samples, passed):
    for k in range(1, samples + 1):
        choices = itertools.combinations([True] * passed + [False] * (samples - passed), k)
        assert generated.pass_at(k, samples, passed) == pytest.approx(np.mean([any(each) for each in choices]))


@pytest.mark.full
def test_samples_and_episodes_are_saved_with_the_scores_that_they_gave(tmp_path):
    evaluate = {"metrics": ["chrf", "mine.py:odd"], "samples": 6, "max_new_tokens": 8}
    recipe = tiny.write_alignment(tmp_path, "grpo", data={"eval": SETS}, evaluate=evaluate, train={"steps": 1})
    (tmp_path / "mine.py").write_text(ODD)
    engine = Engine(recipe)
    result = engine.run("train", "export", "evaluate")
    for model, scores in result.items():
        saved = read_answers(engine.dir, model)
        samples = [row["scores"]["odd"] for row in saved if "sample" in row and "odd" in row["scores"]]
        passes = np.reshape(samples, (13, 6))
        assert scores["pass@1"] == pytest.approx(passes.mean()) and scores["pass@6"] == passes.any(1).mean()
        assert 0 < scores["pass@1"] < scores["pass@2"] < scores["pass@4"] <= scores["pass@6"]
        assert scores["odd"] == np.mean([row["scores"]["odd"] for row in saved if "sample" not in row])
        rewards = [row["scores"]["reward"] for row in saved if "reward" in row["scores"] and row["set"] == "few"]
        assert len(rewards) == 4 * 4 and scores["few/reward"] == pytest.approx(np.mean(rewards))


def test_changed_rows_are_matched_by_their_prompts(tmp_path):
    def rows(scores):
        return [{"prompt": name, "reference": "r", "generated": f"{name}{x}", "scores": {"m": x}} for name, x in scores]

    first = rows([("a", 0), ("b", 1), ("c", 1), ("d", 0), ("only", 0)])
    second = [*rows([("d", 0.5), ("c", 0), ("b", 1), ("a", 1)]), rows([("b", 0)])[0] | {"sample": 0}]
    changes = changes_between(load_recipe(tiny.write_project(tmp_path)), first, second)
    assert [row["answers"] for row in changes["better"]["rows"]] == [["a0", "a1"], ["d0", "d0.5"]]
    assert (changes["worse"]["count"], changes["worse"]["rows"][0]["values"]) == (1, [1, 0])


def test_a_tasks_perplexity_in_the_first_format_of_scores_keeps_its_value(tmp_path):
    counts = {"lambada/perplexity": [[20.0, 1]], "perplexity": [[2.0, 2]]}
    (tmp_path / "scores.json").write_text(json.dumps({"format": 1, "rows": None, "counts": counts}))
    for _ in range(2):
        found = runs.read_counts(str(tmp_path))
        assert intervals.point_scores(found.counts) == pytest.approx({"lambada/perplexity": 20, "perplexity": math.e})
        runs.write_counts(str(tmp_path), found)


@pytest.mark.full
@pytest.mark.parametrize("method", ["sft", "distill"])
def test_a_float32_export_is_scored_in_float32_whatever_it_trained_in(tmp_path, method):
    """So small a change is lost in bfloat16."""
    train = {"learning_rate": 2e-6, "steps": 2}
    engine = Engine(tiny.write_alignment(tmp_path, method, model={"dtype": "bfloat16"}, train=train))
    exported = engine.run("train", "export")
    scores = engine.run("evaluate")
    change = scores["tuned"]["versus"]["base"]["loss"]
    assert exported["dtype"] == "float32" and change["interval"][1] < 0
    if method == "sft":
        assert scores["tuned"]["loss"] == pytest.approx(exported["reloaded_loss"], abs=1e-5)
        assert change["difference"] == pytest.approx(exported["reloaded_loss"] - exported["start_loss"], rel=0.01)
