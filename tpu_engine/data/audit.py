"""Working out the audit's figures from the pool of examples."""

import itertools
import math
from collections import Counter

import numpy as np

from tpu_engine.data.audit_records import DecodedSample, DroppedRow, Lengths, RowFigures, SamplePart, SourceAudit
from tpu_engine.data.pool import PLACES_KEPT, ExamplePool, SourceTally

SAMPLES = 3
SAMPLE_PARTS = 20
SAMPLE_CHARS = 600


def describe_rows(pool: ExamplePool, tallies: list[SourceTally], used: np.ndarray) -> RowFigures:
    """The figures of the `used` examples. `tallies` are the side's own sources: a held-out slice has none."""
    dropped = Counter[str]()
    dropped_rows: list[DroppedRow] = []
    for tally in tallies:
        dropped += tally.dropped
        dropped_rows += sorted(tally.dropped_rows, key=lambda row: (row["file"], row["line"]))
    truncated = used[pool.index["cut"][used]]
    spread_evenly = sorted({len(used) * n // SAMPLES for n in range(SAMPLES)})
    return {
        "rows_read": len(used) + dropped.total(),
        "rows_used": len(used),
        "dropped": dict(dropped.most_common()),
        "dropped_rows": dropped_rows,
        "truncated": len(truncated),
        "truncated_rows": pool.first_places(truncated),
        "lengths": _lengths(_with_overlong(pool.index["needed"][used], tallies)),
        "samples": [_sample(pool, used[i]) for i in spread_evenly],
    }


def describe_source(tally: SourceTally, examples: int) -> SourceAudit:
    return {
        "source": tally.source.settings.source,
        "layouts": dict(tally.layouts.most_common()),
        "unused_columns": tally.unused_columns,
        "examples": examples,
        "notes": tally.notes[:PLACES_KEPT],
    }


def suggested_max_length(pool: ExamplePool, context: int | None) -> int:
    """A multiple of 128, which TPUs compute in, that keeps 99 rows of 100 whole, within the model's context."""
    needed = _with_overlong(pool.index["needed"], pool.tallies)
    length = math.ceil(_quantile(needed, 0.99) / 128) * 128
    return min(length, context or length)


def _with_overlong(needed: np.ndarray, tallies: list[SourceTally]) -> np.ndarray:
    """The lengths before truncation, with those of the rows that were dropped as too long."""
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
    """An example's stored tokens, decoded. So it shows what is trained on, and not what was meant to be."""
    tokens = np.frombuffer(pool.token_bytes(np.array([example])), pool.form.token)
    parts: list[SamplePart] = []
    start = 0
    for (supervised, branch), run in itertools.groupby(tokens[["supervised", "branches"]].tolist()):
        end = start + len(list(run))
        text = pool.encoder.tokenizer.decode(tokens["ids"][start:end].tolist(), clean_up_tokenization_spaces=False)
        if len(text) > SAMPLE_CHARS:
            text = f"{text[: SAMPLE_CHARS // 2]} […] {text[-SAMPLE_CHARS // 2 :]}"
        parts.append({"text": text, "supervised": supervised, "branch": branch})
        start = end
    return {**pool.place(example), "parts": parts[:SAMPLE_PARTS]}
