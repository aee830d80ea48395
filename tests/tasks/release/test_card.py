"""The card's command serves the very weights that were scored."""

import pytest

from tasks.release.card import model_card
from tests import tiny
from tpu_engine.recipe import load_recipe


@pytest.mark.parametrize(
    ("dtype", "lora", "about_the_adapter"),
    [
        ("bfloat16", None, None),
        ("float32", {"rank": 16}, None),
        ("float32", {"rank": 17}, "needs `--max-lora-rank 32`"),
        ("bfloat16", {"rank": 64}, "needs `--max-lora-rank 64`"),
        ("bfloat16", {"rank": 600}, "cannot load `adapter/`"),
    ],
)
def test_vllm_is_told_the_type_and_the_rank(tmp_path, dtype, lora, about_the_adapter):
    recipe = load_recipe(tiny.write_project(tmp_path, model={"lora": lora}, publish={"repo": "me/bot"}))
    data = {"train": {"rows_used": 1, "supervised_tokens": 1}, "eval": None}
    card = model_card(recipe, {"eval": {}, "export": {"dtype": dtype}, "data": data, "train": {"steps": 1}})
    usage = card.partition("## In vLLM")[2].partition("## Settings")[0]
    assert f"\nvllm serve me/bot --dtype {dtype}\n```" in usage
    assert about_the_adapter in usage if about_the_adapter else "adapter" not in usage
