"""Writing a float32 export for which the devices have no room.

The devices keep the weights as they were trained. Each tensor is widened, and merged with its LoRA update, in the
memory of the host that writes it.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from tpu_engine.errors import PodtuneError
from tpu_engine.hardware.sharding import any_process
from tpu_engine.models.setup import Weights
from tpu_engine.models.spec.lora import is_factor
from tpu_engine.protocol.progress import Progress
from tpu_engine.weights.export.tensor_files import DeviceWeights, gather
from tpu_engine.weights.files.read import Weight
from tpu_engine.weights.loading import AbstractWeights
from tpu_engine.weights.peft import merge

MERGING_ERROR = 1e-6  # This is a share of a matrix's largest value. Two hosts may sum in different orders.


class WidenedWeights(DeviceWeights):
    """These weights stay on the devices as they were trained, and give each tensor merged and in float32."""

    def __init__(self, weights: Weights, mesh: Mesh, lora_scale: float) -> None:
        super().__init__(weights, mesh)
        self.lora_scale = lora_scale
        self.pairs = {name: merge.pair_of(name, weights) for name in weights if not is_factor(name)}

    def as_saved(self) -> AbstractWeights:
        return {name: jax.ShapeDtypeStruct(self.weights[name].shape, jnp.float32) for name in self.pairs}

    def _arrays_of(self, name: str) -> list[jax.Array]:
        return [self.weights[name], *self.pairs[name]]

    def _as_tensor(self, arrays: list[np.ndarray]) -> np.ndarray:
        base, *pair = arrays
        if not pair:
            return base.astype(np.float32, copy=False)
        lora_a, lora_b = pair
        merged = lora_b @ lora_a
        merged *= self.lora_scale
        merged += base
        return merged


def check_files(stored: dict[str, Weight], widened: WidenedWeights, probes: dict[str, merge.Probe]) -> None:
    """Raise unless each tensor that is read back is the trained one. Every process calls this, and reads its share.

    An adapted matrix must also give its probe's product, which the devices made without merging.
    """
    whole_probes = {name: _on_this_host(probe, widened.mesh) for name, probe in probes.items()}

    def is_right(name: str, index: tuple[int, ...], expected: Callable[[], np.ndarray]) -> bool:
        read = stored[name].parts[index].read()
        if name not in probes:
            return np.array_equal(read, expected())
        vector, product = whole_probes[name]
        gives_product = merge.agrees(read, merge.Probe(vector, product[index]))
        return bool(gives_product) and _is_close(read, expected())

    tensors = [(name, index) for name, weight in stored.items() for index in weight.parts]
    progress = Progress("checking the model's files", len(tensors))
    for first in range(0, len(tensors), jax.process_count()):
        in_round = tensors[first : first + jax.process_count()]
        fetched = [widened.fetch(name, index, host) for host, (name, index) in enumerate(in_round)]
        own = [(*tensor, expected) for tensor, expected in zip(in_round, fetched, strict=True) if expected]
        if any_process(not all(is_right(*tensor) for tensor in own)):
            names = " or ".join(sorted({name for name, _ in in_round}))
            raise PodtuneError(f"the exported {names} is not the trained weight")
        progress.advance(len(in_round))


def _is_close(read: np.ndarray, expected: np.ndarray) -> bool:
    return np.abs(read - expected).max() <= MERGING_ERROR * np.abs(expected).max()


def _on_this_host(probe: merge.Probe, mesh: Mesh) -> merge.Probe:
    return jax.tree.map(lambda array: np.asarray(gather(array, (), mesh)), probe)
