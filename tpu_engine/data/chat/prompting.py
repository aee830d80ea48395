"""A user's prompt to a finished model is encoded and checked here, for `load`, `serve` and `generate`."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tpu_engine.data.chat.format import ChatFormat, Prompt
from tpu_engine.data.chat.tokenizer import RAW_PROMPTS
from tpu_engine.data.conversations.tools import FunctionJson
from tpu_engine.data.conversations.training_keys import NO_IMAGES
from tpu_engine.data.images.decode import MOST_PIXELS
from tpu_engine.data.images.patches import ImagePatches
from tpu_engine.data.images.processor import ImageReader
from tpu_engine.data.images.references import ImageFiles
from tpu_engine.errors import BadInput
from tpu_engine.recipe.data import Data

MAX_CHARS_PER_TOKEN = 32  # This bounds a prompt's average. Prose has about four.


class PromptTooLong(BadInput):
    """The prompt leaves no room for its answer."""


@dataclass(frozen=True)
class Prompter:
    """A prompter is the part of a model that needs no weights: its chat format, and the tokens that it has room for."""

    chat: ChatFormat
    context: int
    no_images: str = field(default=NO_IMAGES, kw_only=True)  # If the format has no reader of images, this says why.

    def encode(
        self,
        prompt: Prompt,
        chat: bool | None = None,
        tools: list[FunctionJson] | None = None,
        chat_options: Mapping[str, Any] | None = None,
        images: Sequence[ImagePatches] = (),
    ) -> list[int]:
        """Return the ids of a prompt, in the model's chat format. Refuse one that is empty or far too long.

        The prompt has marks for its `images`.
        """
        text = json.dumps([prompt, tools, chat_options], ensure_ascii=False, default=str)
        if len(text) > MAX_CHARS_PER_TOKEN * self.context:  # Tokenising takes over 100 bytes for each character.
            raise PromptTooLong(f"the prompt has {len(text):,} characters, and the context is {self.context} tokens")
        if found := re.search("[\ud800-\udfff]", text):
            raise BadInput(f"the prompt has {found[0]!a}, which is half of a character")
        if not (ids := self.chat.with_options(chat_options or {}).prompt_ids(prompt, tools, chat, images)):
            raise BadInput("the prompt is empty")
        return ids

    def read_images(self, files: ImageFiles, most_pixels: int = MOST_PIXELS) -> list[ImagePatches]:
        """Decode and resize a prompt's images. Raise `BadRow` for one that cannot be read."""
        if not files:
            return []
        if self.chat.images is None:
            raise BadInput(f"the prompt has an image, and {self.no_images}")
        return [self.chat.images.read(file, most_pixels) for file in files.values()]

    def check_room(self, ids: list[int], max_new_tokens: int) -> None:
        if len(ids) + max_new_tokens > self.context:
            asked = f"{len(ids)} prompt tokens and {max_new_tokens} new ones"
            raise PromptTooLong(f"{asked} pass the context of {self.context}")


def as_trained(tokenizer: Any, images: ImageReader | None = None) -> ChatFormat:
    """Return the format in which a finished model was trained to be prompted."""
    return ChatFormat(tokenizer, Data(chat=not tokenizer.init_kwargs.get(RAW_PROMPTS)), images)
