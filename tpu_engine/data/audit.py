"""The figures of the audit, as plain JSON values."""

import itertools
from collections import Counter
from typing import Any

import numpy as np

from tpu_engine.data.pool import PLACES_KEPT, Pool, Reading

SAMPLES, SAMPLE_CHARS = 3, 600


def describe_side(pool: Pool, readings: list[Reading], used: np.ndarray) -> dict[str, Any]:
    """`readings` are the side's own sources: a slice held out of train has none."""
    index = pool.index
    dropped = sum((reading.dropped for reading in readings), Counter[str]())
    cut = used[index["cut"][used]]
    return {
        "rows_read": len(used) + dropped.total(),
        "rows_used": len(used),
        "dropped": dict(dropped.most_common()),
        "dropped_rows": [p for r in readings for p in sorted(r.places, key=lambda p: (p["file"], p["line"]))],
        "truncated": len(cut),
        "truncated_rows": places(pool, cut),
        "lengths": _lengths(np.concatenate([index["needed"][used], *(reading.overlong for reading in readings)])),
        "samples": [_sample(pool, used[i]) for i in sorted({len(used) * n // SAMPLES for n in range(SAMPLES)})],
    }


def describe_source(reading: Reading, examples: int) -> dict[str, Any]:
    return {
        "source": reading.located.source.source,
        "layouts": dict(reading.layouts.most_common()),
        "unused_columns": reading.unused_columns,
        "examples": examples,
        "notes": [{"file": file, "note": note} for file, notes in reading.notes.items() for note in notes][
            :PLACES_KEPT
        ],
    }


def places(pool: Pool, examples: np.ndarray) -> list[dict[str, Any]]:
    return [pool.place(example) for example in examples[:PLACES_KEPT]]


def suggested_max_length(pool: Pool, context: int | None) -> int:
    """A multiple of 128, which TPUs compute in, that keeps 99 rows of 100 whole, within the model's context."""
    needed = np.concatenate([pool.index["needed"], *(reading.overlong for reading in pool.readings)])
    length = -(-int(np.quantile(needed, 0.99, method="higher")) // 128) * 128
    return min(length, context or length)


def _lengths(needed: np.ndarray) -> dict[str, Any]:
    """Of the rows before truncation, with those that were dropped as too long."""
    counts = np.bincount(np.ceil(np.log2(needed)).astype(int))
    first = int(np.flatnonzero(counts)[0])
    shares = {"min": 0, "median": 0.5, "p95": 0.95, "p99": 0.99, "max": 1}
    return {
        **{name: int(np.quantile(needed, share, method="higher")) for name, share in shares.items()},
        "histogram": [{"up_to": 2**power, "rows": int(counts[power])} for power in range(first, len(counts))],
    }


def _sample(pool: Pool, example: int) -> dict[str, Any]:
    """The stored tokens decoded, so that it shows what is trained on and not what was meant to be."""
    start, length = pool.index[["start", "length"]][example].tolist()
    tokens = np.frombuffer(pool.read(start, length * pool.form.token.itemsize), pool.form.token)
    parts = []
    for (supervised, branch), run in itertools.groupby(
        tokens[["ids", "supervised", "branches"]].tolist(), lambda t: t[1:]
    ):
        text = pool.encoder.tokenizer.decode([token[0] for token in run], clean_up_tokenization_spaces=False)
        if len(text) > SAMPLE_CHARS:
            text = f"{text[: SAMPLE_CHARS // 2]} […] {text[-SAMPLE_CHARS // 2 :]}"
        parts.append({"text": text, "supervised": supervised, "branch": branch})
    return {**pool.place(example), "parts": parts[:20]}
