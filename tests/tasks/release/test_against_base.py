import pytest

from tasks.release.against_base import objections
from tpu_engine.recipe import Recipe


def scores(loss, interval):
    return {"base": {"loss": 2.0}, "tuned": {"loss": loss, "versus": {"base": {"loss": {"interval": interval}}}}}


def export(loss):
    return {"start_loss": 2.0, "trainer_loss": loss, "reloaded_loss": loss}


@pytest.mark.parametrize(
    ("gate", "scored", "exported", "cause"),
    [
        (None, scores(1.9, [-0.3, 0.1]), export(1.9), None),
        (None, scores(2.1, [-0.1, 0.3]), export(2.1), None),
        (None, scores(2.1, [0.05, 0.3]), export(2.1), "worse"),
        (None, scores(9.0, None), export(9.0), "worse"),  # One held-out row.
        (None, {}, export(1.0), None),
        (None, {}, export(9.0), "worse"),
        (None, {}, export(2.0), "did not change"),
        ({}, scores(1.999, [-0.002, 0]), export(2.0), "did not change"),  # The gain is the export's rounding.
        ({}, scores(2.0, [0, 0]), export(1.9), "did not change"),  # Rounding has undone the training.
        ({"base": {"loss": 0}}, scores(2.0, [0, 0]), export(2.0), "did not change"),
        ({"base": {"loss": "1%"}}, scores(2.0, [0, 0]), export(2.0), None),
        ({"base": {}}, scores(2.0, [0, 0]), export(2.0), None),
        ({"base": {}}, scores(9.0, [6, 8]), export(9.0), None),
    ],
)
def test_a_run_that_gained_nothing_needs_the_recipes_leave(gate, scored, exported, cause):
    found = objections(Recipe.model_validate({"model": {"source": "m"}, "gate": gate}), scored, exported)
    assert [cause in check["text"] for check in found] == ([True] if cause else [])
