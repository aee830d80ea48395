"""Serve a model through the routes of OpenAI's API."""

import asyncio
import inspect
import json
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from pydantic import ValidationError
from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException

from tpu_engine.data.chat.call_formats import ToolCall
from tpu_engine.data.chat.reply_reader import Delta
from tpu_engine.data.conversations.tools import FunctionJson
from tpu_engine.errors import BadInput
from tpu_engine.generation.batcher import Batcher
from tpu_engine.inference import LoadedModel, PromptTooLong
from tpu_engine.serving.bodies import ChatBody, CompletionBody, Refusal, RequestBody
from tpu_engine.serving.guard import error_response
from tpu_engine.serving.text import StreamedAnswer

OpenAiJson = dict[str, Any]
CALLED = "tool_calls"
NOTHING = Delta("", "")


class _ReplyFormat:
    """This puts the text of one answer into OpenAI's JSON, which differs between the routes and when streamed."""

    def __init__(self, body: RequestBody, model_name: str) -> None:
        self.is_chat = isinstance(body, ChatBody)
        self.max_calls = 1 if isinstance(body, ChatBody) and not body.parallel_tool_calls else None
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

    def reply(
        self, delta: Delta = NOTHING, reason: str | None = None, is_first: bool = False, calls: Sequence[ToolCall] = ()
    ) -> OpenAiJson:
        message: OpenAiJson = {"role": "assistant"} if is_first else {}
        message["content"] = delta.content
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if calls:
            message["content"] = delta.content or None
            message["tool_calls"] = [self._call(*entry) for entry in enumerate(calls)]
        content = {self.message_key: message} if self.is_chat else {"text": delta.content}
        return {**self.head, "choices": [{"index": 0, **content, "logprobs": None, "finish_reason": reason}]}

    def calls_of(self, answer: StreamedAnswer) -> list[ToolCall]:
        return answer.reader.calls[: self.max_calls]

    def _call(self, index: int, call: ToolCall) -> OpenAiJson:
        place = {"index": index} if self.message_key == "delta" else {}
        return place | call.as_json(uuid.uuid4().hex[:9])  # Mistral wants nine characters.


def make_api(batcher: Batcher[LoadedModel], name: str) -> FastAPI:
    app = FastAPI(title="podtune", docs_url=None, redoc_url=None)
    started = int(time.time())
    for kind in (Refusal, BadInput, RequestValidationError, ValidationError, HTTPException):
        app.add_exception_handler(kind, lambda _, error: error_response(_as_refusal(error)))

    @app.get("/health")
    async def health() -> Any:
        return {"status": "ok", "running": batcher.running, "waiting": len(batcher.waiting)}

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
            return batcher.model.encode(prompt, chat=False)
        # These include `chat_template`, with which a client could run a template of its own.
        arguments = inspect.signature(batcher.model.tokenizer.apply_chat_template).parameters
        if taken := body.chat_template_kwargs.keys() & {"self", *arguments}:
            raise Refusal(400, f"chat_template_kwargs: {min(taken)} is not a variable of the template.")
        if tools and not batcher.model.chat.reads_calls:
            raise Refusal(400, "tools: this model's chat template has no way to call them that podtune can read.")
        return batcher.model.encode(prompt, True, tools or None, body.chat_template_kwargs)

    async def respond(body: RequestBody, request: Request, prompt: Any, max_tokens: int | None) -> Any:
        tools = body.offered_tools() if isinstance(body, ChatBody) else []
        ids = await run_in_threadpool(encode, body, prompt, tools)
        if max_tokens and body.fit_max_tokens:
            max_tokens = max(1, min(max_tokens, batcher.model.context - len(ids)))
        top_k = max(body.top_k, 0)
        is_raw = not isinstance(body, ChatBody)
        answer = StreamedAnswer(
            batcher, ids, max_tokens, body.temperature, top_k, body.top_p, body.seed, body.stop, is_raw, tools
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
        pieces = [piece async for piece in answer.pieces()]
    finally:
        watcher.cancel()
    whole = Delta("".join(piece.reasoning for piece in pieces), "".join(piece.content for piece in pieces))
    calls = reply_format.calls_of(answer)
    reason = CALLED if calls else answer.finish_reason
    return reply_format.reply(whole, reason, is_first=True, calls=calls) | {"usage": answer.usage()}


async def _chunks(answer: StreamedAnswer, reply_format: _ReplyFormat, with_usage: bool) -> AsyncIterator[OpenAiJson]:
    """Yield reasoning and text as they are written, and the calls together at the end, once they are complete."""
    try:
        yield reply_format.reply(is_first=True)
        async for piece in answer.pieces():
            yield reply_format.reply(piece)
        if calls := reply_format.calls_of(answer):
            yield reply_format.reply(calls=calls)
        yield reply_format.reply(reason=CALLED if calls else answer.finish_reason)
        if with_usage:
            yield {**reply_format.head, "choices": [], "usage": answer.usage()}
    except Refusal as refusal:
        yield refusal.body()


async def _events(chunks: AsyncIterator[OpenAiJson], answer: StreamedAnswer) -> AsyncIterator[str]:
    """Yield the chunks as server-sent events."""
    try:
        async for chunk in chunks:
            yield f"data: {json.dumps(chunk)}\n\n"
        yield "data: [DONE]\n\n"
    finally:
        answer.cancel()


async def _cancel_on_disconnect(request: Request, answer: StreamedAnswer) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    answer.stop()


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
