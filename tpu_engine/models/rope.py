"""The constants of position encodings: RoPE's frequencies, from transformers' `rope_parameters`, and ALiBi's."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpu_engine.errors import BadInput


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # Radians a position, one for each rotated pair.
    amplitude: float = 1.0
    interleaved: bool = False  # Pairs are neighbours, not the two halves of what is rotated.


def read_rope(parameters: dict[str, Any], dim: int, max_positions: int) -> Rope:
    left = {key: value for key, value in parameters.items() if value is not None and key != "type"}
    kind, theta = left.pop("rope_type", "default"), left.pop("rope_theta")
    trained = left.pop("original_max_position_embeddings", max_positions)
    base = float(theta) ** -(np.arange(0, dim, 2) / dim)
    factor, amplitude = 1.0, 1.0
    slowed = np.ones_like(base)  # How much of each frequency is divided by `factor`.
    if kind == "linear":
        factor = left.pop("factor")
    elif kind == "llama3":
        factor, low, high = left.pop("factor"), left.pop("low_freq_factor"), left.pop("high_freq_factor")
        slowed = (high - trained * base / math.tau) / ((high - low) or 1e-9)
    elif kind == "yarn":
        factor = left.pop("factor", max_positions / trained)
        amplitude = left.pop("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
        turns = left.pop("beta_fast", 32), left.pop("beta_slow", 1)
        first, last = (dim / 2 * math.log(trained / (n * math.tau), theta) for n in turns)
        if left.pop("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, dim - 1)
        slowed = (np.arange(dim // 2) - first) / ((last - first) or 0.001)
    elif kind != "default":
        raise BadInput(f"config.json: rope_type '{kind}' is not supported; default, linear, llama3 and yarn are")
    if left.get("partial_rotary_factor") == 1:
        del left["partial_rotary_factor"]
    if left:
        raise BadInput(f"config.json: the RoPE setting {', '.join(left)} is not supported with rope_type '{kind}'")
    slowed = slowed.clip(0, 1)
    return Rope(tuple((base * (1 - slowed) + base / factor * slowed).tolist()), amplitude)


def plain_rope(dim: int, theta: float = 10000.0, interleaved: bool = False) -> Rope:
    return Rope(read_rope({"rope_theta": theta}, dim, 0).frequencies, interleaved=interleaved)


def alibi_slopes(heads: int) -> tuple[float, ...]:
    """A geometric series for the largest power of two; any more heads take values between its terms."""
    whole = 1 << heads.bit_length() - 1
    exponents = [i + 1.0 for i in range(whole)] + [i + 0.5 for i in range(heads - whole)]
    return tuple(2 ** (-8 * exponent / whole) for exponent in exponents)
