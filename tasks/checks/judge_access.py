"""The judge is called once before anything else is paid for, so that a wrong address, name or key is found early."""

import os

from tpu_engine.errors import BadInput
from tpu_engine.generation.graders.judge import KEY, JudgeClient
from tpu_engine.methods.registry import method_of
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.endpoint import JUDGE


def check_judge(recipe: Recipe, folder: str) -> None:
    """Try the judge for the work in `folder`. The call is kept like any other, so that work makes it only once."""
    judge = recipe.evaluate.judge
    assert judge
    variable = judge.key_variable()
    is_called_by_hosts = JUDGE in method_of(recipe).graders(recipe) and recipe.compute.is_for_hosts
    if is_called_by_hosts and variable and variable in os.environ and variable not in recipe.compute.secrets:
        raise BadInput(f"{KEY}: the hosts call a judge that is a reward, so list {variable} in compute.secrets")
    word = folder.rpartition("/")[2]
    with JudgeClient(judge, recipe.store) as client:
        client.probe(client.comparison(f"Repeat this word: {word}", None, word, "No."))
