"""This module chooses a model's attention kernel. `vanilla` and `blockwise` can do everything."""

from tpu_engine.errors import BadInput
from tpu_engine.hardware.specs import UNKNOWN_CHIP, Chip
from tpu_engine.models.layers.kind import KernelNeeds
from tpu_engine.models.spec.architecture import Architecture

LACKS = {
    "splash": ("position bias", "attention dropout", "float16"),
    "cudnn": ("position bias", "soft cap on scores", "sinks", "attention dropout"),
    "sdpa": ("soft cap on scores", "sinks", "attention dropout"),
}


def choose_kernel(
    arch: Architecture, asked: str, platform: str, dtype: str, dropout: bool, chip: Chip = UNKNOWN_CHIP
) -> str:
    """Pick the kernel. `auto` and `flash` fall back to `blockwise`; one asked for by name is used or refused.

    `platform` is cpu, tpu or gpu. Only on a GPU does the choice depend on the `chip`.
    """
    needs = kernel_needs(arch)
    kernel = asked
    if asked == "auto" and platform == "cpu":
        kernel = "vanilla"
    elif asked in ("auto", "flash"):
        kernel = _fused_kernel(needs, platform, dtype, chip)
    uses = {
        "position bias": arch.encoder is not None or any(each.position_bias for each in needs),
        "soft cap on scores": any(each.soft_cap for each in needs),
        "sinks": any(each.sinks for each in needs),
        "attention dropout": dropout and arch.dropout.attention > 0,
        "float16": dtype == "float16",
    }
    lacked = [feature for feature in LACKS.get(kernel, ()) if uses[feature]]
    if lacked and asked == kernel:
        raise BadInput(f"model.attention: {asked} has no {lacked[0]}, which this model uses; use auto or blockwise")
    return "blockwise" if lacked else kernel


def tower_kernel(kernel: str) -> str:
    """Name a vision tower's kernel. A row has too many patches for one that holds all their scores."""
    return "blockwise" if kernel in ("vanilla", "sdpa") else kernel


def kernel_needs(arch: Architecture) -> list[KernelNeeds]:
    """List what each kind of attention layer in the model asks of the kernel."""
    needs = (kind.kernel_needs() for stack in arch.stacks.values() for kind in stack.depths)
    return [each for each in needs if each is not None]


def _fused_kernel(needs: list[KernelNeeds], platform: str, dtype: str, chip: Chip) -> str:
    """Name the device's fused kernel. An accelerator never gets `sdpa`, whose memory is quadratic in the length."""
    if platform == "tpu":
        return "splash"
    if platform == "cpu":
        return "sdpa"
    heads_fit = all(each.head_dim % 8 == 0 and each.head_dim <= chip.largest_cudnn_head for each in needs)
    return "cudnn" if dtype == "bfloat16" and heads_fit else "blockwise"
