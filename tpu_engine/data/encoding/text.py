"""Turn a sample into tokens, and mark those that are trained on."""

import functools
import json
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tpu_engine.data.chat.dialect import BREAK, ChatDialect
from tpu_engine.data.chat.renderer import ChatRenderer, Passage
from tpu_engine.data.chat.turns import reasoning_of
from tpu_engine.data.encoding.example_types import ExampleType
from tpu_engine.data.encoding.long_text import WINDOW_CHARS, LongEncoding, encode_long
from tpu_engine.data.images.processor import ImageProcessor
from tpu_engine.data.layouts.sample import Sample
from tpu_engine.data.layouts.to_sample import RowParser
from tpu_engine.data.record import BadRow
from tpu_engine.data.rows import TOKEN, ArrayWriter, ManifestExtras
from tpu_engine.errors import BadInput
from tpu_engine.recipe.data import Data

_UNUSABLE = re.compile("[\ud800-\udfff\ufdd0\ufdd1]")

Column = Callable[[str], np.ndarray]
"""Such a function gives a field of the pool's index for each stored example."""


class TextEncoder:
    """An encoder makes a sample's tokens in three steps: `passages`, `encode` and `tokens`.

    The middle one leaves Python and uses every core, so it can run beside the others.
    """

    def __init__(self, tokenizer: Any, data: Data, images: ImageProcessor | None = None) -> None:
        self.tokenizer = tokenizer
        self.images = images
        self.options = data.chat_options
        self.uses_chat = data.chat and bool(tokenizer.chat_template)
        self.conversations = 0  # The template has written so many samples with answers.
        self.switched_to_thinking = 0  # So many of those had reasoning that switched its thinking on.
        self._backend = self._copy(literal=False)

    @functools.cached_property
    def _prefix(self) -> list[int]:
        """Return the ids that lead raw text: the tokenizer's own additions, or a BOS that only the template adds."""
        bare = self.tokenizer.encode("a", add_special_tokens=False)
        whole = self.tokenizer.encode("a", add_special_tokens=True)
        if bare and whole.index(bare[0]):
            return whole[: whole.index(bare[0])]
        try:
            has_bos = self.tokenizer.chat_template and ChatDialect(self.tokenizer, self.options).opens_with_bos
        except BadInput:  # Raw text needs no template that works.
            return []
        return [self.tokenizer.bos_token_id] if has_bos else []

    @functools.cached_property
    def chat(self) -> ChatRenderer:
        if not self.tokenizer.chat_template:
            raise BadInput("this is a conversation, and the tokenizer has no chat template; set data.chat_template")
        return ChatRenderer(self.tokenizer, self.options, self.images)

    @property
    def used_chat(self) -> ChatRenderer | None:
        """Return the chat renderer if some row was a conversation, and otherwise None."""
        return vars(self).get("chat")

    # Models with a source or with images override these four.

    def example_type(self, usual: ExampleType) -> ExampleType:
        return usual

    def read(self, parser: RowParser, row: Any, file: str) -> tuple[str, Sample]:
        return parser.read(row)

    def finish(self, example: np.ndarray, start: int) -> None:
        """Give an example's tokens their last changes, before the pool keeps them from its byte `start`."""

    def write_extras(self, column: Column, row_starts: np.ndarray, writer: ArrayWriter) -> ManifestExtras:
        """Write what else `Rows` needs. `row_starts` has the example at which each row starts, and the total."""
        return {}

    def passages(self, sample: Sample, prompted: bool = True) -> list[Passage]:
        """Render the prompt with each answer or, if there is none, ready for one.

        If `prompted` is false, the model will only read the answers.
        """
        if not sample.answers and isinstance(sample.prompt, str):
            passages = [Passage(sample.prompt, [], is_raw=True)]
        elif not sample.answers:
            self.chat.check(sample.prompt, sample.tools)
            passages = [Passage(self.chat.text(sample.prompt, sample.tools, prompt=True), [])]
        elif isinstance(sample.prompt, str):
            if self.tokenizer.eos_token_id is None:
                raise BadInput("the tokenizer has no EOS token to end this row with")
            texts = [sample.prompt + answer for answer in sample.answers]
            passages = [Passage(text, [(len(sample.prompt), len(text))], is_raw=True) for text in texts]
        else:
            chat = self.chat
            self.conversations += 1
            if prompted and any(reasoning_of(turn) for answer in sample.answers for turn in answer):
                chat = self.chat.thinking
                if chat is not self.chat:
                    self.switched_to_thinking += 1
            passages = [chat.passage(sample.prompt, answer, sample.tools, prompted) for answer in sample.answers]
        if any(_UNUSABLE.search(passage.text) for passage in passages):
            raise BadRow("bad_encoding", "it holds something that is not a Unicode character")
        return passages

    def encode(self, passages: list[Passage]) -> list[Any]:
        usual = [passage.text for passage in passages if _is_batchable(passage)]
        others = [passage for passage in passages if not _is_batchable(passage)]
        together = iter(self._backend.encode_batch(usual, add_special_tokens=False))
        with ThreadPoolExecutor() as threads:
            alone = threads.map(_encode_alone, others, [self._backend_for(passage) for passage in others])
            return [next(together if _is_batchable(passage) else alone) for passage in passages]

    def tokens(self, passage: Passage, encoding: Any) -> np.ndarray:
        """Return all of a passage's tokens with their labels, however many they are. Truncation comes later."""
        ids = encoding.ids
        before: list[int] = []
        after = []
        if passage.is_raw:
            if list(ids[: len(self._prefix)]) != self._prefix:  # The text may have brought its own BOS.
                before = self._prefix
            if passage.spans and self.tokenizer.eos_token_id not in ids[-1:]:
                after = [self.tokenizer.eos_token_id]
        shift = len(before)
        tokens = np.zeros(shift + len(ids) + len(after), TOKEN)
        tokens["ids"][:shift] = before
        tokens["ids"][shift : shift + len(ids)] = ids
        tokens["ids"][shift + len(ids) :] = after
        size = len(passage.text)
        for start, end in passage.spans:  # A token that lies across a span's edge is supervised.
            first = max(_token_at(encoding, start, size) + shift, 1)
            stop = len(tokens)
            if not passage.is_raw:
                stop = max(_token_at(encoding, end - 1, size) + 1, _token_at(encoding, end, size))
            tokens["supervised"][first:stop] = True
        if passage.is_raw:
            return tokens
        for start, _ in reversed(passage.spans):
            if passage.text[start - 1 : start] == "\n" and passage.text[start].isspace():
                tokens = self._split_token_at(tokens, passage, encoding, start)
        return tokens

    def _split_token_at(self, tokens: np.ndarray, passage: Passage, encoding: Any, start: int) -> np.ndarray:
        """Split a token that lies across the line break at which a prompt ends, as sampling would."""
        place = _token_at(encoding, start, len(passage.text))
        joined = self._backend.decode([int(tokens["ids"][place])])
        if place != _token_at(encoding, start - 1, len(passage.text)) or not joined.isspace():
            return tokens
        prompt = passage.text[:start]
        size = next((n for n in reversed(range(1, len(joined))) if prompt.endswith(joined[:n])), 0)
        before, after = self._backend.encode_batch([joined[:size], joined[size:]], add_special_tokens=False)
        parts = np.zeros(len(before) + len(after), TOKEN)
        parts["ids"] = [*before.ids, *after.ids]
        parts["supervised"][len(before) :] = True
        return np.concatenate([tokens[:place], parts, tokens[place + 1 :]])

    def _backend_for(self, passage: Passage) -> Any:
        return self._literal if BREAK in passage.text else self._backend

    @functools.cached_property
    def _literal(self) -> Any:
        return self._copy(literal=True)

    def _is_mark(self, token: str) -> bool:
        return token == self.chat.end_of_turn or (bool(token.strip()) and token in self.tokenizer.chat_template)

    def _copy(self, literal: bool) -> Any:
        """Copy the tokenizer's backend, without its additions. A `literal` copy reads typed special tokens as text."""
        backend = self.tokenizer.backend_tokenizer
        # Post-processors shift offsets, and a saved tokenizer may be set to truncate.
        spec = json.loads(backend.to_str()) | {"post_processor": None, "truncation": None, "padding": None}
        if literal:  # Special tokens are matched first; then BREAK is removed, and what it was in is just text.
            unbreak = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
            spec["normalizer"] = {"type": "Sequence", "normalizers": [unbreak, *filter(None, [spec["normalizer"]])]}
            for token in spec["added_tokens"]:
                if token["special"] or self._is_mark(token["content"]):
                    token["normalized"] = False
            if spec["model"]["type"] == "Unigram":  # It has them as ordinary pieces too, so keep them in two parts.
                specials = [token["content"] for token in spec["added_tokens"] if token["special"]]
                pattern = {"Regex": "|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in specials)}
                split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
                spec["pre_tokenizer"] = {
                    "type": "Sequence",
                    "pretokenizers": [*filter(None, [spec["pre_tokenizer"]]), split],
                }
        return type(backend).from_str(json.dumps(spec))


def _is_batchable(passage: Passage) -> bool:
    return len(passage.text) <= WINDOW_CHARS and BREAK not in passage.text


def _encode_alone(passage: Passage, backend: Any) -> LongEncoding:
    edges = [char for start, end in passage.spans for char in (max(start - 1, 0), start, end - 1, end)]
    return encode_long(backend, passage.text, edges)


def _token_at(encoding: Any, char: int, size: int) -> int:
    """Return the index of the token that holds the character or, where the tokenizer dropped it, of the next token."""
    for position in range(char, size):
        token = encoding.char_to_token(position)
        if token is not None:
            return token
    return len(encoding)
