"""Which held-out prompts a report shows. The answers are scripted, so no sampler is compiled."""

import pytest

from tests import tiny
from tests.engine import Engine
from tests.tpu_engine.models import cases
from tpu_engine.data.chat.reply_reader import Reply
from tpu_engine.data.rows import Rows
from tpu_engine.evaluation import shown_answers

TALK = [{"role": role, "content": text} for role, text in (("user", "a"), ("assistant", "b"), ("user", "c"))]
PAIR = {"prompt": "ask", "chosen": "good", "rejected": "bad"}


def echo(model, weights, chat, prompts, most, raw):
    return [Reply("", full_text=f"{len(prompt)} then {most}") for prompt in prompts]


def shown(engine, monkeypatch):
    monkeypatch.setattr(shown_answers, "answer", echo)
    questions = shown_answers.choose_questions(engine.recipe, Rows(engine.data.eval))
    answers = shown_answers.try_to_answer(engine.model(), {}, engine.converted, questions)
    return [(each["prompt"], each["reference"]) for each in answers]


@pytest.mark.parametrize(
    ("method", "rows", "expected"),
    [
        ("sft", [{"prompt": "ask", "completion": "say"}], [("ask", "say")]),
        ("sft", [{"text": "abcdefghi"}], [("abcde", "fghi")]),
        (
            "sft",
            [{"messages": [*TALK, {"role": "assistant", "content": "d"}]}],
            [("a<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n<|im_start|>user\nc", "d")],
        ),
        ("orpo", [PAIR], [("ask", "good")]),
        ("kto", [PAIR], [("ask", "good")]),
        ("kto", [{"prompt": "ask", "completion": "bad", "label": False}], [("ask", "")]),
        ("grpo", [PAIR], [("ask", "good")]),
        ("reward", [PAIR], []),
    ],
)
def test_each_kind_of_row_gives_its_prompt_and_its_good_answer(tmp_path, monkeypatch, method, rows, expected):
    recipe = tiny.write_alignment(tmp_path, method, count=4, shows_answers=True)
    tiny.write_rows(tmp_path / "eval.jsonl", rows)
    assert shown(Engine(recipe), monkeypatch) == expected


def test_an_encoders_source_is_the_prompt(tmp_path, monkeypatch):
    recipe = cases.write_project(tmp_path, cases.FAMILIES["t5"], shows_answers=True, model={"from_scratch": True})
    tiny.write_rows(tmp_path / "eval.jsonl", [{"prompt": "ask", "completion": "say"}])
    assert shown(Engine(recipe), monkeypatch) == [("ask", "say")]


def test_long_prompts_are_passed_over_unless_there_is_no_other(tmp_path, monkeypatch):
    recipe = tiny.write_project(tmp_path, shows_answers=True)
    tiny.write_rows(tmp_path / "eval.jsonl", [{"prompt": "a" * n, "completion": "b"} for n in (40, 1, 2, 30)])
    engine = Engine(recipe)
    monkeypatch.setattr(shown_answers, "LONGEST_PROMPT", 30)
    assert sorted(shown(engine, monkeypatch)) == [("a", "b"), ("aa", "b")]
    monkeypatch.setattr(shown_answers, "LONGEST_PROMPT", 1)
    assert shown(engine, monkeypatch) == [("a", "b")]


def test_answers_that_fail_are_a_warning_and_are_tried_again_by_the_next_run(tmp_path, monkeypatch, capsys):
    def out_of_memory(*arguments):
        raise RuntimeError("RESOURCE_EXHAUSTED")

    engine = Engine(tiny.write_project(tmp_path, shows_answers=True, data={"train": []}))
    monkeypatch.setattr(shown_answers, "answer", out_of_memory)
    without = engine.run("evaluate")["base"]
    assert "lacks a model's answers to held-out rows: RuntimeError: RESOURCE_EXHAUSTED" in capsys.readouterr().out
    monkeypatch.setattr(shown_answers, "answer", echo)
    scores = engine.run("evaluate")["base"]
    assert [each["answer"].endswith(" then 64") for each in scores.pop("shown_answers")] == [True] * 3
    assert scores == without
