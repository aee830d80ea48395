"""Check the API key and the size of the body before a request reaches any route."""

import base64
import contextlib
import hmac

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tpu_engine.serving.bodies import Refusal

MAX_BODY_BYTES = 4 * 2**20
MAX_BODY_BYTES_WITH_IMAGES = 32 * 2**20
ERROR_HEADERS = {
    401: {"WWW-Authenticate": 'Basic realm="podtune"'},  # A browser then asks for the key, as any user's password.
    429: {"Retry-After": "1"},
}


def error_response(refusal: Refusal) -> JSONResponse:
    return JSONResponse(refusal.body(), refusal.status, ERROR_HEADERS.get(refusal.status))


class Guard:
    """This ASGI middleware refuses a request without the key, or with too large a body."""

    def __init__(self, app: ASGIApp, key: str | None, takes_images: bool = False) -> None:
        self.most_bytes = MAX_BODY_BYTES_WITH_IMAGES if takes_images else MAX_BODY_BYTES
        self.app = app
        self.key = key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        if scope["type"] != "http":  # Neither the API nor the page uses a WebSocket.
            return await send({"type": "websocket.close"})
        try:
            self._check_key(scope)
            parts = await _read_body(receive, self.most_bytes)
        except Refusal as refusal:
            return await error_response(refusal)(scope, receive, send)

        async def replay() -> Message:
            return parts.pop(0) if parts else await receive()

        await self.app(scope, replay, send)

    def _check_key(self, scope: Scope) -> None:
        if self.key and scope["path"] != "/health" and not hmac.compare_digest(_key_in(scope), self.key.encode()):
            raise Refusal(401, "A valid API key is needed.", "invalid_api_key")


async def _read_body(receive: Receive, most_bytes: int) -> list[Message]:
    parts: list[Message] = []
    size = 0
    while not parts or parts[-1].get("more_body"):
        parts.append(await receive())
        size += len(parts[-1].get("body", b""))
        if size > most_bytes:
            raise Refusal(413, f"The body is over {most_bytes:,} bytes.", "request_too_large")
    return parts


def _key_in(scope: Scope) -> bytes:
    scheme, _, value = Headers(scope=scope).get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.encode("latin-1")
