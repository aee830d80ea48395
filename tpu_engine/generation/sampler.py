"""Evaluation, GRPO and the server all generate text here, by a prefill and then a token at a time from the cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from tpu_engine.errors import BadInput
from tpu_engine.generation.mesh import for_decoding, in_compute_type
from tpu_engine.hardware.sharding import constrain, round_up, shards
from tpu_engine.models.cache import empty_cache, repeat_rows
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.inputs import Cache, Tokens
from tpu_engine.models.kernels.splash import SPLASH_TILE
from tpu_engine.models.setup import Setup, Weights


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    stop_ids: tuple[int, ...] = ()
    temperature: float = 0.0  # 0 is greedy.
    top_k: int | None = None
    top_p: float = 1.0
    group: int = 1  # Each prompt gets this many answers, which share its prefill.
    int8_cache: bool = False


@dataclass(frozen=True)
class Completion:
    ids: list[int]  # They include the stop token, if one came.
    log_probs: list[float]  # They are taken at the sampling temperature, before top-k and top-p.


class NewTokens(NamedTuple):
    """This holds what has been sampled, with a row for each completion."""

    ids: Array  # [rows, max_new_tokens]
    log_probs: Array  # [rows, max_new_tokens]
    counts: Array  # [rows]. This many of a row's tokens belong to its completion.


class _LoopState(NamedTuple):
    """The sampling loop carries this from token to token."""

    step: Array
    hidden: Array  # [rows, hidden]. These are the states of each row's last token.
    cache: Cache
    running: Array  # [rows]
    new: NewTokens


def generate(
    setup: Setup,
    weights: Weights,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    key: Array | None = None,
    shape: tuple[int, int] = (0, 0),
    names: Sequence[int] | np.ndarray | None = None,
) -> list[Completion]:
    """Sample `sampling.group` completions for each prompt, in order.

    Calls within one `shape` (prompts, and the longest one's length) share a compiled program. A prompt's draws
    depend on `key` and on its number in `names`, by default its place, and not on the prompts beside it.
    """
    longest = max(map(len, prompts))
    limit = setup.arch.position_limit
    if limit and longest > limit:
        raise BadInput(f"a prompt has {longest} tokens, and this model has {limit} positions")
    min_rows, min_width = shape
    count = max(min_rows, len(prompts))
    longest = max(min_width, longest)
    setup, weights = for_decoding(setup, weights, count, longest)
    rows = round_up(count, shards(setup.mesh, "batch"))
    ids = np.zeros((rows, prompt_width(longest, setup)), np.int32)
    lengths = np.zeros(rows, np.int32)
    numbers = np.zeros(rows, np.uint32)
    for row, prompt in enumerate(prompts):
        ids[row, : len(prompt)] = prompt
        lengths[row] = len(prompt)
        numbers[row] = row if names is None else names[row]
    seed = np.asarray(jax.random.key_data(jax.random.key(0) if key is None else key))
    streams = (numbers[:, None] * sampling.group + np.arange(sampling.group, dtype=np.uint32)).ravel()

    new = jax.device_get(sample(setup, sampling, weights, ids, lengths, seed, streams))

    counts = new.counts
    if limit:  # The positions end, and so does what can be predicted from them.
        counts = np.minimum(counts, limit + 1 - lengths.repeat(sampling.group))
    wanted = range(len(prompts) * sampling.group)
    return [Completion(new.ids[i, : counts[i]].tolist(), new.log_probs[i, : counts[i]].tolist()) for i in wanted]


def prompt_width(tokens: int, setup: Setup) -> int:
    """Return the padded width for prompts of this many tokens. Few widths mean few compiled programs."""
    tile = SPLASH_TILE if setup.attention == "splash" else 64
    return round_up(tokens, tile * shards(setup.mesh, "length"))


@partial(jax.jit, static_argnums=(0, 1))
def sample(
    setup: Setup, sampling: Sampling, weights: Weights, ids: Array, lengths: Array, seed: Array, streams: Array
) -> NewTokens:
    """Run the compiled part of `generate`. A completion's number in `streams` picks its random draws."""
    model = Decoder(setup, in_compute_type(weights, setup.dtype))
    keys = jax.vmap(partial(jax.random.fold_in, jax.random.wrap_key_data(seed)))(streams)
    hidden, cache = prefill(model, ids, lengths, ids.shape[1] + sampling.max_new_tokens, sampling.int8_cache)
    lengths = jnp.repeat(lengths, sampling.group)

    def unfinished(state: _LoopState) -> Array:
        return (state.step < sampling.max_new_tokens) & state.running.any()

    def next_token(state: _LoopState) -> _LoopState:
        step_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, state.step)
        logits = model.head(state.hidden)
        token, log_prob = pick(logits, step_keys, sampling.temperature, sampling.top_k or 0, sampling.top_p)
        new = NewTokens(
            ids=state.new.ids.at[:, state.step].set(token),
            log_probs=state.new.log_probs.at[:, state.step].set(log_prob),
            counts=state.new.counts + state.running.astype(jnp.int32),
        )
        stopped = jnp.isin(token, jnp.array(sampling.stop_ids, jnp.int32))
        hidden, cache = advance(model, token, lengths + state.step, state.cache)
        return _LoopState(state.step + 1, hidden, cache, state.running & ~stopped, new)

    shape = (len(lengths), sampling.max_new_tokens)
    start = _LoopState(
        step=jnp.int32(0),
        hidden=jnp.repeat(hidden, sampling.group, axis=0),
        cache=repeat_rows(cache, sampling.group),
        running=lengths > 0,
        new=NewTokens(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32), jnp.zeros_like(lengths)),
    )
    end = jax.lax.while_loop(unfinished, next_token, start)
    return jax.tree.map(lambda x: constrain(x, setup.mesh), end.new)  # Every host gets all of it.


def prefill(model: Decoder, ids: Array, lengths: Array, slots: int, int8: bool = False) -> tuple[Array, Cache]:
    """Return each prompt's last hidden state, and a new cache that holds the prompts, which are padded on the right."""
    positions = jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape)
    segments = (positions < lengths[:, None]).astype(jnp.int32)
    hidden, cache = model.with_cache(Tokens(ids, positions, segments), empty_cache(model.setup, len(ids), slots, int8))
    return hidden[jnp.arange(len(ids)), lengths - 1], cache


def advance(model: Decoder, token: Array, position: Array, cache: Cache) -> tuple[Array, Cache]:
    """Return the hidden state of one more token in each row, and the cache with that token."""
    ids = token[:, None]
    hidden, cache = model.with_cache(Tokens(ids, position[:, None], jnp.ones_like(ids)), cache)
    return hidden[:, 0], cache


def pick(logits: Array, keys: Array, temperature: ArrayLike, top_k: ArrayLike, top_p: ArrayLike) -> tuple[Array, Array]:
    """Draw each row's next token, and return it with its log-probability.

    A setting is one number, or one for each row. A `top_k` of 0 is off.
    """
    temperatures = jnp.reshape(temperature, (-1, 1))
    top_ks = jnp.reshape(top_k, (-1, 1))
    top_ps = jnp.reshape(top_p, (-1, 1))
    is_random = temperatures > 0
    log_probs = jax.nn.log_softmax(logits / jnp.where(is_random, jnp.maximum(temperatures, 1e-6), 1))

    def greedy() -> Array:
        return logits.argmax(-1)

    def draw() -> Array:
        any_filter = ((top_ks > 0) | (top_ps < 1)).any()
        allowed = jax.lax.cond(any_filter, lambda: _keep_top(log_probs, top_ks, top_ps), lambda: log_probs)
        return jnp.where(is_random[:, 0], jax.vmap(jax.random.categorical)(keys, allowed), greedy())

    token = jax.lax.cond(is_random.any(), draw, greedy)
    return token, jnp.take_along_axis(log_probs, token[:, None], axis=-1)[:, 0]


def _keep_top(log_probs: Array, top_k: Array, top_p: Array) -> Array:
    """Apply top-k and then top-p: the other tokens get minus infinity. Tokens that tie at a limit all stay."""
    vocab = log_probs.shape[-1]
    # The bits of a positive float rise with it, so these are integers from 0 up, the likeliest token's first.
    ranks = jax.lax.bitcast_convert_type(jnp.abs(log_probs.astype(jnp.float32)), jnp.int32)

    def within_top_k() -> Array:
        return ranks <= _lowest_rank_reaching(ranks, jnp.ones_like(ranks), jnp.where(top_k > 0, top_k, vocab))

    in_top_k = jax.lax.cond((top_k > 0).any(), within_top_k, lambda: jnp.ones_like(ranks, bool))

    def within_top_p() -> Array:
        shares = jax.nn.softmax(log_probs, where=in_top_k)
        last = jnp.maximum(_lowest_rank_reaching(ranks, shares, top_p), ranks.min(-1, keepdims=True))
        return in_top_k & ((ranks <= last) | (top_p >= 1))

    kept = jax.lax.cond((top_p < 1).any(), within_top_p, lambda: in_top_k)
    return jnp.where(kept, log_probs, -jnp.inf)


def _lowest_rank_reaching(ranks: Array, amounts: Array, wanted: Array) -> Array:
    """Find each row's lowest rank up to which the amounts sum to `wanted`, bit by bit and with no sort."""

    def settle_bit(step: Array, found: Array) -> Array:
        with_bit = found | (1 << (30 - step))
        below = jnp.where(ranks < with_bit, amounts, 0).sum(-1, keepdims=True)
        return jnp.where(below < wanted, with_bit, found)

    return jax.lax.fori_loop(0, 31, settle_bit, jnp.zeros_like(ranks[:, :1]))
