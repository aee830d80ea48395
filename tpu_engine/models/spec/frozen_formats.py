"""A `FrozenFormat` says how the layers' matrices of a model that does not train are held, and so what they take."""

from typing import Literal

from tpu_engine.models.layers.kind import count_weights
from tpu_engine.models.spec.architecture import STACKED, Architecture
from tpu_engine.models.spec.integer_formats import INTEGER_FORMATS, SCALE_BYTES
from tpu_engine.models.spec.shapes import Spec
from tpu_engine.models.spec.weight_specs import is_vision, weight_specs

FrozenFormat = Literal["plain", "int8", "int4", "host"]
"""`plain` is on the devices, in the compute type. `host` is as exact, but lies in the hosts' memory."""


def layer_matrices(arch: Architecture) -> dict[str, Spec]:
    """Return the stacks that a frozen format applies to.

    They are those that are sharded both ways, which leaves out routers, gates and convolutions. A vision tower is
    small beside its model, and stays exact.
    """
    stacks = {name: spec for name, spec in weight_specs(arch).items() if name.startswith(STACKED)}
    return {name: spec for name, spec in stacks.items() if all(spec.axes[-2:]) and not is_vision(name)}


def device_bytes(arch: Architecture, frozen_format: FrozenFormat, itemsize: int) -> float:
    """Count the bytes that a whole frozen model takes on all the devices together."""
    everything = count_weights(weight_specs(arch))
    matrices = count_weights(layer_matrices(arch))
    each: float = 0 if frozen_format == "host" else itemsize
    if integers := INTEGER_FORMATS.get(frozen_format):
        each = integers.bits / 8 + SCALE_BYTES / integers.group
    return (everything - matrices) * itemsize + matrices * each
