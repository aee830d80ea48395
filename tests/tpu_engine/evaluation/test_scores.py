import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tasks.release.verdict import judge
from tests import tiny
from tests.engine import Engine
from tpu_engine.data.chat.reply_reader import Reply
from tpu_engine.errors import BadInput
from tpu_engine.evaluation import generated, intervals
from tpu_engine.protocol.stages.evaluate import numbers
from tpu_engine.recipe import Recipe
from tpu_engine.storage.answers import read_answers

TRUTHS = [
    "the cat sat on the red mat today",
    "a dog ran to the big tree, 12 times",
    "it is 7",
    "we all like the warm sun",
]
GUESSES = ["the cat sat on a red mat today", "a dog ran to the big tree, 12 times", "so 7.0", "we like the sun"]


def test_scores_of_generated_text(tmp_path, monkeypatch):
    metrics = ["bleu", "chrf", "exact_match", "mine.py:words"]
    recipe = tiny.write_project(tmp_path, evaluate={"metrics": metrics})
    (tmp_path / "mine.py").write_text("def words(completions): return [len(text.split()) for text in completions]")
    earlier = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "not this turn"}]
    turns = [[{"role": "user", "content": f"#{i}"}, {"role": "assistant", "content": x}] for i, x in enumerate(TRUTHS)]
    tiny.write_rows(tmp_path / "eval.jsonl", [{"messages": earlier + last} for last in turns])

    def scripted(model, weights, chat, prompts, most):
        texts = [chat.tokenizer.decode(prompt) for prompt in prompts]
        assert all(text.endswith("<|im_end|>\n<|im_start|>assistant\n") for text in texts)
        guesses = [GUESSES[int(text.partition("#")[2][0])] for text in texts]
        return [Reply(guess, completion=guess) for guess in guesses]

    monkeypatch.setattr(generated, "answer", scripted)
    engine = Engine(recipe)
    engine.train_job = engine.train_job.model_copy(update={"run_dir": ""})
    found = engine.run("evaluate")["base"]
    (tmp_path / "truths").write_text("\n".join(TRUTHS))
    command = [sys.executable, "-m", "sacrebleu", tmp_path / "truths", "-m", "bleu", "chrf", "-b", "-w", "6"]
    printed = subprocess.run(command, input="\n".join(GUESSES), capture_output=True, text=True, check=True).stdout
    assert [found["bleu"], found["chrf"]] == pytest.approx(json.loads(printed), abs=1e-6)
    assert (found["exact_match"], found["words"]) == (0.25, 5.75)
    assert all(low <= found[name] <= high for name, (low, high) in found["intervals"].items())

    monkeypatch.setattr(generated, "answer", None)  # The base's scores are cached.
    assert engine.run("evaluate")["base"] == found


def test_the_answered_examples_are_a_fair_sample_with_room_for_their_answers(tmp_path, monkeypatch):
    recipe = tiny.write_project(
        tmp_path, data={"max_length": 512}, evaluate={"metrics": ["exact_match"], "max_generated": 10}
    )
    tiny.write_rows(tmp_path / "eval.jsonl", [{"prompt": str(n), "completion": "a" * n} for n in range(5, 205, 5)])
    lengths = []

    def right_but_cut(model, weights, chat, prompts, most):
        lengths.extend(int(chat.tokenizer.decode(prompt).split("\n")[1].partition("<")[0]) for prompt in prompts)
        return [Reply("a" * min(length, most)) for length in lengths]

    monkeypatch.setattr(generated, "answer", right_but_cut)
    engine = Engine(recipe)
    engine.train_job = engine.train_job.model_copy(update={"run_dir": ""})
    assert engine.run("evaluate")["base"]["exact_match"] == 1
    assert len(lengths) == 10 and np.mean(lengths) == pytest.approx(102.5, abs=20)


def test_intervals_are_the_textbooks_and_pairing_narrows_them():
    rng = np.random.default_rng(0)
    values = rng.normal(5, 2, 400)
    first, second = ({"loss": [[x, 1] for x in xs]} for xs in (values, values + rng.normal(0.1, 0.2, 400)))
    half = 1.96 * values.std() / 20
    assert intervals.intervals(first)["loss"] == pytest.approx([values.mean() - half, values.mean() + half], abs=0.03)
    assert intervals.compare(second, first)["loss"]["interval"] == pytest.approx([0.08, 0.12], abs=0.02)


SCORES = {
    "base": {"loss": 2.0, "bleu": 10.0},
    "tuned": {"loss": 1.0, "bleu": 19.0},
    "champion": {"loss": 0.9, "bleu": 20.0},
}


@pytest.mark.parametrize(
    ("gate", "reason"),
    [
        ({}, "loss is 1; the champion's is 0.9"),
        ({"champion": {}}, None),
        ({"champion": {"loss": 0.1, "bleu": "5%"}}, None),
        ({"champion": {"bleu": "4%"}}, "bleu is 19; the champion's is 20 and it may be worse by 0.8"),
        ({"champion": {}, "min": {"bleu": 19.5}}, "the minimum is 19.5"),
        ({"champion": {}, "min": {"bleu": 19}, "max": {"loss": 0.5}}, "the maximum is 0.5"),
    ],
)
def test_the_gate(gate, reason):
    found = judge(Recipe.model_validate({"model": {"source": "m"}, "gate": gate}), SCORES)
    assert found["passed"] == (reason is None) and (reason is None or reason in found["reason"])


def test_a_gate_on_what_will_not_be_measured_is_refused_before_training(tmp_path):
    recipe = tiny.write_project(tmp_path)
    with pytest.raises(BadInput, match=r"gate\.min: 'bleu'.*loss, perplexity"):
        Engine(recipe, {"gate.min.bleu": 1})
    with pytest.raises(BadInput, match="no evaluation rows"):
        Engine(recipe, {"gate": {}, "data.eval": []})


@pytest.mark.full
def test_harness_scores_equal_those_of_its_hf_back_end(tmp_path, reference, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    rows = [
        row | {"choices": ["E", " E", row["completion"], "GREEN"], "label": i % 4}
        for i, row in enumerate(tiny.chat_rows(12))
    ]
    source = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tiny.write_rows(tmp_path / "docs.jsonl", rows))}},
    }
    asked = "<|im_start|>user\n{{prompt}}<|im_end|>\n<|im_start|>assistant\n"
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
        "next": {
            "output_type": "loglikelihood",
            "doc_to_text": asked + "{{completion[0]}}",
            "doc_to_target": "{{completion[1]}}",
            "target_delimiter": "",
        },
        "read": {"output_type": "loglikelihood_rolling", "doc_to_target": "completion", "doc_to_text": ""},
        "write": {
            "output_type": "generate_until",
            "doc_to_target": "{{completion.split()[0]}}",
            "generation_kwargs": {"until": [" "], "max_gen_toks": 8},
        },
    }
    (tmp_path / "tasks").mkdir()
    for name, task in tasks.items():
        (tmp_path / f"tasks/{name}.yaml").write_text(
            json.dumps({"task": name, "test_split": "test", "doc_to_text": asked, **source, **task})
        )
    evaluate = {"tasks": list(tasks), "task_folder": "tasks", "apply_chat_template": False}
    recipe = tiny.write_project(tmp_path, evaluate=evaluate, train={"steps": 150, "save_every": 150})
    engine = Engine(recipe)
    found = numbers(engine.run("train", "export", "evaluate")["tuned"])
    places = {"folder": str(Path(engine.dir, "model")), "task_folder": str(tmp_path / "tasks")}
    expected, _ = reference("harness.scores", **places, tasks=list(tasks))
    assert {name: x for name, x in found.items() if "/" in name} == pytest.approx(expected, rel=1e-4)
    assert min(expected["write/exact_match"], expected["next/acc"], expected["choose/acc"]) > 0

    tasks["write"]["generation_kwargs"]["until"] = ["\n"]
    for name in ("choose", "write"):
        task = {"task": name, "test_split": "test", "description": "Shout.", **source, **tasks[name]}
        (tmp_path / f"tasks/{name}.yaml").write_text(json.dumps(task | {"doc_to_text": "prompt"}))
    for options in ({}, {"num_fewshot": 2}, {"num_fewshot": 1, "think_end_token": "E"}):
        asked = {"tasks": ["choose", "write"], **options}
        scores = Engine(recipe, {"evaluate": {"task_folder": "tasks", "shown_answers": 0, **asked}}).run("evaluate")
        expected, documents = reference("harness.scores", **places, **asked, apply_chat_template=True)
        assert {name: x for name, x in numbers(scores["tuned"]).items() if "/" in name} == pytest.approx(expected)
        saved = read_answers(engine.dir, "tuned")
        assert [(row["prompt"], row["generated"]) for row in saved if row["task"] == "write"] == documents["write"]
        assert [row["prompt"] for row in saved if row["task"] == "choose"] == [x for x, _ in documents["choose"]]
        assert saved[0]["prompt"].count("<|im_start|>assistant") == 1 + options.get("num_fewshot", 0)
