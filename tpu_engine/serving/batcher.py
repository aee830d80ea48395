"""Continuous batching on the sampler's own steps: a request joins at the next token, and leaves at its last."""

import logging
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tpu_engine.inference import LoadedModel
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.modules import Setup, Weights
from tpu_engine.sampler import advance, pick, prefill
from tpu_engine.sharding import constrain

SHORTEST = 128  # Lengths are powers of two from here, so that few programs are compiled.


@dataclass
class Request:
    prompt: list[int]
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    seed: int
    emit: Callable[[int | str], None]
    """Called from the batcher's thread with each token, then with `stop`, `length` or `error`."""
    cancelled: bool = False
    made: int = 0
    last: int = 0

    def settings(self) -> tuple[float, int, float, int, int]:
        return self.temperature, self.top_k, self.top_p, self.seed, self.made


class Batcher:
    """The cache grows with the load, in rows and in length, and is dropped when nothing runs."""

    def __init__(self, model: LoadedModel, slots: int, waiting: int) -> None:
        self.model, self.slots, self.room = model, slots, threading.Semaphore(slots + waiting)
        self.waiting: queue.Queue[Request] = queue.Queue()
        self.rows: list[Request | None] = []
        self.cache: Any = None
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, request: Request) -> bool:
        """False if the queue is full."""
        if accepted := self.room.acquire(blocking=False):
            self.waiting.put(request)
        return accepted

    @property
    def running(self) -> int:
        return sum(request is not None for request in self.rows)

    def _work(self) -> None:
        while True:
            try:
                if not self.running:
                    self.rows, self.cache = [], None
                while self.running < self.slots and (not self.running or not self.waiting.empty()):
                    self._admit(self.waiting.get())
                self._step()
            except Exception:  # Out of memory, most likely. The cache is lost, and the server is not.
                logging.getLogger(__name__).exception("Generation failed")
                for row in range(len(self.rows)):
                    self._end(row, "error")

    def _admit(self, request: Request) -> None:
        if request.cancelled:
            return self.room.release()
        if None not in self.rows:
            self.rows += [None] * (min(self.slots, max(1, 4 * len(self.rows))) - len(self.rows))
        self.rows[row := self.rows.index(None)] = request
        ids = np.zeros((1, _length(len(request.prompt))), np.int32)
        ids[0, : len(request.prompt)] = request.prompt
        lengths, settings = np.array([len(request.prompt)]), _columns([request.settings()])
        token, own = _first(self.model.setup, self.model.weights, ids, lengths, settings)
        self.cache = own if self.cache is None else self.cache
        self._fit(ids.shape[1])
        self.cache = self.cache if len(self.rows) == 1 and self.cache is own else _insert(self.cache, own, row)
        self._give(row, token.item())

    def _step(self) -> None:
        positions = np.array([len(r.prompt) + r.made - 1 if r else 0 for r in self.rows])
        tokens = np.array([r.last if r else 0 for r in self.rows])
        settings = _columns([r.settings() if r else (0.0, 0, 1.0, 0, 0) for r in self.rows])
        self._fit(_length(int(positions.max()) + 1))
        found, self.cache = _next(self.model.setup, self.model.weights, self.cache, tokens, positions, settings)
        for row, token in enumerate(np.asarray(found).tolist()):
            self._give(row, token)

    def _fit(self, length: int) -> None:
        _, rows, _, slots, _ = jax.tree.leaves(self.cache)[0].shape
        if rows < len(self.rows) or slots < length:
            self.cache = _grow(self.model.setup, self.cache, len(self.rows) - rows, max(0, length - slots))

    def _give(self, row: int, token: int) -> None:
        if request := self.rows[row]:
            request.made, request.last = request.made + 1, token
            request.emit(token)
            if token in self.model.stop_ids or request.cancelled:
                self._end(row, "stop")
            elif request.made == request.max_tokens:
                self._end(row, "length")

    def _end(self, row: int, reason: str) -> None:
        if request := self.rows[row]:
            self.rows[row] = None
            self.room.release()
            request.emit(reason)


def _length(tokens: int) -> int:
    return max(SHORTEST, 1 << (tokens - 1).bit_length())


def _columns(settings: list[Any]) -> list[np.ndarray]:
    kinds = (np.float32, np.int32, np.float32, np.uint32, np.uint32)
    return [np.array(column, kind) for column, kind in zip(zip(*settings, strict=True), kinds, strict=True)]


def _choose(model: Decoder, hidden: Array, settings: list[Array]) -> Array:
    """A draw depends on its request's seed and count alone, and is the one that `generate` makes."""
    temperature, top_k, top_p, seeds, made = settings
    keys = jax.vmap(lambda seed, i: jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), 0), i))(seeds, made)
    return pick(model.head(hidden), keys, temperature, top_k, top_p)[0]


@partial(jax.jit, static_argnums=0)
def _first(setup: Setup, weights: Weights, ids: Array, lengths: Array, settings: list[Array]) -> Any:
    hidden, cache = prefill(model := Decoder(setup, weights), ids, lengths, ids.shape[1])
    return _choose(model, hidden, settings), cache


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def _next(setup: Setup, weights: Weights, cache: Any, tokens: Array, positions: Array, settings: list[Array]) -> Any:
    hidden, cache = advance(model := Decoder(setup, weights), tokens, positions, cache)
    return _choose(model, hidden, settings), cache


@partial(jax.jit, static_argnums=(0, 2, 3))
def _grow(setup: Setup, cache: Any, rows: int, slots: int) -> Any:
    more = [(0, 0), (0, rows), (0, 0), (0, slots), (0, 0)]
    return jax.tree.map(lambda x: constrain(jnp.pad(x, more), setup.mesh, None, "batch", "heads"), cache)


@partial(jax.jit, donate_argnums=0)
def _insert(cache: Any, own: Any, row: Array) -> Any:
    return jax.tree.map(lambda x, new: jax.lax.dynamic_update_slice(x, new, (0, row, 0, 0, 0)), cache, own)
