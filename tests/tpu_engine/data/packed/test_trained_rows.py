"""A row that the model has trained on, in this run or in an earlier one, is not scored as held out."""

import shutil
from pathlib import Path

import pytest

from tasks.reporting import audit_report
from tests import tiny
from tests.engine import Engine
from tests.tpu_engine.data.workshop import examples, numbered
from tpu_engine.data import build
from tpu_engine.data.packed import row_keys
from tpu_engine.storage import runs

PAIRS = [{"prompt": f"question {i}", "chosen": f"answer {i}", "rejected": "so"} for i in range(60)]
THIRD = {"eval": None, "holdout": {"share": 0.3}}


def numbers_in(shop, uri):
    """The number of each row's question."""
    texts = [shop.tokenizer.decode(example["ids"]) for example in examples(uri)]
    return {int(text.partition("question ")[2].partition("<")[0]) for text in texts}


def earlier_run(shop, name, *rows, has_keys=True, **options):
    """The folder of a run that has trained on the rows, and the numbers of those that it did not hold out."""
    prepared = shop.prepare(*rows, **options)
    folder = shop.folder / "store/runs" / name / "0123"
    runs.describe(str(folder), shop.recipe(*rows, **options), [str(Path(prepared.train).parent)])
    if has_keys:
        shutil.copy(Path(prepared.train).with_name(row_keys.TRAINED_FILE), folder)
    return str(folder), numbers_in(shop, prepared.train)


def test_evaluation_rows_that_are_also_training_rows_are_not_scored(shop):
    prepared = shop.prepare(numbered(6), eval=shop.write(numbered(9, 4), "eval.jsonl"))
    assert numbers_in(shop, prepared.eval) == {6, 7, 8}
    assert prepared.train_digest == shop.prepare(numbered(6)).train_digest
    audit = prepared.audit["eval"]
    assert (audit["rows_read"], audit["rows_used"], audit["dropped"]) == (5, 3, {"trained_on": 2})
    assert [row["line"] for row in audit["dropped_rows"]] == [1, 2] and not audit["is_training_data"]
    assert "2 of the 5 evaluation rows" in audit_report.markdown(prepared.audit)


def test_evaluation_data_that_is_all_training_data_is_scored_and_called_that(shop):
    prepared = shop.prepare(numbered(6), eval=shop.write(numbered(3), "eval.jsonl"))
    assert numbers_in(shop, prepared.eval) == {0, 1, 2} and prepared.audit["eval"]["is_training_data"]
    assert "scores are of training data" in audit_report.markdown(prepared.audit)


@pytest.mark.parametrize(
    "link",
    [
        lambda run, model: {"train": {"start_from": f"{run}/checkpoints/6"}},
        lambda run, model: {"model": {"source": f"{run}/model"}},
        lambda run, model: {"model": {"source": f"{run}/steps/2/model"}},
        lambda run, model: {"model": {"source": model, "adapter": f"{run}/staged/adapter"}},
    ],
)
def test_the_rows_of_the_run_that_the_model_comes_from_are_not_scored(shop, link):
    run, trained = earlier_run(shop, "first", numbered(60), **THIRD)
    alone = shop.prepare(numbered(60), top={"seed": 1}, **THIRD)
    following = shop.prepare(numbered(60), top={"seed": 1, **link(run, shop.model)}, **THIRD)
    assert numbers_in(shop, following.eval) == numbers_in(shop, alone.eval) - trained != numbers_in(shop, alone.eval)
    assert following.train_digest == alone.train_digest
    assert following.audit["train"]["rows_read"] + following.audit["eval"]["rows_read"] == 60


@pytest.mark.parametrize("has_keys", [True, False], ids=["by keys", "by tokens"])
@pytest.mark.parametrize(
    ("first", "second"),
    [("sft", "sft"), ("sft", "dpo"), ("sft", "grpo"), ("sft", "kto"), ("grpo", "sft"), ("dpo", "sft")],
)
def test_a_row_is_known_again_under_another_method(shop, first, second, has_keys):
    run, _ = earlier_run(shop, "first", PAIRS[:4], has_keys=has_keys, top={"method": first})
    top = {"method": second, "model": {"source": f"{run}/model"}}
    prepared = shop.prepare(PAIRS[10:14], eval=shop.write(PAIRS[2:6], "eval.jsonl"), top=top)
    assert numbers_in(shop, prepared.eval) == {4, 5}


@pytest.mark.parametrize("has_keys", [True, False], ids=["by keys", "by tokens"])
def test_the_rows_of_a_parents_parent_are_not_scored(shop, has_keys):
    first, _ = earlier_run(shop, "first", numbered(2), has_keys=has_keys)
    second, _ = earlier_run(shop, "second", numbered(4, 2), has_keys=has_keys, top={"model": {"source": first}})
    if has_keys:
        shutil.rmtree(first)
        shutil.rmtree(shop.folder / "store/prepared")
    held = shop.write(numbered(6), "eval.jsonl")
    prepared = shop.prepare(numbered(12, 10), eval=held, top={"model": {"source": second}})
    assert numbers_in(shop, prepared.eval) == {4, 5}


def test_another_answer_to_a_trained_prompt_is_held_out(shop):
    other = [{"prompt": "question 0", "completion": "the sky"}, *numbered(3, 2)]
    assert numbers_in(shop, shop.prepare(numbered(2), eval=shop.write(other, "eval.jsonl")).eval) == {0, 2}


def test_random_weights_have_trained_on_nothing(shop):
    run, _ = earlier_run(shop, "first", numbered(2))
    top = {"model": {"source": f"{run}/model", "from_scratch": True}}
    prepared = shop.prepare(numbered(12, 10), eval=shop.write(numbered(3), "eval.jsonl"), top=top)
    assert numbers_in(shop, prepared.eval) == {0, 1, 2}


def test_a_run_whose_rows_are_lost_is_named(shop):
    run, _ = earlier_run(shop, "first", numbered(2))
    Path(run, row_keys.TRAINED_FILE).write_bytes(b"\0" * 64)
    shutil.rmtree(shop.folder / "store/prepared")
    prepared = shop.prepare(numbered(60), top={"model": {"source": run}}, **THIRD)
    assert any(run in note and "no longer stored" in note for note in prepared.audit["notes"])


def test_a_stored_run_that_scored_training_rows_keeps_its_name_and_is_scored_again(tmp_path, monkeypatch):
    recipe = tiny.write_project(tmp_path, train={"steps": 1}, evaluate={"every": 1, "keep_best": True})
    tiny.write_rows(tmp_path / "eval.jsonl", tiny.chat_rows(30)[22:])
    with monkeypatch.context() as released:
        released.setattr(build, "_without_trained", lambda pool, side, *_, **__: side)
        released.setattr(build, "trained_on_note", lambda side: None)
        released.setattr(row_keys, "write_keys", lambda uri, keys: None)
        released.setattr("tpu_engine.data.preparation.REVISION", 4)
        before = Engine(recipe)
        before.run("train", "export", "evaluate")
    assert len(runs.read_counts(before.dir).counts["loss"]) == 8

    after = Engine(recipe)
    assert after.dir == before.dir and after.job("export").finished()
    after.run("evaluate")
    assert len(runs.read_counts(after.dir).counts["loss"]) == 4
