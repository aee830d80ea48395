"""A row with images is read as one of text, in which a mark stands for each image."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tpu_engine.data.columns import as_json
from tpu_engine.data.conversations.fields import KeyLog
from tpu_engine.data.images.marks import MARK, TAG, count_tags, names_in, with_marks, with_tags
from tpu_engine.data.images.references import (
    ImageFiles,
    image_columns_of,
    image_parts,
    listed_images,
    load_embedded,
    load_image,
    path_of,
    reference_of,
    with_parts_marked,
    with_parts_replaced,
)
from tpu_engine.data.layouts.sample import Sample
from tpu_engine.data.layouts.to_sample import RowParser
from tpu_engine.data.record import BadRow, Row
from tpu_engine.data.rows import PromptNote
from tpu_engine.data.sources.locate import LocatedSource, SourceReader
from tpu_engine.storage import store


class RowWithImages(NamedTuple):
    layout: str
    sample: Sample
    files: ImageFiles


def read_with_images(parser: RowParser, row: Any, file: str) -> RowWithImages:
    """Read a row of the data file `file`. In a row with no image part or column, a tag is only text."""
    columns = image_columns_of(row, parser.log) if isinstance(row, dict) else []
    if not isinstance(row, dict) or not (columns or any(_parts_of(row, parser.log))):
        return RowWithImages(*parser.read(row), {})
    load = partial(load_image, beside=file)
    listed = [load(image) for name in columns for image in listed_images(row[name])]
    files = {each.name: each for each in listed}
    names = [each.name for each in listed]
    others = {name: cell for name, cell in row.items() if name not in columns}
    used = {name: cell for name, cell in others.items() if not parser.log.ignores(name)}
    layout, sample = parser.read(others | with_parts_marked(used, load, files))
    return RowWithImages(layout, _with_own_note(_with_listed(sample, names)), files)


def _parts_of(row: Row, log: KeyLog) -> Iterator[Row]:
    return image_parts(
        {name: cell for name, cell in row.items() if isinstance(cell, list | dict) and not log.ignores(name)}
    )


def _with_listed(sample: Sample, names: list[str]) -> Sample:
    """Put the marks of a column's images in the place of the sample's tags or, without tags, before the user's text."""
    if isinstance(sample.prompt, str):
        (message,) = _placed([{"role": "user", "content": sample.prompt}], names)
        return replace(sample, prompt=message["content"])
    in_prompt = len(sample.prompt)
    conversations = [_placed(sample.prompt + answer, names) for answer in sample.answers or [[]]]
    answers = [conversation[in_prompt:] for conversation in conversations[: len(sample.answers)]]
    return replace(sample, prompt=conversations[0][:in_prompt], answers=answers)


def _placed(messages: list[Row], names: list[str]) -> list[Row]:
    first = next((place for place, message in enumerate(messages) if message["role"] == "user"), None)
    if first is not None and not count_tags(messages):
        led = messages[first] | {"content": TAG * len(names) + messages[first]["content"]}
        messages = [*messages[:first], led, *messages[first + 1 :]]
    if count_tags(messages) != len(names):
        raise BadRow("bad_image", f"the row has {len(names)} images, and places for {count_tags(messages)}")
    return with_marks(messages, names)


def _with_own_note(sample: Sample) -> Sample:
    """Give the note's prompt a tag for each of its images, and list their names beside it."""
    if sample.note is None:
        return sample
    prompt = sample.prompt
    if not isinstance(prompt, str):
        messages = prompt + (sample.answers[0] if sample.answers else [])
        noted = sample.note["prompt"]
        prompt = messages[0]["content"] if isinstance(noted, str) else messages[: len(noted)]
    if not names_in(prompt):
        return sample
    note: PromptNote = {**sample.note, "prompt": with_tags(prompt), "images": names_in(prompt)}
    cells = sample.cells and json.loads(MARK.sub(TAG, as_json(sample.cells)))
    return replace(sample, note=note, cells=cells)


def with_portable_images(row: Row, file: str, output: str) -> Row:
    """Return a row of `file` so that it can be written to the JSON Lines file `output`, and still has its images."""
    is_beside = os.path.dirname(store.absolute(file)) == os.path.dirname(store.absolute(output))

    def portable(image: Any) -> Any:
        if path := path_of(image, file):
            return image if is_beside else path
        return load_embedded(image).as_url() if isinstance(reference_of(image), bytes) else image

    def portable_part(part: Row) -> Row:
        moved = portable(part)
        return part if moved is part else {"type": "image", "image": moved}

    moved = with_parts_replaced(row, portable_part)
    for name in image_columns_of(row, KeyLog()):
        images = listed_images(row[name])
        if (found := list(map(portable, images))) != images:
            moved[name] = found[0] if isinstance(row[name], str | dict | bytes) and len(found) == 1 else found
    return moved


def image_digests(sources: list[LocatedSource]) -> list[str]:
    """Return a digest of each image file that the rows refer to. The rows' own digest does not cover those."""
    digests = []
    for source in (source for source in sources if source.files):
        for path in _image_paths(source):
            with contextlib.suppress(OSError, ValueError):  # Reading the row will report it.
                digests.append(store.file_digest(path))
    return digests


def _image_paths(source: LocatedSource) -> list[str]:
    """List the files that a source's rows name. The list is kept, so that rows of text alone are not read again."""
    memo = str(store.cache_dir("image-paths") / store.digest([source.identity(), source.files, source.settings.ignore]))
    if store.exists(memo):
        return store.read_json(memo)["paths"]
    log = KeyLog(source.settings.ignore)
    paths: list[str] = []
    for file, record in SourceReader(source).records():
        if isinstance(row := record.value, dict):
            listed = [image for name in image_columns_of(row, log) for image in listed_images(row[name])]
            paths += filter(None, (path_of(image, file) for image in [*listed, *_parts_of(row, log)]))
    store.write_json(memo, {"paths": paths})
    return paths
