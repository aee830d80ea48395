"""Every block of a stack has the same width, norms and dropout, whatever kinds of layer it holds."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from tpu_engine.models.spec.shapes import Spec


class Dropout(NamedTuple):
    """These are the dropout rates at each place in a stack."""

    embedding: float = 0.0
    attention: float = 0.0  # This applies to the attention weights.
    residual: float = 0.0  # This applies to what each branch adds.
    inner: float = 0.0  # This applies within the MLP.
    final: float = 0.0


class Streams(NamedTuple):
    """The residual is several streams. A branch reads a gated mean of them, and adds its own share to each."""

    number: int
    rank: int  # The gates for reading are made through this many values.

    def reading(self, name: str, hidden: int) -> dict[str, Spec]:
        """Describe the linear layers through which the branch of this name, or the head, reads the streams."""
        width = self.number * hidden
        return {
            f"{name}_read_down": Spec((self.rank, width), (None, "embed")),
            f"{name}_read_up": Spec((width, self.rank), ("embed", None)),
        }

    def writing(self, name: str, hidden: int) -> dict[str, Spec]:
        return {f"{name}_write": Spec((self.number, self.number * hidden), (None, "embed"))}


@dataclass(frozen=True, kw_only=True)
class BlockSettings:
    """A layer's modules are built from these settings of their stack, and know nothing of its other layers."""

    hidden: int
    norm_eps: float
    norm: Literal["rms", "rms_plus_one", "layer", "layer_unbiased", "layer_bare"] = "rms"
    # `serial` norms each branch's input; `output` its output; `sandwich` both; `post` only the sum. In `parallel`,
    # every branch reads the layer's input; `shared` is `parallel` with the first branch's norm for all.
    block: Literal["serial", "output", "sandwich", "post", "parallel", "shared"] = "serial"
    out_norm_eps: float | None = None  # If this is set, the norms of the branches' outputs use it.
    streams: Streams | None = None
    dropout: Dropout = Dropout()  # noqa: RUF009 (a tuple)

    @property
    def residual_width(self) -> int:
        """Count the values of a token that pass from layer to layer."""
        return self.hidden * (self.streams.number if self.streams else 1)
