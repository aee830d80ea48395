"""These checks find whether the fused kernels give the plain formulas' results and gradients at a model's own shapes.

A kernel works on one device, so each process checks on one of its own, where a failure leaves no other one waiting.
Every process must call a check, and if it fails on any, it fails on all.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from tpu_engine.hardware.agreement import first_finding
from tpu_engine.hardware.sharding import round_up, sharding
from tpu_engine.models.inputs import AttentionOptions, Tokens
from tpu_engine.models.kernels import grouped
from tpu_engine.models.kernels.attention import attend
from tpu_engine.models.kernels.splash import SPLASH_TILE
from tpu_engine.models.layers.attention import Attention
from tpu_engine.models.layers.experts import Experts
from tpu_engine.models.setup import Setup
from tpu_engine.models.spec.architecture import STACKED
from tpu_engine.planning.on_devices.timings import KernelCheck

MAX_ERROR = 0.03  # bfloat16 rounds to about 0.01, and a wrong mask is off by far more.
PLAIN_ATTENTION = ("vanilla", "blockwise")
# A packed row has examples of these shares of its width, and then padding. At `USUAL_WIDTH`, in blocks of 512 or
# 1,024, some blocks are skipped, some are mixed and some are all padding.
EXAMPLE_SHARES = (0.09, 0.32, 0.06, 0.18)
USUAL_WIDTH = 2176
MOST_KV_HEADS = 2  # A kernel takes one after another, so more would only take memory.
# Scores are spread this widely, so that a few keys decide each result. A mean of thousands would hide a wrong window.
SCORE_SPREAD = 4
MOST_EXPERT_WEIGHTS = 2**28  # A larger layer is checked with fewer of its experts.
LEAST_EXPERTS = 4


class AttentionCase(NamedTuple):
    """Some of a model's layers call the attention kernel in this way."""

    width: int
    heads: int
    kv_heads: int
    head_dim: int
    causal: bool
    window: int | None
    soft_cap: float | None
    has_sinks: bool
    most_ahead: int = 0  # The tokens of an image of up to so many see each other.


class ExpertsCase(NamedTuple):
    """Some of a model's layers multiply so many rows by matrices of this shape on a device."""

    rows: int
    shape: tuple[int, ...]  # [experts, out, in]


def check_attention(setup: Setup, width: int) -> KernelCheck:
    """Check the attention kernel in every way that the model calls it, on rows of up to `width` tokens."""
    local = _on_one_device(setup)
    cases = dict.fromkeys(attention_cases(setup, width))
    return _verdict(setup.attention, (_attention_error(local, case) for case in cases))


def check_experts(setup: Setup, width: int) -> KernelCheck | None:
    """Check the experts' kernel at each shape of their matrices. Return None if the model uses no such kernel."""
    cases = dict.fromkeys(experts_cases(setup, width))
    if setup.grouped == "tiled" or not cases:
        return None
    return _verdict(setup.grouped, (_experts_error(setup.grouped, setup.dtype, case) for case in cases))


def _verdict(kernel: str, errors: Iterable[Array]) -> KernelCheck:
    own = _own_verdict(kernel, errors)
    failed = first_finding(None if own.agrees else own.model_dump_json())
    return KernelCheck.model_validate_json(failed) if failed else own


def _own_verdict(kernel: str, errors: Iterable[Array]) -> KernelCheck:
    """Judge a kernel by its errors, which are compiled and computed as they are read."""
    try:
        error = float(np.max([float(each) for each in errors], initial=0))
    except Exception as failure:  # Tracing, Pallas, Mosaic, cuDNN and XLA each refuse with errors of their own.
        return KernelCheck(name=kernel, error=None, agrees=False, failure=f"{type(failure).__name__}: {failure}")
    return KernelCheck(name=kernel, error=error if math.isfinite(error) else None, agrees=error < MAX_ERROR)


def _on_one_device(setup: Setup) -> Setup:
    mesh = setup.mesh
    grid = np.reshape(np.array(mesh.local_devices[:1]), [1] * len(mesh.axis_names))
    return replace(setup, mesh=Mesh(grid, mesh.axis_names, axis_types=mesh.axis_types))


def attention_cases(setup: Setup, width: int) -> Iterator[AttentionCase]:
    tower = setup.arch.vision
    for case in _cases_for_text(setup, width):
        yield case
        if tower and tower.two_way_tokens and case.causal:
            yield case._replace(most_ahead=tower.two_way_tokens)


def _cases_for_text(setup: Setup, width: int) -> Iterator[AttentionCase]:
    for prefix, stack in setup.arch.stacks.items():
        for kind in stack.depths:
            if not isinstance(kind, Attention):
                continue
            kv_heads = min(kind.kv_heads, MOST_KV_HEADS)
            unwindowed = AttentionCase(
                width=round_up(min(width, USUAL_WIDTH), SPLASH_TILE),
                heads=kv_heads * kind.heads // kind.kv_heads,
                kv_heads=kv_heads,
                head_dim=kind.head_dim,
                causal=prefix == STACKED,
                window=None,
                soft_cap=kind.score_cap,
                has_sinks=kind.sinks,
            )
            has_window = kind.window is not None and kind.window < width
            if kind.full_layers or not has_window:
                yield unwindowed
            if kind.window and has_window:
                past_the_window = min(width, kind.window + USUAL_WIDTH // 2)
                wide = max(unwindowed.width, round_up(past_the_window, SPLASH_TILE))
                yield unwindowed._replace(width=wide, window=kind.window)


@partial(jax.jit, static_argnums=(0, 1))
def _attention_error(setup: Setup, case: AttentionCase) -> Array:
    tokens = _full_and_packed_row(case.width)
    is_real = tokens.segments[..., None, None] > 0
    options = AttentionOptions(causal=case.causal, window=case.window, soft_cap=case.soft_cap)
    if case.most_ahead:  # The full row is all images.
        size = min(case.most_ahead, case.width // 3)
        ahead = (size - 1 - tokens.positions % size) * jnp.array([[1], [0]])
        options = options._replace(ahead=ahead, most_ahead=case.most_ahead)
    spread = max(SCORE_SPREAD, (case.soft_cap or 0) / 4)  # The largest scores must come near the cap.

    def drawn(seed: int, heads: int) -> Array:
        return _normal(seed, (*tokens.ids.shape, heads, case.head_dim), setup.dtype)

    inputs = [drawn(0, case.heads) * (spread / case.head_dim**0.5), drawn(1, case.kv_heads), drawn(2, case.kv_heads)]
    if case.has_sinks:
        inputs.append(jnp.linspace(spread, 2 * spread, case.heads, dtype=setup.dtype))

    def by_kernel(setup: Setup, q: Array, k: Array, v: Array, sinks: Array | None = None) -> Array:
        with_sinks = options if sinks is None else options._replace(sinks=sinks.astype(jnp.float32))
        return jnp.where(is_real, attend(q, k, v, tokens, setup, with_sinks), 0)

    return _largest_error(partial(by_kernel, setup), partial(by_kernel, replace(setup, attention="blockwise")), inputs)


def _full_and_packed_row(width: int) -> Tokens:
    lengths = [int(share * width) for share in EXAMPLE_SHARES]
    numbers = [*range(1, len(lengths) + 1), 0]
    lengths.append(width - sum(lengths))
    positions = jnp.array([np.arange(width), np.concatenate([np.arange(length) for length in lengths])])
    segments = jnp.array([np.ones(width, int), np.repeat(numbers, lengths)])
    return Tokens(positions, positions, segments)


def experts_cases(setup: Setup, width: int) -> Iterator[ExpertsCase]:
    for kind in setup.arch.depths:
        if not isinstance(kind, Experts):
            continue
        rows_per_expert = min(math.ceil(width * kind.chosen / kind.number), grouped.BLOCK)
        stacks = [spec for spec in kind.parameters(setup.arch.hidden).values() if len(spec.shape) == 3]
        for spec in stacks:
            axes = [axis if axis == "mlp" else None for axis in spec.axes]  # A device gathers the other axes.
            _, *matrix = sharding(setup.mesh, spec.shape, axes).shard_shape(spec.shape)
            experts = min(kind.number, max(MOST_EXPERT_WEIGHTS // math.prod(matrix), LEAST_EXPERTS))
            yield ExpertsCase(experts * rows_per_expert, (experts, *matrix))


@partial(jax.jit, static_argnums=(0, 1, 2))
def _experts_error(kernel: grouped.GroupedKernel, dtype: str, case: ExpertsCase) -> Array:
    experts, _, columns = case.shape
    popularity = np.roll(np.arange(experts), 1)  # The groups are uneven, and the second is empty.
    sizes = jnp.array(np.random.default_rng(0).multinomial(case.rows, popularity / popularity.sum()))
    inputs = [_normal(0, (case.rows, columns), dtype), _normal(1, case.shape, dtype)]
    multiply = partial(grouped.multiply, sizes=sizes, transposed=True)  # The gradient multiplies the other way round.
    return _largest_error(partial(multiply, kernel=kernel), partial(multiply, kernel="tiled"), inputs)


def _largest_error(fused: Callable[..., Array], plain: Callable[..., Array], inputs: list[Array]) -> Array:
    """Compare a result and its gradients with the plain ones in float32. An error is a share of the largest value."""
    inputs = jax.lax.optimization_barrier(inputs)  # XLA would spare the float32 side the rounding of its inputs.
    result, backward = jax.vjp(fused, *inputs)
    cotangent = _normal(3, result.shape, result.dtype)
    found = [result, *backward(cotangent)]
    with jax.default_matmul_precision("highest"):
        result, backward = jax.vjp(plain, *(x.astype(jnp.float32) for x in inputs))
        expected = [result, *backward(cotangent.astype(jnp.float32))]
    errors = jnp.array([jnp.abs(a - b).max() / jnp.abs(b).max() for a, b in zip(found, expected, strict=True)])
    is_finite = jnp.array([jnp.isfinite(x).all() for x in found])  # Not every device's maximum passes a NaN on.
    return jnp.where(is_finite.all(), errors.max(), jnp.inf)


def _normal(seed: int, shape: tuple[int, ...], dtype: jax.typing.DTypeLike) -> Array:
    return jax.random.normal(jax.random.key(seed), shape).astype(dtype)
