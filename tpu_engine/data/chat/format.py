"""A model's chat format writes messages as tokens, and reads sampled tokens back into a message.

Training, evaluation, rewards, `generate` and `serve` all go through it, so they prompt and read a model alike.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tpu_engine.data.chat.call_formats import FORMATS, ToolCall
from tpu_engine.data.chat.dialect import PROBE_CALLING, PROBE_FUNCTION, PROBE_QUESTION, PROBE_TOOLS, special_tokens
from tpu_engine.data.chat.renderer import Passage
from tpu_engine.data.chat.reply_reader import Reply, ReplyReader
from tpu_engine.data.chat.reply_syntax import MarkedText, ReplySyntax
from tpu_engine.data.chat.tokenizer import generation_stop_ids, is_stop_token
from tpu_engine.data.conversations.messages import Message, as_messages
from tpu_engine.data.conversations.tools import FunctionJson
from tpu_engine.data.encoding.image_tokens import check_image_tokens, with_image_tokens
from tpu_engine.data.encoding.text import TextEncoder
from tpu_engine.data.images.patches import ImagePatches, ImagePrompt, place
from tpu_engine.data.images.processor import ImageReader
from tpu_engine.data.layouts.sample import Sample
from tpu_engine.data.record import BadRow
from tpu_engine.errors import BadInput
from tpu_engine.recipe.data import Data

Prompt = str | list[Message]
PROMPT_END = 32  # So many tokens hold all that a template writes to open the assistant's turn.
BODY_MARKS = ("<|message|>", "<|content_text|>")


class _Parsing(NamedTuple):
    """A reader needs both the syntax of a turn, and the decoder that marks that syntax's tokens."""

    syntax: ReplySyntax
    text: MarkedText

    def reader(self, prompt: Sequence[int], tools: list[FunctionJson]) -> ReplyReader:
        return ReplyReader(self.syntax, self.text, self.text.decode(prompt[-PROMPT_END:]), tools)


class ChatFormat:
    """A chat format is a tokenizer with its template, used as `data.chat` and `data.chat_options` say."""

    def __init__(self, tokenizer: Any, data: Data, images: ImageReader | None = None) -> None:
        self.tokenizer = tokenizer
        self.images = images
        self.data = data
        self.stop_ids = tuple(generation_stop_ids(tokenizer))
        self._with_options = functools.lru_cache(4)(self._from_settings)

    @functools.cached_property
    def encoder(self) -> TextEncoder:
        return TextEncoder(self.tokenizer, self.data, self.images.processor if self.images else None)

    @property
    def uses_chat(self) -> bool:
        """Return whether a string prompt is a user's turn. Otherwise it is continued as it is."""
        return self.data.chat and bool(self.tokenizer.chat_template)

    def with_options(self, options: Mapping[str, Any]) -> "ChatFormat":
        """Return this format with more variables for its template."""
        if not options:
            return self
        checked = Data(chat_options={**self.data.chat_options, **options})
        return self._with_options(checked.model_dump_json())  # The cache needs a key that can be hashed.

    def _from_settings(self, settings: str) -> "ChatFormat":
        options = Data.model_validate_json(settings).chat_options
        return ChatFormat(self.tokenizer, self.data.model_copy(update={"chat_options": options}), self.images)

    def prompt_ids(
        self,
        prompt: Prompt,
        tools: list[FunctionJson] | None = None,
        chat: bool | None = None,
        images: Sequence[ImagePatches] = (),
    ) -> list[int]:
        """Return the ids to generate an answer from. The prompt has marks for its `images`.

        A string is a user's turn or raw text as in training, unless `chat` says otherwise.
        """
        target_start = getattr(self.tokenizer, "target_start", None)
        if isinstance(prompt, str) and target_start is not None:
            source = self.tokenizer.encode(prompt, add_special_tokens=False)
            if target_start in source:
                start = self.tokenizer.decode([target_start])
                raise BadInput(f"the prompt cannot hold {start}, with which the decoder starts")
            return [*source, self.tokenizer.eos_token_id, target_start]
        try:
            if self.is_raw(prompt, chat):
                return self.ids_of(self.encoder.passages(Sample(prompt, []))[0], images)
            turns = as_turns(prompt)
            if tools:
                self.encoder.chat.check(turns, tools)
            return self.ids_of(Passage(self.encoder.chat.text(turns, tools, prompt=True), []), images)
        except BadRow as error:
            raise BadInput(f"the prompt cannot be used: {error}") from None

    def answered_ids(self, prompt: Prompt, answer: str, images: Sequence[ImagePatches] = ()) -> list[int]:
        """Return the ids of a prompt with an answer, untruncated, as a reward model scores them."""
        if isinstance(prompt, str) and self.is_raw(prompt):
            return self.ids_of(Passage(prompt + answer, [(len(prompt), len(prompt + answer))], is_raw=True), images)
        try:
            turns = [*as_turns(prompt), {"role": "assistant", "content": answer}]
            return self.ids_of(Passage(self.encoder.chat.text(turns), []), images)
        except BadRow as error:
            if answer:
                raise BadInput(f"the prompt cannot be used: {error}") from None
            return self.answered_ids(
                prompt, " ", images
            )  # Some templates refuse an empty turn, and a policy may write one.

    def is_raw(self, prompt: Prompt, chat: bool | None = None) -> bool:
        """Return whether the prompt is continued as it is, with no template."""
        wants_chat = self.data.chat if chat is None else chat
        return isinstance(prompt, str) and not (wants_chat and self.tokenizer.chat_template)

    def reader(self, prompt: Sequence[int], tools: list[FunctionJson] | None = None, raw: bool = False) -> ReplyReader:
        """Make a reader of the turn that follows the prompt. The continuation of a `raw` prompt has no parts."""
        parsing = self._raw if raw else self._turn
        return parsing.reader(prompt, tools or [])

    def read(
        self,
        prompt: Sequence[int],
        ids: Sequence[int],
        tools: list[FunctionJson] | None = None,
        raw: bool | None = None,
    ) -> Reply:
        """Parse the sampled `ids` into a reply.

        If `raw` is None, the prompt is taken to be one of the recipe's rows.
        """
        reader = self.reader(prompt, tools, self._is_raw_row(prompt) if raw is None else raw)
        reader.feed(reader.text.decode(ids))
        reader.finish(is_cut=not len(ids) or ids[-1] not in self.stop_ids)
        return reader.reply()

    @property
    def reads_calls(self) -> bool:
        """Return whether the template lists tools, and writes calls in a way that can be read back."""
        return self._turn.syntax.calls is not None and self._turn.syntax.lists_tools

    @property
    def end_of_reasoning(self) -> str | None:
        """Return the mark after which an answer follows its reasoning, if the template has a place for that."""
        syntax = self._turn.syntax
        if not (self.uses_chat and syntax.knows_reasoning and syntax.reasoning):
            return None
        return syntax.body or syntax.reasoning[1]

    def ids_of(self, passage: Passage, images: Sequence[ImagePatches] = ()) -> list[int]:
        if images:
            return self._ids_with_images(passage, {image.name: image for image in images})
        (encoding,) = self.encoder.encode([passage])
        return self.encoder.tokens(passage, encoding)["ids"].tolist()

    def _ids_with_images(self, passage: Passage, by_name: dict[str, ImagePatches]) -> list[int]:
        assert self.images
        processor = self.images.processor
        passage = with_image_tokens(passage, processor, self.tokenizer, by_name)
        in_order = [by_name[name] for name in passage.images]
        ids = self.ids_of(passage)
        check_image_tokens(ids, processor.image_id, sum(image.tokens for image in in_order))
        return self.with_images(ids, in_order)

    def with_images(self, ids: list[int], images: Sequence[ImagePatches]) -> list[int]:
        """Return a prompt's ids with the images that its image tokens stand for, in order."""
        return ImagePrompt(ids, place(ids, self.images.processor.image_id, images)) if images and self.images else ids

    def _is_raw_row(self, prompt: Sequence[int]) -> bool:
        """Return whether a row's prompt is raw text. Even under `data.chat: false`, conversations use the template."""
        if self.uses_chat or self._turn.syntax.reasoning is None:
            return not self.uses_chat
        return self.encoder.chat.dialect.header.strip() not in self.tokenizer.decode(prompt[-PROMPT_END:])

    @functools.cached_property
    def _raw(self) -> _Parsing:
        return self._parsing(ReplySyntax())

    @functools.cached_property
    def _turn(self) -> _Parsing:
        """Work out from the template how the assistant's turn is written, and so how it is parsed."""
        try:
            dialect = self.encoder.chat.dialect
        except BadInput:  # There is no template, or none that could have written the prompt.
            return self._raw
        before, after = dialect.around_answer
        syntax = ReplySyntax(
            reasoning=dialect.reasoning_marks,
            knows_reasoning=dialect.reasoning_key is not None or "think>" in str(self.tokenizer.chat_template),
            body=next((mark for mark in BODY_MARKS if before.endswith(mark)), None),
            end=None if is_stop_token(self.tokenizer, dialect.end_of_turn) else dialect.end_of_turn,
            pads_answer=before.isspace() or after[:1].isspace(),
        )
        without_list = dataclasses.replace(syntax, lists_tools=False)
        return self._with_calls(syntax) or self._with_calls(without_list) or self._parsing(syntax)

    def _parsing(self, syntax: ReplySyntax) -> _Parsing:
        return _Parsing(syntax, MarkedText(self.tokenizer, syntax, special_tokens(self.tokenizer), self.stop_ids))

    def _with_calls(self, syntax: ReplySyntax) -> _Parsing | None:
        """Return the syntax with the call format that reads back the template's probe call, or None if none does."""
        tools = PROBE_TOOLS if syntax.lists_tools else None
        try:
            (passage,) = self.encoder.passages(Sample([PROBE_QUESTION], [[PROBE_CALLING]], tools))
        except (BadInput, BadRow):
            return None
        tokens = self.encoder.tokens(passage, *self.encoder.encode([passage]))
        prompt = tokens["ids"][: tokens["supervised"].argmax()].tolist()
        call = tokens["ids"][tokens["supervised"]].tolist()
        for candidate in FORMATS:
            parsing = self._parsing(dataclasses.replace(syntax, calls=candidate))
            reader = parsing.reader(prompt, tools or [])
            reader.feed(parsing.text.decode(call))
            reader.finish(is_cut=False)
            if reader.calls == [ToolCall(**PROBE_FUNCTION)]:
                return parsing
        return None


def as_turns(prompt: Prompt) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else as_messages(prompt, "messages")
