"""These functions run a list or a stream of prompts through the engine, for rollouts, evaluation and `generate`."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from tpu_engine.data.images.patches import images_of
from tpu_engine.generation.engine import Engine, cache_limit
from tpu_engine.generation.sequences import Completion, Sampling, Seed, TokenSequence
from tpu_engine.generation.weights import DecodingModel, for_decoding
from tpu_engine.models.setup import Setup, Weights
from tpu_engine.models.spec.shapes import CacheSize


class Shape(NamedTuple):
    """Calls with one shape share their compiled programs."""

    prompts: int  # This many are answered at once.
    longest: int  # No prompt has more tokens.

    def cache_size(self, setup: Setup, sampling: Sampling) -> CacheSize:
        tokens = self.longest + sampling.max_new_tokens
        return cache_limit(setup, self.prompts * sampling.group, tokens, sampling.int8_cache)


class Finished(NamedTuple):
    number: int  # This is the sequence's place among those that were given.
    answer: Completion


def generate(
    setup: Setup,
    weights: Weights,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    key: Array | None = None,
    shape: Shape | None = None,
) -> list[Completion]:
    """Sample `sampling.group` completions for each prompt, in order. By default all are written at once."""
    shape = shape or Shape(len(prompts), max(map(len, prompts)))
    engine = engine_for(for_decoding(setup, weights), sampling, shape)
    return list(in_order(engine, sequences_of(enumerate(prompts), sampling, key)))


def engine_for(model: DecodingModel, sampling: Sampling, shape: Shape) -> Engine:
    engine = Engine(model, shape.cache_size(model.setup, sampling))
    engine.allocate()
    return engine


def sequences_of(
    numbered_prompts: Iterable[tuple[int, Sequence[int]]], sampling: Sampling, key: Array | None = None
) -> Iterator[TokenSequence]:
    """Make each prompt's group of sequences. Their draws depend on `key` and on the prompt's number alone."""
    first, second = np.asarray(jax.random.key_data(jax.random.key(0) if key is None else key)).tolist()
    for number, prompt in numbered_prompts:
        for member in range(sampling.group):
            seed = Seed((first, second), number * sampling.group + member)
            yield TokenSequence(list(prompt), sampling, seed, images_of(prompt))


def as_finished(engine: Engine, sequences: Iterable[TokenSequence]) -> Iterator[list[Finished]]:
    """Yield the answers that end in each visit, which may be none. Sequences are read only as rows come free."""
    unread = enumerate(sequences)
    indices: dict[TokenSequence, int] = {}
    while True:
        for index, sequence in islice(unread, 2 * engine.limit.rows - len(indices)):
            indices[sequence] = index
            engine.add(sequence)
        if not indices:
            return
        yield [Finished(indices.pop(sequence), sequence.answer) for sequence in engine.visit()]


def in_order(engine: Engine, sequences: Iterable[TokenSequence]) -> Iterator[Completion]:
    """Yield each sequence's answer as soon as it and all before it have ended."""
    early: dict[int, Completion] = {}
    index = 0
    for finished in as_finished(engine, sequences):
        early.update(finished)
        while index in early:
            yield early.pop(index)
            index += 1
