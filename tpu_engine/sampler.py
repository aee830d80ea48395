"""The one `generate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tpu_engine.errors import BadInput
from tpu_engine.models.architecture import STACKED
from tpu_engine.models.attention import SPLASH_TILE, Tokens
from tpu_engine.models.cache import empty_cache
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.layers import Setup, Weights
from tpu_engine.sharding import constrain, shards


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    stop_ids: tuple[int, ...] = ()
    temperature: float = 0.0  # 0 is greedy.
    top_k: int | None = None
    top_p: float = 1.0
    group: int = 1  # Answers for each prompt; they share its prefill.
    int8_cache: bool = False


@dataclass(frozen=True)
class Completion:
    ids: list[int]  # With the stop token, if one came.
    log_probs: list[float]  # At the sampling temperature, before top-k and top-p.


def generate(
    setup: Setup,
    weights: Weights,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    key: Array | None = None,
    shape: tuple[int, int] = (0, 0),
    names: Sequence[int] | np.ndarray | None = None,
) -> list[Completion]:
    """`sampling.group` completions for each prompt, in order.

    Calls within one `shape` (prompts, and the longest one's length) share a compiled program. A prompt's draws
    depend on `key` and on its number in `names`, by default its place, and not on the prompts beside it.
    """
    if 0 < (limit := setup.arch.max_positions) < max(map(len, prompts)):
        raise BadInput(f"a prompt has {max(map(len, prompts))} tokens, and this model has {limit} positions")
    tile = (SPLASH_TILE if setup.attention == "splash" else 64) * shards(setup.mesh, "length")
    width = -(-max(shape[1], *map(len, prompts)) // tile) * tile
    rows = max(shape[0], len(prompts))
    rows += -rows % shards(setup.mesh, "batch")
    ids, lengths, numbers = np.zeros((rows, width), np.int32), np.zeros(rows, np.int32), np.zeros(rows, np.uint32)
    for row, prompt in enumerate(prompts):
        ids[row, : len(prompt)], lengths[row], numbers[row] = prompt, len(prompt), row if names is None else names[row]
    seed = np.asarray(jax.random.key_data(jax.random.key(0) if key is None else key))
    draws = (numbers[:, None] * sampling.group + np.arange(sampling.group, dtype=np.uint32)).ravel()
    new, log_probs, counts = jax.device_get(_generate(setup, sampling, weights, ids, lengths, seed, draws))
    if limit:  # Learned positions end, and so does what can be predicted from them.
        counts = np.minimum(counts, limit + 1 - lengths.repeat(sampling.group))
    wanted = range(len(prompts) * sampling.group)
    return [Completion(new[i, : counts[i]].tolist(), log_probs[i, : counts[i]].tolist()) for i in wanted]


@partial(jax.jit, static_argnums=(0, 1))
def _generate(
    setup: Setup, sampling: Sampling, weights: Weights, ids: Array, lengths: Array, seed: Array, draws: Array
) -> Any:
    weights = {
        name: x.astype(setup.dtype) if x.ndim - name.startswith(STACKED) > 1 else x for name, x in weights.items()
    }  # Once, not each token.
    keys = jax.vmap(partial(jax.random.fold_in, jax.random.wrap_key_data(seed)))(draws)
    model, (rows, width), most = Decoder(setup, weights), ids.shape, sampling.max_new_tokens
    cache = empty_cache(setup.arch, setup.mesh, rows, width + most, jnp.int8 if sampling.int8_cache else setup.dtype)
    positions = jnp.broadcast_to(jnp.arange(width), ids.shape)
    hidden, filled = model.forward(
        Tokens(ids, positions, (positions < lengths[:, None]).astype(jnp.int32)), None, cache
    )
    last = jnp.repeat(hidden[jnp.arange(rows), lengths - 1], sampling.group, axis=0)
    filled = jax.tree.map(lambda x: jnp.repeat(x, sampling.group, axis=1), filled)
    lengths = jnp.repeat(lengths, sampling.group)

    def step(state: Any) -> Any:
        i, last, cache, running, new, log_probs, counts = state
        token, log_prob = pick(model.head(last), sampling, jax.vmap(jax.random.fold_in, (0, None))(keys, i))
        new, log_probs, counts = new.at[:, i].set(token), log_probs.at[:, i].set(log_prob), counts + running
        running &= ~jnp.isin(token, jnp.array(sampling.stop_ids, jnp.int32))
        column = token[:, None]
        hidden, cache = model.forward(Tokens(column, (lengths + i)[:, None], jnp.ones_like(column)), None, cache)
        return i + 1, hidden[:, 0], cache, running, new, log_probs, counts

    blank = jnp.zeros((len(lengths), most), jnp.int32)
    start = (0, last, filled, lengths > 0, blank, blank.astype(jnp.float32), jnp.zeros_like(lengths))
    end = jax.lax.while_loop(lambda state: (state[0] < most) & state[3].any(), step, start)
    return [constrain(x, setup.mesh) for x in end[4:]]  # Every host gets all of it.


def pick(logits: Array, sampling: Sampling, keys: Array) -> tuple[Array, Array]:
    """The next token of each row, and its log-probability."""
    log_probs = allowed = jax.nn.log_softmax(logits / (sampling.temperature or 1.0))
    if sampling.temperature and (sampling.top_k or sampling.top_p < 1):
        best = jax.lax.top_k(log_probs, min(sampling.top_k or logits.shape[-1], logits.shape[-1]))[0]
        shares = jax.nn.softmax(best)
        inside = shares.cumsum(-1) - shares < sampling.top_p
        allowed = jnp.where(log_probs >= jnp.where(inside, best, jnp.inf).min(-1, keepdims=True), log_probs, -jnp.inf)
    token = jax.vmap(jax.random.categorical)(keys, allowed) if sampling.temperature else logits.argmax(-1)
    return token, jnp.take_along_axis(log_probs, token[:, None], axis=-1)[:, 0]
