"""OpenAI's routes."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, model_validator
from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException

from tpu_engine.errors import BadInput
from tpu_engine.serving.batcher import Batcher
from tpu_engine.serving.guard import error_body, error_response
from tpu_engine.serving.text import Answer, Refusal

StopString = Annotated[str, Field(min_length=1, max_length=200)]


class Body(BaseModel):
    """A setting that is not implemented is accepted only at the value that changes nothing."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    model: str | None = None
    max_tokens: PositiveInt | None = None
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1, lt=2**31)
    seed: int | None = None
    stop: Annotated[
        list[StopString], BeforeValidator(lambda x: [x] if isinstance(x, str) else x), Field(max_length=16)
    ] = []
    stream: bool = False
    stream_options: dict[Literal["include_usage"], bool] = {}
    user: str | None = None
    n: Literal[1] = 1
    logprobs: Literal[False] = False
    presence_penalty: float = Field(default=0, ge=0, le=0)
    frequency_penalty: float = Field(default=0, ge=0, le=0)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, values: Any) -> Any:
        return (
            {key: value for key, value in values.items() if value is not None} if isinstance(values, dict) else values
        )


class Chat(Body):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: PositiveInt | None = None


class Text(Body):
    prompt: Annotated[str, BeforeValidator(lambda x: x[0] if isinstance(x, list) and len(x) == 1 else x)]
    max_tokens: PositiveInt | None = 16
    echo: Literal[False] = False


def make_api(batcher: Batcher, name: str) -> FastAPI:
    app, started = FastAPI(title="podtune", docs_url=None, redoc_url=None), int(time.time())
    for kind in (Refusal, BadInput, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, lambda _, error: error_response(_as_refusal(error)))

    @app.get("/health")
    async def health() -> Any:
        return {"status": "ok", "running": batcher.running, "waiting": batcher.waiting.qsize()}

    @app.get("/v1/models")
    async def models() -> Any:
        return {"object": "list", "data": [{"id": name, "object": "model", "created": started, "owned_by": "podtune"}]}

    @app.post("/v1/chat/completions")
    async def chat(body: Chat, request: Request) -> Any:
        return await respond(body, request, body.messages, body.max_completion_tokens or body.max_tokens)

    @app.post("/v1/completions")
    async def completions(body: Text, request: Request) -> Any:
        return await respond(body, request, body.prompt, body.max_tokens)

    async def respond(body: Body, request: Request, prompt: Any, most: int | None) -> Any:
        is_chat = isinstance(body, Chat)
        ids = await run_in_threadpool(batcher.model.encode, prompt, is_chat)
        settings = body.temperature, max(body.top_k, 0), body.top_p, body.seed, body.stop
        answer = Answer(batcher, ids, most, *settings, continues=not is_chat)
        kind = "chat.completion" + ".chunk" * body.stream if is_chat else "text_completion"
        head = {"id": f"cmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": name}

        def reply(text: str, reason: str | None = None, **role: str) -> dict[str, Any]:
            content = {"delta" if body.stream else "message": {**role, "content": text}} if is_chat else {"text": text}
            return {**head, "choices": [{"index": 0, **content, "logprobs": None, "finish_reason": reason}]}

        async def chunks() -> AsyncIterator[dict[str, Any]]:
            try:
                yield reply("", role="assistant")
                async for piece in answer.pieces():
                    yield reply(piece)
                yield reply("", answer.finish_reason)
                if body.stream_options.get("include_usage"):
                    yield {**head, "choices": [], "usage": answer.usage()}
            except Refusal as refusal:
                yield error_body(refusal)

        if body.stream:
            return StreamingResponse(
                _events(chunks(), answer), media_type="text/event-stream", background=BackgroundTask(answer.cancel)
            )
        watcher = asyncio.create_task(_cancel_on_disconnect(request, answer))
        try:
            text = "".join([piece async for piece in answer.pieces()])
        finally:
            watcher.cancel()
        return reply(text, answer.finish_reason, role="assistant") | {"usage": answer.usage()}

    return app


async def _events(chunks: AsyncIterator[dict[str, Any]], answer: Answer) -> AsyncIterator[str]:
    try:
        async for chunk in chunks:
            yield f"data: {json.dumps(chunk)}\n\n"
        yield "data: [DONE]\n\n"
    finally:
        answer.cancel()


async def _cancel_on_disconnect(request: Request, answer: Answer) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    answer.cancel()
    answer.inbox.put_nowait("stop")


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, RequestValidationError):
        problems = (f"{'.'.join(map(str, each['loc'][1:])) or 'body'}: {each['msg']}" for each in error.errors())
        return Refusal(400, "; ".join(problems)[:2000])
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, error.detail)
    return error if isinstance(error, Refusal) else Refusal(400, str(error))
