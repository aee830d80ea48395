"""A judge compares the tuned model's answers with another's, in both orders. Nothing here loads JAX.

Each order gives 1 for a win, a half for a tie and 0 for a loss, and a prompt scores their mean. So a judge that only
prefers a position gives a tie. If either verdict is unreadable the prompt is left out, since the other alone would
bring that preference back.
"""

import itertools
from typing import Any, NamedTuple, TypedDict

from tpu_engine.data.images.decode import jpeg_url
from tpu_engine.data.images.stored import StoredImages
from tpu_engine.evaluation import intervals
from tpu_engine.evaluation.intervals import Counts
from tpu_engine.evaluation.score_names import EVEN, WIN_RATE, WIN_RATES
from tpu_engine.generation.endpoint import Call, Response
from tpu_engine.generation.graders.judge import JudgeClient, verdict_of
from tpu_engine.protocol.progress import Progress
from tpu_engine.protocol.stages.evaluate import ModelScores
from tpu_engine.storage.answers import ScoredAnswer

POINTS_OF_FIRST = {"A": 1.0, "TIE": EVEN, "B": 0.0}


class Comparison(NamedTuple):
    """This is the outcome of one prompt. The same answer from both models is a tie, and needs no call."""

    score: float | None
    responses: list[Response]  # The tuned model's answer was A for the first, and B for the second.


class VerdictCounts(TypedDict):
    wins: int
    ties: int
    losses: int
    left_out: int  # So many prompts had an unreadable verdict.
    unreadable: int  # So many verdicts were unreadable.


def is_compared(answer: ScoredAnswer) -> bool:
    """Tell whether this is a greedy answer to a held-out prompt."""
    return "sample" not in answer and "task" not in answer


def compare_answers(
    client: JudgeClient, tuned: list[ScoredAnswer], other: list[ScoredAnswer], images: StoredImages | None = None
) -> list[Comparison]:
    """Compare each pair of answers. The judge is shown the prompt's images, which the held-out rows have."""
    calls = [_calls(client, ours, theirs, images) for ours, theirs in zip(tuned, other, strict=True)]
    responses = client.in_order(itertools.chain.from_iterable(calls))
    progress = Progress("judging answers", len(calls))
    comparisons = []
    for own_calls in calls:
        own = list(itertools.islice(responses, len(own_calls)))
        comparisons.append(Comparison(_score(own), own))
        progress.advance()
    return comparisons


def _calls(client: JudgeClient, ours: ScoredAnswer, theirs: ScoredAnswer, images: StoredImages | None) -> list[Call]:
    texts = [ours["generated"].strip(), theirs["generated"].strip()]
    if texts[0] == texts[1]:
        return []
    urls = [jpeg_url(images.named(name).picture) for name in ours.get("images", [])] if images else []
    return [
        client.comparison(ours["prompt"], ours["reference"], first, second, urls)
        for first, second in (texts, texts[::-1])
    ]


def _score(responses: list[Response]) -> float | None:
    if not responses:
        return EVEN
    as_first, as_second = map(verdict_of, responses)
    if as_first is None or as_second is None:
        return None
    return (POINTS_OF_FIRST[as_first] + 1 - POINTS_OF_FIRST[as_second]) / 2


def count_verdicts(comparisons: list[Comparison]) -> VerdictCounts:
    scores = [each.score for each in comparisons if each.score is not None]
    return VerdictCounts(
        wins=sum(score > EVEN for score in scores),
        ties=scores.count(EVEN),
        losses=sum(score < EVEN for score in scores),
        left_out=len(comparisons) - len(scores),
        unreadable=sum(verdict_of(response) is None for each in comparisons for response in each.responses),
    )


def win_counts(comparisons: list[Comparison], set_names: list[str]) -> Counts:
    """Return the counts of the win rate, as a whole and in each set.

    There are none where most of the prompts that the judge saw are left out: the rest would be no fair sample.
    """
    rows = [[0.0, 0.0] if each.score is None else [each.score, 1.0] for each in comparisons]
    counts = intervals.with_sets({WIN_RATE: rows}, set_names)
    were_asked = intervals.with_sets({WIN_RATE: [[bool(each.responses)] for each in comparisons]}, set_names)
    left_out = {name: sum(not weight for _, weight in each) for name, each in counts.items()}
    return {name: each for name, each in counts.items() if 2 * left_out[name] <= sum(x for (x,) in were_asked[name])}


def with_win_rates(tuned: ModelScores, counts: dict[str, Counts]) -> ModelScores:
    """Return the tuned model's scores with its win rates against these models, in the place of any earlier ones."""
    scores = without_win_rates(tuned)
    scores["intervals"] = without_win_rates(tuned["intervals"])
    scores["versus"] = {model: without_win_rates(found) for model, found in tuned["versus"].items()}
    for model, own in counts.items():
        named = {name.removesuffix(WIN_RATE) + WIN_RATES[model]: rows for name, rows in own.items()}
        scores |= intervals.point_scores(named)
        scores["intervals"] |= intervals.intervals(named)
        even = {name: [[EVEN * weight, weight] for _, weight in rows] for name, rows in own.items()}
        scores["versus"][model] |= intervals.compare(own, even)
    return scores


def without_win_rates(by_name: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in by_name.items() if name.rpartition("/")[2] not in WIN_RATES.values()}
