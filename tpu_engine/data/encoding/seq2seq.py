"""An encoder-decoder model's example has the source and EOS, the decoder's start token, then the target and EOS."""

from dataclasses import replace
from typing import Any

import numpy as np

from tpu_engine.data.chat.renderer import Passage
from tpu_engine.data.encoding.example_types import ExampleType
from tpu_engine.data.encoding.text import Column, TextEncoder
from tpu_engine.data.layouts.sample import Sample
from tpu_engine.data.record import BadRow
from tpu_engine.data.rows import TOKEN, ArrayWriter, ManifestExtras
from tpu_engine.recipe.data import Data


class Seq2SeqEncoder(TextEncoder):
    def example_type(self, usual: ExampleType) -> ExampleType:
        return replace(usual, example=self._example) if usual.takes_text else usual

    def passages(self, sample: Sample, prompted: bool = True) -> list[Passage]:
        if not (isinstance(sample.prompt, str) and sample.prompt):
            raise BadRow("no_source", "this model reads a source and writes a target: give a prompt and a completion")
        return super().passages(sample, prompted)

    def encode(self, passages: list[Passage]) -> list[Any]:
        """Tokenise the source and the target each by itself, as the tokenizer would have it."""
        sides = []
        for passage in passages:
            target_start, _ = passage.spans[0]
            sides += [Passage(passage.text[:target_start], []), Passage(passage.text[target_start:], [])]
        encodings = super().encode(sides)
        return list(zip(encodings[::2], encodings[1::2], strict=True))

    def tokens(self, passage: Passage, encoding: Any) -> np.ndarray:
        source, target = ([*side.ids, self.tokenizer.eos_token_id] for side in encoding)
        tokens = np.zeros(len(source) + 1 + len(target), TOKEN)
        tokens["ids"] = [*source, self.tokenizer.target_start, *target]
        tokens["supervised"][-len(target) :] = True
        return tokens

    def write_extras(self, column: Column, row_starts: np.ndarray, writer: ArrayWriter) -> ManifestExtras:
        targets = column("supervised") + 1
        sides = {"source_at": column("length") - targets, "target_at": targets}
        return {"sides": {name: int(np.add.reduceat(sizes, row_starts[:-1]).max()) for name, sizes in sides.items()}}

    def _example(self, sequences: list[np.ndarray], data: Data) -> tuple[np.ndarray, int]:
        """Truncate an example to `max_length`. The longer side is cut first, and only the source keeps its EOS."""
        (whole,) = sequences
        room = data.max_length - 2
        start = int(whole["supervised"].argmax()) - 1
        source = whole[: start - 1]
        joint = whole[start - 1 : start + 1]  # These are EOS and the decoder's start token.
        target = whole[start + 1 :]
        if self.tokenizer.target_start in source["ids"]:
            raise BadRow("special_token", "the source holds the token with which the decoder starts")
        if len(whole) <= data.max_length:
            return whole, 0
        if data.truncation == "drop" or room < 2:
            raise BadRow("too_long", f"{len(whole)} tokens do not fit in data.max_length")
        kept = min(len(source), max(room - len(target), room // 2))
        source = source[len(source) - kept :] if data.truncation == "keep_end" else source[:kept]
        tokens = np.concatenate([source, joint, target[: room - kept]])
        return tokens, len(whole) - len(tokens)
