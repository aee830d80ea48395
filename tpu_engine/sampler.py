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
from tpu_engine.models.attention_kernels import SPLASH_TILE, Tokens
from tpu_engine.models.cache import empty_cache
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.modules import Setup, Weights
from tpu_engine.recipe import Recipe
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

    @classmethod
    def for_grpo(cls, recipe: Recipe, stop_ids: tuple[int, ...]) -> "Sampling":
        same = recipe.grpo.model_dump(include={"temperature", "top_k", "top_p", "int8_cache"})
        return cls(recipe.data.completion_length, stop_ids, group=recipe.grpo.group_size, **same)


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
    width = prompt_width(max(shape[1], *map(len, prompts)), setup)
    rows = max(shape[0], len(prompts))
    rows += -rows % shards(setup.mesh, "batch")
    ids, lengths, numbers = np.zeros((rows, width), np.int32), np.zeros(rows, np.int32), np.zeros(rows, np.uint32)
    for row, prompt in enumerate(prompts):
        ids[row, : len(prompt)], lengths[row], numbers[row] = prompt, len(prompt), row if names is None else names[row]
    seed = np.asarray(jax.random.key_data(jax.random.key(0) if key is None else key))
    draws = (numbers[:, None] * sampling.group + np.arange(sampling.group, dtype=np.uint32)).ravel()
    new, log_probs, counts = jax.device_get(sample(setup, sampling, weights, ids, lengths, seed, draws))
    if limit:  # Learned positions end, and so does what can be predicted from them.
        counts = np.minimum(counts, limit + 1 - lengths.repeat(sampling.group))
    wanted = range(len(prompts) * sampling.group)
    return [Completion(new[i, : counts[i]].tolist(), log_probs[i, : counts[i]].tolist()) for i in wanted]


def prompt_width(tokens: int, setup: Setup) -> int:
    return tokens + -tokens % ((SPLASH_TILE if setup.attention == "splash" else 64) * shards(setup.mesh, "length"))


@partial(jax.jit, static_argnums=(0, 1))
def sample(
    setup: Setup, sampling: Sampling, weights: Weights, ids: Array, lengths: Array, seed: Array, draws: Array
) -> Any:
    # Cast once, not for each token.
    matrices = {name: x.astype(setup.dtype) for name, x in weights.items() if x.ndim - name.startswith(STACKED) > 1}
    model, most = Decoder(setup, weights | matrices), sampling.max_new_tokens
    keys = jax.vmap(partial(jax.random.fold_in, jax.random.wrap_key_data(seed)))(draws)
    last, filled = prefill(model, ids, lengths, ids.shape[1] + most, sampling.int8_cache)
    last, lengths = (jnp.repeat(x, sampling.group, axis=0) for x in (last, lengths))
    filled = jax.tree.map(lambda x: jnp.repeat(x, sampling.group, axis=1), filled)

    def step(state: Any) -> Any:
        i, last, cache, running, new, log_probs, counts = state
        drawn = jax.vmap(jax.random.fold_in, (0, None))(keys, i)
        token, log_prob = pick(model.head(last), drawn, sampling.temperature, sampling.top_k or 0, sampling.top_p)
        new, log_probs, counts = new.at[:, i].set(token), log_probs.at[:, i].set(log_prob), counts + running
        running &= ~jnp.isin(token, jnp.array(sampling.stop_ids, jnp.int32))
        return i + 1, *advance(model, token, lengths + i, cache), running, new, log_probs, counts

    blank = jnp.zeros((len(lengths), most), jnp.int32)
    start = (0, last, filled, lengths > 0, blank, blank.astype(jnp.float32), jnp.zeros_like(lengths))
    end = jax.lax.while_loop(lambda state: (state[0] < most) & state[3].any(), step, start)
    return [constrain(x, setup.mesh) for x in end[4:]]  # Every host gets all of it.


def prefill(model: Decoder, ids: Array, lengths: Array, slots: int, int8: bool = False) -> tuple[Array, Any]:
    """Each prompt's last hidden state, and a new cache that holds the prompts."""
    setup, positions = model.setup, jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape)
    empty = empty_cache(setup.arch, setup.mesh, len(ids), slots, jnp.int8 if int8 else setup.dtype)
    hidden, cache = model.forward(Tokens(ids, positions, (positions < lengths[:, None]).astype(jnp.int32)), None, empty)
    return hidden[jnp.arange(len(ids)), lengths - 1], cache


def advance(model: Decoder, token: Array, position: Array, cache: Any) -> tuple[Array, Any]:
    hidden, cache = model.forward(Tokens(token[:, None], position[:, None], jnp.ones_like(token[:, None])), None, cache)
    return hidden[:, 0], cache


def pick(logits: Array, keys: Array, temperature: Any, top_k: Any, top_p: Any) -> tuple[Array, Array]:
    """Each row's next token and its log-probability. A setting is one number or one a row; a top_k of 0 is off."""
    temperature, top_k, top_p = (jnp.reshape(x, (-1, 1)) for x in (temperature, top_k, top_p))
    log_probs = jax.nn.log_softmax(logits / jnp.where(temperature > 0, jnp.maximum(temperature, 1e-6), 1))

    def filtered() -> Array:
        best, rank = -jnp.sort(-log_probs), jnp.arange(logits.shape[-1])
        best = jnp.where((top_k == 0) | (rank < top_k), best, -jnp.inf)
        shares = jax.nn.softmax(best)
        inside = (best > -jnp.inf) & ((shares.cumsum(-1) - shares < top_p) | (top_p >= 1) | (rank == 0))
        return jnp.where(log_probs >= jnp.where(inside, best, jnp.inf).min(-1, keepdims=True), log_probs, -jnp.inf)

    def draw() -> Array:
        allowed = jax.lax.cond(((top_k > 0) | (top_p < 1)).any(), filtered, lambda: log_probs)
        return jnp.where(temperature[:, 0] > 0, jax.vmap(jax.random.categorical)(keys, allowed), logits.argmax(-1))

    token = jax.lax.cond((temperature > 0).any(), draw, lambda: logits.argmax(-1))
    return token, jnp.take_along_axis(log_probs, token[:, None], axis=-1)[:, 0]
