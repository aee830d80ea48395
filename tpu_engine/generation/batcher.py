"""The server's requests reach the engine through a batcher, which runs it in a thread of its own."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tpu_engine.generation.decoding import MOST_STEPS
from tpu_engine.generation.engine import Engine, cache_limit
from tpu_engine.generation.sequences import FinishReason, TokenScores, TokenSequence
from tpu_engine.generation.weights import DecodingModel

VISIT_SECONDS = 0.05  # A visit takes about this long, so that text flows and a new request soon joins.


class NewToken(NamedTuple):
    id: int
    scores: TokenScores | None


@dataclass(eq=False)
class GenerationRequest:
    sequence: TokenSequence
    emit: Callable[[NewToken | FinishReason], None]
    """The batcher's thread calls this with each token, and then with the reason for the end."""
    cancelled: bool = False
    emitted: int = 0


class Batcher:
    """A batcher runs requests together. The cache grows with the load, and is dropped when the last one ends."""

    def __init__(self, model: DecodingModel, context: int, max_running: int, max_waiting: int) -> None:
        self.engine = Engine(model, cache_limit(model.setup, max_running, context))
        self.max_running = max_running
        self.capacity = max_running + max_waiting
        self.waiting: deque[GenerationRequest] = deque()
        self.running: list[GenerationRequest] = []
        self.queue_changed = threading.Condition()
        self.steps_per_visit = 1
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, requests: list[GenerationRequest]) -> bool:
        """Queue all of the requests or, if the queue has no room for all, return False."""
        with self.queue_changed:
            if len(self.running) + len(self.waiting) + len(requests) > self.capacity:
                return False
            self.waiting += requests
            self.queue_changed.notify()
        return True

    def cancel(self, request: GenerationRequest) -> None:
        """Cancel a request. If it is waiting it leaves now, and if it is running it leaves after this visit."""
        request.cancelled = True
        with self.queue_changed:
            if request in self.waiting:
                self.waiting.remove(request)

    def _work(self) -> None:
        while True:
            try:
                self._admit()
                self._visit()
            except Exception:  # The likeliest cause is a lack of memory. The cache is lost, and the server is not.
                logging.getLogger(__name__).exception("Generation failed")
                for request in list(self.running):
                    self._end(request, FinishReason.ERROR)
            if not self.running:
                self.engine.release()

    def _admit(self) -> None:
        """Start as many requests as may run. While there is none, wait."""
        with self.queue_changed:
            self.queue_changed.wait_for(lambda: self.waiting or self.running)
            while self.waiting and len(self.running) < self.max_running:
                self.running.append(self.waiting.popleft())
                self.engine.add(self.running[-1].sequence)
                self.steps_per_visit = 1  # Its first token is not held back.

    def _visit(self) -> None:
        began = time.perf_counter()
        self.engine.visit(self.steps_per_visit)
        seconds = time.perf_counter() - began
        self.steps_per_visit = max(1, min(MOST_STEPS, int(self.steps_per_visit * VISIT_SECONDS / seconds)))
        for request in list(self.running):
            answer = request.sequence.answer
            for index in range(request.emitted, len(answer.ids)):
                scores = answer.scores[index] if request.sequence.sampling.scores else None
                request.emit(NewToken(answer.ids[index], scores))
            request.emitted = len(answer.ids)
            if request.cancelled or request.sequence.finish_reason:
                self._end(request, request.sequence.finish_reason or FinishReason.STOP)

    def _end(self, request: GenerationRequest, reason: FinishReason) -> None:
        self.engine.remove(request.sequence)
        with self.queue_changed:
            self.running.remove(request)
        request.emit(reason)
