"""This module computes ALiBi's slopes, and RoPE's frequencies from transformers' `rope_parameters`."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpu_engine.errors import BadInput
from tpu_engine.models.spec.config_values import Config


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # Each rotated pair turns by this many radians for each position.
    amplitude: float = 1.0
    interleaved: bool = False  # Pairs are neighbours, not the two halves of what is rotated.
    parts: int = 1  # A head has so many parts, each with two halves of its own and its share of the frequencies.


class QueryGrowth(NamedTuple):
    """Queries are scaled by 1 + `rate` x log(1 + the number of whole periods before their position)."""

    rate: float
    period: int


class Alibi(NamedTuple):
    slopes: tuple[float, ...]
    # Falcon rounds slope x position to bfloat16, and then scales it like the scores. Its weights are used to that.
    rounded: bool = False


def read_rope(parameters: Config, dim: int, max_positions: int, *, allows_longrope: bool = False) -> Rope:
    """Read RoPE over `dim` values. Each setting is taken out as it is read, so that any left over can be refused."""
    unread = {key: value for key, value in parameters.items() if value is not None and key != "type"}
    rope_type = unread.pop("rope_type", "default")
    theta = unread.pop("rope_theta")
    trained_length = unread.pop("original_max_position_embeddings", max_positions)
    base = float(theta) ** -(np.arange(0, dim, 2) / dim)
    factor: float | np.ndarray = 1.0
    amplitude = 1.0
    slowed = np.ones_like(base)  # This share of each frequency is divided by `factor`.
    if rope_type == "linear":
        factor = unread.pop("factor")
    elif rope_type == "llama3":
        factor = unread.pop("factor")
        low = unread.pop("low_freq_factor")
        high = unread.pop("high_freq_factor")
        slowed = (high - trained_length * base / math.tau) / ((high - low) or 1e-9)
    elif rope_type == "yarn":
        stretch = unread.pop("factor", max_positions / trained_length)
        factor = stretch
        usual = _yarn_amplitude(stretch, unread.pop("mscale", None), unread.pop("mscale_all_dim", None))
        amplitude = unread.pop("attention_factor", usual)
        first = _pair_that_turns(unread.pop("beta_fast", 32), trained_length, dim, theta)
        last = _pair_that_turns(unread.pop("beta_slow", 1), trained_length, dim, theta)
        if unread.pop("truncate", True):
            first = math.floor(first)
            last = math.ceil(last)
        first = max(first, 0)
        last = min(last, dim - 1)
        slowed = (np.arange(dim // 2) - first) / ((last - first) or 0.001)
    elif rope_type == "proportional":  # The pairs past the share do not turn.
        factor = unread.pop("factor", 1.0)
        turning_pairs = int(unread.pop("partial_rotary_factor", 1) * dim // 2)
        base[turning_pairs:] = 0
    elif rope_type == "longrope" and allows_longrope:  # These are the angles up to the trained length.
        factor = np.array(unread.pop("short_factor"))
        del unread["long_factor"]
        stretch = max(unread.pop("factor", max_positions / trained_length), 1)
        amplitude = unread.pop("attention_factor", math.sqrt(1 + math.log(stretch, trained_length)))
    elif rope_type != "default":
        raise BadInput(
            f"config.json: rope_type '{rope_type}' is not supported; default, linear, llama3, proportional and yarn are"
        )
    if unread.get("partial_rotary_factor") == 1:
        del unread["partial_rotary_factor"]
    if unread:
        raise BadInput(
            f"config.json: the RoPE setting {', '.join(unread)} is not supported with rope_type '{rope_type}'"
        )
    slowed = slowed.clip(0, 1)
    return Rope(tuple((base * (1 - slowed) + base / factor * slowed).tolist()), amplitude)


def _yarn_amplitude(stretch: float, mscale: float | None, mscale_all_dim: float | None) -> float:
    growth = 0.1 * math.log(max(stretch, 1))
    if mscale and mscale_all_dim:
        return (1 + mscale * growth) / (1 + mscale_all_dim * growth)
    return 1 + growth


def _pair_that_turns(times: float, length: int, dim: int, theta: float) -> float:
    """Return the number of the pair that turns this many times over `length` positions."""
    return dim / 2 * math.log(length / (times * math.tau), theta)


def plain_rope(dim: int, theta: float = 10000.0, interleaved: bool = False) -> Rope:
    return Rope(read_rope({"rope_theta": theta}, dim, 0).frequencies, interleaved=interleaved)


def axial_rope(dim: int, theta: float) -> Rope:
    """Return a tower's RoPE, in which half of the pairs turn with each axis of a patch's place."""
    return Rope(2 * plain_rope(dim // 2, theta).frequencies)


def alibi_slopes(heads: int) -> tuple[float, ...]:
    """Return ALiBi's slopes: a geometric series for a power of two, and values between its terms for more heads."""
    whole = 2 ** (heads.bit_length() - 1)
    exponents = [i + 1.0 for i in range(whole)] + [i + 0.5 for i in range(heads - whole)]
    return tuple(2 ** (-8 * exponent / whole) for exponent in exponents)
