"""A strategy is the mesh, the accumulation and the remat. They change a step's memory and speed, not its result."""

import itertools
import math
from dataclasses import dataclass

from tpu_engine.errors import BadInput
from tpu_engine.planning.workload import Workload

REMATS = ("none", "dots", "full")


@dataclass(frozen=True)
class Strategy:
    dp: int
    fsdp: int
    tp: int
    sp: int
    accumulation: int
    remat: str

    @property
    def mesh(self) -> dict[str, int]:
        return {"dp": self.dp, "fsdp": self.fsdp, "tp": self.tp, "sp": self.sp}

    @property
    def weight_shards(self) -> int:
        return self.fsdp * self.tp * self.sp

    @property
    def gathers_weights(self) -> bool:
        return self.fsdp * self.sp > 1

    @property
    def for_decoding(self) -> "Strategy":
        """In decoding, every axis that splits the weights acts as `tp` does."""
        return Strategy(dp=self.dp, fsdp=1, tp=self.weight_shards, sp=1, accumulation=1, remat="none")

    def tokens(self, rows: int, width: int) -> float:
        """Count the tokens that one device has in one pass of a step of these rows."""
        return math.ceil(rows / self.accumulation / self.dp / self.fsdp) * width / self.sp

    def in_words(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in vars(self).items() if value != 1)


def allowed_strategies(work: Workload, devices: int) -> list[Strategy]:
    """List the strategies that the recipe allows, and that divide the model."""
    train = work.recipe.train
    remats = REMATS if train.remat == "auto" else [train.remat]
    return [
        Strategy(dp, fsdp, tp, sp, accumulation, remat)
        for dp, fsdp, tp, sp in _meshes(work, devices)
        for accumulation in _accumulations(work, dp * fsdp)
        for remat in remats
        if work.arch.hidden % fsdp == 0
    ]


def _accumulations(work: Workload, data_shards: int) -> list[int]:
    """List the fewest passes that a step needs, for each number of rows that a data shard could take in a pass."""
    train = work.recipe.train
    if train.accumulation:
        return [train.passes]
    rows_per_shard = math.ceil(work.rows / data_shards)
    return sorted({math.ceil(rows_per_shard / at_once) for at_once in range(1, rows_per_shard + 1)})


def _meshes(work: Workload, devices: int) -> list[tuple[int, ...]]:
    if mesh := work.recipe.compute.mesh:
        try:
            return [tuple(mesh.sizes(devices).values())]
        except BadInput:  # It is for a slice of another size.
            return []
    powers = [2**power for power in range(devices.bit_length())]
    return [
        (dp, fsdp, tp, sp)
        for dp, fsdp, tp, sp in itertools.product(powers, repeat=4)
        if dp * fsdp * tp * sp == devices and work.arch.heads % (tp * sp) == 0
    ]
