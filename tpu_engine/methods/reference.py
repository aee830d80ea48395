"""These batch sources add a reference model's log-probabilities of two answers for each example."""

import io
import time
import zipfile
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tpu_engine.data.rows import Rows
from tpu_engine.hardware.sharding import any_process, constrain
from tpu_engine.methods.batches import Batch, as_column, in_parts, prefetched
from tpu_engine.methods.objective import BatchSource, Objective
from tpu_engine.methods.other_models import load_other
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.setup import Setup, Weights
from tpu_engine.models.spec.frozen_formats import layer_matrices
from tpu_engine.protocol.job import RunJob
from tpu_engine.protocol.progress import Progress
from tpu_engine.storage import runs, store
from tpu_engine.storage.runs import MetricsRow
from tpu_engine.weights.sharded_model import ShardedModel

ROWS_A_FILE = 4096  # A preemption loses the scores of at most so many rows.


LogProbs = Callable[[Decoder, Batch], tuple[Array, Array]]
"""Such a function scores each example of one pass. The results become the objective's `extra_columns`."""


class SyncedReference(BatchSource):
    """The reference is an earlier copy of the trained weights, and scores each batch as it comes."""

    def __init__(self, objective: Objective, model: ShardedModel, rows: Rows, log_probs: LogProbs) -> None:
        super().__init__(objective, model, rows)
        self.log_probs = log_probs

    def complete(self, loaded: Batch, weights: Weights, reference: Weights, step: int) -> tuple[Batch, MetricsRow]:
        scores = score_examples(self.log_probs, self.model.setup, weights | reference, loaded)
        columns = [as_column(each, loaded) for each in scores]
        return loaded | dict(zip(self.objective.extra_columns, columns, strict=True)), {}


class FixedReference(BatchSource):
    """The reference scores every example once, and then takes no memory. The store keeps its scores."""

    def __init__(
        self,
        objective: Objective,
        job: RunJob,
        model: ShardedModel,
        rows: Rows,
        log_probs: LogProbs,
        source: str | None,
    ) -> None:
        """`source` names one of the job's other models. With None it is the start model."""
        super().__init__(objective, model, rows)
        self.log_probs = log_probs
        self.is_start_model = source is None
        began = time.monotonic()
        converted = job.others[source] if source else job.converted
        self.scores = self._kept_scores(converted)  # [2, rows, most examples in a row]
        self.reference_seconds = time.monotonic() - began

    def take(self, indices: np.ndarray, width: int) -> dict[str, np.ndarray]:
        scores = np.zeros((2, len(indices), width), np.float32)
        known = self.scores[:, indices, :width]
        scores[..., : known.shape[-1]] = np.where(indices[:, None] >= 0, known, 0)
        return super().take(indices, width) | dict(zip(self.objective.extra_columns, scores, strict=True))

    def _kept_scores(self, converted: str) -> np.ndarray:
        arithmetic = [self.model.setup.dtype]
        if self.is_start_model and self.model.is_quantized:
            arithmetic += [
                self.model.frozen_format,
                *sorted(layer_matrices(self.model.setup.arch).keys() - self.model.frozen()),
            ]
        key = store.digest([runs.FORMAT, converted.rpartition("/")[2], self.rows.digest, *arithmetic])
        reference = None
        progress = None
        parts = []
        for indices in in_parts(np.arange(len(self.rows)), ROWS_A_FILE):
            path = store.join(self.model.recipe.store, "references", key, f"{indices[0]}.npz")
            scores = _read_scores(path)
            if any_process(scores is None) or scores is None:
                reference = reference or self._load(converted)
                progress = progress or Progress("scoring with the reference", len(self.rows) - int(indices[0]))
                scores = self._score(*reference, indices, progress)
                _write_scores(path, scores)
            parts.append(scores)
        return _joined(parts)

    def _load(self, converted: str) -> tuple[ShardedModel, Weights]:
        if self.is_start_model and self.model.frozen_format != "plain":
            return self.model.start_model(converted)
        return load_other(self.model, converted)

    def _score(self, reference: ShardedModel, weights: Weights, indices: np.ndarray, progress: Progress) -> np.ndarray:
        plain = BatchSource(self.objective, reference, self.rows)
        parts = []
        for batch in prefetched(plain.load, in_parts(indices, plain.shape.rows)):
            sharded = score_examples(self.log_probs, reference.setup, weights, batch)
            scores, examples = _on_every_host(reference.setup, sharded, batch["segments"])
            parts.append(np.array(scores)[:, 0, :, : int(examples)])
            progress.advance(plain.shape.rows)
        return _joined(parts)[:, : len(indices)]


@partial(jax.jit, static_argnums=(0, 1))
def score_examples(log_probs: LogProbs, setup: Setup, weights: Weights, batch: Batch) -> list[Array]:
    scores = jax.lax.map(lambda part: log_probs(Decoder(setup, weights), part), batch)
    return [constrain(x, setup.mesh, None, "batch", "length") for x in scores]


@partial(jax.jit, static_argnums=0)
def _on_every_host(setup: Setup, scores: list[Array], segments: Array) -> tuple[Array, Array]:
    """Return the scores, and the most examples in a row."""
    return constrain(jnp.stack(scores), setup.mesh), segments.max()


def _read_scores(path: str) -> np.ndarray | None:
    """Read stored scores. Return None if the file is missing or damaged, which its archive's checksum tells."""
    try:
        return np.load(io.BytesIO(store.read_bytes(path)))["scores"]
    except (FileNotFoundError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
        return None


def _write_scores(path: str, scores: np.ndarray) -> None:
    if jax.process_index() == 0:
        content = io.BytesIO()
        np.savez(content, scores=scores)
        store.write_bytes(path, content.getvalue())


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    examples = max(part.shape[-1] for part in parts)
    return np.concatenate([np.pad(part, [(0, 0), (0, 0), (0, examples - part.shape[-1])]) for part in parts], axis=1)
