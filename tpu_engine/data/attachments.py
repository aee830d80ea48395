"""Finding the images of a row: in its messages or in a column, as paths or embedded."""

import base64
import contextlib
import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from tpu_engine import store
from tpu_engine.data.layouts import plain
from tpu_engine.data.record import BadRow
from tpu_engine.data.samples import Sample
from tpu_engine.data.sources import Located

TAG = "<image>"  # The place of the next image of the row's `images` column.


def without_images(row: dict[str, Any], mark: Callable[[Any], str]) -> tuple[dict[str, Any], list[str]]:
    """The row with text in place of its image parts, and the marks of its `image` or `images` column."""

    def walk(value: Any) -> Any:
        if isinstance(value, dict) and value.get("type") in ("image", "image_url"):
            return {"text": TAG if (image := _reference(value)) is None else mark(image)}
        if isinstance(value, dict):
            return {key: walk(item) for key, item in value.items()}
        return [walk(item) for item in value] if isinstance(value, list) else value

    columns = {name: cell for name, cell in row.items() if plain(name) in ("image", "images")}
    listed = [image for cell in columns.values() for image in (cell if isinstance(cell, list) else [cell]) if image]
    return {name: walk(cell) for name, cell in row.items() if name not in columns}, list(map(mark, listed))


def with_listed(sample: Sample, marks: list[str]) -> Sample:
    """The images take the places of the tags or, if there are none, lead the user's first turn."""
    is_raw, left = isinstance(sample.prompt, str), iter(marks)
    turns = [{"role": "user", "content": sample.prompt}] if is_raw else sample.prompt + sample.answers[0]
    asked = [turn for turn in turns if turn["role"] != "assistant"]
    places = sum(turn["content"].count(TAG) for turn in asked)
    if marks and not places and (first := next((turn for turn in asked if turn["role"] == "user"), None)):
        first["content"], places = TAG * len(marks) + first["content"], len(marks)
    if places != len(marks):
        raise BadRow("bad_image", f"the row has {len(marks)} images, and places for {places}")
    for turn in asked:
        turn["content"] = re.sub(TAG, lambda _: next(left), turn["content"])
    return replace(sample, prompt=turns[0]["content"]) if is_raw else sample


def _reference(image: Any) -> Any:
    """Bytes, a path or a URL, from any of the usual wrappings."""
    while isinstance(image, dict):
        image = next((image[key] for key in ("bytes", "image", "image_url", "url", "path") if image.get(key)), None)
    return image


def image_bytes(image: Any, file: str) -> bytes:
    if isinstance(image := _reference(image), bytes):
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


def image_digests(sources: list[Located]) -> list[str]:
    """Names the content of the image files that rows refer to, which the rows themselves do not."""
    found = []

    def note(file: str, image: Any) -> str:
        if isinstance(path := _reference(image), str) and not path.startswith(("data:", "http:", "https:")):
            with contextlib.suppress(OSError, ValueError):  # Reading the row will report it.
                found.append(store.file_digest(_resolved(path, file)))
        return ""

    for file, (_, row) in (record for located in sources if located.files for record in located.records({})):
        if isinstance(row, dict):
            without_images(row, partial(note, file))
    return found
