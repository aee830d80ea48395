"""Reading a checkpoint's tensors straight onto the devices, with each host reading only its share of the bytes.

A shard is columns of most tensors, and a file keeps rows together. So each device gets an equal run of rows, which is
one range of the file, and the devices then exchange what they hold.
"""

import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from tpu_engine.hardware.sharding import round_up
from tpu_engine.models.setup import Weights
from tpu_engine.protocol.progress import Progress
from tpu_engine.weights.files.read import StoredTensor, Weight
from tpu_engine.weights.loading import AbstractWeights, read_and_place

REQUEST_BYTES = 2**23
REQUESTS_AT_ONCE = 16
AHEAD_BYTES = 2**26  # A host reads this far ahead of the tensor that it is putting on the devices.


def read_weights(stored: dict[str, Weight], like: AbstractWeights) -> Weights:
    """Read the stored weights, with the types and shardings of `like`. Every process calls this."""
    return read_and_place(partial(_read_onto_devices, stored), like)


def _read_onto_devices(stored: dict[str, Weight], like: AbstractWeights) -> Weights:
    reads = deque(
        _TensorRead(name, index, tensor, x) for name, x in like.items() for index, tensor in stored[name].parts.items()
    )
    progress = Progress("reading the model's files", sum(read.size for read in reads))
    weights = dict(zip(like, _zeros(tuple(like.values())), strict=True))
    started: deque[_TensorRead] = deque()
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        while reads or started:
            while reads and sum(read.size for read in started) < AHEAD_BYTES:
                started.append(reads.popleft())
                started[-1].start(pool, progress)
            read = started.popleft()
            weights[read.weight] = read.finish(weights[read.weight])
    return weights


@partial(jax.jit, static_argnums=0)
def _zeros(like: tuple[jax.ShapeDtypeStruct, ...]) -> list[jax.Array]:
    """Make all the empty weights in one program, where `jnp.zeros` alone would compile one for each shape."""
    return [jax.lax.with_sharding_constraint(jnp.zeros(x.shape, x.dtype), x.sharding) for x in like]


class _TensorRead:
    """A read brings this host's rows of one tensor from their file to the position `index` of a stacked weight."""

    def __init__(self, weight: str, index: tuple[int, ...], tensor: StoredTensor, like: jax.ShapeDtypeStruct) -> None:
        self.weight = weight
        self.index = index
        self.like = like
        self.is_transposed = tensor.transpose_of is not None
        self.tensor = tensor.transpose_of or tensor
        self.rows = rows_like(like, len(index), self.is_transposed)
        self.run_shape = self.rows.sharding.shard_shape(self.rows.shape)
        own = self.rows.sharding.addressable_devices_indices_map(self.rows.shape)
        self.first_rows = {device: slices[0].start or 0 for device, slices in own.items()}
        self.size = len(set(self.first_rows.values())) * math.prod(self.run_shape) * like.dtype.itemsize
        self.runs: dict[int, np.ndarray] = {}
        self.requests: list[Future[None]] = []

    def start(self, pool: ThreadPoolExecutor, progress: Progress) -> None:
        """Send the requests for this host's rows, without waiting for them."""
        tensor = self.tensor
        if not tensor.shape:
            tensor = StoredTensor(tensor.uri, tensor.dtype, (1,), lambda: self.tensor.read()[None])
        if tensor.read_rows is None:  # Each request would read all of it.
            whole = tensor.read()
            tensor = tensor._replace(read=lambda: whole)

        def fill(target: np.ndarray, first_row: int) -> None:
            if first_row < tensor.shape[0]:
                rows = tensor.rows(first_row, first_row + len(target))
                target[: len(rows)] = rows
            progress.advance(target.nbytes)

        for first_row in set(self.first_rows.values()):
            run = np.zeros(self.run_shape, self.like.dtype)
            self.runs[first_row] = run
            step = max(1, REQUEST_BYTES // run[:1].nbytes)
            for offset in range(0, len(run), step):
                self.requests.append(pool.submit(fill, run[offset : offset + step], first_row + offset))

    def finish(self, weight: jax.Array) -> jax.Array:
        """Wait for the rows, and return the weight with this tensor in it."""
        for request in self.requests:
            request.result()
        on_devices = [jax.device_put(self.runs[first_row], device) for device, first_row in self.first_rows.items()]
        rows = jax.make_array_from_single_device_arrays(self.rows.shape, self.rows.sharding, on_devices)
        return place_rows(weight, self.index, rows, self.is_transposed, self.like.sharding).block_until_ready()


def rows_like(weight: jax.ShapeDtypeStruct, stacked_axes: int, is_transposed: bool) -> jax.ShapeDtypeStruct:
    """Describe one tensor as it is read: padded to an equal run of rows for each device. A vector is whole."""
    mesh = weight.sharding.mesh
    shape = weight.shape[stacked_axes:]
    if len(shape) <= 1:
        return jax.ShapeDtypeStruct(shape or (1,), weight.dtype, sharding=NamedSharding(mesh, PartitionSpec()))
    if is_transposed:
        shape = shape[::-1]
    padded = (round_up(shape[0], mesh.size), *shape[1:])
    return jax.ShapeDtypeStruct(padded, weight.dtype, sharding=NamedSharding(mesh, PartitionSpec(mesh.axis_names)))


@partial(jax.jit, donate_argnums=0, static_argnums=(3, 4))
def place_rows(
    weight: jax.Array, index: tuple[int, ...], rows: jax.Array, is_transposed: bool, placed: NamedSharding
) -> jax.Array:
    """Put a tensor, as `rows_like` describes it, at `index` of a weight. Each device holds all of it for a moment."""
    whole = jax.lax.with_sharding_constraint(rows, NamedSharding(placed.mesh, PartitionSpec()))
    tensor = whole.T if is_transposed else whole
    shape = weight.shape[len(index) :]
    unpadded = tensor[tuple(slice(size) for size in shape)].reshape(shape)
    as_shards = NamedSharding(placed.mesh, PartitionSpec(*placed.spec[len(index) :]))
    filled = weight.at[index].set(jax.lax.with_sharding_constraint(unpadded, as_shards))
    return jax.lax.with_sharding_constraint(filled, placed)
