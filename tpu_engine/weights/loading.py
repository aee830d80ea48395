"""Putting Orbax's weights on devices. Each device reads only its own shard."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal

import jax
import orbax.checkpoint as ocp
import tensorstore
from etils import epath
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from tpu_engine.errors import DamagedConversion
from tpu_engine.hardware.sharding import sharding
from tpu_engine.models.offloaded import in_memory, is_on_host, placed_like
from tpu_engine.models.quantized import Quantized, quantize
from tpu_engine.models.setup import Weights
from tpu_engine.models.spec.shapes import Spec
from tpu_engine.models.stacked import move_stack
from tpu_engine.protocol.progress import Progress
from tpu_engine.weights.convert.converted_arrays import discard_conversion

Direction = Literal["read", "written"]
POLL_SECONDS = 0.25


def share_in_bytes(tree: Any) -> int:
    """Estimate each process's share of a tree's bytes. Compression and replicas make the true share differ."""
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree)) // jax.process_count()


@contextlib.contextmanager
def transfer_progress(work: str, expected_bytes: int, direction: Direction) -> Iterator[None]:
    """Report what this process reads or writes during the block. While no byte moves, nothing is reported."""
    progress = Progress(work, expected_bytes)
    has_ended = threading.Event()

    def watch(counted: int) -> None:
        while not has_ended.wait(POLL_SECONDS):
            moved = _bytes_moved(direction) - counted
            counted += moved
            if moved:
                progress.advance(min(moved, progress.total - progress.done - 1))  # Only the block's end completes it.

    watcher = threading.Thread(target=watch, args=(_bytes_moved(direction),), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()
    progress.advance(progress.total)


def _bytes_moved(direction: Direction) -> int:
    """Count the bytes that this process has read or written. A bucket's object counts once its request has ended."""
    metrics = tensorstore.experimental_collect_matching_metrics("/tensorstore/kvstore/")
    counters = [metric for metric in metrics if metric["name"].endswith(f"/bytes_{direction}")]
    return sum(each["value"] for counter in counters for each in counter["values"])


AbstractWeights = dict[str, Any]
"""Each weight is described by a `jax.ShapeDtypeStruct`, or by a `Quantized` of them."""
Shardings = dict[str, NamedSharding]


def abstract(spec: Spec, mesh: Mesh, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(spec.shape, dtype, sharding=sharding(mesh, *spec))


def restore(folder: str, like: Any) -> Any:
    """Read the Orbax tree in `folder`, with the types and shardings of `like`.

    This goes straight to the handler, which has no barrier: a process that fails leaves no other waiting.
    """
    wanted = jax.tree.map(
        lambda x: ocp.ArrayRestoreArgs(sharding=x.sharding, global_shape=x.shape, dtype=x.dtype), like
    )
    return ocp.PyTreeCheckpointHandler().restore(
        epath.Path(folder), args=ocp.args.PyTreeRestore(like, restore_args=wanted, partial_restore=True)
    )


def restore_converted(folder: str, like: AbstractWeights, read_as: Shardings | None = None) -> Weights:
    """Read a converted model's weights onto the devices, as `read_and_place` does. Every process calls this."""
    size = share_in_bytes([as_read(x) for x in like.values()])
    with transfer_progress("loading the weights", size, "read"):
        return read_and_place(partial(_restore_checked, folder), like, read_as)


def _restore_checked(folder: str, like: AbstractWeights) -> Weights:
    """Restore the weights, and discard the conversion if a chunk's checksum shows damage that its listing hides."""
    try:
        return restore(folder, like)
    except Exception as error:
        if "DATA_LOSS:" not in f"{error} {error.__cause__}":
            raise
        converted = folder.rpartition("/")[0]
        discard_conversion(converted)
        raise DamagedConversion(converted) from None


def read_and_place(
    read: Callable[[AbstractWeights], Weights], like: AbstractWeights, read_as: Shardings | None = None
) -> Weights:
    """Read weights, and quantize them or move them to the hosts' memory as `like` says.

    The stacks in `read_as` are read with those shardings, and then change to their own. All such weights are read one
    at a time, largest first, so that the devices never hold two of them in passing.
    """
    arriving = {name: as_read(x) for name, x in like.items()}
    moving = {
        name: arriving[name].update(sharding=first)
        for name, first in (read_as or {}).items()
        if not first.is_equivalent_to(arriving[name].sharding, arriving[name].ndim)
    }
    passing = [name for name, x in like.items() if isinstance(x, Quantized) or is_on_host(x) or name in moving]
    weights = {}
    for name in sorted(passing, key=lambda name: -arriving[name].size):
        weights[name] = read({name: moving.get(name, arriving[name])})[name]
        if name in moving:
            weights[name] = _moved(weights[name], arriving[name]).block_until_ready()
        weights[name] = _placed(weights[name], like[name])
    staying = {name: x for name, x in like.items() if name not in weights}
    if staying:
        weights |= read(staying)
    return weights


def as_read(like: Any) -> jax.ShapeDtypeStruct:
    """Describe a weight as it first arrives on the devices, before it is quantized or moved to the hosts."""
    if isinstance(like, Quantized):
        return like.unquantized
    return in_memory(like, "device") if is_on_host(like) else like


def _moved(stack: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    return jax.jit(move_stack, static_argnums=1, out_shardings=like.sharding)(stack, like)


def _placed(stack: jax.Array, like: Any) -> Any:
    return jax.block_until_ready(quantize(stack, like)) if isinstance(like, Quantized) else placed_like(stack, like)
