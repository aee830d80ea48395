"""Each group of rows is multiplied by its own matrix, as a layer's experts need.

`megablox` is the TPU's fused kernel, which visits a row once in each pass. `tiled` needs only XLA: it pads each group
to whole tiles, and multiplies each tile by a copy of its group's matrix. XLA's own `ragged_dot` would multiply every
row by every matrix on a GPU or a CPU.
"""

import math
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from tpu_engine.hardware.sharding import round_up

GroupedKernel = Literal["tiled", "megablox", "interpreted"]  # The last emulates megablox off a TPU.
LANES = 128
# With double buffers and float32 sums, such blocks take under 7 MiB of a chip's 16 MiB of fast memory.
BLOCK = 512
MOST_TILE_ROWS = 2048
MOST_COPIED_WEIGHTS = 2**26  # The tiles of one round have copies of at most this many weights, or of one matrix.


def multiply(rows: Array, matrices: Array, sizes: Array, kernel: GroupedKernel, transposed: bool = False) -> Array:
    """Multiply [rows, in] by [groups, in, out] or, if `transposed`, by [groups, out, in], on one device.

    The first `sizes[0]` rows are the first group, and so on. `sizes` adds up to the number of rows.
    """
    if kernel == "tiled" or rows.dtype == jnp.float16:  # megablox has no float16.
        return _tiled(rows, matrices, sizes, transposed)
    from jax.experimental.pallas.ops.tpu.megablox import gmm

    # A block that lies across groups is visited once for each, so it is kept near a group's usual size.
    block_rows = min(BLOCK, round_up(len(rows) // len(sizes) or 1, LANES))
    padding = round_up(len(rows), block_rows) - len(rows)
    padded = jnp.pad(rows, [(0, padding), (0, 0)])
    sizes = sizes.astype(jnp.int32).at[-1].add(padding)

    def blocks(_: int, inner: int, columns: int) -> tuple[int, int, int]:
        return block_rows, min(BLOCK, inner), min(BLOCK, columns)

    interpret = kernel == "interpreted"
    matrices = matrices.astype(rows.dtype)
    product = gmm(padded, matrices, sizes, rows.dtype, blocks, transpose_rhs=transposed, interpret=interpret)
    return product[: len(rows)]


class _Tiles(NamedTuple):
    """Rows are laid out in tiles, each of one group. The tiles are multiplied in rounds, which bounds the memory."""

    groups: Array  # [rounds, tiles]
    rows: Array  # [rounds, tiles, rows of a tile]. These are the rows' numbers, and padding has one past the last.
    places: Array  # [rows]. Each row has this place among all the tiles' rows.


def _lay_out(sizes: Array, row_count: int, matrix_size: int) -> _Tiles:
    """Lay rows out in tiles no larger than the mean group, so that padding at most doubles the arithmetic."""
    group_count = len(sizes)
    mean_size = max(row_count // group_count, 1)
    tile_size = min(1 << (mean_size.bit_length() - 1), MOST_TILE_ROWS)
    most_tiles = (row_count + group_count * (tile_size - 1)) // tile_size
    rounds = math.ceil(most_tiles / max(MOST_COPIED_WEIGHTS // matrix_size, 1))
    while round_up(most_tiles, rounds) * tile_size > 2 * row_count:  # The last round is filled with empty tiles.
        rounds += 1

    padded_sizes = (sizes + tile_size - 1) // tile_size * tile_size
    row_ends = jnp.cumsum(sizes)
    place_ends = jnp.cumsum(padded_sizes)
    padding_before = (place_ends - padded_sizes) - (row_ends - sizes)

    places = jnp.arange(round_up(most_tiles, rounds) * tile_size).reshape(rounds, -1, tile_size)
    groups = (places[..., :1] >= place_ends[:-1]).sum(-1)
    rows = places - padding_before[groups][..., None]
    rows = jnp.where(rows < row_ends[groups][..., None], rows, row_count)
    numbers = jnp.arange(row_count)
    group_of_row = (numbers[:, None] >= row_ends[:-1]).sum(-1)
    return _Tiles(groups, rows, numbers + padding_before[group_of_row])


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _tiled(rows: Array, matrices: Array, sizes: Array, transposed: bool) -> Array:
    tiles = _lay_out(sizes, len(rows), math.prod(matrices.shape[1:]))
    formula = "tri,toi->tro" if transposed else "tri,tio->tro"

    def one_round(own: tuple[Array, Array]) -> Array:
        groups, numbers = own
        return jnp.einsum(formula, rows.at[numbers].get(mode="clip"), matrices[groups].astype(rows.dtype))

    products = jax.lax.map(one_round, (tiles.groups, tiles.rows))
    return products.reshape(-1, products.shape[-1])[tiles.places]


def _tiled_forward(rows: Array, matrices: Array, sizes: Array, transposed: bool) -> tuple[Array, tuple[Array, ...]]:
    """Keep the inputs for the gradient, and not the copies of the matrices."""
    return _tiled(rows, matrices, sizes, transposed), (rows, matrices, sizes)


def _tiled_backward(transposed: bool, inputs: tuple[Array, ...], d_product: Array) -> tuple[Array, Array, None]:
    rows, matrices, sizes = inputs
    tiles = _lay_out(sizes, len(rows), math.prod(matrices.shape[1:]))
    formula = "tri,tro->toi" if transposed else "tri,tro->tio"

    def add_round(total: Array, own: tuple[Array, Array]) -> tuple[Array, None]:
        groups, numbers = own
        left, right = (x.at[numbers].get(mode="fill", fill_value=0) for x in (rows, d_product))
        return total.at[groups].add(jnp.einsum(formula, left, right, preferred_element_type=jnp.float32)), None

    d_matrices, _ = jax.lax.scan(add_round, jnp.zeros(matrices.shape, jnp.float32), (tiles.groups, tiles.rows))
    return _tiled(d_product, matrices, sizes, not transposed), d_matrices.astype(matrices.dtype), None


_tiled.defvjp(_tiled_forward, _tiled_backward)
