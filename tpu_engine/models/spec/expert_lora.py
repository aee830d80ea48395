"""Under LoRA, each expert has one pair that `gate` and `up` share, and one for `down`. A router may have one.

A layer's pairs are held as PEFT saves them: A is [experts x rank, in], and B [out, rank x experts].
"""

from typing import Any, NamedTuple

from tpu_engine.models.spec.shapes import Spec

TARGET = "experts"
"""The experts have this name in `model.lora.targets`."""
ROUTER = "router"
"""The router has this name in `model.lora.targets`, and among our modules."""
SHARED_GATE = "shared_gate"
GATE_UP_PAIR = "experts.way_in"
DOWN_PAIR = "experts.way_out"


class _Place(NamedTuple):
    """This says how a stack of the experts' kernels relates to a pair."""

    pair: str
    half: int | None = None  # If this is set, the kernels use only that half of B's rows.
    transposed: bool = False  # The kernels are [in, out].


PLACES = {
    "experts.gate.weight": _Place(GATE_UP_PAIR, half=0),
    "experts.up.weight": _Place(GATE_UP_PAIR, half=1),
    "experts.ungated_up.weight": _Place(GATE_UP_PAIR),
    "experts.down.weight": _Place(DOWN_PAIR),
    "experts.transposed_gate_up.weight": _Place(GATE_UP_PAIR, transposed=True),
    "experts.transposed_down.weight": _Place(DOWN_PAIR, transposed=True),
}


def factor_specs(hidden: int, width: int, experts: int, rank: int, gated: bool = True) -> dict[str, Spec]:
    """Describe the LoRA factors of one layer's experts."""
    return {
        f"{GATE_UP_PAIR}.lora_A": Spec((experts * rank, hidden), (None, "embed")),
        f"{GATE_UP_PAIR}.lora_B": Spec((2 * width if gated else width, rank * experts), ("mlp", "embed")),
        f"{DOWN_PAIR}.lora_A": Spec((experts * rank, width), ("embed", "mlp")),
        f"{DOWN_PAIR}.lora_B": Spec((hidden, rank * experts), ("embed", None)),
    }


def gate_specs(module: str, hidden: int, experts: int, rank: int) -> dict[str, Spec]:
    """Describe the LoRA factors of a module that gives each expert a logit: a router, or a shared expert's gate."""
    return {
        f"{module}.lora_A": Spec((rank, hidden), (None, "embed")),
        f"{module}.lora_B": Spec((experts, rank), (None, None)),
    }


def factor_names(kernels: str) -> list[str]:
    """Name the factors A and B that adapt the stack of kernels with this name."""
    return [f"{PLACES[kernels].pair}.lora_{factor}" for factor in "AB"]


def by_expert(kernels: str, lora_a: Any, lora_b: Any, experts: int) -> list[Any]:
    """Return two arrays [..., experts, ., .], of which the second times the first is the update of these kernels."""
    return for_kernels(kernels, split_a(lora_a, experts), split_b(lora_b, experts))


def split_a(lora_a: Any, experts: int) -> Any:
    """Rearrange A as [..., experts, rank, in]."""
    return lora_a.reshape(*lora_a.shape[:-2], experts, -1, lora_a.shape[-1])


def split_b(lora_b: Any, experts: int) -> Any:
    """Rearrange B as [..., experts, out, rank]."""
    return lora_b.reshape(*lora_b.shape[:-1], -1, experts).swapaxes(-1, -2).swapaxes(-2, -3)


def for_kernels(kernels: str, lora_a: Any, lora_b: Any) -> list[Any]:
    """Return what `by_expert` does, from factors that are already split."""
    place = PLACES[kernels]
    if place.half is not None:
        width = lora_b.shape[-2] // 2
        lora_b = lora_b[..., place.half * width : (place.half + 1) * width, :]
    return [lora_b.swapaxes(-1, -2), lora_a.swapaxes(-1, -2)] if place.transposed else [lora_a, lora_b]
