"""Once the chat template has run, each image's tokens take the place of its mark."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from tpu_engine.data.chat.renderer import Passage
from tpu_engine.data.images.marks import MARK
from tpu_engine.data.images.processor import ImageProcessor
from tpu_engine.data.record import BadRow


class Grid(Protocol):
    """An image is so many tokens high and wide."""

    @property
    def height(self) -> int: ...

    @property
    def width(self) -> int: ...


def with_image_tokens(
    passage: Passage, processor: ImageProcessor, tokenizer: Any, grids: Mapping[str, Grid]
) -> Passage:
    """Return the passage with the tokens of its images, which `grids` has by name."""
    marks = list(MARK.finditer(passage.text))
    text = passage.text
    spans = passage.spans
    for mark in reversed(marks):
        if mark[1] not in grids:
            raise BadRow("bad_encoding", "it holds something that is not a Unicode character")
        if any(start <= mark.start() < end for start, end in spans):
            raise BadRow("bad_image", "an image is in the text to train on")
        tokens = processor.tokens_text(tokenizer, grids[mark[1]].height, grids[mark[1]].width)
        text = text[: mark.start()] + tokens + text[mark.end() :]
        grown = len(tokens) - len(mark[0])
        spans = [(start + grown, end + grown) if start > mark.start() else (start, end) for start, end in spans]
    earlier = tuple(with_image_tokens(each, processor, tokenizer, grids) for each in passage.earlier)
    return replace(passage, text=text, spans=spans, earlier=earlier, images=tuple(mark[1] for mark in marks))


def check_image_tokens(ids: np.ndarray | list[int], image_id: int, wanted: int) -> None:
    if np.count_nonzero(np.asarray(ids) == image_id) != wanted:
        raise BadRow("special_token", "beside an image, the text holds the token that stands for one")


def shown_text(tokenizer: Any, ids: list[int], processor: ImageProcessor | None) -> str:
    """Decode tokens for a person to read, with a count in the place of each image's."""
    text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    if processor is None or processor.image_id not in ids:
        return text
    token = tokenizer.convert_ids_to_tokens(processor.image_id)
    between_rows = processor.tokens_text(tokenizer, height=2, width=1).split(token)[1]
    image = f"{re.escape(token)}(?:(?:{re.escape(between_rows)})?{re.escape(token)})*"
    return re.sub(image, lambda found: f"{token}\u00d7{found[0].count(token)}", text)
