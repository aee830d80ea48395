"""A result says what its hosts have cost, in chip-hours and, with `compute.price`, in dollars."""

from collections.abc import Sequence
from typing import TypedDict


class Cost(TypedDict, total=False):
    chip_hours: float  # A run on CPUs has none.
    dollars: float  # It is there if every hour has a price.


def total_cost(costs: Sequence[Cost]) -> Cost:
    """Add up the costs of several runs."""
    total = Cost(chip_hours=sum(cost.get("chip_hours", 0.0) for cost in costs))
    if all("dollars" in cost for cost in costs):
        total["dollars"] = sum(cost["dollars"] for cost in costs)
    return total


def cost_in_words(cost: Cost) -> str:
    """Word a cost, as in "12.5 chip-hours, $15.00". That is empty if no chip was leased."""
    hours = cost.get("chip_hours")
    if not hours:
        return ""
    words = f"{hours:,.0f} chip-hours" if hours >= 100 else f"{hours:.3g} chip-hours"
    return f"{words}, ${cost['dollars']:,.2f}" if "dollars" in cost else words
