"""Serve a web page for chat and plain prompts.

The page is one more client of the API. The browser keeps the conversation, so no lost connection can take it.
"""

import html
from collections.abc import Awaitable, Callable
from pathlib import Path
from string import Template

from fastapi import FastAPI, Response

from tpu_engine.inference import LoadedModel

FOLDER = Path(__file__).with_name("page")
MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript"}
NEW_TOKENS = 1024


def mount_page(app: FastAPI, model: LoadedModel, name: str) -> None:
    index = Template((FOLDER / "index.html").read_text(encoding="utf-8")).substitute(
        name=html.escape(name),
        has_chat="true" if model.tokenizer.chat_template else "false",
        takes_images="true" if model.chat.images else "false",
        new_tokens=min(NEW_TOKENS, model.context),
    )
    app.add_api_route("/", _sender(index, "text/html"), include_in_schema=False)
    for file in FOLDER.iterdir():
        if file.suffix in MEDIA_TYPES:
            send = _sender(file.read_text(encoding="utf-8"), MEDIA_TYPES[file.suffix])
            app.add_api_route(f"/page/{file.name}", send, include_in_schema=False)


def _sender(text: str, media_type: str) -> Callable[[], Awaitable[Response]]:
    async def send() -> Response:
        return Response(text, media_type=media_type)

    return send
