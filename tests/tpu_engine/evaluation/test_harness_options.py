"""A harness task's `generation_kwargs` are followed or refused, whichever way it spells them."""

import json
from types import SimpleNamespace

import pytest

from tests import tiny
from tests.engine import Engine
from tests.test_combinations import OPEN_THOUGHT
from tpu_engine.errors import BadInput
from tpu_engine.evaluation.harness import HarnessModel
from tpu_engine.evaluation.harness_tasks import generation_of
from tpu_engine.weights.sharded_model import chat_format_of
from tpu_engine.worker.readiness import check_ready


def request(**options):
    return SimpleNamespace(args=("prompt", options), task_name="own")


def test_every_spelling_of_the_limit_reaches_the_sampler(tmp_path, monkeypatch):
    def answer_ids(model, weights, prompts, sampling):
        return [chat.tokenizer.encode(f"{sampling.max_new_tokens} tokens") for _ in prompts]

    monkeypatch.setattr("tpu_engine.evaluation.harness.answer_ids", answer_ids)
    engine = Engine(tiny.write_project(tmp_path))
    chat = chat_format_of(engine.converted, engine.recipe)
    model = HarnessModel(SimpleNamespace(context=512, recipe=engine.recipe), {}, chat)
    requests = [
        request(max_gen_toks=1, until=" "),
        request(max_new_tokens=2, num_beams=1, until=["", " tok"]),
        request(max_tokens=3, do_sample=False, temperature=1, top_p=0.9),
        request(max_completion_tokens=4),
        request(),
    ]
    assert model.generate_until(requests) == ["1", "2", "3 tokens", "4 tokens", "256 tokens"]


@pytest.mark.parametrize(
    ("template", "mark", "expected"),
    [(OPEN_THOUGHT, None, "7"), (OPEN_THOUGHT, "", "<think>1"), (None, None, "<think>1"), (None, "2", "</think>")],
)
def test_a_task_sees_what_follows_the_end_of_reasoning(tmp_path, monkeypatch, template, mark, expected):
    def answer_ids(model, weights, prompts, sampling):
        assert (sampling.stop_strings is None) == (expected != "<think>1")
        return [chat.tokenizer.encode("<think>1\n\n2</think>\n\n7\n\nmore<|im_end|>")]

    monkeypatch.setattr("tpu_engine.evaluation.harness.answer_ids", answer_ids)
    evaluate = {"tasks": ["own"], "think_end_token": mark}
    engine = Engine(tiny.write_project(tmp_path, data={"chat_template": template}, evaluate=evaluate))
    chat = chat_format_of(engine.converted, engine.recipe)
    model = HarnessModel(SimpleNamespace(context=512, recipe=engine.recipe), {}, chat)
    assert model.generate_until([request(until=["\n\n"])]) == [expected]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"do_sample": True}, "sampling"),
        ({"temperature": 0.8}, "sampling"),
        ({"num_beams": 10}, "num_beams: 10"),
        ({"repetition_penalty": 1.1}, "repetition_penalty: 1.1"),
        ({"max_length": 100}, "max_length: 100"),
        ({"max_new_tokens": 512}, "answers of 512 tokens"),
    ],
)
def test_an_option_that_would_change_the_answer_is_refused(options, cause):
    with pytest.raises(BadInput, match=f"own asks for {cause}"):
        generation_of(request(**options), context=512)


def test_a_limit_past_the_context_is_refused_before_training(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    task = {
        "task": "own",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tiny.write_rows(tmp_path / "docs.jsonl", tiny.chat_rows(2)))}},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "prompt",
        "doc_to_target": "completion",
        "generation_kwargs": {"until": [" "], "max_new_tokens": 32768},
    }
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/own.yaml").write_text(json.dumps(task))
    engine = Engine(tiny.write_project(tmp_path, evaluate={"tasks": ["own"], "task_folder": "tasks"}))
    with pytest.raises(BadInput, match="own asks for answers of 32768 tokens"):
        check_ready(engine.job("train"))
