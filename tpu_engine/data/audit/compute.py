"""Work out the audit's figures from the pool of examples."""

import itertools
import math
from collections import Counter

import numpy as np

from tpu_engine.data.audit.records import (
    DecodedSample,
    DroppedRow,
    Lengths,
    RowFigures,
    SamplePart,
    SideAudit,
    SourceAudit,
    shortened,
)
from tpu_engine.data.encoding.image_tokens import shown_text
from tpu_engine.data.packed.pool import ExamplePool
from tpu_engine.data.sources.tally import PLACES_KEPT, SourceTally

SAMPLES = 3
SAMPLE_PARTS = 20


def describe_rows(pool: ExamplePool, tallies: list[SourceTally], used: np.ndarray, examples: np.ndarray) -> RowFigures:
    """Return the figures of the `used` rows, which make these `examples`. A held-out slice has no `tallies`."""
    dropped = Counter[str]()
    dropped_rows: list[DroppedRow] = []
    for tally in tallies:
        dropped += tally.dropped
        dropped_rows += sorted(tally.dropped_rows, key=lambda row: (row["file"], row["line"]))
    truncated = used[pool.index["cut"][used] > 0]
    spread_evenly = sorted({len(examples) * n // SAMPLES for n in range(SAMPLES)})
    figures: RowFigures = {
        "rows_read": len(used) + dropped.total(),
        "rows_used": len(used),
        "dropped": dict(dropped.most_common()),
        "dropped_rows": dropped_rows,
        "truncated": len(truncated),
        "truncated_rows": pool.first_places(truncated),
        "tokens_cut": int(pool.index["cut"][truncated].sum()),
        "lengths": _lengths(_with_overlong(pool.index["needed"][used], tallies)),
        "samples": [_sample(pool, examples[i]) for i in spread_evenly],
    }
    if turn_examples := int(pool.index["turn_examples"][used].sum()):
        figures["turn_examples"] = turn_examples
        figures["turn_tokens"] = int(pool.index["turn_tokens"][used].sum())
    if not pool.example_type.answers:
        unreferenced = used[pool.index["lacks_reference"][used]]
        figures["unreferenced"] = len(unreferenced)
        figures["unreferenced_rows"] = pool.first_places(unreferenced)
    return figures


def count_as_trained_on(pool: ExamplePool, figures: RowFigures, rows: np.ndarray) -> None:
    """Enter the evaluation rows that are not scored among the dropped ones."""
    if not len(rows):
        return
    figures["rows_read"] += len(rows)
    figures["dropped"]["trained_on"] = len(rows)
    for place in pool.first_places(rows):
        figures["dropped_rows"].append({**place, "reason": "trained_on", "detail": "it is also a training row"})


def trained_on_note(evaluation: SideAudit) -> str | None:
    """Say what became of the evaluation rows that were trained on, or return None if there are none."""
    if evaluation["is_training_data"]:
        return (
            "every evaluation row is a training row of this run or of an earlier one, so the scores are of training "
            "data; to learn how the model does on new rows, give data.eval some"
        )
    if count := evaluation["dropped"].get("trained_on"):
        return (
            f"{count:,} of the {count + evaluation['rows_used']:,} evaluation rows are training rows of this run or of "
            "an earlier one, and are left out of the scores"
        )
    return None


def truncation_note(pool: ExamplePool, side: str, used: np.ndarray) -> str | None:
    """Say what share of the `used` rows' tokens is cut, and what would keep it. Return None if none is cut."""
    truncated = pool.index[used[pool.index["cut"][used] > 0]]
    if not len(truncated):
        return None
    cut = int(truncated["cut"].sum())
    total = cut + int(pool.index["length"][used].sum())
    longest = int(truncated["needed"].max())
    if truncated["is_text"].any():
        remedy = "`truncation: split` keeps all of a plain text, in further examples"
    elif longest <= pool.data.max_length:
        remedy = "raise data.max_prompt_length or data.max_completion_length to keep them"
    else:
        remedy = f"data.max_length would need to be {longest:,} for the longest"
    if pool.data.truncation == "split":
        remedy = f"only plain text is split, and {remedy}"
    share = f"{cut / total:.1%}" if cut >= total / 1000 else "under 0.1%"
    return (
        f"truncation cuts {cut:,} of the {total:,} tokens in {side} ({share}), from {len(truncated):,} row(s); {remedy}"
    )


def describe_source(tally: SourceTally, examples: int) -> SourceAudit:
    return {
        "source": tally.source.settings.source,
        "layouts": dict(tally.layouts.most_common()),
        "unused_columns": tally.unused_columns,
        "examples": examples,
        "notes": tally.notes[:PLACES_KEPT],
    }


def suggested_max_length(pool: ExamplePool, context: int | None) -> int:
    """Return the length that keeps 99 rows of 100 whole, within the model's context.

    It is a multiple of 128, which TPUs compute in.
    """
    needed = _with_overlong(pool.rows["needed"], pool.tallies)
    length = math.ceil(_quantile(needed, 0.99) / 128) * 128
    return min(length, context or length)


def _with_overlong(needed: np.ndarray, tallies: list[SourceTally]) -> np.ndarray:
    """Return the rows' lengths before truncation, with those of the rows that were dropped as too long."""
    return np.concatenate([needed, *(tally.overlong for tally in tallies)])


def _quantile(values: np.ndarray, share: float) -> int:
    return int(np.quantile(values, share, method="higher"))


def _lengths(needed: np.ndarray) -> Lengths:
    counts = np.bincount(np.ceil(np.log2(needed)).astype(int))
    first = int(np.flatnonzero(counts)[0])
    return {
        "min": _quantile(needed, 0),
        "median": _quantile(needed, 0.5),
        "p95": _quantile(needed, 0.95),
        "p99": _quantile(needed, 0.99),
        "max": _quantile(needed, 1),
        "histogram": [{"up_to": 2**power, "rows": int(counts[power])} for power in range(first, len(counts))],
    }


def _sample(pool: ExamplePool, example: int) -> DecodedSample:
    """Decode an example's stored tokens, which shows what is trained on, and not what was meant to be."""
    tokens = pool.tokens(example)
    parts: list[SamplePart] = []
    start = 0
    for (supervised, branch), run in itertools.groupby(tokens[["supervised", "branches"]].tolist()):
        end = start + len(list(run))
        text = shown_text(pool.encoder.tokenizer, tokens["ids"][start:end].tolist(), pool.encoder.images)
        parts.append({"text": shortened(text), "supervised": supervised, "branch": branch})
        start = end
    sample: DecodedSample = {**pool.place(example), "parts": parts[:SAMPLE_PARTS]}
    if pool.example_type.is_judged:
        sample["desirable"] = bool(tokens["desirable"][0])
    return sample
