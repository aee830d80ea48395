"""Find the images of a row or a conversation, which may be in its messages or in a column, as paths or embedded."""

import base64
import os
from collections.abc import Callable, Iterator
from typing import Any

from tpu_engine.data.columns import as_list, fold_name, maybe_from_json
from tpu_engine.data.conversations.fields import KeyLog, fold_key
from tpu_engine.data.conversations.messages import Message
from tpu_engine.data.conversations.training_keys import NO_VIDEO
from tpu_engine.data.images.decode import ImageFile, Picture, as_png
from tpu_engine.data.images.marks import TAG, mark_of
from tpu_engine.data.record import BadRow, Row
from tpu_engine.storage import store

ImageFiles = dict[str, ImageFile]
"""These files are keyed by their names."""

_PART_LISTS = ("content", "parts", "value")
_IMAGE_KEYS = (
    *("bytes", "image", "imageurl", "url", "path", "value"),
    *("source", "data", "inlinedata", "filedata", "fileuri", "s3location", "uri"),
)


def image_columns_of(row: Row, log: KeyLog) -> list[str]:
    return [name for name in row if fold_name(name) in ("image", "images") and not log.ignores(name)]


def listed_images(cell: Any) -> list[Any]:
    """List the images in the cell of an `image` or `images` column."""
    return [image for image in as_list(maybe_from_json(cell)) if reference_of(image)]


def image_parts(value: Any, key: str = "") -> Iterator[Row]:
    """Yield the parts that are images, in all the conversations within a value."""
    if isinstance(value, dict):
        for name, item in value.items():
            if isinstance(item, list | dict):
                yield from image_parts(item, name)
    elif isinstance(value, list):
        for item in value:
            if _is_image_part(item, key):
                yield item
            else:
                yield from image_parts(item)


def with_parts_replaced(value: Any, replace: Callable[[Row], Row], key: str = "") -> Any:
    """Return a copy of the value, with another part for each that `image_parts` finds."""
    if isinstance(value, dict):
        return {name: with_parts_replaced(item, replace, name) for name, item in value.items()}
    if isinstance(value, list):
        return [replace(item) if _is_image_part(item, key) else with_parts_replaced(item, replace) for item in value]
    return value


def with_parts_marked(value: Any, load: Callable[[Any], ImageFile], files: ImageFiles) -> Any:
    """Put a mark in the place of each image part, and add its file to `files`. A bare part becomes a tag."""

    def as_text(part: Row) -> Row:
        if reference_of(part) is None:
            return {"type": "text", "text": TAG}
        file = load(part)
        files[file.name] = file
        return {"type": "text", "text": mark_of(file.name)}

    return with_parts_replaced(value, as_text)


def find_images(messages: list[Message], load: Callable[[Any], ImageFile]) -> tuple[list[Message], ImageFiles]:
    """Return a conversation with marks for its images, and their files."""
    if any(reference_of(part) is None for part in image_parts(messages)):
        raise BadRow("bad_image", "a part of the type image holds no image")
    files: ImageFiles = {}
    return with_parts_marked(messages, load, files), files


def _is_image_part(part: Any, key: str) -> bool:
    """Return whether a list's item is an image, going by its type or, in Gemini's and Bedrock's rows, its one key."""
    if not isinstance(part, dict) or fold_key(key) not in _PART_LISTS:
        return False
    if part.get("type") in ("image", "image_url", "input_image"):
        return True
    filled = {name: inside for name, inside in part.items() if inside is not None}
    if len(filled) != 1:
        return False
    ((name, inside),) = filled.items()
    if not isinstance(inside, dict):
        return False
    is_sound_or_video = str(inside.get("mimeType") or inside.get("mime_type")).startswith(("audio/", "video/"))
    is_geminis = fold_key(name) in ("inlinedata", "filedata") and not is_sound_or_video
    return is_geminis or (name == "image" and "source" in inside)


def reference_of(image: Any) -> Any:
    """Unwrap an image, however its provider wraps it, to its bytes, its path or its URL."""
    while isinstance(image, dict):
        inside = {fold_key(key): value for key, value in image.items() if value}
        key = next((key for key in _IMAGE_KEYS if key in inside), "")
        image = inside.get(key)
        if key in ("bytes", "data") and isinstance(image, str) and not image.startswith("data:"):
            image = f"data:;base64,{image}"
    return image


def path_of(image: Any, beside: str) -> str | None:
    """Return where an image's file is, if it names one. A relative path starts from the file `beside`."""
    reference = reference_of(image)
    if not isinstance(reference, str | os.PathLike) or str(reference).startswith(("data:", "http:", "https:")):
        return None
    path = os.fspath(reference).removeprefix("file://")
    return os.path.join(os.path.dirname(beside), path) if store.is_local(path) else path


def load_embedded(image: Any) -> ImageFile:
    """Load an image that is given whole. Nothing is read or fetched."""
    reference = reference_of(image)
    if isinstance(reference, Picture):
        reference = as_png(reference)
    if isinstance(reference, bytes):
        return ImageFile(reference, "an image")
    if not isinstance(reference, str) or not reference.startswith("data:"):
        raise BadRow("bad_image", f"{str(reference)[:100]} is not a data: URL, and images are not downloaded")
    if reference.startswith(("data:video/", "data:audio/")):
        raise BadRow("bad_image", f"a part is {reference[5:10]}, and {NO_VIDEO}")
    try:
        return ImageFile(base64.b64decode(reference.partition(",")[2]), "an image")
    except ValueError:
        raise BadRow("bad_image", "an image's data: URL is not valid base64") from None


def load_image(image: Any, beside: str = "") -> ImageFile:
    """Load an image that is given whole, or by a path from the file `beside`."""
    path = path_of(image, beside)
    if path is None:
        return load_embedded(image)
    label = str(reference_of(image))[:100]
    try:
        return ImageFile(store.read_bytes(path), label)
    except (OSError, ValueError):
        raise BadRow("bad_image", f"there is no image at {label}") from None
