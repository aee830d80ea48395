"""Prompts wait in a file, and their answers are kept in a folder of parts, from which killed work resumes.

A part is named FIRST-END.jsonl, after the prompts that it answers, and has a line with the replies to each.
"""

import hashlib
import itertools
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any, NamedTuple, NotRequired, TypedDict

from tpu_engine.data.chat.call_formats import ToolCall
from tpu_engine.data.chat.format import Prompt
from tpu_engine.data.chat.reply_reader import Reply
from tpu_engine.data.conversations.tools import FunctionJson
from tpu_engine.data.images.marks import names_in
from tpu_engine.data.images.patches import patches_of
from tpu_engine.data.images.processor import ImageReader
from tpu_engine.data.images.references import ImageFiles
from tpu_engine.protocol.progress import Progress
from tpu_engine.protocol.stages.generate import FORMAT, PromptFile
from tpu_engine.storage import store
from tpu_engine.storage.json_lines import as_line, read_lines

PART_SECONDS = 10  # A kill costs the answers of about so long, and those that were being written.
PART_ANSWERS = 2000


class PromptImages(TypedDict):
    urls: list[str]  # These `data:` URLs hold the images' files, in the prompt's order.
    limit: tuple[int, bool] | None  # The prompt's ids were made under this `ImageLimit`.
    largest: int  # No image has more tokens.


class NumberedPrompt(TypedDict):
    number: int  # The draws depend on this.
    prompt: Prompt
    tools: list[FunctionJson] | None
    ids: list[int]  # An endpoint's prompts have none.
    is_raw: bool
    room: int  # An answer may have so many tokens.
    images: NotRequired[PromptImages]


def with_images(prompt: NumberedPrompt, files: ImageFiles, reader: ImageReader | None) -> NumberedPrompt:
    """Add the files of the images for which a prompt has marks, and how the model's `reader` resizes them."""
    if not files:
        return prompt
    urls = [files[name].as_url() for name in names_in(prompt["prompt"])]
    largest = max((image.tokens for image in patches_of(prompt["ids"])), default=0)
    return prompt | {"images": PromptImages(urls=urls, limit=reader.limit if reader else None, largest=largest)}


class Part(NamedTuple):
    first: int
    end: int

    @property
    def name(self) -> str:
        return f"{self.first:09}-{self.end:09}.jsonl"


def write_prompts(uri: str, prompts: Iterable[NumberedPrompt]) -> PromptFile:
    digest = hashlib.sha256()
    count = 0
    longest = 0
    largest_image = 0
    with store.writing(uri) as path, path.open("wb") as file:
        for prompt in prompts:
            line = as_line(prompt)
            file.write(line)
            digest.update(line)
            count += 1
            longest = max(longest, len(prompt["ids"]))
            largest_image = max(largest_image, prompt["images"]["largest"] if "images" in prompt else 0)
    return PromptFile(
        uri=uri, digest=digest.hexdigest()[:16], count=count, longest=longest, largest_image=largest_image
    )


def read_prompts(prompts: PromptFile, first: int = 0) -> Iterator[NumberedPrompt]:
    return itertools.islice(read_lines(str(store.local_file(prompts.uri))), first, None)


def parts_of(folder: str) -> list[Part]:
    named = (re.fullmatch(r"(\d+)-(\d+)\.jsonl", name) for name in store.files(folder))
    return sorted(Part(int(found[1]), int(found[2])) for found in named if found)


def read_part(folder: str, part: Part) -> list[list[Reply]]:
    uri = store.join(folder, part.name)
    try:
        groups = [[_as_reply(fields) for fields in line] for line in read_lines(uri)]
    except (TypeError, LookupError):
        groups = []
    if len(groups) != part.end - part.first:
        raise store.DamagedFile(f"{uri} is damaged")
    return groups


def read_samples(folder: str) -> Iterator[list[Reply]]:
    """Yield the replies to each prompt, in order."""
    for part in parts_of(folder):
        yield from read_part(folder, part)


def resume_point(folder: str) -> int:
    """Count the prompts that are answered. Whatever follows a missing or a damaged part is removed."""
    store.remove(store.join(folder, store.MANIFEST))
    parts = parts_of(folder)
    progress = Progress("reading the answers so far", len(parts))
    done = 0
    for part in parts:
        if part.first == done and _is_whole(folder, part):
            done = part.end
        else:
            store.remove(store.join(folder, part.name))
        progress.advance()
    return done


def write_samples(folder: str, first: int, total: int, groups: Iterable[list[Reply]]) -> None:
    """Add the replies to the prompts from `first` on, and seal the folder."""
    progress = Progress("sampling answers", total)
    progress.advance(first)
    lines = []
    began = time.monotonic()
    for end, group in enumerate(groups, first + 1):
        lines.append(as_line([asdict(reply) for reply in group]))
        is_due = len(lines) * len(group) >= PART_ANSWERS or time.monotonic() - began >= PART_SECONDS
        if is_due or end == total:
            store.write_bytes(store.join(folder, Part(end - len(lines), end).name), b"".join(lines))
            lines = []
            began = time.monotonic()
        progress.advance()
    store.seal(folder, {"prompts": total}, FORMAT)


def _is_whole(folder: str, part: Part) -> bool:
    try:
        read_part(folder, part)
    except store.DamagedFile:
        return False
    return True


def _as_reply(fields: dict[str, Any]) -> Reply:
    return replace(Reply(**fields), calls=[ToolCall(*call) for call in fields["calls"]])
