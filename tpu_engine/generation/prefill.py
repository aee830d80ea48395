"""A prefill reads a sequence's given tokens into a cache, in chunks of a few widths.

It leaves at least the last token to the decoding loop, which draws every answer's first token as it does the others.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from tpu_engine.generation.decoding import MOST_STEPS
from tpu_engine.generation.sequences import TokenSequence
from tpu_engine.generation.weights import DecodingModel
from tpu_engine.models.cache import abstract_cache, shardings_of
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.inputs import Cache, Tokens
from tpu_engine.models.setup import Setup, Weights
from tpu_engine.models.spec.shapes import CacheSize

WIDTHS = (MOST_STEPS, 64, 128, 512)  # A visit can be given the tokens that do not fill the narrowest chunk.
# Padding may add these shares to a prompt, and to all the turns of a sequence that pauses.
PROMPT_PADDING = 0.25
TURNS_PADDING = 0.1
FREE_PADDING = 64  # So many more tokens in a chunk cost less than another pass over the weights.


def chunk_widths(tokens: int, most_padding: int) -> list[int]:
    """Choose the chunks for this many tokens. Fewer than the narrowest width may be left over."""
    widths = []
    while tokens > 0:
        covering = [width for width in WIDTHS if tokens <= width <= tokens + most_padding]
        filled = [width for width in WIDTHS if width <= tokens]
        if not (covering or filled):
            break
        widths.append(min(covering) if covering else max(filled))
        tokens -= widths[-1]
    return widths


def widths_for(setup: Setup, size: CacheSize, sequence: TokenSequence) -> list[int]:
    """Choose the chunks for a sequence's pending tokens. An encoder needs its whole source at once."""
    tokens = sequence.pending - 1
    if reads_source(setup, sequence):
        return [min(size.slots, max(WIDTHS[0], 2 ** (tokens - 1).bit_length()))]
    if sequence.pauses:
        return chunk_widths(tokens, int(TURNS_PADDING * len(sequence.tokens)) - sequence.padding)
    return chunk_widths(tokens, max(FREE_PADDING, int(PROMPT_PADDING * tokens)))


def reads_source(setup: Setup, sequence: TokenSequence) -> bool:
    return setup.arch.encoder is not None and sequence.cached == 0


def prefill(
    model: DecodingModel, size: CacheSize, cache: Cache, rows: Sequence[TokenSequence | None]
) -> tuple[Cache, int]:
    """Read each row's sequence into the cache, which is used up. Return the new one, and the chunks' total width."""
    has_source = any(reads_source(model.setup, each) for each in rows if each)
    program = prefill_program(model.setup, size, has_source)
    # A row gets its own chunks whatever its neighbours are, since other widths would round otherwise.
    plans = [widths_for(model.setup, size, each) if each else [] for each in rows]
    total = 0
    while width := max(plan[0] if plan else 0 for plan in plans):
        chunk = np.zeros((3, len(rows), width), np.int32)
        ids, positions, segments = chunk
        for row, (sequence, plan) in enumerate(zip(rows, plans, strict=True)):
            if sequence and plan and (plan[0] == width or has_source):
                del plan[0]
                count = min(width, sequence.pending - 1)
                ids[row, :count] = sequence.tokens[sequence.cached : sequence.cached + count]
                positions[row, :count] = range(sequence.cached, sequence.cached + count)
                segments[row, :count] = 1
                sequence.cached += count
                sequence.padding += width - count
        cache = program(model.weights, cache, Tokens(*chunk))
        total += width
    return cache, total


@lru_cache(256)
def prefill_program(setup: Setup, size: CacheSize, has_source: bool) -> Any:
    def prefill_chunk(weights: Weights, cache: Cache, tokens: Tokens) -> Cache:
        return Decoder(setup, weights).with_cache(tokens, cache, has_source)[1]

    return jax.jit(prefill_chunk, donate_argnums=1, out_shardings=shardings_of(abstract_cache(setup, size)))
