from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tasks.reporting import audit_report
from tasks.reporting.answers import sample_blocks
from tests import tiny
from tests.engine import Engine, assert_same, whole_gradient
from tpu_engine.data.chat.tokenizer import load_tokenizer
from tpu_engine.errors import BadInput
from tpu_engine.methods.registry import method_of
from tpu_engine.protocol.stages.evaluate import numbers
from tpu_engine.recipe.data import Data, DataSource


def with_rows(folder, rows, overrides=None):
    recipe = tiny.write_alignment(folder, "kto", data={"eval": []})
    tiny.write_rows(folder / "train.jsonl", rows)
    return Engine(recipe, overrides)


def examples_of(engine):
    return [example for row in engine.examples() for example in row]


def answers_of(engine, prefix=""):
    """Each example's supervised text, with its label."""
    tokenizer = load_tokenizer(engine.recipe.model.source, Data())
    found = []
    for example in examples_of(engine):
        labels = np.array(example[f"{prefix}ids"])[example[f"{prefix}supervised"]]
        found.append((tokenizer.decode(labels, skip_special_tokens=True), example["desirable"][0]))
    return sorted(found)


def test_a_sample_says_whether_its_answer_is_desirable(tmp_path):
    audit = with_rows(tmp_path, [{"prompt": "1", "chosen": "better", "rejected": "worse"}]).data.audit
    assert all(text in audit_report.markdown(audit) for text in ("⟦desirable: better", "⟦undesirable: worse"))
    blocks = [block for sample in audit["train"]["samples"] for block in sample_blocks(sample)]
    labelled = {block.label: block.parts[-1]["text"] for block in blocks}
    assert labelled == {"desirable": "better<|im_end|>", "undesirable": "worse<|im_end|>"}


def test_labels_pairs_and_conversations(tmp_path):
    talk = [("user", "a"), ("assistant", "earlier"), ("user", "b"), ("assistant", "last")]
    rows = [
        {"prompt": "1", "completion": "yes", "label": True},
        {"prompt": "2", "completion": "no", "label": "FALSE"},
        {"instruction": "3", "output": "zero", "kto_tag": 0},
        {"messages": [{"role": role, "content": text} for role, text in talk], "label": False},
        {"prompt": "4", "chosen": "better", "rejected": "worse"},
        {"prompt": "5", "completion": "unsure", "label": "maybe"},
        {"prompt": "6", "completion": "unjudged"},
        {"text": "no prompt"},
    ]
    engine = with_rows(tmp_path, rows)
    good = [("better", True), ("yes", True)]
    assert answers_of(engine) == sorted(good + [(text, False) for text in ("no", "zero", "last", "worse")])
    audit = engine.data.audit["train"]
    assert (audit["rows_used"], audit["examples"], audit["desirable"]) == (5, 6, 2)
    assert audit["dropped"] == {"bad_label": 1, "no_label": 2} and audit["sources"][0]["unused_columns"] == []


def test_a_label_in_a_column_of_another_name(tmp_path):
    rows = [{"prompt": "1", "completion": "yes", "thumb": 1}, {"prompt": "2", "completion": "no", "thumb": 0}]
    with pytest.raises(BadInput, match=r"columns: \{label: COLUMN\}"):
        with_rows(tmp_path, rows)
    told = {"data.train.0.columns": {"label": "thumb"}}
    assert answers_of(with_rows(tmp_path, rows, told)) == [("no", False), ("yes", True)]
    with pytest.raises(BadInput, match="label is for method kto"):
        with_rows(tmp_path, rows, told | {"method": "sft"})
    assert DataSource(source="a/b", columns={"label": "answer"}).columns == {"completion": "label"}


@settings(max_examples=5, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.integers(2, 12))
def test_every_answer_is_lent_once_and_whole_whatever_the_packing(tmp_path_factory, seed, count):
    rows = [
        row | {"completion": f"{i}{row['completion']}", "label": i % 2}
        for i, row in enumerate(tiny.chat_rows(count, seed))
    ]
    packed, apart = (with_rows(tmp_path_factory.mktemp("kto"), rows, {"data.packing": on}) for on in (True, False))
    dealt = [sorted((x["ids"], x["mismatched_ids"]) for x in examples_of(engine)) for engine in (packed, apart)]
    assert dealt[0] == dealt[1] and all(own != mismatched for own, mismatched in dealt[0])
    own, lent = ({text for text, _ in answers_of(packed, prefix)} for prefix in ("", "mismatched_"))
    assert len(lent) == count and len(own - lent) <= 1
    for example in examples_of(packed):
        start = example["supervised"].index(True)
        assert example["mismatched_ids"][:start] == example["ids"][:start]
        assert example["mismatched_supervised"].index(True) == start


@pytest.mark.parametrize(
    ("good", "bad", "weights", "said"),
    [
        (5, 5, {}, None),
        (2, 8, {}, None),
        (2, 8, {"desirable_weight": 1}, "kto.desirable_weight: 4 and kto.undesirable_weight: 1 would suit"),
        (2, 8, {"desirable_weight": 4}, None),
        (9, 3, {"undesirable_weight": 1}, "kto.desirable_weight: 1 and kto.undesirable_weight: 3 would suit"),
        (4, 0, {}, "All 4 answers are labelled true"),
    ],
)
def test_unbalanced_classes_get_weights_that_suit(tmp_path, good, bad, weights, said):
    rows = [row | {"label": i < good} for i, row in enumerate(tiny.chat_rows(good + bad))]
    engine = with_rows(tmp_path, rows, {"kto": weights})
    warnings = method_of(engine.recipe).data_warnings(engine.recipe, engine.data.audit["train"])
    assert [said in warning for warning in warnings] == ([True] if said else [])


@pytest.mark.parametrize(("good", "bad", "weights"), [(5, 5, (1, 1)), (2, 8, (4, 1)), (9, 3, (1, 3))])
def test_the_default_weights_balance_the_labels(tmp_path, good, bad, weights):
    rows = [row | {"label": i < good} for i, row in enumerate(tiny.chat_rows(good + bad))]
    default = with_rows(tmp_path, rows).train_job
    assert (default.recipe.kto.desirable_weight, default.recipe.kto.undesirable_weight) == weights
    stated = with_rows(tmp_path, rows, {"kto.desirable_weight": weights[0], "kto.undesirable_weight": weights[1]})
    assert stated.dir == default.run_dir


@pytest.mark.full
def test_no_layout_changes_the_step_or_its_kl(tmp_path):
    recipe = tiny.write_alignment(tmp_path, "kto", 6, train={"batch_size": 12})
    (tuned := Engine(recipe, {"method": "sft", "train.steps": 2})).run("train", "export")
    start = {name: np.array(x) for name, x in Engine(recipe, {"model.source": tuned.dir}).start_weights().items()}
    layout = {"model.attention": "splash", "train.accumulation": 3, "compute.mesh": {"fsdp": 2, "tp": 2, "sp": 2}}
    plain = whole_gradient(Engine(recipe, {"data.packing": False}), 0, start=start)
    other = whole_gradient(Engine(recipe, layout, 8), 0, start=start)
    assert plain[0]["kl"] > 0.1
    assert_same(plain[0] | plain[1], other[0] | other[1], atol=2e-5)


@pytest.mark.full
def test_it_learns_and_its_scores_do_not_depend_on_the_batch(tmp_path):
    evaluate = {"metrics": ["exact_match"], "max_new_tokens": 4}
    recipe = tiny.write_alignment(tmp_path, "kto", model={"lora": {"rank": 4}}, evaluate=evaluate)
    scores = (engine := Engine(recipe)).run("train", "export", "evaluate")
    assert scores["base"]["loss"] == pytest.approx(0.5, abs=1e-5) and scores["base"]["accuracy"] == 0.5
    tuned = scores["tuned"]
    assert tuned["loss"] < 0.45 and tuned["accuracy"] > 0.7
    assert tuned["margin"] == pytest.approx(tuned["desirable_reward"] - tuned["undesirable_reward"])
    Path(engine.dir, "stages/evaluate.json").unlink()
    engine.train_job.recipe = Engine(recipe, {"train.batch_size": 1}).recipe
    assert numbers(engine.run("evaluate")["tuned"]) == pytest.approx(numbers(tuned), abs=1e-5)
