"""A chain's runs feed one another. Each is a `finetune`, so a chain that failed resumes at the run that failed."""

from typing import Any

from flows.finetune import finetune
from flows.pipeline import Overrides, pipeline, starting_from
from tasks.checks.preflight import check_model
from tasks.pin import pin, read_recipe
from tasks.prepare import prepare
from tasks.release.against_base import require_a_comparison
from tasks.release.run_result import RunResult
from tasks.reporting.cost import total_cost
from tpu_engine.models.spec.config import read_config
from tpu_engine.recipe import load_recipe


@pipeline("align")
def align(sft: str, dpo: str, overrides: Overrides = None) -> RunResult:
    """Run supervised fine-tuning, then DPO from its model.

    Args:
        sft: The first recipe.
        dpo: The second recipe. The first run's model takes the place of its model.source.
        overrides: Recipe keys to change in both.
    """
    first = _checked(overrides, sft=sft, dpo=dpo)
    tuned = finetune(sft, first)
    return _together(sft=tuned, dpo=finetune(dpo, _following(overrides, "dpo", _model_of(tuned))))


@pipeline("rlhf")
def rlhf(sft: str, reward: str, grpo: str, overrides: Overrides = None) -> RunResult:
    """Run supervised fine-tuning, train a reward model from its model, then run GRPO against that reward.

    Args:
        sft: The first recipe. Its run's model takes the place of model.source in the others.
        reward: The reward model's recipe.
        grpo: The last recipe. The reward model is added to its grpo.rewards.
        overrides: Recipe keys to change in all three.
    """
    first = _checked(overrides, sft=sft, reward=reward, grpo=grpo)
    tuned = finetune(sft, first)
    judge = finetune(reward, _following(overrides, "reward", _model_of(tuned)))
    last = _following(overrides, "grpo", _model_of(tuned))
    rewards = [source.model_dump(exclude_defaults=True) for source in load_recipe(grpo, last).grpo.rewards]
    policy = finetune(grpo, last | {"grpo.rewards": [*rewards, {"model": _model_of(judge)}]})
    return _together(sft=tuned, reward=judge, grpo=policy)


def _model_of(result: RunResult) -> str:
    assert result["model_dir"]
    return result["model_dir"]


def _following(overrides: Overrides, method: str, source: str) -> dict[str, Any]:
    return {**(overrides or {}), "method": method, **starting_from(source)}


def _checked(overrides: Overrides, sft: str, **later: str) -> dict[str, Any]:
    """Check the later recipes and their data before the first run is paid for, and return the first one's overrides."""
    first = {**(overrides or {}), "method": "sft"}
    # The first model has the tokenizer and the shapes of every model that comes of it.
    base = read_recipe(sft, first).model
    for method, recipe in later.items():
        settings = load_recipe(recipe, _following(overrides, method, base.source))
        stand_in = base.model_copy(update={"lora": None, "add_tokens": base.add_tokens + settings.model.add_tokens})
        pinned = pin(settings.model_copy(update={"model": stand_in}), "convert", "prepare", "train", "publish", "chain")
        check_model(settings, read_config(pinned.model.uri("config.json")))
        require_a_comparison(settings, has_rows=bool(prepare(pinned).eval))
    return first


def _together(**runs: RunResult) -> RunResult:
    """Return the last run's result, with the cost of all, and with every run's result under `chain`."""
    results = list(runs.values())
    whole: RunResult = {**results[-1], "chain": runs}
    whole.pop("dollars", None)  # An earlier run may have had no price.
    return {**whole, **total_cost(results)}
