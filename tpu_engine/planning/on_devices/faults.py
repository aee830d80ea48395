"""A fault says why a program or a kernel cannot run on the devices. A compiler's errors are read here, without JAX."""

import re
from typing import Literal

from pydantic import BaseModel

from tpu_engine.planning.on_devices.timings import KernelCheck

QUOTED_CHARACTERS = 300  # A compiler's error may go on to list the whole program.
MEMORY_REMEDY = "lower data.max_length, train with model.lora, set model.quantize, or take more chips"
VMEM_REMEDY = (
    "More chips or more accumulation would not help. Set model.attention: blockwise or, on v5e and later, raise the "
    "limit with compute.env: {LIBTPU_INIT_ARGS: --xla_tpu_scoped_vmem_limit_kib=49152}"
)

Layers = Literal["attention", "experts"]


class Fault(BaseModel):
    kind: Literal["memory", "vmem", "kernel"]  # The last is a kernel that is wrong, or fails for another cause.
    message: str
    layers: Layers = "attention"  # Unless the fault is of memory, the kernel of these layers is to blame.


def compiler_fault(program: str, error: str) -> Fault | None:
    """Read the error that compiling a program gave. Return None if no other settings could mend it."""
    text = error.lower()
    layers: Layers = "experts" if re.search(r"\bt?gmm\b|megablox", text) else "attention"
    if explanation := explain_vmem(error):
        return Fault(kind="vmem", message=explanation, layers=layers)
    if "resource_exhausted" in text and "memory space smem" not in text:
        return Fault(kind="memory", message=f"The compiler has no room for the {program} program: {_quoted(error)}")
    if re.search("mosaic|cudnn|memory space smem", text):
        message = f"A kernel of the {program} program does not compile: {_quoted(error)}"
        return Fault(kind="kernel", message=message, layers=layers)
    return None


def kernel_fault(check: KernelCheck, layers: Layers) -> Fault:
    """Describe a kernel's failed check."""
    if explanation := explain_vmem(check.failure or ""):
        return Fault(kind="vmem", message=explanation, layers=layers)
    if check.failure:
        problem = f"does not compile or run at this model's shapes: {_quoted(check.failure)}"
    else:
        error = "not finite" if check.error is None else f"off by {check.error:.0%} of the largest value"
        problem = f"does not agree with the plain formula at this model's shapes: its results are {error}."
    return Fault(kind="kernel", message=f"The {check.name} kernel {problem}", layers=layers)


def explain_vmem(error: str) -> str | None:
    """Explain an error about a TPU's VMEM. Return None for any other."""
    if not re.search("memory space vmem|scoped vmem limit|would exceed memory.*space=vmem", error):
        return None
    sizes = re.search(r"size (\d[\d.]*[KMG]) and limit (\d[\d.]*[KMG])", error)
    amount = f"{sizes[1]}iB of VMEM, and may have {sizes[2]}iB" if sizes else "more VMEM than it may have"
    return f"A kernel needs {amount}. VMEM is the TPU's small fast memory, for the blocks that a kernel works on."


def _quoted(error: str) -> str:
    text = " ".join(error.split())
    return text[:QUOTED_CHARACTERS].rstrip(".") + ("..." if len(text) > QUOTED_CHARACTERS else ".")
