"""Scores are computed from each example's counts, and get bootstrap intervals."""

from typing import Any, TypedDict

import numpy as np

RESAMPLES = 1000
Counts = dict[str, list[list[float]]]
"""Each score has a row of numbers for each example. The score is a function of the rows' sum."""


class Difference(TypedDict):
    difference: float
    interval: list[float] | None


def _corpus_metric(name: str) -> Any:
    from sacrebleu import BLEU, CHRF

    return {"bleu": BLEU, "chrf": CHRF}[name]()


def ngram_counts(name: str, answers: list[str], references: list[str]) -> list[list[float]]:
    """Count each answer's n-grams for BLEU or chrF, whose score is a function of the counts' sum.

    sacrebleu has no public way to get these counts or to score their sum, and the bootstrap needs both. This module
    is the only one that uses its private methods, and pyproject.toml bounds its version.
    """
    return _corpus_metric(name)._extract_corpus_statistics(answers, [references])


def _scores(name: str, sums: np.ndarray) -> np.ndarray:
    """Return the score of each row of `sums`.

    Two numbers are a total and its weight; more are sacrebleu's n-gram counts.
    """
    name = name.rpartition("/")[2]
    if sums.shape[1] > 2:
        metric = _corpus_metric(name)
        return np.array([metric._compute_score_from_stats(row).score for row in sums.astype(int).tolist()])
    # A resample may have none of the few examples that a reward applies to.
    means = np.divide(sums[:, 0], sums[:, 1], out=np.full(len(sums), np.nan), where=sums[:, 1] != 0)
    return np.exp(np.minimum(means, 700)) if name == "perplexity" else means


def with_sets(counts: Counts, set_names: list[str]) -> Counts:
    """Add NAME/SCORE for each named set, given each example's name."""
    found = dict(counts)
    for set_name in dict.fromkeys(filter(None, set_names)):
        for name, rows in counts.items():
            found[f"{set_name}/{name}"] = [row for row, own in zip(rows, set_names, strict=True) if own == set_name]
    return found


def point_scores(counts: Counts) -> dict[str, float]:
    return {name: float(_scores(name, np.sum(rows, 0, keepdims=True))[0]) for name, rows in counts.items()}


def _resampled(name: str, rows: list[list[float]]) -> np.ndarray:
    """Return the score of each resample.

    The draws depend on the number of examples alone, so two models' are paired.
    """
    table = np.array(rows)
    random = np.random.RandomState(0)
    times = (np.bincount(random.randint(len(rows), size=len(rows)), minlength=len(rows)) for _ in range(RESAMPLES))
    return _scores(name, np.array([count @ table for count in times]))


def _middle(values: np.ndarray) -> list[float]:
    return np.nanquantile(values, [0.025, 0.975]).tolist()


def intervals(counts: Counts) -> dict[str, list[float]]:
    """Return each score's 95% interval, by the percentile bootstrap over examples."""
    return {name: _middle(_resampled(name, rows)) for name, rows in counts.items() if len(rows) > 1}


def compare(first: Counts, second: Counts) -> dict[str, Difference]:
    """Subtract the scores of `second` from those of `first`, on the same examples, and give the paired interval."""
    ours = point_scores(first)
    theirs = point_scores(second)
    found: dict[str, Difference] = {}
    for name in (name for name in first if name in second):
        found[name] = {"difference": ours[name] - theirs[name], "interval": None}
        if len(first[name]) == len(second[name]) > 1:
            found[name]["interval"] = _middle(_resampled(name, first[name]) - _resampled(name, second[name]))
    return found
