"""Mamba-2's chunked state space, against its definition for one sequence at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.tpu_engine.models.kernels.test_delta_rule import random_rows
from tpu_engine.models.inputs import Tokens
from tpu_engine.models.kernels import state_space
from tpu_engine.models.kernels.state_space import StateSpaceInputs

GROUPS, HEADS, KEY_DIM, VALUE_DIM = 2, 4, 8, 6
in_chunks = jax.jit(state_space.in_chunks)


def random_inputs(rng, rows, length):
    """Decays go from almost none to total."""
    inputs = StateSpaceInputs(
        q=0.3 * rng.standard_normal((rows, length, GROUPS, KEY_DIM)),
        k=0.3 * rng.standard_normal((rows, length, GROUPS, KEY_DIM)),
        v=rng.standard_normal((rows, length, HEADS, VALUE_DIM)),
        log_decay=-rng.exponential(size=(rows, length, HEADS)) * np.array([1e-4, 1e-2, 0.3, 3]),
    )
    return StateSpaceInputs(*(x.astype(np.float32) for x in inputs))


def token_by_token(inputs, row, places):
    """Return the outputs and the last state, in float64."""
    state, outputs = np.zeros((HEADS, VALUE_DIM, KEY_DIM)), []
    group = np.arange(HEADS) // (HEADS // GROUPS)
    for place in places:
        q, k, v, log_decay = (np.float64(x[row, place]) for x in inputs)
        state = state * np.exp(log_decay)[:, None, None] + np.einsum("hv,hk->hvk", v, k[group])
        outputs.append(np.einsum("hvk,hk->hv", state, q[group]))
    return np.array(outputs), state


def plain_row(length):
    ones = np.ones((1, length), np.int32)
    return Tokens(ones, np.arange(length)[None], ones)


@pytest.mark.parametrize("answers", [0, 2, 3])
def test_each_sequence_of_a_row_is_as_if_it_stood_alone(answers):
    rng = np.random.default_rng(answers)
    tokens, sequences = random_rows(rng, 24, 421, answers)
    inputs = random_inputs(rng, 24, 421)
    out, states = jax.device_get(in_chunks(inputs, tokens))
    assert len(sequences) > 50
    last_states = {}
    for row, places in sequences:
        expected, last_states[row] = token_by_token(inputs, row, places)
        np.testing.assert_allclose(out[row, places], expected, rtol=0, atol=1e-4)
    for row, state in last_states.items():
        np.testing.assert_allclose(states[row], state, rtol=0, atol=1e-4)


def test_chunks_and_steps_go_on_from_each_others_states():
    inputs = random_inputs(np.random.default_rng(0), 1, 300)
    state, outputs = None, []
    for start, stop in ((0, 129), (129, 130), (130, 131), (131, 300)):
        run = state_space.step if stop - start == 1 else in_chunks
        out, state = run(StateSpaceInputs(*(x[:, start:stop] for x in inputs)), plain_row(stop - start), state)
        outputs.append(out[0])
    np.testing.assert_allclose(np.concatenate(outputs), token_by_token(inputs, 0, range(300))[0], rtol=0, atol=1e-4)


def test_bfloat16_stays_close_over_4096_tokens():
    inputs, tokens = random_inputs(np.random.default_rng(0), 1, 4096), plain_row(4096)
    rounded = inputs._replace(**{name: jnp.asarray(getattr(inputs, name), jnp.bfloat16) for name in "qkv"})
    expected, _ = token_by_token(inputs, 0, range(4096))
    out = np.float32(in_chunks(rounded, tokens)[0][0])
    for part in (slice(512), slice(-512, None)):
        assert np.linalg.norm(out[part] - expected[part]) < 0.01 * np.linalg.norm(expected[part])
    gradient = jax.jit(jax.grad(lambda x: state_space.in_chunks(x, tokens)[0].astype(jnp.float32).sum()))(rounded)
    assert all(np.isfinite(np.float32(x)).all() for x in gradient)
