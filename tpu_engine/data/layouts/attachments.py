"""Find the images of a row, which may be in its messages or in a column, as paths or embedded."""

import base64
import contextlib
import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from tpu_engine.data.columns import fold_name
from tpu_engine.data.conversations.fields import KeyLog, fold_key
from tpu_engine.data.conversations.messages import Message
from tpu_engine.data.layouts.sample import Sample
from tpu_engine.data.record import BadRow, Row
from tpu_engine.data.sources.locate import LocatedSource, SourceReader
from tpu_engine.storage import store

TAG = "<image>"  # This stands for the next image of the row's `images` column.
_IMAGE_KEYS = (
    *("bytes", "image", "imageurl", "url", "path", "value"),
    *("source", "data", "inlinedata", "filedata", "fileuri", "s3location", "uri"),
)


def without_images(row: Row, mark: Callable[[Any], str], log: KeyLog) -> tuple[Row, list[str]]:
    """Return the row with text in place of its image parts, and the marks of its `image` or `images` column."""

    def walk(value: Any) -> Any:
        if isinstance(value, dict) and _is_image_part(value):
            image = _reference(value)
            return {"type": "text", "text": TAG if image is None else mark(image)}
        if isinstance(value, dict):
            return {key: walk(item) for key, item in value.items()}
        return [walk(item) for item in value] if isinstance(value, list) else value

    columns = {
        name: cell for name, cell in row.items() if fold_name(name) in ("image", "images") and not log.ignores(name)
    }
    listed = [image for cell in columns.values() for image in (cell if isinstance(cell, list) else [cell]) if image]
    return {name: walk(cell) for name, cell in row.items() if name not in columns}, list(map(mark, listed))


def _is_image_part(part: Row) -> bool:
    """Return whether a part is an image, going by its type or, in Gemini's and Bedrock's rows, by its one key."""
    if part.get("type") in ("image", "image_url", "input_image"):
        return True
    if len(part) != 1:
        return False
    ((key, inside),) = part.items()
    if not isinstance(inside, dict):
        return False
    return fold_key(key) in ("inlinedata", "filedata") or (key == "image" and "source" in inside)


def with_listed(sample: Sample, marks: list[str]) -> Sample:
    """Put the images' marks in place of the sample's `<image>` tags or, without tags, before the user's text."""
    if isinstance(sample.prompt, str):
        (message,) = _with_marks([{"role": "user", "content": sample.prompt}], marks)
        return replace(sample, prompt=message["content"])
    messages = _with_marks(sample.prompt + sample.answers[0], marks)
    in_prompt = len(sample.prompt)
    return replace(sample, prompt=messages[:in_prompt], answers=[messages[in_prompt:], *sample.answers[1:]])


def _with_marks(messages: list[Message], marks: list[str]) -> list[Message]:
    copies = [dict(message) for message in messages]
    asked = [message for message in copies if message["role"] != "assistant"]
    places = sum(message["content"].count(TAG) for message in asked)
    first = next((message for message in asked if message["role"] == "user"), None)
    if first and not places:
        first["content"] = TAG * len(marks) + first["content"]
        places = len(marks)
    if places != len(marks):
        raise BadRow("bad_image", f"the row has {len(marks)} images, and places for {places}")
    unplaced = iter(marks)
    for message in asked:
        message["content"] = re.sub(TAG, lambda _: next(unplaced), message["content"])
    return copies


def _reference(image: Any) -> Any:
    """Unwrap an image, however its provider wraps it, to its bytes, its path or its URL."""
    while isinstance(image, dict):
        inside = {fold_key(key): value for key, value in image.items() if value}
        key = next((key for key in _IMAGE_KEYS if key in inside), "")
        image = inside.get(key)
        if key in ("bytes", "data") and isinstance(image, str) and not image.startswith("data:"):
            image = f"data:;base64,{image}"
    return image


def image_bytes(image: Any, file: str) -> bytes:
    image = _reference(image)
    if isinstance(image, bytes):
        return image
    if not isinstance(image, str) or image.startswith(("http:", "https:")):
        raise BadRow("bad_image", f"{str(image)[:100]} is not a path, bytes or a data: URL; images are not downloaded")
    try:
        if image.startswith("data:"):
            return base64.b64decode(image.partition(",")[2])
        return store.read_bytes(_resolved(image, file))
    except (OSError, ValueError):
        raise BadRow("bad_image", f"there is no image at {image[:100]}") from None


def _resolved(path: str, file: str) -> str:
    path = path.removeprefix("file://")
    return os.path.join(os.path.dirname(file), path) if store.is_local(path) else path


def image_digests(sources: list[LocatedSource]) -> list[str]:
    """Return a digest of each image file that the rows refer to. The rows' own digest does not cover those."""
    found = []

    def note(file: str, image: Any) -> str:
        path = _reference(image)
        if isinstance(path, str) and not path.startswith(("data:", "http:", "https:")):
            with contextlib.suppress(OSError, ValueError):  # Reading the row will report it.
                found.append(store.file_digest(_resolved(path, file)))
        return ""

    for source in sources:
        if not source.files:
            continue
        log = KeyLog(source.settings.ignore)
        for file, record in SourceReader(source).records():
            if isinstance(record.value, dict):
                without_images(record.value, partial(note, file), log)
    return found
