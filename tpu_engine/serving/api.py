"""Serve a model through the routes of OpenAI's API."""

import asyncio
import contextlib
import inspect
import json
import secrets
import threading
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from pydantic import ValidationError
from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException

from tpu_engine.data.chat.prompting import PromptTooLong
from tpu_engine.data.chat.reply_reader import Delta
from tpu_engine.data.conversations.messages import Message
from tpu_engine.data.conversations.tools import FunctionJson
from tpu_engine.data.images.patches import ImagePatches, images_of
from tpu_engine.data.images.references import find_images, image_parts, load_embedded
from tpu_engine.data.record import BadRow
from tpu_engine.errors import BadInput
from tpu_engine.generation.batcher import Batcher
from tpu_engine.generation.sequences import Sampling, Seed, TokenSequence
from tpu_engine.inference import LoadedModel
from tpu_engine.serving.bodies import ChatBody, CompletionBody, Refusal, RequestBody
from tpu_engine.serving.guard import error_response
from tpu_engine.serving.replies import Choice, OpenAiJson, reply_head, usage
from tpu_engine.serving.text import StreamedAnswer

MOST_IMAGES = 16
MOST_IMAGE_PIXELS = 64_000_000


def make_api(model: LoadedModel, batcher: Batcher, name: str) -> FastAPI:
    app = FastAPI(title="podtune", docs_url=None, redoc_url=None)
    started = int(time.time())
    decoding = threading.Lock()
    for kind in (Refusal, BadInput, RequestValidationError, ValidationError, HTTPException):
        app.add_exception_handler(kind, lambda _, error: error_response(_as_refusal(error)))

    @app.get("/health")
    async def health() -> Any:
        return {"status": "ok", "running": len(batcher.running), "waiting": len(batcher.waiting)}

    @app.get("/v1/models")
    async def models() -> Any:
        return {"object": "list", "data": [{"id": name, "object": "model", "created": started, "owned_by": "podtune"}]}

    @app.post("/v1/chat/completions")
    async def chat(body: ChatBody, request: Request) -> Any:
        return await respond(body, request, body.messages, body.max_completion_tokens or body.max_tokens)

    @app.post("/v1/completions")
    async def completions(body: CompletionBody, request: Request) -> Any:
        return await respond(body, request, body.prompt, body.max_tokens)

    def encode(body: RequestBody, prompt: Any, tools: list[FunctionJson]) -> list[int]:
        if not isinstance(body, ChatBody):
            return model.encode(prompt, chat=False)
        # These include `chat_template`, with which a client could run a template of its own.
        arguments = inspect.signature(model.tokenizer.apply_chat_template).parameters
        if taken := body.chat_template_kwargs.keys() & {"self", *arguments}:
            raise Refusal(400, f"chat_template_kwargs: {min(taken)} is not a variable of the template.")
        if tools and not model.chat.reads_calls:
            raise Refusal(400, "tools: this model's chat template has no way to call them that podtune can read.")
        marked, images = read_images(prompt)
        return model.encode(marked, True, tools or None, body.chat_template_kwargs, images)

    def read_images(messages: list[Message]) -> tuple[list[Message], list[ImagePatches]]:
        """Read a request's images, which must be in it. Only one request at a time holds decoded pictures."""
        if sum(1 for _ in image_parts(messages)) > MOST_IMAGES:
            raise Refusal(400, f"messages: a request can have at most {MOST_IMAGES} images.")
        try:
            marked, files = find_images(messages, load_embedded)
            with decoding if files else contextlib.nullcontext():
                return marked, model.read_images(files, MOST_IMAGE_PIXELS)
        except BadRow as error:
            raise Refusal(400, f"messages: {error}.", "invalid_image") from None

    async def respond(body: ChatBody | CompletionBody, request: Request, prompt: Any, max_tokens: int | None) -> Any:
        tools = body.offered_tools() if isinstance(body, ChatBody) else []
        ids = await run_in_threadpool(encode, body, prompt, tools)
        choices = []
        for index, sequence in enumerate(_sequences(model, body, ids, max_tokens)):
            answer = StreamedAnswer(model, batcher, sequence, body.stop, isinstance(body, CompletionBody), tools)
            choices.append(Choice(model, body, index, answer))
        _submit(batcher, choices)  # A refusal precedes any byte of a stream.
        head = reply_head(body, name)
        if not body.stream:
            return head | {"choices": await _whole_choices(choices, request), "usage": usage(ids, choices)}
        events = _events(head, ids, choices, with_usage=body.stream_options.get("include_usage", False))
        return StreamingResponse(events, media_type="text/event-stream", background=BackgroundTask(_cancel, choices))

    return app


def _sequences(
    model: LoadedModel, body: ChatBody | CompletionBody, prompt: list[int], max_tokens: int | None
) -> list[TokenSequence]:
    """Make a sequence for each choice. The first one is the same whatever `n` is."""
    room = model.context - len(prompt)
    if max_tokens and body.fit_max_tokens:
        max_tokens = max(1, min(max_tokens, room))
    if (max_tokens or 1) > room:
        asked = f"the prompt has {len(prompt)} tokens and {max_tokens or 1} more are asked for"
        raise Refusal(400, f"The context is {model.context} tokens; {asked}.", "context_length_exceeded")
    sampling = Sampling(
        max_new_tokens=max_tokens or room,
        stop_ids=model.stop_ids,
        temperature=body.temperature,
        top_k=max(body.top_k, 0),
        top_p=body.top_p,
        scores=body.alternatives is not None,
    )
    seed = secrets.randbits(32) if body.seed is None else body.seed % 2**32
    return [TokenSequence(list(prompt), sampling, Seed((0, seed), index), images_of(prompt)) for index in range(body.n)]


def _submit(batcher: Batcher, choices: list[Choice]) -> None:
    if len(choices) > batcher.capacity:
        raise Refusal(400, f"n: this server's slots and queue hold {batcher.capacity} answers.")
    if not batcher.submit([choice.answer.request for choice in choices]):
        raise Refusal(429, "The server's queue is full. Try again shortly.", "rate_limit_exceeded")


def _cancel(choices: list[Choice]) -> None:
    for choice in choices:
        choice.answer.cancel()


async def _whole_choices(choices: list[Choice], request: Request) -> list[OpenAiJson]:
    watcher = asyncio.create_task(_stop_on_disconnect(request, choices))
    try:
        return await asyncio.gather(*map(_whole_choice, choices))
    finally:
        watcher.cancel()
        _cancel(choices)


async def _whole_choice(choice: Choice) -> OpenAiJson:
    pieces = [piece async for piece in choice.answer.pieces()]
    whole = Delta("".join(piece.reasoning for piece in pieces), "".join(piece.content for piece in pieces))
    return choice.as_json(whole, choice.finish_reason, is_first=True, calls=choice.calls)


async def _stream_choice(choice: Choice, outbox: asyncio.Queue[OpenAiJson | Refusal | None]) -> None:
    """Send reasoning and text as they are written, and the calls once they are complete. None marks the end."""
    try:
        outbox.put_nowait(choice.as_json(is_first=True))
        async for piece in choice.answer.pieces():
            outbox.put_nowait(choice.as_json(piece))
        if choice.calls:
            outbox.put_nowait(choice.as_json(calls=choice.calls))
        outbox.put_nowait(choice.as_json(reason=choice.finish_reason))
    except Refusal as refusal:
        outbox.put_nowait(refusal)
    finally:
        outbox.put_nowait(None)


async def _events(head: OpenAiJson, prompt: list[int], choices: list[Choice], with_usage: bool) -> AsyncIterator[str]:
    """Yield the choices' chunks as server-sent events, in the order in which they are written."""
    outbox: asyncio.Queue[OpenAiJson | Refusal | None] = asyncio.Queue()
    writers = [asyncio.create_task(_stream_choice(choice, outbox)) for choice in choices]
    try:
        for _ in choices:
            while chunk := await outbox.get():
                if isinstance(chunk, Refusal):
                    raise chunk
                yield _event(head | {"choices": [chunk]})
        await asyncio.gather(*writers)
        if with_usage:
            yield _event(head | {"choices": [], "usage": usage(prompt, choices)})
    except Refusal as refusal:
        yield _event(refusal.body())
    finally:
        _cancel(choices)
        for writer in writers:
            writer.cancel()
    yield "data: [DONE]\n\n"


def _event(chunk: OpenAiJson) -> str:
    return f"data: {json.dumps(chunk)}\n\n"


async def _stop_on_disconnect(request: Request, choices: list[Choice]) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    for choice in choices:
        choice.answer.stop()


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, RequestValidationError):
        problems = (f"{'.'.join(map(str, each['loc'][1:])) or 'body'}: {each['msg']}" for each in error.errors())
        return Refusal(400, "; ".join(problems)[:2000])
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, error.detail)
    if isinstance(error, PromptTooLong):
        return Refusal(400, str(error), "context_length_exceeded")
    if isinstance(error, ValidationError):
        return Refusal(400, "chat_template_kwargs: " + "; ".join(each["msg"] for each in error.errors()))
    return error if isinstance(error, Refusal) else Refusal(400, str(error))
