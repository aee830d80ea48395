"""How a source and a target become one example."""

import pytest

from tests import tiny
from tests.engine import Engine, assert_same, whole_gradient
from tests.tpu_engine.models import cases
from tpu_engine.data.chat.format import ChatFormat
from tpu_engine.data.chat.tokenizer import load_tokenizer
from tpu_engine.data.encoding import example_types
from tpu_engine.data.preparation import prepare
from tpu_engine.data.rows import Rows
from tpu_engine.errors import BadInput
from tpu_engine.recipe import load_recipe
from tpu_engine.weights.convert.model_source import pin_source

EOS, START = "<|im_end|>", "<|endoftext|>"


def sides(folder, row, max_length=64, **source):
    """The example's unsupervised and supervised text."""
    data = {"train": [{"source": "train.jsonl", **source}], "eval": [], "max_length": max_length}
    recipe = load_recipe(cases.write_project(folder, cases.FAMILIES["t5"], data=data))
    tiny.write_rows(folder / "train.jsonl", [row])
    batch = Rows(prepare(recipe, pin_source(recipe.model), example_types.SINGLE).train).take([0], max_length)
    decode, real = load_tokenizer(folder / "model", recipe.data).decode, batch["segments"] > 0
    return tuple(decode(batch["ids"][real & (batch["supervised"] == side)]) for side in (False, True))


def test_translation_rows_with_a_task_prefix(tmp_path):
    row = {"translation": {"en": "cat", "fr": "chat"}}
    found = sides(tmp_path, row, languages=["en", "fr"], template={"prompt": "to French: {en}"})
    assert found == (f"to French: cat{EOS}{START}", f"chat{EOS}")
    data = load_recipe(tmp_path / "recipe.yaml").data
    tokenizer = load_tokenizer(tmp_path / "model", data)
    assert tokenizer.decode(ChatFormat(tokenizer, data).prompt_ids("to French: cat")) == found[0]


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("abc", "xy", (f"abc{EOS}{START}", f"xy{EOS}")),
        ("abcdefghijkl", "xy", (f"abcde{EOS}{START}", f"xy{EOS}")),
        ("ab", "stuvwxyz", (f"ab{EOS}{START}", "stuvwx")),
        ("abcdefgh", "stuvwxyz", (f"abcd{EOS}{START}", "stuv")),
    ],
)
def test_the_longer_side_is_cut(tmp_path, source, target, expected):
    assert sides(tmp_path, {"source": source, "target": target}, max_length=10) == expected


@pytest.mark.parametrize(
    ("row", "reason"), [({"text": "no source"}, "no_source"), ({"source": f"a{START}", "target": "b"}, "special_token")]
)
def test_rows_that_cannot_be_split_are_refused(tmp_path, row, reason):
    with pytest.raises(BadInput, match=reason):
        sides(tmp_path, row)


@pytest.mark.full
def test_dropout_does_not_depend_on_packing(tmp_path):
    recipe = cases.write_project(tmp_path, cases.FAMILIES["t5"], model={"from_scratch": True}, train={"batch_size": 32})
    (packed, grads), (alone, expected) = (whole_gradient(Engine(recipe, {"data.packing": on})) for on in (True, False))
    assert packed["loss"] == pytest.approx(alone["loss"], abs=1e-5)
    assert_same(grads, expected, atol=1e-5)
