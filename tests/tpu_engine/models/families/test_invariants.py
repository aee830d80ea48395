"""What must hold for every family: no look ahead, and no change from packing, sharing, caching or sharding."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.engine import as_floats
from tests.marks import extra, quick_only_for
from tests.tpu_engine.models import cases
from tests.tpu_engine.models.cases import placed, rows
from tpu_engine.models import families
from tpu_engine.models.cache import empty_cache
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.inputs import Branches, Tokens
from tpu_engine.models.kernels import attention
from tpu_engine.models.offloaded import HOST_MEMORY
from tpu_engine.models.quantized import Quantized, quantize
from tpu_engine.models.spec.frozen_formats import layer_matrices
from tpu_engine.models.spec.lora import factor_specs
from tpu_engine.models.spec.shapes import CacheSize

close = functools.partial(np.testing.assert_allclose, rtol=0, atol=3e-5)
compiled = functools.partial(jax.jit, static_argnums=0)


@compiled
def hidden_states(setup, weights, tokens):
    return Decoder(setup, weights)(tokens)


@compiled
def with_cache(setup, weights, prompts, columns):
    """The hidden state at each of `columns`' tokens, which follow the prompts one at a time."""
    model, lengths = Decoder(setup, weights), (prompts.segments > 0).sum(1, keepdims=True)
    prompts = prompts._replace(positions=jnp.broadcast_to(jnp.arange(prompts.ids.shape[1]), prompts.ids.shape))
    _, cache = model.with_cache(prompts, empty_cache(setup, CacheSize(len(lengths), 32, setup.dtype)), True)

    def step(cache, inputs):
        hidden, cache = model.with_cache(Tokens(inputs[0], lengths + inputs[1], jnp.ones_like(lengths)), cache)
        return cache, hidden[:, 0]

    return jax.lax.scan(step, cache, (columns[..., None], jnp.arange(len(columns))))[1].swapaxes(0, 1)


def test_the_table_has_every_family():
    assert cases.FAMILIES.keys() == families.FAMILIES.keys()


DISTINCT = [name for name in cases.FAMILIES if name not in cases.RELATIVES]


@pytest.mark.parametrize("name", quick_only_for(["llama", "gemma2", "gpt2", "mixtral", "t5"], DISTINCT))
def test_causal_packed_cached_and_sharded(name):
    # At its full depth, the last bit of qwen3_5_moe's weights moves it by the tolerance. qwen3_5 has the same pattern.
    setup, weights = cases.random_model(cases.shallow(name) if name == "qwen3_5_moe" else cases.FAMILIES[name])
    first, second = cases.example(14), cases.example(18, seed=1)
    changed = np.where(np.arange(18) == 12, second + 1, second)
    tokens = rows(32, [first], [second], [changed], [first, second])
    hidden = np.asarray(hidden_states(setup, weights, tokens))
    # T5's decoder has nothing to say about the source.
    of_first, of_second = (slice(len(x) // 3 if setup.arch.encoder else 0, len(x)) for x in (first, second))

    moved = np.abs(hidden[2] - hidden[1]).max(-1) > 1e-6
    assert moved[of_second].tolist() == [place >= 12 for place in range(32)[of_second]]

    close(hidden[3, of_first], hidden[0, of_first])
    close(hidden[3, 14:][of_second], hidden[1, of_second])

    cached = with_cache(setup, weights, rows(16, [first[:6]], [second[:10]]), np.stack([first[6:], second[10:]], 1))
    close(cached, np.stack([hidden[0, 6:14], hidden[1, 10:18]]))

    assert hidden_states.eval_shape(replace(setup, dtype="bfloat16"), weights, tokens).dtype == jnp.bfloat16

    setup = replace(setup, mesh=cases.mesh(fsdp=2, tp=2, sp=2))
    sharded = np.asarray(hidden_states(setup, placed(setup, weights), tokens))
    close(sharded[3, 14:][of_second], hidden[1, of_second])
    close(sharded[0, of_first], hidden[0, of_first])


def training_signal(setup, weights, tokens, counted):
    """A loss over the `counted` tokens with dropout on and the balancing loss, and its gradient."""

    def loss(weights):
        hidden, penalty = Decoder(setup, weights, trained=weights.keys()).with_penalty(tokens, jax.random.key(0))
        return ((jnp.sin(hidden + jnp.arange(hidden.shape[-1])).mean(-1) + penalty) * counted).sum() / counted.sum()

    return jax.device_get(jax.jit(jax.value_and_grad(loss))(placed(setup, weights)))


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("gemma2", "splash"),
        extra("mistral", "splash"),
        extra("gemma3_text", "sdpa"),
        ("mpt", "sdpa"),
        extra("falcon", "blockwise"),
        extra("gpt2", "blockwise"),
        extra("mixtral", "vanilla"),
        ("qwen3_5_moe", "vanilla"),
        ("gemma4", "blockwise"),
        ("gpt_oss", "splash"),
        ("nemotron_h", "vanilla"),
        ("deepseek_v3", "splash"),
        extra("qwen4", "vanilla"),
    ],
)
def test_a_shared_prompt_on_a_mesh_trains_as_plain_rows_do(name, kernel, monkeypatch):
    monkeypatch.setattr(attention, "QUERIES_PER_BLOCK", 48)
    setup, weights = cases.random_model(cases.FAMILIES[name])
    prompt, first, second = (cases.example(size, seed=size) for size in (20, 13, 30))
    plain = rows(64, [np.r_[prompt, first]], [np.r_[prompt, second]])
    expected = training_signal(setup, weights, plain, plain.positions >= 20)

    shared = rows(128, [cases.example(9), np.r_[prompt, first, second]], [[5]])
    shared.positions[0, 42:72] -= 13
    numbers = np.zeros_like(shared.ids)
    numbers[0, 29:72] = np.repeat([1, 2], [13, 30])
    setup = replace(setup, attention=kernel, remat="full", mesh=cases.mesh(fsdp=2, tp=2, sp=2))
    found = training_signal(setup, weights, shared._replace(branches=Branches(numbers, 2, 64)), numbers > 0)
    # Rounding grows with a weight's largest gradient, which is near 1 in the deeper models.
    jax.tree.map(lambda a, b: close(a, b, atol=1e-5 + 1e-4 * np.abs(b).max()), found, expected)
    assert np.abs(expected[1]["layers.o.weight"]).max() > 1e-3


@pytest.mark.full
def test_a_cache_of_latents_is_small_and_has_loras_part():
    setup, weights = cases.random_model(cases.FAMILIES["glm4_moe_lite"])
    assert {name: x.shape[2:] for name, x in empty_cache(setup, CacheSize(1, 32, "float32"))["attn"].items()} == {
        "k": (1, 32, 4),
        "v": (1, 32, 16),
    }
    rng, ids = np.random.default_rng(0), cases.example(14)
    weights |= {name: 0.3 * rng.standard_normal(x.shape, np.float32) for name, x in factor_specs(setup.arch).items()}
    setup = replace(setup, lora_scale=1.5)
    cached = with_cache(setup, weights, rows(8, [ids[:6]]), ids[6:, None])
    close(cached, hidden_states(setup, weights, rows(14, [ids]))[:, 6:])


def test_blockwise_attention_never_holds_all_the_scores():
    setup, weights = cases.random_model(cases.FAMILIES["lt"])
    setup, length = replace(setup, attention="blockwise"), 8192
    gradient = jax.jit(jax.grad(lambda weights, tokens: Decoder(setup, weights)(tokens).sum()))
    held = gradient.lower(weights, rows(length, [cases.example(length)])).compile().memory_analysis()
    assert held.temp_size_in_bytes < setup.arch.heads * length**2 * 4 / 4


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen3_5_moe", extra("gemma4"), "gpt_oss", extra("nemotron_h")])
def test_quantized_and_offloaded_layers_compute_what_their_floats_do(name):
    """With the experts on the TPU's kernel, against plain weights and plain products."""
    setup, weights = cases.random_model(cases.FAMILIES[name])
    tokens = rows(32, [cases.example(14), cases.example(18, seed=1)], [cases.example(9)])
    sharded = replace(setup, mesh=cases.mesh(fsdp=2, tp=2))
    mixed = placed(sharded, weights)
    for number, (stack, spec) in enumerate(layer_matrices(setup.arch).items()):
        if number % 2:
            mixed[stack] = jax.device_put(mixed[stack], mixed[stack].sharding.with_memory_kind(HOST_MEMORY))
        else:
            mixed[stack] = quantize(mixed[stack], Quantized.abstract(spec, sharded.mesh, "int4", "float32"))
            weights[stack] = as_floats(mixed[stack])
    expected = hidden_states(setup, weights, tokens)
    close(hidden_states(replace(sharded, grouped="interpreted"), mixed, tokens)[0], expected[0])
