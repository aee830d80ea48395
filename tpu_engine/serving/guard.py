"""What stands before every route: the key, and the limit on a body's size."""

import base64
import contextlib
import hmac
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tpu_engine.serving.text import Refusal

MAX_BODY_BYTES = 4 * 2**20


def error_body(refusal: Refusal) -> dict[str, Any]:
    kind = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}.get(refusal.status)
    return {
        "error": {
            "message": refusal.message,
            "type": kind or "invalid_request_error",
            "param": None,
            "code": refusal.code,
        }
    }


def error_response(refusal: Refusal) -> JSONResponse:
    # The challenge makes a browser ask for the key, as the password of any user name.
    headers = {401: {"WWW-Authenticate": 'Basic realm="podtune"'}, 429: {"Retry-After": "1"}}.get(refusal.status)
    return JSONResponse(error_body(refusal), refusal.status, headers)


class Guard:
    def __init__(self, app: ASGIApp, key: str | None) -> None:
        self.app, self.key = app, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        if scope["type"] != "http":  # Neither the API nor the page uses a WebSocket.
            return await send({"type": "websocket.close"})
        if self.key and scope["path"] != "/health" and not hmac.compare_digest(_key_in(scope), self.key.encode()):
            return await error_response(Refusal(401, "A valid API key is needed.", "invalid_api_key"))(
                scope, receive, send
            )
        parts: list[Message] = []
        size = 0
        while not parts or parts[-1].get("more_body"):
            parts.append(await receive())
            if (size := size + len(parts[-1].get("body", b""))) > MAX_BODY_BYTES:
                refusal = Refusal(413, f"The body is over {MAX_BODY_BYTES:,} bytes.", "request_too_large")
                return await error_response(refusal)(scope, receive, send)

        async def replay() -> Message:
            return parts.pop(0) if parts else await receive()

        await self.app(scope, replay, send)


def _key_in(scope: Scope) -> bytes:
    scheme, _, value = Headers(scope=scope).get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.encode("latin-1")
