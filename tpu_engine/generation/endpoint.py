"""A model behind OpenAI's API is called here. Every answer is kept in the store, so no call is paid for twice."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Self

from pydantic import BaseModel

from tpu_engine.data.chat.call_formats import ToolCall
from tpu_engine.data.conversations.messages import Message
from tpu_engine.data.images.marks import MARK, as_parts
from tpu_engine.errors import BadInput, PodtuneError
from tpu_engine.recipe.credentials import redacted
from tpu_engine.recipe.endpoint import EndpointKeys
from tpu_engine.storage import store

FORMAT = 1
CLIENT_RETRIES = 3  # The client waits between these, for as long as the endpoint asks.
READ_AHEAD = 32  # For each call at once, so many may wait behind a slow one.
MOST_REFUSALS = 20  # If so many calls are refused before any is answered, the settings are at fault.


class Call(NamedTuple):
    body: dict[str, Any]  # This is the request, without the model's name.
    draw: tuple[int, ...] = ()  # Calls with the same body get answers of their own if they differ in this.


class Response(BaseModel):
    format: int = FORMAT
    content: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = []
    is_cut: bool = False
    refusal: str | None = None  # The endpoint would not take this very request, as for its length.


class Endpoint:
    """An endpoint makes calls on a pool of threads. `key` is its place in the recipe, for messages."""

    def __init__(self, key: str, settings: EndpointKeys, store_root: str) -> None:
        import openai  # The import takes a second, and few runs need it.

        self.key = key
        self.settings = settings
        self.folder = store.join(store_root, "calls", store.digest([settings.url, settings.model]))
        api_key = _api_key(key, settings)
        self.client = openai.OpenAI(
            base_url=settings.url, api_key=api_key, timeout=settings.timeout, max_retries=CLIENT_RETRIES
        )
        self.pool = ThreadPoolExecutor(settings.concurrency, thread_name_prefix="endpoint")
        self.in_flight: dict[str, Future[Response]] = {}
        self.closed = threading.Event()
        self.last_progress = time.monotonic()
        self.has_answered = False
        self.refusals: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.closed.set()
        self.pool.shutdown(wait=False, cancel_futures=True)

    def limit_of(self, tokens: int | None) -> dict[str, int]:
        """Return the part of a request that limits its answer. OpenAI has renamed it, and not all servers followed."""
        return {"max_completion_tokens" if self.settings.is_openai else "max_tokens": tokens} if tokens else {}

    def submit(self, call: Call) -> Future[Response]:
        uri = self._uri(call)
        if future := self.in_flight.get(uri):
            return future
        if not self.in_flight:  # The time without calls is no outage.
            self.last_progress = time.monotonic()
        future = self.in_flight[uri] = self.pool.submit(self._kept_or_new, call, self.settings.timeout)
        future.add_done_callback(lambda _: self.in_flight.pop(uri, None))
        return future

    def in_order(self, calls: Iterable[Call]) -> Iterator[Response]:
        waiting: deque[Future[Response]] = deque()
        for call in calls:
            waiting.append(self.submit(call))
            if len(waiting) > READ_AHEAD * self.settings.concurrency:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()

    def probe(self, call: Call) -> None:
        """Refuse an endpoint that does not take this call now. One that only limits its rate will do."""
        with contextlib.suppress(_Busy):
            if refusal := self._kept_or_new(call, patience=0).refusal:
                raise BadInput(self._problem(refusal))

    def _uri(self, call: Call) -> str:
        return store.join(self.folder, f"{store.digest(call)}.json")

    def _kept_or_new(self, call: Call, patience: float) -> Response:
        try:
            response = store.read_stored(self._uri(call), Response, FORMAT)
        except (FileNotFoundError, store.DamagedFile):
            response = self._new(call, patience)
            if response.refusal:
                return response
            store.write_bytes(self._uri(call), response.model_dump_json(exclude_none=True).encode())
        self.has_answered = True
        return response

    def _new(self, call: Call, patience: float) -> Response:
        import openai

        while True:
            try:
                completion = self.client.chat.completions.create(model=str(self.settings.model), **call.body)
                self.last_progress = time.monotonic()
                return self._read(completion)
            except (openai.RateLimitError, openai.InternalServerError, openai.APIConnectionError) as error:
                if error.code == "insufficient_quota":
                    raise PodtuneError(self._problem(error)) from None
                if time.monotonic() - self.last_progress >= patience or self.closed.wait(1):
                    kind = _Busy if isinstance(error, openai.RateLimitError) else PodtuneError
                    raise kind(f"{self._problem(error)} Its answers so far are kept") from None
            except openai.APIStatusError as error:
                if error.status_code in (400, 413, 422):
                    return self._refused(error)
                raise BadInput(self._problem(error) + self._key_hint(error.status_code)) from None

    def _read(self, completion: Any) -> Response:
        if not getattr(completion, "choices", None):
            raise BadInput(self._problem(f"the reply is no chat completion: {completion!r:.200}"))
        choice = completion.choices[0]
        message = choice.message.to_dict(warnings=False)
        return Response(
            content=_whole_characters(message.get("content")),
            reasoning=_whole_characters(message.get("reasoning_content") or message.get("reasoning")),
            tool_calls=message.get("tool_calls") or [],
            is_cut=choice.finish_reason in ("length", "content_filter"),
        )

    def _refused(self, error: Exception) -> Response:
        refusal = self._without_key(error)
        self.refusals.append(refusal)
        if not self.has_answered and len(self.refusals) >= MOST_REFUSALS:
            raise BadInput(self._problem(refusal))
        return Response(refusal=refusal)

    def _problem(self, cause: object) -> str:
        return f"{self.key}: {self.settings.model} at {self.settings.url} fails: {self._without_key(cause)}"

    def _without_key(self, cause: object) -> str:
        return redacted(str(cause), [self.settings.key_variable() or ""])[:500]

    def _key_hint(self, status: int) -> str:
        if status not in (401, 403):
            return ""
        variable = self.settings.key_variable()
        return f". Check {variable}" if variable else f". Name its key's variable in {self.key}.api_key_variable"


def _api_key(key: str, settings: EndpointKeys) -> str:
    variable = settings.key_variable()
    value = os.environ.get(variable or "", "").strip()
    if not value and (settings.api_key_variable or settings.is_openai):
        raise BadInput(f"{key}: {variable} has no value. Set it in the environment, or make a Secret block of it")
    return value or "none"  # The client wants a key, though the server may not.


class _Busy(PodtuneError):
    """The endpoint has done nothing but limit the rate."""


def _whole_characters(text: object) -> str:
    return str(text or "").encode(errors="replace").decode()


def image_part(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def as_request_messages(messages: list[Message], images: Sequence[str] = ()) -> list[Message]:
    """Write messages as OpenAI's API takes them: each call has an id and JSON text, and each result that id.

    The messages have a mark for each of the `images`, which are URLs.
    """
    unsent = map(image_part, images)
    written = []
    unanswered: list[str] = []
    for place, message in enumerate(messages):
        turn = {"role": message["role"], "content": message["content"]}
        if images and message["role"] != "assistant" and MARK.search(message["content"]):
            turn["content"] = [
                next(unsent) if part["type"] == "image" else part for part in as_parts(message["content"])
            ]
        if calls := message.get("tool_calls"):
            ids = [call.get("id") or f"call{place:03}{number:02}" for number, call in enumerate(calls)]
            turn["tool_calls"] = [
                ToolCall(**call["function"]).as_json(id_) for call, id_ in zip(calls, ids, strict=True)
            ]
            unanswered = ids[::-1]
        if message["role"] == "tool":
            in_order = unanswered.pop() if unanswered else ""
            turn["tool_call_id"] = message.get("tool_call_id") or in_order
        written.append(turn)
    return written
