"""A fixed reference's log-probabilities of every pair, scored once and kept in the store by content."""

import io
from functools import partial

import jax
import numpy as np
from jax import Array

from tpu_engine.hardware.sharding import any_process, constrain
from tpu_engine.methods.batches import Batch, prefetched
from tpu_engine.methods.objective import Feed
from tpu_engine.methods.pairs import answer_log_probs
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.setup import Setup, Weights
from tpu_engine.protocol.events import LogEvent, emit
from tpu_engine.protocol.job import Job
from tpu_engine.storage import runs, store
from tpu_engine.weights.sharded_model import ShardedModel

COLUMNS = ("reference_chosen", "reference_rejected")
ROWS_A_FILE = 4096  # What a preemption can cost.


@partial(jax.jit, static_argnums=0)
def score_pairs(setup: Setup, weights: Weights, batch: Batch) -> tuple[Array, ...]:
    pair = jax.lax.map(lambda part: answer_log_probs(Decoder(setup, weights), part, None)[0], batch)
    return tuple(constrain(x, setup.mesh, None, "batch", "length") for x in pair)


def fixed_scores(job: Job, feed: Feed) -> np.ndarray:
    """[2, rows, most pairs in a row]: of the chosen answers, and of the rejected."""
    source, rows = job.recipe.dpo.reference, feed.rows
    converted = job.others[source] if source else job.converted
    key = store.digest([runs.FORMAT, converted.rsplit("/", 1)[-1], rows.digest, feed.model.setup.dtype])
    reference, parts = None, []
    for start in range(0, len(rows), ROWS_A_FILE):
        path = store.join(job.recipe.store, "references", key, f"{start}.npy")
        kept = _read_scores(path)
        if not any_process(kept is None) and kept is not None:
            parts.append(kept)
            continue
        reference = reference or feed.model.other(converted)
        emit(LogEvent(message=f"Scoring rows {start + 1:,} onward of {len(rows):,} with the reference."))
        parts.append(_score(*reference, feed, np.arange(start, min(start + ROWS_A_FILE, len(rows)))))
        if jax.process_index() == 0:
            np.save(content := io.BytesIO(), parts[-1])
            store.write_bytes(path, content.getvalue())
    return _joined(parts)


def _read_scores(path: str) -> np.ndarray | None:
    """None if the file is missing or cut short."""
    try:
        return np.load(io.BytesIO(store.read_bytes(path)))
    except (FileNotFoundError, ValueError, EOFError):
        return None


def _score(reference: ShardedModel, weights: Weights, feed: Feed, indices: np.ndarray) -> np.ndarray:
    plain, parts = Feed(feed.objective, reference, feed.rows), []
    for batch in prefetched(plain.load, np.split(indices, range(plain.shape[0], len(indices), plain.shape[0]))):
        scores, pairs = _everywhere(reference.setup, score_pairs(reference.setup, weights, batch), batch["segments"])
        parts.append(np.array(scores)[:, 0, :, : int(pairs)])
    return _joined(parts)[:, : len(indices)]


@partial(jax.jit, static_argnums=0)
def _everywhere(setup: Setup, scores: tuple[Array, ...], segments: Array) -> tuple[Array, Array]:
    return constrain(jax.numpy.stack(scores), setup.mesh), segments.max()


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    pairs = max(part.shape[-1] for part in parts)
    return np.concatenate([np.pad(part, [(0, 0), (0, 0), (0, pairs - part.shape[-1])]) for part in parts], axis=1)
