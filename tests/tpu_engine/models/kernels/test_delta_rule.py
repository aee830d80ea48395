"""The chunked delta rule and its convolution, against their definitions for one sequence at a time."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tpu_engine.models.inputs import Branches, Tokens
from tpu_engine.models.kernels import delta_rule, short_convolution
from tpu_engine.models.kernels.delta_rule import DeltaInputs

HEADS, KEY_DIM, VALUE_DIM = 2, 8, 6
in_chunks = jax.jit(delta_rule.in_chunks)


def random_inputs(rng, rows, length, key_spread=1.0):
    """Decays go from almost none to total. A small `key_spread` makes the keys alike, as repeated text does."""

    def unit(x):
        return x / np.linalg.norm(x, axis=-1, keepdims=True)

    shape = (rows, length, HEADS)
    inputs = DeltaInputs(
        q=unit(rng.standard_normal((*shape, KEY_DIM))),
        k=unit(1 + 10 * key_spread * rng.standard_normal((*shape, KEY_DIM))),
        v=rng.standard_normal((*shape, VALUE_DIM)),
        rate=rng.uniform(0.05, 1, shape),
        log_decay=-rng.exponential(size=shape) * np.array([1e-3, 3]),
    )
    return DeltaInputs(*(x.astype(np.float32) for x in inputs))


def token_by_token(inputs, row, places):
    """In float64. Returns the outputs and the last state."""
    state, outputs = np.zeros((HEADS, KEY_DIM, VALUE_DIM)), []
    for place in places:
        q, k, v, rate, log_decay = (np.float64(x[row, place]) for x in inputs)
        state = state * np.exp(log_decay)[:, None, None]
        error = v - np.einsum("hk,hkv->hv", k, state)
        state = state + np.einsum("h,hk,hv->hkv", rate, k, error)
        outputs.append(np.einsum("hk,hkv->hv", q, state))
    return np.array(outputs), state


def random_rows(rng, rows, width, answers):
    """Packed rows, and the row and the places of each sequence. Parts often end at a chunk's edge, or are empty."""
    positions, segments, numbers = np.zeros((3, rows, width), np.int32)
    sequences = []
    for row in range(rows):
        at = 0
        for segment in itertools.count(1):
            prompt, *sizes = rng.choice([1, 2, 3, 29, 63, 64, 65, 130], 1 + answers)
            prompt -= rng.integers(2) if answers else 0
            if at + prompt + sum(sizes) > width:
                break
            shared = np.arange(at, at + prompt)
            positions[row, shared], segments[row, shared] = np.arange(prompt), segment
            at += prompt
            if not answers:
                sequences.append((row, shared))
            for number, size in enumerate(sizes, 1):
                own = np.arange(at, at + size)
                positions[row, own], segments[row, own], numbers[row, own] = prompt + np.arange(size), segment, number
                sequences.append((row, np.r_[shared, own]))
                at += size
    branches = Branches(numbers, answers, width) if answers else None
    return Tokens(positions, positions, segments, branches), sequences


@pytest.mark.parametrize("answers", [0, 2, 3])
def test_each_sequence_of_a_row_is_as_if_it_stood_alone(answers):
    rng = np.random.default_rng(answers)
    tokens, sequences = random_rows(rng, 24, 421, answers)
    inputs = random_inputs(rng, 24, 421)
    x, kernel = rng.standard_normal((24, 421, 3), np.float32), rng.standard_normal((3, 4), np.float32)
    out, states = jax.device_get(in_chunks(inputs, tokens))
    convolved = np.asarray(jax.jit(short_convolution.convolve)(x, kernel, tokens))
    assert len(sequences) > 50
    last_states = {}
    for row, places in sequences:
        expected, last_states[row] = token_by_token(inputs, row, places)
        np.testing.assert_allclose(out[row, places], expected, rtol=0, atol=5e-5)
        by_channel = [np.convolve(x[row, places, channel], kernel[channel, ::-1]) for channel in range(3)]
        np.testing.assert_allclose(convolved[row, places], np.transpose(by_channel)[: len(places)], rtol=0, atol=1e-5)
    for row, state in last_states.items():
        np.testing.assert_allclose(states[row], state, rtol=0, atol=5e-5)


@pytest.mark.parametrize("key_spread", [1.0, 0.001])
def test_bfloat16_stays_close_over_4096_tokens(key_spread):
    inputs = random_inputs(np.random.default_rng(0), 1, 4096, key_spread)
    ones = np.ones((1, 4096), np.int32)
    tokens = Tokens(ones, np.arange(4096)[None], ones)
    rounded = inputs._replace(**{name: jnp.asarray(getattr(inputs, name), jnp.bfloat16) for name in "qkv"})
    expected, _ = token_by_token(jax.tree.map(np.float32, rounded), 0, range(4096))
    out = np.float32(in_chunks(rounded, tokens)[0][0])
    for part in (slice(512), slice(-512, None)):
        assert np.linalg.norm(out[part] - expected[part]) < 0.02 * np.linalg.norm(expected[part])
    gradient = jax.jit(jax.grad(lambda x: delta_rule.in_chunks(x, tokens)[0].astype(jnp.float32).sum()))(rounded)
    assert all(np.isfinite(np.float32(x)).all() for x in gradient)
