"""What the fused kernels skip, and that it changes nothing."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from tests.tpu_engine.models import cases
from tpu_engine.hardware.specs import V5E, V6E
from tpu_engine.models.inputs import AttentionOptions, Branches, Tokens
from tpu_engine.models.kernels import attention, splash
from tpu_engine.models.kernels.attention import attend

SETUP = cases.random_model(cases.FAMILIES["llama"])[0]


def packed(width, *lengths):
    return cases.rows(width, *[[np.ones(length, int) for length in row] for row in lengths])


def with_gradient(kernel, tokens, options):
    """The result at the real tokens, and its gradient for q, k, v and the sinks."""
    rng, is_real = np.random.default_rng(0), tokens.segments[..., None, None] > 0
    q, slope, k, v = (rng.standard_normal((*tokens.ids.shape, heads, 8), np.float32) for heads in (2, 2, 1, 1))

    def run(q, k, v, sinks):
        return is_real * attend(q, k, v, tokens, replace(SETUP, attention=kernel), options._replace(sinks=sinks))

    @jax.jit
    def both(*inputs):
        out, back = jax.vjp(run, *inputs)
        return out, back(slope)

    return both(q, k, v, options.sinks)


def assert_as_vanilla(kernel, tokens, options):
    found, expected = (with_gradient(name, tokens, options) for name in (kernel, "vanilla"))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4, equal_nan=False), found, expected)


@pytest.mark.full
@pytest.mark.parametrize(
    "options",
    [
        AttentionOptions(),
        AttentionOptions(causal=False),
        AttentionOptions(window=150, sinks=np.array([0.5, -1], np.float32)),
        AttentionOptions(causal=False, window=150, soft_cap=2.0),
    ],
)
def test_splash_skips_nothing_that_counts(monkeypatch, options):
    monkeypatch.setattr(splash, "block_size", lambda *_: 128)
    assert_as_vanilla("splash", packed(700, [100, 28, 300, 1, 271], [130, 60], [700], [0]), options)


def test_splash_skips_nothing_of_a_group_of_answers(monkeypatch):
    monkeypatch.setattr(splash, "block_size", lambda *_: 128)
    numbers = np.repeat([0, 1, 2, 0, 1, 2, 0], [90, 150, 20, 140, 10, 130, 100])[None]
    positions = np.r_[:240, 90:110, :150, 140:270, :100][None]
    segments = np.repeat([1, 2, 0], [260, 280, 100])[None]
    assert_as_vanilla("splash", Tokens(positions, positions, segments, Branches(numbers, 2, 640)), AttentionOptions())


@pytest.mark.parametrize("seed", range(3))
def test_short_examples_in_a_long_row_cost_at_most_ten_times_their_pairs(seed):
    lengths = np.random.default_rng(seed).integers(100, 320, 100)
    lengths = lengths[lengths.cumsum() <= 8192]
    block = splash.block_size(replace(SETUP, short_examples=True), 8192, 128, 2)
    kernel = splash.make_kernel(8192, 1, block, causal=True, window=None, cap=None, interpret=True)
    kernel = splash.for_row(kernel, packed(8192, lengths).segments[0], block)
    needed = (lengths * (lengths + 1) // 2).sum()
    for steps in (kernel.fwd_mask_info, kernel.dq_mask_info, kernel.dkv_mask_info):
        assert needed < np.count_nonzero(steps.block_mask) * block**2 < 10 * needed


def test_a_long_row_gets_the_large_block_whatever_its_width():
    blocks = [splash.block_size(SETUP, width, 128, 2) for width in (128, 256, 384, 640, 8064)]
    assert blocks == [128, 256, 512, 512, 512]


@pytest.mark.parametrize(
    ("block", "head_dim", "itemsize", "mib"),
    [(512, 128, 2, 3.3), (512, 64, 2, 3.3), (1024, 128, 4, 8.6), (1024, 256, 4, 15.2), (1024, 512, 2, 17.2)],
)
def test_the_buffers_are_those_of_the_lowered_kernels(block, head_dim, itemsize, mib):
    assert splash.buffer_bytes(block, head_dim, itemsize) / 2**20 == pytest.approx(mib, abs=0.1)


@pytest.mark.parametrize(
    ("chip", "in_bfloat16", "in_float32"),
    [(V5E, [512, 512, 512], [512, 512, 256]), (V6E, [1024, 1024, 1024], [1024, 1024, 512])],
)
def test_large_heads_and_wide_types_get_the_block_that_fits_the_vmem(monkeypatch, chip, in_bfloat16, in_float32):
    monkeypatch.setattr(splash, "chip_of", lambda _: chip)
    for itemsize, blocks in ((2, in_bfloat16), (4, in_float32)):
        assert [splash.block_size(SETUP, 8192, head_dim, itemsize) for head_dim in (128, 256, 512)] == blocks


@pytest.mark.parametrize("causal", [True, False])
def test_the_skipping_kernel_lowers_for_a_tpu(monkeypatch, causal):
    monkeypatch.setattr(splash, "platform", lambda _: "tpu")

    def loss(q, segments):
        return splash.splash_attention(q, q, q, segments, None, causal, None, None, SETUP).astype("float32").sum()

    inputs = jax.ShapeDtypeStruct((2, 1920, 2, 128), "bfloat16"), jax.ShapeDtypeStruct((2, 1920), "int32")
    text = jax.jit(jax.grad(loss)).trace(*inputs).lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("@tpu_custom_call") == 3


@pytest.mark.parametrize("options", [AttentionOptions(), AttentionOptions(causal=False, window=90)])
def test_cudnn_is_given_masks_of_a_bounded_height(monkeypatch, options):
    """XLA's implementation of the same call stands in for cuDNN's."""
    real, masks = jax.nn.dot_product_attention, []

    def by_xla(*arrays, mask, implementation, **options):
        masks.append(mask.shape[2:])
        return real(*arrays, mask=mask, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", by_xla)
    monkeypatch.setattr(attention, "CUDNN_QUERIES", 256)
    assert_as_vanilla("cudnn", packed(640, [100, 400, 140], [30]), options)
    assert_as_vanilla("cudnn", packed(128, [100, 20]), options)
    assert set(masks) == {(256, 640), (128, 128)}
