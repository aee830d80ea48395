"""Two models' saved answers are set side by side, to find the rows that got better and worse. Nothing loads JAX."""

import json
from collections import Counter
from typing import Any, TypedDict

from tpu_engine.evaluation.score_names import EVEN, WIN_RATE
from tpu_engine.methods.registry import score_sign
from tpu_engine.recipe import Recipe
from tpu_engine.storage.answers import ScoredAnswer

ROWS_SHOWN = 10


class ChangedRow(TypedDict):
    prompt: Any
    reference: str | None
    answers: list[str]  # This and the next two have the first model's, and then the second's.
    are_cut: list[bool]
    values: list[float]
    score: str


class ChangedRows(TypedDict):
    count: int
    rows: list[ChangedRow]  # These changed the most.


class Changes(TypedDict):
    better: ChangedRows
    worse: ChangedRows


def changes_between(recipe: Recipe, first: list[ScoredAnswer], second: list[ScoredAnswer]) -> Changes:
    """Compare the answers to the prompts that both have, each by the first of its scores that has changed."""
    before = _by_prompt(first)
    rows = [_changed(before[key], answer) for key, answer in _by_prompt(second).items() if key in before]

    def gain(row: ChangedRow) -> float:
        return score_sign(recipe, row["score"]) * (row["values"][1] - row["values"][0])

    ranked = sorted(filter(None, rows), key=lambda row: -abs(gain(row)))
    better = [row for row in ranked if gain(row) > 0]
    worse = [row for row in ranked if gain(row) < 0]
    return Changes(
        better=ChangedRows(count=len(better), rows=better[:ROWS_SHOWN]),
        worse=ChangedRows(count=len(worse), rows=worse[:ROWS_SHOWN]),
    )


def as_opponent(base: list[ScoredAnswer]) -> list[ScoredAnswer]:
    """Return the base's answers with the win rate that they have against themselves."""
    return [answer | {"scores": {**answer["scores"], WIN_RATE: EVEN}} for answer in base]


def _by_prompt(answers: list[ScoredAnswer]) -> dict[tuple[str, int], ScoredAnswer]:
    """Key one answer to each prompt: the greedy one or, where all are sampled, the first. A prompt may repeat."""
    has_greedy = any("sample" not in answer and "task" not in answer for answer in answers)
    seen = Counter[str]()
    found = {}
    for answer in answers:
        if "sample" in answer and (has_greedy or answer["sample"]):
            continue
        asked = json.dumps([answer["task"], answer["document"]] if "task" in answer else answer["prompt"])
        found[asked, seen[asked]] = answer
        seen[asked] += 1
    return found


def _changed(first: ScoredAnswer, second: ScoredAnswer) -> ChangedRow | None:
    for name, after in second["scores"].items():
        before = first["scores"].get(name)
        if before is not None and after is not None and before != after:
            return ChangedRow(
                prompt=second["prompt"],
                reference=second["reference"],
                answers=[first["generated"], second["generated"]],
                are_cut=[each.get("finish_reason") == "length" for each in (first, second)],
                values=[before, after],
                score=name,
            )
    return None
