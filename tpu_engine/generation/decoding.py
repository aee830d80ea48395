"""A visit decodes many tokens for every row of the cache, in one compiled loop, before the host sees any of them."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tpu_engine.generation.draws import pick
from tpu_engine.generation.sequences import LIKELIEST, Completion, TokenScores, TokenSequence
from tpu_engine.generation.weights import DecodingModel
from tpu_engine.hardware.sharding import constrain, round_up, sharding
from tpu_engine.models.cache import abstract_cache, shardings_of
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.inputs import Cache, Tokens
from tpu_engine.models.setup import Setup, Weights
from tpu_engine.models.spec.shapes import CacheSize

MOST_STEPS = 32  # A visit has at most this many steps.
STOP_COLUMNS = 8  # The stop tokens are padded to a multiple of this, so that few programs are compiled.


class Visit(NamedTuple):
    """The host asks this of the devices. Each array but the last two has a row for each of the cache's."""

    tokens: Any  # [rows, MOST_STEPS + 1]. Step n reads column n, and draws the next unless that is given.
    given: Any  # This many of the tokens are given.
    positions: Any  # This is the first token's.
    room: Any  # A row may draw this many tokens. An idle row has 0.
    keys: Any  # [rows, 2]
    streams: Any
    draws: Any  # This is the number of the row's next draw.
    temperature: Any
    top_k: Any
    top_p: Any
    stop_ids: Any  # [rows, columns]. Padding is -1.
    most_steps: Any
    patience: Any  # The visit ends once the rows that ended in it have idled for this many steps together.

    @classmethod
    def of(cls, rows: Sequence[TokenSequence | None], most_tokens: int, most_steps: int, patience: int) -> "Visit":
        """Ask for more tokens of each sequence. An idle row is greedy, which costs the least."""
        tokens = np.zeros((len(rows), MOST_STEPS + 1), np.int32)
        keys = np.zeros((len(rows), 2), np.uint32)
        most_stops = max((len(each.sampling.stop_ids) for each in rows if each), default=0)
        stop_ids = np.full((len(rows), round_up(most_stops or 1, STOP_COLUMNS)), -1, np.int32)
        for row, sequence in enumerate(rows):
            if sequence:
                tokens[row, : sequence.pending] = sequence.tokens[sequence.cached :]
                keys[row] = sequence.seed.key
                stop_ids[row, : len(sequence.sampling.stop_ids)] = sequence.sampling.stop_ids
        return cls(
            tokens=tokens,
            given=np.array([each.pending if each else 0 for each in rows], np.int32),
            positions=np.array([each.cached if each else 0 for each in rows], np.int32),
            room=np.array([each.room(most_tokens) if each else 0 for each in rows], np.int32),
            keys=keys,
            streams=np.array([each.seed.stream if each else 0 for each in rows], np.uint32),
            draws=np.array([each.draws if each else 0 for each in rows], np.int32),
            temperature=np.array([each.sampling.temperature if each else 0 for each in rows], np.float32),
            top_k=np.array([each.sampling.top_k or 0 if each else 0 for each in rows], np.int32),
            top_p=np.array([each.sampling.top_p if each else 1 for each in rows], np.float32),
            stop_ids=stop_ids,
            most_steps=np.int32(min(most_steps, MOST_STEPS)),
            patience=np.int32(patience),
        )


class Extras(NamedTuple):
    """This says what a visit notes beside each token and its log-probability, as the fields of `Sampling` do."""

    scores: bool = False
    candidates: int = 0

    @classmethod
    def of(cls, rows: Sequence[TokenSequence | None]) -> "Extras":
        asked = [each.sampling for each in rows if each]
        return cls(any(each.scores for each in asked), max((each.candidates for each in asked), default=0))


class _Scores(NamedTuple):
    """These arrays hold the `TokenScores` of a visit's tokens."""

    log_probs: Any
    likeliest_ids: Any
    likeliest_log_probs: Any


class Decoded(NamedTuple):
    """A visit gives this. The tokens' columns are those of `Visit.tokens`."""

    tokens: Any
    log_probs: Any
    scores: _Scores | None
    candidates: Any
    read: Any  # [rows]. The model has read this many of a row's tokens.
    steps: Any

    def new_tokens(self, row: int, given: int) -> Completion:
        columns = slice(given, self.read[row] + 1)
        found = Completion(self.tokens[row, columns].tolist(), self.log_probs[row, columns].tolist())
        if self.candidates.size:
            found.candidates.extend(self.candidates[row, columns].tolist())
        if self.scores:
            for log_prob, ids, values in zip(*(x[row, columns].tolist() for x in self.scores), strict=True):
                found.scores.append(TokenScores(log_prob, dict(zip(ids, values, strict=True))))
        return found


class _LoopState(NamedTuple):
    decoded: Decoded
    running: Array  # [rows]
    idled: Array
    cache: Any


def decode(model: DecodingModel, size: CacheSize, cache: Cache, visit: Visit, extras: Extras) -> tuple[Decoded, Cache]:
    """Run a visit, and use the cache up. Every host gets all of the tokens."""
    programs = decoding_programs(model.setup, size, extras)
    if model.draft is None:
        decoded, cache = programs.decode(model.weights, cache, visit)
    else:
        decoded, cache = programs.verify(model.weights, cache, visit, programs.draft(model.draft, cache, visit))
    return jax.device_get(decoded), cache


class DecodingPrograms(NamedTuple):
    decode: Any
    draft: Any
    verify: Any


@lru_cache(256)
def decoding_programs(setup: Setup, size: CacheSize, extras: Extras) -> DecodingPrograms:
    """Jit the functions for a cache of this size, so that it keeps its shardings from visit to visit."""

    def decode_tokens(weights: Weights, cache: Cache, visit: Visit) -> tuple[Decoded, Cache]:
        return _decode(Decoder(setup, weights), cache, visit, extras)

    def draft_tokens(weights: Weights, cache: Cache, visit: Visit) -> Decoded:
        return _decode(Decoder(setup, weights), cache, visit._replace(patience=size.rows * MOST_STEPS), Extras())[0]

    def verify_tokens(weights: Weights, cache: Cache, visit: Visit, drafted: Decoded) -> tuple[Decoded, Cache]:
        return _verify(Decoder(setup, weights), cache, visit, drafted, extras)

    everywhere = sharding(setup.mesh)
    with_cache = (everywhere, shardings_of(abstract_cache(setup, size)))
    return DecodingPrograms(
        decode=jax.jit(decode_tokens, donate_argnums=1, out_shardings=with_cache),
        draft=jax.jit(draft_tokens, out_shardings=everywhere),
        verify=jax.jit(verify_tokens, donate_argnums=1, out_shardings=with_cache),
    )


def _decode(model: Decoder, cache: Cache, visit: Visit, extras: Extras) -> tuple[Decoded, Cache]:
    def read_token(state: _LoopState) -> tuple[Array, Cache]:
        step = state.decoded.steps
        positions = jnp.where(state.running, visit.positions + step, 0)
        columns = jnp.stack([state.decoded.tokens[:, step], positions, state.running])
        ids, positions, segments = constrain(columns[..., None], model.setup.mesh, None, "batch")
        tokens = Tokens(ids, positions, segments)
        hidden, cache = model.with_cache(tokens, state.cache)
        return hidden[:, 0], cache

    end = _draw_tokens(model, visit, read_token, cache, extras)
    return end.decoded, end.cache


def _verify(model: Decoder, cache: Cache, visit: Visit, drafted: Decoded, extras: Extras) -> tuple[Decoded, Cache]:
    """Keep a draft's tokens up to the first that this model draws otherwise, with the same keys.

    So the tokens are this model's own, for two passes over its weights. The second is needed since a recurrent state
    cannot be taken back.
    """

    def first_tokens(counts: Array) -> Tokens:
        is_read = jnp.arange(MOST_STEPS) < counts[:, None]
        positions = jnp.where(is_read, visit.positions[:, None] + jnp.arange(MOST_STEPS), 0)
        return Tokens(drafted.tokens[:, :-1], positions, is_read.astype(jnp.int32))

    hidden, _ = model.with_cache(first_tokens(drafted.read), cache)
    visit = visit._replace(patience=drafted.tokens.size)
    end = _draw_tokens(model, visit, lambda state: (hidden[:, state.decoded.steps], None), None, extras, drafted)
    _, cache = model.with_cache(first_tokens(end.decoded.read), cache)
    return end.decoded._replace(steps=drafted.steps), cache


def _draw_tokens(
    model: Decoder,
    visit: Visit,
    read_token: Callable[[_LoopState], tuple[Array, Any]],
    cache: Cache | None,
    extras: Extras,
    drafted: Decoded | None = None,
) -> _LoopState:
    """Run the loop of a visit. `read_token` gives the hidden states of a step's tokens, and the cache after them."""
    mesh = model.setup.mesh
    keys = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(visit.keys), visit.streams)
    is_active = visit.room > 0

    def goes_on(state: _LoopState) -> Array:
        return (state.decoded.steps < visit.most_steps) & state.running.any() & (state.idled <= visit.patience)

    def next_token(state: _LoopState) -> _LoopState:
        so_far = state.decoded
        column = so_far.steps + 1
        hidden, cache = read_token(state)
        logits = constrain(model.head(hidden), mesh, "rows")
        number = column - visit.given  # It is negative while the next token is given.
        step_keys = jax.vmap(jax.random.fold_in)(keys, visit.draws + jnp.maximum(number, 0))
        drawn = pick(logits, step_keys, visit.temperature, visit.top_k, visit.top_p, extras.candidates)
        token = jnp.where(number >= 0, constrain(drawn.token, mesh), so_far.tokens[:, column])

        has_ended = (number >= 0) & ((token[:, None] == visit.stop_ids).any(-1) | (number + 1 >= visit.room))
        if drafted:
            has_ended |= (token != drafted.tokens[:, column]) | (column >= drafted.read)
        running = state.running & ~has_ended
        write = partial(_with_column, column)
        decoded = Decoded(
            tokens=write(so_far.tokens, token),
            log_probs=write(so_far.log_probs, drawn.log_prob),
            candidates=write(so_far.candidates, drawn.candidates),
            scores=jax.tree.map(write, so_far.scores, _scores_of(logits, token)) if extras.scores else None,
            read=so_far.read + state.running,
            steps=column,
        )
        return _LoopState(decoded, running, state.idled + (is_active & ~running).sum(), cache)

    no_log_probs = jnp.zeros(visit.tokens.shape)
    no_likeliest = jnp.zeros((*visit.tokens.shape, min(LIKELIEST, model.setup.arch.vocab)))
    no_scores = _Scores(no_log_probs, no_likeliest.astype(jnp.int32), no_likeliest) if extras.scores else None
    no_candidates = jnp.zeros((*visit.tokens.shape, extras.candidates), jnp.int32)
    nothing = Decoded(visit.tokens, no_log_probs, no_scores, no_candidates, jnp.zeros_like(visit.room), jnp.int32(0))
    return jax.lax.while_loop(goes_on, next_token, _LoopState(nothing, is_active, jnp.int32(0), cache))


def _with_column(column: Array, table: Array, values: Array) -> Array:
    return table.at[:, column].set(values)


def _scores_of(logits: Array, token: Array) -> _Scores:
    log_probs = jax.nn.log_softmax(logits)
    values, ids = jax.lax.top_k(log_probs, min(LIKELIEST, logits.shape[-1]))
    return _Scores(jnp.take_along_axis(log_probs, token[:, None], axis=-1)[:, 0], ids, values)
