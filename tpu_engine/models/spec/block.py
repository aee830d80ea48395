"""Every block of a stack has the same width, norms and dropout, whatever kinds of layer it holds."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Dropout(NamedTuple):
    """These are the dropout rates at each place in a stack."""

    embedding: float = 0.0
    attention: float = 0.0  # This applies to the attention weights.
    residual: float = 0.0  # This applies to what each branch adds.
    inner: float = 0.0  # This applies within the MLP.
    final: float = 0.0


@dataclass(frozen=True, kw_only=True)
class BlockSettings:
    """A layer's modules are built from these settings of their stack, and know nothing of its other layers."""

    hidden: int
    norm_eps: float
    norm: Literal["rms", "rms_plus_one", "layer", "layer_unbiased", "layer_bare"] = "rms"
    # `serial` norms each branch's input; `output` its output; `sandwich` both; `post` only the sum. In `parallel`,
    # every branch reads the layer's input; `shared` is `parallel` with the first branch's norm for all.
    block: Literal["serial", "output", "sandwich", "post", "parallel", "shared"] = "serial"
    dropout: Dropout = Dropout()  # noqa: RUF009 (a tuple)
