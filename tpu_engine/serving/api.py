"""OpenAI's routes."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException

from tpu_engine.errors import BadInput
from tpu_engine.serving.batcher import Batcher, FinishReason
from tpu_engine.serving.bodies import ChatBody, CompletionBody, RequestBody
from tpu_engine.serving.guard import error_response
from tpu_engine.serving.refusal import Refusal
from tpu_engine.serving.text import StreamedAnswer

OpenAiJson = dict[str, Any]


class _ReplyFormat:
    """Puts the text of one answer into OpenAI's JSON, which differs between the routes and when streamed."""

    def __init__(self, body: RequestBody, model_name: str) -> None:
        self.is_chat = isinstance(body, ChatBody)
        self.message_key = "delta" if body.stream else "message"
        object_type = "text_completion"
        if self.is_chat:
            object_type = "chat.completion.chunk" if body.stream else "chat.completion"
        self.head = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": object_type,
            "created": int(time.time()),
            "model": model_name,
        }

    def reply(self, text: str, reason: FinishReason | None = None, is_first: bool = False) -> OpenAiJson:
        message = {"role": "assistant", "content": text} if is_first else {"content": text}
        content = {self.message_key: message} if self.is_chat else {"text": text}
        return {**self.head, "choices": [{"index": 0, **content, "logprobs": None, "finish_reason": reason}]}


def make_api(batcher: Batcher, name: str) -> FastAPI:
    app = FastAPI(title="podtune", docs_url=None, redoc_url=None)
    started = int(time.time())
    for kind in (Refusal, BadInput, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, lambda _, error: error_response(_as_refusal(error)))

    @app.get("/health")
    async def health() -> Any:
        return {"status": "ok", "running": batcher.running, "waiting": batcher.waiting.qsize()}

    @app.get("/v1/models")
    async def models() -> Any:
        return {"object": "list", "data": [{"id": name, "object": "model", "created": started, "owned_by": "podtune"}]}

    @app.post("/v1/chat/completions")
    async def chat(body: ChatBody, request: Request) -> Any:
        return await respond(body, request, body.messages, body.max_completion_tokens or body.max_tokens)

    @app.post("/v1/completions")
    async def completions(body: CompletionBody, request: Request) -> Any:
        return await respond(body, request, body.prompt, body.max_tokens)

    async def respond(body: RequestBody, request: Request, prompt: Any, max_tokens: int | None) -> Any:
        is_chat = isinstance(body, ChatBody)
        ids = await run_in_threadpool(batcher.model.encode, prompt, is_chat)
        top_k = max(body.top_k, 0)
        answer = StreamedAnswer(
            batcher, ids, max_tokens, body.temperature, top_k, body.top_p, body.seed, body.stop, continues=not is_chat
        )
        reply_format = _ReplyFormat(body, name)
        if not body.stream:
            return await _whole_reply(answer, reply_format, request)
        chunks = _chunks(answer, reply_format, with_usage=body.stream_options.get("include_usage", False))
        return StreamingResponse(
            _events(chunks, answer), media_type="text/event-stream", background=BackgroundTask(answer.cancel)
        )

    return app


async def _whole_reply(answer: StreamedAnswer, reply_format: _ReplyFormat, request: Request) -> OpenAiJson:
    watcher = asyncio.create_task(_cancel_on_disconnect(request, answer))
    try:
        text = "".join([piece async for piece in answer.pieces()])
    finally:
        watcher.cancel()
    return reply_format.reply(text, answer.finish_reason, is_first=True) | {"usage": answer.usage()}


async def _chunks(answer: StreamedAnswer, reply_format: _ReplyFormat, with_usage: bool) -> AsyncIterator[OpenAiJson]:
    try:
        yield reply_format.reply("", is_first=True)
        async for piece in answer.pieces():
            yield reply_format.reply(piece)
        yield reply_format.reply("", answer.finish_reason)
        if with_usage:
            yield {**reply_format.head, "choices": [], "usage": answer.usage()}
    except Refusal as refusal:
        yield refusal.body()


async def _events(chunks: AsyncIterator[OpenAiJson], answer: StreamedAnswer) -> AsyncIterator[str]:
    """The chunks as server-sent events."""
    try:
        async for chunk in chunks:
            yield f"data: {json.dumps(chunk)}\n\n"
        yield "data: [DONE]\n\n"
    finally:
        answer.cancel()


async def _cancel_on_disconnect(request: Request, answer: StreamedAnswer) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    answer.cancel()
    answer.inbox.put_nowait(FinishReason.STOP)


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, RequestValidationError):
        problems = (f"{'.'.join(map(str, each['loc'][1:])) or 'body'}: {each['msg']}" for each in error.errors())
        return Refusal(400, "; ".join(problems)[:2000])
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, error.detail)
    return error if isinstance(error, Refusal) else Refusal(400, str(error))
