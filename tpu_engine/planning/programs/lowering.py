"""Without the TPU's compiler, a program can still be lowered for it. That checks the kernels' shapes.

The traced program also shows what its loops save for the gradient, and how large the kernels' buffers are.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from tpu_engine.hardware.sharding import round_up

LANES = 128
SUBLANE_BYTES = 32  # A tile of VMEM has so many bytes for each lane: 8 rows of float32, or 16 of bfloat16.


class Inspection(NamedTuple):
    """A traced function has these saved arrays and kernels."""

    saved: list[jax.ShapeDtypeStruct]  # A forward loop stacks these for a backward one. They are of all devices.
    kernel_bytes: dict[str, int]  # Each TPU kernel's buffers take this much VMEM.

    @property
    def saved_bytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in self.saved)


def inspect(traced: jax.stages.Traced) -> Inspection:
    whole = traced.jaxpr.jaxpr
    used, _ = dce_jaxpr(whole, [True] * len(whole.outvars))  # The gradient of a frozen weight would save values too.
    kernel_bytes: dict[str, int] = {}
    for kernel in _kernels(used):
        name = kernel.params["name"] or kernel.params["jaxpr"].debug_info.func_name
        kernel_bytes[name] = max(kernel_bytes.get(name, 0), _buffer_bytes(kernel))
    return Inspection(list(_saved(used)), kernel_bytes)


def _saved(jaxpr: core.Jaxpr) -> Iterator[jax.ShapeDtypeStruct]:
    """Yield the arrays that a forward scan stacks and a backward scan reads.

    The loops inside such a pair are left out: what they save is gone again after a layer.
    """
    scans = [equation for equation in jaxpr.eqns if equation.primitive.name == "scan"]
    read_backward = {id(each) for scan in scans if scan.params["reverse"] for each in scan.invars}
    for equation in jaxpr.eqns:
        is_scan = equation.primitive.name == "scan"
        if is_scan and equation.params["reverse"]:
            continue
        stacked = equation.outvars[equation.params["num_carry"] :] if is_scan else []
        saved = [each.aval for each in stacked if id(each) in read_backward]
        yield from (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in saved)  # type: ignore[attr-defined]
        if not saved:
            for inner in core.jaxprs_in_params(equation.params):
                yield from _saved(inner)


def _kernels(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for equation in jaxpr.eqns:
        if equation.primitive.name == "pallas_call":
            yield equation
        else:
            for inner in core.jaxprs_in_params(equation.params):
                yield from _kernels(inner)


def _buffer_bytes(kernel: core.JaxprEqn) -> int:
    """Add up a kernel's scratch and its blocks. A block is held twice, so that the next can be fetched meanwhile."""
    grid = kernel.params["grid_mapping"]
    buffers = [each.aval for each in kernel.params["jaxpr"].invars]
    blocks = sum(map(_tiled_bytes, buffers[grid.slice_block_ops]))
    return 2 * blocks + sum(map(_tiled_bytes, buffers[grid.slice_scratch_ops]))


def _tiled_bytes(buffer: Any) -> int:
    shape: list[int] = [1, 1, *buffer.shape]
    *outer, rows, columns = shape
    itemsize = buffer.dtype.itemsize
    return math.prod(outer) * round_up(rows * itemsize, SUBLANE_BYTES) * round_up(columns, LANES)
