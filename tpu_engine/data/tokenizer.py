"""The model's tokenizer, and text made into tokens in the same way for training and for generation."""

import functools
import json
import os
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tpu_engine import store
from tpu_engine.data.chat import BREAK, Chat, Passage
from tpu_engine.data.forms import Form
from tpu_engine.data.layouts import Layouts
from tpu_engine.data.messages import as_turns
from tpu_engine.data.readers.textfiles import decode
from tpu_engine.data.record import BadRow
from tpu_engine.data.rows import TOKEN
from tpu_engine.data.samples import Sample
from tpu_engine.errors import BadInput
from tpu_engine.models.families.t5 import start_id
from tpu_engine.recipe.data import Data

_UNUSABLE = re.compile("[\ud800-\udfff\ufdd0\ufdd1]")


def recipe_template(data: Data) -> str | None:
    """The chat template that the recipe gives, in place or as a file."""
    if data.chat_template is None or re.search(r"\{[{%]", data.chat_template):
        return data.chat_template
    try:
        return decode(store.read_bytes(data.chat_template), data.chat_template)
    except (FileNotFoundError, IsADirectoryError):
        raise BadInput(f"data.chat_template: no file at {data.chat_template}") from None


def model_config(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """As written, since data can be audited for a model that cannot be trained."""
    try:
        return store.read_json(os.path.join(folder, "config.json"))
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise BadInput(f"model.source: config.json is not valid JSON: {error}") from None


def load_tokenizer(folder: str | os.PathLike[str], data: Data) -> Any:
    from transformers import AutoTokenizer  # Slow, and a cache hit has no need of it.

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # The Rust library raises nothing narrower for a damaged file.
        raise BadInput(f"model.source: the tokenizer in {folder} cannot be read: {error}") from None
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise BadInput(f"model.source: {folder} has no tokenizer.json")
    if template := recipe_template(data):
        tokenizer.chat_template = template
    config = model_config(folder)
    tokenizer.target_start = start_id(config) if config.get("model_type") == "t5" else None
    return tokenizer


def stop_ids(tokenizer: Any) -> list[int]:
    """EOS, and the token with which the chat template ends the assistant's turn."""
    try:
        end = tokenizer.encode(Chat(tokenizer, {}).end_of_turn, add_special_tokens=False)
    except BadInput:  # No template, or none that training would have used.
        end = []
    return [i for i in dict.fromkeys([tokenizer.eos_token_id, *(end if len(end) == 1 else ())]) if i is not None]


def listed_stop_ids(tokenizer: Any) -> list[int]:
    """The tokens at which transformers stops, by the settings in the tokenizer's folder."""
    settings_file = os.path.join(tokenizer.name_or_path, "generation_config.json")
    settings = store.read_json(settings_file) if os.path.exists(settings_file) else model_config(tokenizer.name_or_path)
    listed = settings.get("eos_token_id")
    if listed is None:
        return []
    return listed if isinstance(listed, list) else [listed]


def generation_stop_ids(tokenizer: Any) -> list[int]:
    """Where an answer ends: in evaluation, in `load`, and in transformers after an export."""
    return list(dict.fromkeys(listed_stop_ids(tokenizer) + stop_ids(tokenizer)))


def encode_prompt(tokenizer: Any, data: Data, prompt: str | list[dict[str, Any]]) -> list[int]:
    """The ids to generate an answer from."""
    return _encode(tokenizer, data, prompt, None)


def encode_answered(tokenizer: Any, data: Data, prompt: str | list[dict[str, Any]], answer: str) -> list[int]:
    """The ids that a reward model scores: one side of a pair, untruncated."""
    try:
        return _encode(tokenizer, data, prompt, answer)
    except BadInput:
        if answer:
            raise
        return _encode(tokenizer, data, prompt, " ")  # Some templates refuse an empty turn, and a policy may write one.


def _encode(tokenizer: Any, data: Data, prompt: str | list[dict[str, Any]], answer: str | None) -> list[int]:
    encoder = _encoder(tokenizer, data.model_dump_json(include={"chat", "chat_options"}))
    if isinstance(prompt, str) and (start := getattr(tokenizer, "target_start", None)) is not None:
        if start in (source := tokenizer.encode(prompt, add_special_tokens=False)):
            raise BadInput(f"the prompt cannot hold {tokenizer.decode([start])}, with which the decoder starts")
        return [*source, tokenizer.eos_token_id, start]
    try:
        if isinstance(prompt, str) and not encoder.uses_chat:
            text = prompt + (answer or "")
            passage = Passage(text, [] if answer is None else [(len(prompt), len(text))], is_raw=True)
        else:
            turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else as_turns(prompt, "messages")
            turns += [] if answer is None else [{"role": "assistant", "content": answer}]
            passage = Passage(encoder.chat.text(turns, prompt=answer is None), [])
    except BadRow as error:
        raise BadInput(f"the prompt cannot be used: {error}") from None
    return encoder.tokens(passage, encoder.encode([passage])[0])["ids"].tolist()


@functools.lru_cache(4)
def _encoder(tokenizer: Any, settings: str) -> "Encoder":
    return Encoder(tokenizer, Data.model_validate_json(settings))


class Encoder:
    """Three steps, so that the middle one, which leaves Python and uses every core, can run beside the others."""

    def __init__(self, tokenizer: Any, data: Data) -> None:
        self.tokenizer, self.options = tokenizer, data.chat_options
        self.uses_chat = data.chat and bool(tokenizer.chat_template)
        bare, whole = (tokenizer.encode("a", add_special_tokens=add) for add in (False, True))
        self._prefix = whole[: whole.index(bare[0])] if bare else []
        self._backend = self._copy(literal=False)

    @functools.cached_property
    def chat(self) -> Chat:
        if not self.tokenizer.chat_template:
            raise BadInput("this is a conversation, and the tokenizer has no chat template; set data.chat_template")
        return Chat(self.tokenizer, self.options)

    # Models with a source or with images override these three.

    def form(self, usual: Form) -> Form:
        return usual

    def read(self, layouts: Layouts, row: Any, file: str) -> tuple[str, Sample]:
        return layouts.read(row)

    def write_extras(
        self, column: Callable[[str], np.ndarray], bounds: np.ndarray, folder: str, digest: Any
    ) -> dict[str, Any]:
        """What else `Rows` needs. `column` gives a field of the pool's index for each example; `bounds` makes rows."""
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
        ids, shift = encoding.ids, 0
        if passage.is_raw:
            ids = self.with_prefix(ids)
            shift = len(ids) - len(encoding)
            ids += (
                [] if not passage.spans or ids[-1:] == [self.tokenizer.eos_token_id] else [self.tokenizer.eos_token_id]
            )
        tokens = np.zeros(len(ids), TOKEN)
        tokens["ids"] = ids
        for start, end in passage.spans:  # A token that lies across a span's edge is supervised.
            first, last, after = (_token_at(encoding, char, len(passage.text)) for char in (start, end - 1, end))
            tokens["supervised"][max(first + shift, 1) : None if passage.is_raw else max(last + 1, after)] = True
        return tokens

    def with_prefix(self, ids: list[int]) -> list[int]:
        """With the BOS that the tokenizer would add, unless the text brought its own."""
        return ids if ids[: len(self._prefix)] == self._prefix else self._prefix + ids

    @functools.cached_property
    def _literal(self) -> Any:
        return self._copy(literal=True)

    def _copy(self, literal: bool) -> Any:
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
        if (token := encoding.char_to_token(position)) is not None:
            return token
    return len(encoding)
