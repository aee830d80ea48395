"""From a sample to its tokens, with those that are trained on marked."""

import functools
import json
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tpu_engine.data.array_files import ArrayWriter
from tpu_engine.data.chat import BREAK, ChatRenderer, Passage
from tpu_engine.data.forms import Form
from tpu_engine.data.layouts import RowParser
from tpu_engine.data.record import BadRow
from tpu_engine.data.rows import TOKEN, ManifestExtras
from tpu_engine.data.samples import Sample
from tpu_engine.errors import BadInput
from tpu_engine.recipe.data import Data

_UNUSABLE = re.compile("[\ud800-\udfff\ufdd0\ufdd1]")

Column = Callable[[str], np.ndarray]
"""Gives a field of the pool's index for each stored example."""


class TextEncoder:
    """Makes a sample's tokens in three steps: `passages`, `encode` and `tokens`.

    The middle one leaves Python and uses every core, so it can run beside the others.
    """

    def __init__(self, tokenizer: Any, data: Data) -> None:
        self.tokenizer = tokenizer
        self.options = data.chat_options
        self.uses_chat = data.chat and bool(tokenizer.chat_template)
        bare = tokenizer.encode("a", add_special_tokens=False)
        whole = tokenizer.encode("a", add_special_tokens=True)
        self._prefix = whole[: whole.index(bare[0])] if bare else []
        self._backend = self._copy(literal=False)

    @functools.cached_property
    def chat(self) -> ChatRenderer:
        if not self.tokenizer.chat_template:
            raise BadInput("this is a conversation, and the tokenizer has no chat template; set data.chat_template")
        return ChatRenderer(self.tokenizer, self.options)

    @property
    def used_chat(self) -> ChatRenderer | None:
        """`chat`, if some row was a conversation."""
        return vars(self).get("chat")

    # Models with a source or with images override these three.

    def form(self, usual: Form) -> Form:
        return usual

    def read(self, parser: RowParser, row: Any, file: str) -> tuple[str, Sample]:
        return parser.read(row)

    def write_extras(self, column: Column, row_starts: np.ndarray, writer: ArrayWriter) -> ManifestExtras:
        """Write what else `Rows` needs. `row_starts` has the example at which each row starts, and the total."""
        return {}

    def passages(self, sample: Sample) -> list[Passage]:
        """The prompt with each answer or, if there is none, ready for one."""
        if not sample.answers and isinstance(sample.prompt, str):
            passages = [Passage(sample.prompt, [], is_raw=True)]
        elif not sample.answers:
            self.chat.passage(sample.prompt, [], sample.tools)  # It refuses turns that the template would drop.
            passages = [Passage(self.chat.text(sample.prompt, sample.tools, prompt=True), [])]
        elif isinstance(sample.prompt, str):
            if self.tokenizer.eos_token_id is None:
                raise BadInput("the tokenizer has no EOS token to end this row with")
            texts = [sample.prompt + answer for answer in sample.answers]
            passages = [Passage(text, [(len(sample.prompt), len(text))], is_raw=True) for text in texts]
        else:
            passages = [self.chat.passage(sample.prompt, answer, sample.tools) for answer in sample.answers]
        if any(_UNUSABLE.search(passage.text) for passage in passages):
            raise BadRow("bad_encoding", "it holds something that is not a Unicode character")
        return passages

    def encode(self, passages: list[Passage]) -> list[Any]:
        encodings = self._backend.encode_batch([passage.text for passage in passages], add_special_tokens=False)
        for i, passage in enumerate(passages):
            if BREAK in passage.text:
                encodings[i] = self._literal.encode(passage.text, add_special_tokens=False)
        return encodings

    def tokens(self, passage: Passage, encoding: Any) -> np.ndarray:
        ids = encoding.ids
        shift = 0
        if passage.is_raw:
            ids = self.with_prefix(ids)
            shift = len(ids) - len(encoding)
            if passage.spans and ids[-1:] != [self.tokenizer.eos_token_id]:
                ids.append(self.tokenizer.eos_token_id)
        tokens = np.zeros(len(ids), TOKEN)
        tokens["ids"] = ids
        size = len(passage.text)
        for start, end in passage.spans:  # A token that lies across a span's edge is supervised.
            first = max(_token_at(encoding, start, size) + shift, 1)
            stop = len(ids)
            if not passage.is_raw:
                stop = max(_token_at(encoding, end - 1, size) + 1, _token_at(encoding, end, size))
            tokens["supervised"][first:stop] = True
        return tokens

    def with_prefix(self, ids: list[int]) -> list[int]:
        """The ids after the BOS that the tokenizer would add, unless the text brought its own."""
        return ids if ids[: len(self._prefix)] == self._prefix else self._prefix + ids

    @functools.cached_property
    def _literal(self) -> Any:
        return self._copy(literal=True)

    def _copy(self, literal: bool) -> Any:
        """The tokenizer's backend, without its additions. A `literal` one reads typed special tokens as text."""
        backend = self.tokenizer.backend_tokenizer
        # Post-processors shift offsets, and a saved tokenizer may be set to truncate.
        spec = json.loads(backend.to_str()) | {"post_processor": None, "truncation": None, "padding": None}
        if literal:  # Special tokens are matched first; then BREAK is removed, and what it was in is just text.
            unbreak = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
            spec["normalizer"] = {"type": "Sequence", "normalizers": [unbreak, *filter(None, [spec["normalizer"]])]}
            for token in spec["added_tokens"]:
                token["normalized"] &= not token["special"] and token["content"] != self.chat.end_of_turn
            if spec["model"]["type"] == "Unigram":  # It has them as ordinary pieces too, so keep them in two parts.
                specials = [token["content"] for token in spec["added_tokens"] if token["special"]]
                pattern = {"Regex": "|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in specials)}
                split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
                spec["pre_tokenizer"] = {
                    "type": "Sequence",
                    "pretokenizers": [*filter(None, [spec["pre_tokenizer"]]), split],
                }
        return type(backend).from_str(json.dumps(spec))


def _token_at(encoding: Any, char: int, size: int) -> int:
    """The token that holds the character or, where the tokenizer dropped it, the next token."""
    for position in range(char, size):
        token = encoding.char_to_token(position)
        if token is not None:
            return token
    return len(encoding)
