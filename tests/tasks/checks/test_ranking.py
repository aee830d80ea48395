import pytest

from tasks.checks.pinning import pin_recipe
from tasks.checks.ranking import HeldOut, ranking_score
from tests import tiny
from tpu_engine.data.preparation import prepare
from tpu_engine.errors import BadInput
from tpu_engine.methods.registry import method_of
from tpu_engine.recipe import load_recipe

TWO_REWARDS = [{"builtin": "gsm8k"}, {"builtin": "xml_format"}]


@pytest.mark.parametrize(
    ("method", "key", "values", "by", "expected"),
    [
        ("dpo", "train.learning_rate", [1e-6, 1e-5], None, "loss"),
        ("dpo", "dpo.reference_sync_every", [2, 4], None, "loss"),
        ("dpo", "dpo.beta", [0.1, 0.5], None, "accuracy"),
        ("dpo", "dpo", [{"loss": "ipo"}, {}], None, "accuracy"),
        ("dpo", "dpo.loss", ["ipo", "hinge"], "margin", "margin"),
        ("dpo", "dpo.beta", [0.1, 0.5], "margin", BadInput("dpo.beta changes .* one of accuracy")),
        ("dpo", "model.source", ["a/b", "a/c"], None, BadInput("model.source changes .* evaluate.metrics")),
        ("orpo", "orpo.beta", [0.1, 0.5], "margin", "margin"),
        ("orpo", "orpo.nll_on_prompt", [True, False], "nll", BadInput("orpo.nll_on_prompt")),
        ("kto", "kto.desirable_weight", [1, 2], None, "accuracy"),
        ("kto", "data.train", ["train.jsonl", "eval.jsonl"], None, "accuracy"),
        ("reward", "reward.margin", [0, 1], None, "accuracy"),
        ("distill", "distill.temperature", [1, 2], None, "agreement"),
        ("distill", "distill.teacher", ["a/b", "a/c"], None, BadInput("distill.teacher")),
        ("grpo", "grpo.beta", [0, 0.1], None, "reward"),
        ("grpo", "grpo.rewards.1.weight", [1, 9], None, BadInput("grpo.rewards.1.weight .*reward_gsm8k")),
        ("grpo", "grpo.rewards.1.weight", [1, 9], "reward_gsm8k", "reward_gsm8k"),
        ("grpo", "grpo.rewards.1.builtin", ["xml_tags", "xml_format"], "reward_xml_tags", BadInput("builtin")),
        ("grpo", "grpo.temperature", [0.1, 1], None, BadInput("grpo.temperature")),
    ],
)
def test_no_varied_key_rescales_the_score(tmp_path, method, key, values, by, expected):
    sections = {"grpo": {"rewards": TWO_REWARDS}} if method == "grpo" else {}
    recipe = tiny.write_alignment(tmp_path, method, **sections)
    points = [load_recipe(recipe, {key: value}) for value in values]
    if isinstance(expected, BadInput):
        with pytest.raises(BadInput, match=str(expected)):
            ranking_score(points, by)
    else:
        assert ranking_score(points, by) == expected


OTHER_END = tiny.TEMPLATE.replace("<|im_end|>", ".<|im_end|>")


@pytest.mark.parametrize(
    ("shared", "key", "values", "comparable"),
    [
        ({}, "seed", [0, 1], {"loss", "exact_match"}),
        ({}, "data.packing", [True, False], {"loss", "exact_match"}),
        ({"evaluate.max_generated": 4}, "data.packing", [True, False], {"loss"}),
        ({}, "data.chat_template", [None, "Hello. " + tiny.TEMPLATE], {"loss", "exact_match"}),
        ({}, "data.chat_template", [None, OTHER_END], {"exact_match"}),
        ({}, "data.max_length", [40, 128], set()),
        ({}, "data.eval.0.split", ["train[:5]", "train[5:10]"], set()),
        ({}, "data.train", ["train.jsonl", "eval.jsonl"], set()),
        ({"data.eval": None, "data.holdout.share": 0.3}, "seed", [0, 1], set()),
    ],
)
def test_runs_are_ranked_on_the_same_rows(tmp_path, shared, key, values, comparable):
    recipe = tiny.write_project(tmp_path, evaluate={"metrics": ["exact_match"]})
    points = [load_recipe(recipe, shared | {key: value}) for value in values]
    pinned = [pin_recipe(point) for point in points]
    held_out = [
        HeldOut.of(each.recipe, prepare(each.recipe, each.model, method_of(each.recipe).example_type))
        for each in pinned
    ]
    for name in ("loss", "exact_match"):
        if name in comparable:
            assert ranking_score(points, name, held_out) == name
        else:
            with pytest.raises(BadInput, match="other rows or tokens"):
                ranking_score(points, name, held_out)
