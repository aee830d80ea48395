"""A prefill reads a sequence's given tokens into a cache, in chunks of a few widths.

It leaves at least the last token to the decoding loop, which draws every answer's first token as it does the others.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np

from tpu_engine.generation.decoding import MOST_STEPS
from tpu_engine.generation.image_encoder import ImageEncoder, no_images
from tpu_engine.generation.sequences import TokenSequence
from tpu_engine.generation.weights import DecodingModel
from tpu_engine.hardware.sharding import round_up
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


class Chunk(NamedTuple):
    width: int
    tokens: int  # The rest of its width is padding.
    has_images: bool = False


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


def chunks_for(setup: Setup, size: CacheSize, sequence: TokenSequence) -> list[Chunk]:
    """Choose the chunks for a sequence's pending tokens. An encoder needs its whole source at once."""
    tokens = sequence.pending - 1
    if reads_source(setup, sequence):
        return [Chunk(min(size.slots, max(WIDTHS[0], 2 ** (tokens - 1).bit_length())), tokens)]
    chunks = _chunks_with_images(setup, sequence)
    tokens -= sum(chunk.tokens for chunk in chunks)
    most_padding = max(FREE_PADDING, int(PROMPT_PADDING * tokens))
    if sequence.pauses:
        most_padding = int(TURNS_PADDING * len(sequence.tokens)) - sequence.padding
    for width in chunk_widths(tokens, most_padding):
        chunks.append(Chunk(width, min(width, tokens)))
        tokens -= width
    return chunks


def _chunks_with_images(setup: Setup, sequence: TokenSequence) -> list[Chunk]:
    """Choose the chunks that reach past a sequence's last image. Tokens that see each other are in the same one."""
    spans = [placed.span for placed in sequence.unread_images]
    is_two_way = setup.arch.vision and setup.arch.vision.two_way_tokens
    chunks = []
    start = sequence.cached
    while spans and start < spans[-1].stop:
        end = min(start + WIDTHS[-1], len(sequence.tokens) - 1)
        if is_two_way and (cut := next((span for span in spans if span.start < end < span.stop), None)):
            end = cut.start if cut.start > start else cut.stop
        chunks.append(Chunk(width_with_images(end - start), end - start, has_images=True))
        start = end
    return chunks


def width_with_images(tokens: int) -> int:
    return next((width for width in WIDTHS if width >= tokens), round_up(tokens, WIDTHS[-2]))


def reads_source(setup: Setup, sequence: TokenSequence) -> bool:
    return setup.arch.encoder is not None and sequence.cached == 0


def prefill(
    model: DecodingModel, size: CacheSize, cache: Cache, rows: Sequence[TokenSequence | None], encoder: ImageEncoder
) -> tuple[Cache, int]:
    """Read each row's sequence into the cache, which is used up. Return the new one, and the chunks' total width.

    The encoder has prepared the sequences' images.
    """
    has_source = any(reads_source(model.setup, each) for each in rows if each)
    program = prefill_program(model.setup, size, has_source)
    # A row gets its own chunks whatever its neighbours are, since other widths would round otherwise.
    plans = [chunks_for(model.setup, size, each) if each else [] for each in rows]
    total = 0
    while any(plans):
        width, has_images = max((plan[0].width, plan[0].has_images) for plan in plans if plan)
        images = no_images(model.setup, len(rows), width) if has_images else None
        chunk = np.zeros((3, len(rows), width), np.int32)
        ids, positions, segments = chunk
        for row, (sequence, plan) in enumerate(zip(rows, plans, strict=True)):
            if sequence and plan and ((plan[0].width, plan[0].has_images) == (width, has_images) or has_source):
                count = min(width, plan.pop(0).tokens)
                if images:
                    encoder.fill(images, row, sequence.images, range(sequence.cached, sequence.cached + count))
                ids[row, :count] = sequence.tokens[sequence.cached : sequence.cached + count]
                positions[row, :count] = range(sequence.cached, sequence.cached + count)
                segments[row, :count] = 1
                sequence.cached += count
                sequence.padding += width - count
        cache = program(model.weights, cache, Tokens(*chunk)._replace(images=images))
        total += width
    return cache, total


@lru_cache(256)
def prefill_program(setup: Setup, size: CacheSize, has_source: bool) -> Any:
    def prefill_chunk(weights: Weights, cache: Cache, tokens: Tokens) -> Cache:
        return Decoder(setup, weights).with_cache(tokens, cache, has_source)[1]

    return jax.jit(prefill_chunk, donate_argnums=1, out_shardings=shardings_of(abstract_cache(setup, size)))
