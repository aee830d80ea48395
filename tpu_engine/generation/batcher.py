"""Under continuous batching, a request joins the batch at the next token and leaves at its last."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Generic, NamedTuple, Protocol, TypeVar

import jax
import numpy as np
from jax import Array

from tpu_engine.generation.sampler import advance, pick, prefill
from tpu_engine.models.cache import grow_cache, replace_row
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.inputs import Cache
from tpu_engine.models.setup import Setup, Weights

MIN_LENGTH = 128  # Lengths are powers of two from here, so that few programs are compiled.


class ServedModel(Protocol):
    """The batcher needs only these parts of a loaded model."""

    @property
    def setup(self) -> Setup: ...

    @property
    def weights(self) -> Weights: ...

    @property
    def stop_ids(self) -> tuple[int, ...]: ...


Model = TypeVar("Model", bound=ServedModel)


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    ERROR = "error"


@dataclass(eq=False)
class GenerationRequest:
    prompt: list[int]
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    seed: int
    emit: Callable[[int | FinishReason], None]
    """The batcher's thread calls this with each token, and then with the reason for the end."""
    cancelled: bool = False
    generated: int = 0
    last_token: int = 0


class _RowSettings(NamedTuple):
    """These settings say how each row draws its next token. Each array is [rows]."""

    temperature: np.ndarray
    top_k: np.ndarray
    top_p: np.ndarray
    seed: np.ndarray
    generated: np.ndarray

    @classmethod
    def of(cls, rows: list[GenerationRequest | None]) -> "_RowSettings":
        """Collect the rows' settings. An empty row is greedy, which costs the least."""
        return cls(
            temperature=np.array([row.temperature if row else 0 for row in rows], np.float32),
            top_k=np.array([row.top_k if row else 0 for row in rows], np.int32),
            top_p=np.array([row.top_p if row else 1 for row in rows], np.float32),
            seed=np.array([row.seed if row else 0 for row in rows], np.uint32),
            generated=np.array([row.generated if row else 0 for row in rows], np.uint32),
        )


class Batcher(Generic[Model]):
    """A batcher runs requests together in its own thread. The cache grows with the load, and is dropped when idle."""

    def __init__(self, model: Model, max_running: int, max_waiting: int) -> None:
        self.model = model
        self.max_running = max_running
        self.room = threading.Semaphore(max_running + max_waiting)
        self.waiting: deque[GenerationRequest] = deque()
        self.queue_changed = threading.Condition()
        self.rows: list[GenerationRequest | None] = []
        self.cache: Cache | None = None
        self.cache_rows = 0
        self.cache_slots = 0
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, request: GenerationRequest) -> bool:
        """Queue the request, or return False if the queue is full."""
        accepted = self.room.acquire(blocking=False)
        if accepted:
            with self.queue_changed:
                self.waiting.append(request)
                self.queue_changed.notify()
        return accepted

    def cancel(self, request: GenerationRequest) -> None:
        """Cancel a request. If it is waiting it leaves now, and if it is running it leaves at its next token."""
        request.cancelled = True
        with self.queue_changed:
            if request in self.waiting:
                self.waiting.remove(request)
                self.room.release()

    @property
    def running(self) -> int:
        return len([request for request in self.rows if request])

    def _work(self) -> None:
        while True:
            try:
                if not self.running:
                    self.rows = []
                    self.cache = None
                while self.running < self.max_running and (request := self._next_request()):
                    self._admit(request)
                self._step()
            except Exception:  # The likeliest cause is a lack of memory. The cache is lost, and the server is not.
                logging.getLogger(__name__).exception("Generation failed")
                for row in range(len(self.rows)):
                    self._end(row, FinishReason.ERROR)

    def _next_request(self) -> GenerationRequest | None:
        """Take the next request from the queue, if there is one. While nothing is running, wait for one."""
        with self.queue_changed:
            self.queue_changed.wait_for(lambda: self.waiting or self.running)
            return self.waiting.popleft() if self.waiting else None

    def _admit(self, request: GenerationRequest) -> None:
        """Give the request a row, put its prompt in the cache, and emit its first token."""
        row = self._free_row()
        self.rows[row] = request
        slots = _padded_length(len(request.prompt))
        ids = np.zeros((1, slots), np.int32)
        ids[0, : len(request.prompt)] = request.prompt
        lengths = np.array([len(request.prompt)])
        token, own_cache = _first_token(self.model.setup, self.model.weights, ids, lengths, _RowSettings.of([request]))
        if self.cache is None:  # It is the only request, in the only row.
            self.cache = own_cache
            self.cache_rows = 1
            self.cache_slots = slots
        else:
            self._make_room(slots)
            self.cache = _replace_row(self.cache, row, own_cache)
        self._emit(row, token.item())

    def _free_row(self) -> int:
        """Find an empty row. When there is none, the batch grows fourfold, so that few programs are compiled."""
        if None not in self.rows:
            size = min(self.max_running, max(1, 4 * len(self.rows)))
            self.rows += [None] * (size - len(self.rows))
        return self.rows.index(None)

    def _step(self) -> None:
        positions = np.array([len(row.prompt) + row.generated - 1 if row else 0 for row in self.rows])
        tokens = np.array([row.last_token if row else 0 for row in self.rows])
        settings = _RowSettings.of(self.rows)
        self._make_room(_padded_length(int(positions.max()) + 1))
        drawn, self.cache = _next_tokens(self.model.setup, self.model.weights, self.cache, tokens, positions, settings)
        for row, token in enumerate(np.asarray(drawn).tolist()):
            self._emit(row, token)

    def _make_room(self, slots: int) -> None:
        """Grow the cache to have every row, and at least this many slots."""
        if self.cache_rows < len(self.rows) or self.cache_slots < slots:
            slots = max(slots, self.cache_slots)
            self.cache = _grow_cache(self.model.setup, self.cache, len(self.rows), slots)
            self.cache_rows = len(self.rows)
            self.cache_slots = slots

    def _emit(self, row: int, token: int) -> None:
        request = self.rows[row]
        if request is None:
            return
        request.generated += 1
        request.last_token = token
        request.emit(token)
        if token in self.model.stop_ids or request.cancelled:
            self._end(row, FinishReason.STOP)
        elif request.generated == request.max_tokens:
            self._end(row, FinishReason.LENGTH)

    def _end(self, row: int, reason: FinishReason) -> None:
        if request := self.rows[row]:
            self.rows[row] = None
            self.room.release()
            request.emit(reason)


def _padded_length(tokens: int) -> int:
    return max(MIN_LENGTH, 2 ** (tokens - 1).bit_length())


def _draw(model: Decoder, hidden: Array, settings: _RowSettings) -> Array:
    """Draw each row's next token as `generate` would. The draw depends only on its request's seed and count."""

    def key_for(seed: Array, step: Array) -> Array:
        return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), 0), step)

    keys = jax.vmap(key_for)(settings.seed, settings.generated)  # type: ignore[arg-type]
    tokens, _ = pick(model.head(hidden), keys, settings.temperature, settings.top_k, settings.top_p)
    return tokens


@partial(jax.jit, static_argnums=0)
def _first_token(
    setup: Setup, weights: Weights, ids: Array, lengths: Array, settings: _RowSettings
) -> tuple[Array, Cache]:
    model = Decoder(setup, weights)
    hidden, cache = prefill(model, ids, lengths, ids.shape[1])
    return _draw(model, hidden, settings), cache


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def _next_tokens(
    setup: Setup, weights: Weights, cache: Cache, tokens: Array, positions: Array, settings: _RowSettings
) -> tuple[Array, Cache]:
    model = Decoder(setup, weights)
    hidden, cache = advance(model, tokens, positions, cache)
    return _draw(model, hidden, settings), cache


_grow_cache = jax.jit(grow_cache, static_argnums=(0, 2, 3))
_replace_row = jax.jit(replace_row, donate_argnums=0)
