import math

import pytest

from tasks.reporting.charts import BOTTOM, COLOURS, HEIGHT, TOP, chart, training_line
from tests.tasks.reporting.pages import curves_in, svg_of

GOOD = [(1, 5.0), (2, 4.0), (3, 3.0)]
SLOW = [(1, 5.0), (2, 4.9), (3, 4.8)]
PLOT = HEIGHT - BOTTOM - TOP


@pytest.mark.parametrize(("value", "arrow"), [(40.0, "↑"), (1e30, "↑"), (-1e6, "↓")])
def test_diverged_runs_stay_at_the_edge_and_flatten_no_other(value, arrow):
    diverged = [(1, 5.0), (2, value), (3, value)]
    uri = chart("Loss", {"#1": GOOD, "#2": SLOW, "#3": diverged, "#4": diverged, "#5": diverged}, [5.0, 4.0, 3.0])
    curves = curves_in(uri)
    assert curves[COLOURS[0]] == [TOP, TOP + PLOT / 2, TOP + PLOT]
    assert curves[COLOURS[2]][1:] == [TOP if arrow == "↑" else TOP + PLOT] * 2
    assert f">#3{arrow}<" in svg_of(uri) and ">#2<" in svg_of(uri)


def test_a_run_that_is_only_worse_keeps_its_place_on_the_scale():
    uri = chart("Held-out loss", {"#1": [(3, 0.001)], "#2": [], "#3": [(3, 2.0)]}, [0.001, 2.7])
    assert curves_in(uri) == {COLOURS[0]: [TOP + PLOT], COLOURS[2]: [TOP]} and "↑" not in svg_of(uri)


def test_a_value_that_is_not_finite_is_left_out():
    assert training_line("perplexity", [{"step": 1, "perplexity": math.inf}, {"step": 2, "perplexity": 3}]) == [(2, 3)]
