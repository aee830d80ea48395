"""A method is one file and its registration. This file is one: it trains each answer's first token alone."""

from dataclasses import dataclass
from pathlib import Path

import jax.numpy as jnp
import pytest

from flows.finetune import finetune
from tests import tiny
from tpu_engine.data import forms
from tpu_engine.errors import BadInput, Rejected
from tpu_engine.methods.forward import by_example, run_model
from tpu_engine.methods.method import Method, Score
from tpu_engine.methods.objective import Mean, Objective
from tpu_engine.models.scorer import score
from tpu_engine.recipe.method_sections import METHODS
from tpu_engine.storage import runs


@dataclass(frozen=True)
class FirstToken(Objective):
    def loss(self, model, batch, key):
        hidden, _ = run_model(model, batch, key)
        is_first = batch["supervised"] & ~jnp.roll(batch["supervised"], 1, axis=1)
        log_probs = by_example(score(model, hidden, batch["ids"], is_first), batch)
        count = by_example(is_first, batch)
        return {"loss": Mean(-log_probs, count), "doubt": Mean((1 - jnp.exp(log_probs)) * count, count)}


def check(recipe):
    if recipe.train.optimizer == "lion":
        raise BadInput("train.optimizer: first_token takes no lion")


METHOD = Method(
    form=forms.SINGLE,
    objective=lambda recipe: FirstToken(),
    scores=lambda recipe: [Score("doubt", lower_is_better=True), Score("loss", lower_is_better=True)],
    check=check,
)


@pytest.mark.full
def test_it_runs_from_the_recipe_to_the_hub(tmp_path, quick_flows, monkeypatch):
    monkeypatch.setitem(METHODS, "first_token", __name__)
    sections = {"evaluate": {"every": 3, "keep_best": True}, "gate": {}, "publish": {"repo": "me/bot"}}
    recipe = str(tiny.write_project(tmp_path, method="first_token", **sections))
    with pytest.raises(BadInput, match="no lion"):
        finetune(recipe, {"train.optimizer": "lion"})
    with pytest.raises(BadInput, match=r"the scores are doubt, loss$"):
        finetune(recipe, {"gate.min.reward": 0})

    result = finetune(recipe)
    assert result["eval"]["tuned"]["doubt"] < result["eval"]["base"]["doubt"] - 0.01
    assert result["gate"]["checks"][0]["text"].startswith("doubt is")
    assert all("doubt" in row for row in runs.read_metrics(result["run_dir"]))
    assert b"first_token" in quick_flows.repos["me/bot"]["files"]["README.md"]
    assert "doubt by step" in Path(result["report"]).read_text()
    with pytest.raises(Rejected, match="the champion's is"):
        finetune(recipe, {"train.learning_rate": 1e-4})
