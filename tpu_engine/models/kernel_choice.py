"""Which attention kernel serves a model. `vanilla` and `blockwise` can do everything."""

from tpu_engine.errors import BadInput
from tpu_engine.models.architecture import Architecture, stacks


def choose_kernel(arch: Architecture, asked: str, device: str, dtype: str, dropout: bool) -> str:
    """`auto` and `flash` fall back to `blockwise`. A kernel that was asked for by name is used or refused."""
    fits_cudnn = dtype == "bfloat16" and all(s.head_dim % 8 == 0 and s.head_dim <= 128 for s in stacks(arch).values())
    fused = {"tpu": "splash", "gpu": "cudnn" if fits_cudnn else "sdpa", "cpu": "sdpa"}[device]
    kernel = {"auto": "vanilla" if device == "cpu" else fused, "flash": fused}.get(asked, asked)
    needs = {
        "position bias": (arch.alibi or arch.encoder, ("splash", "cudnn")),
        "soft cap on scores": (arch.score_cap, ("sdpa", "cudnn")),
        "attention dropout": (dropout and arch.dropout.attention, ("sdpa", "splash", "cudnn")),
    }
    lacked = [name for name, (needed, unable) in needs.items() if needed and kernel in unable]
    if lacked and asked == kernel:
        raise BadInput(f"model.attention: {asked} has no {lacked[0]}, which this model uses; use auto or blockwise")
    return "blockwise" if lacked else kernel
