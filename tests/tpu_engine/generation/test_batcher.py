import pytest

from tests.tpu_engine.generation.batched import batched_answers
from tests.tpu_engine.models import cases


@pytest.mark.full
def test_a_reused_row_forgets_a_longer_source():
    """The third request takes the second's row, where T5 had marked more slots as its source."""
    setup, weights = cases.random_model(cases.FAMILIES["t5"])
    weights["embed.weight"] *= 10  # So that a draw depends on the logits.
    requests = [([7, 8, 0], 60), ([*range(3, 250), 0], 2), ([5, 6, 0], 40)]
    batched, alone = batched_answers(setup, weights, requests)
    assert batched == alone
