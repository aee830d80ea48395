"""Arithmetic estimates a step's time from the chip's published rates. No estimate has been checked on a device."""

from dataclasses import dataclass

from tpu_engine.planning.hardware import Hardware
from tpu_engine.planning.strategies import Strategy
from tpu_engine.planning.workload import Workload

# These are guesses at the share of its peak rates that a chip computes and reads its memory at.
BEST_SHARE_OF_PEAK = 0.6
WORST_SHARE_OF_PEAK = 0.3
RECOMPUTED = {"none": 0.0, "dots": 0.05, "full": 1 / 3}  # Each remat policy adds this share of the arithmetic.
LAYER_LATENCY = 3e-5  # However little a layer reads, its kernels and collectives take about so many seconds to start.


@dataclass(frozen=True)
class Durations:
    """These are a workload's times under a strategy, in seconds, if the chips run at this share of their peak."""

    work: Workload
    hardware: Hardware
    strategy: Strategy
    share_of_peak: float

    def update(self) -> float:
        """Estimate one update of the weights."""
        work = self.work
        flops = work.cost.full_row_flops(work.example_length, work.trained) * (1 + RECOMPUTED[self.strategy.remat])
        flops += sum(cost.forward_flops(work.example_length) for cost in work.costs_in_loss)
        arithmetic = self._computing(self._step_tokens(work.width) * flops + self._tower_flops(work.trains_tower))
        if self.hardware.devices == 1:
            return arithmetic
        # Moving weights overlaps the arithmetic. Exchanging activations does not.
        overlapped = self._moving(self._weight_traffic())
        return max(arithmetic, overlapped) + self._moving(self._activation_traffic()) + 0.1 * overlapped

    def reference(self) -> float:
        """Estimate the reference's pass over one step's rows, if there is one."""
        work = self.work
        if "reference" not in work.programs:
            return 0
        return self._computing(self._step_tokens(work.width) * work.reference_cost.forward_flops(work.example_length))

    def sampling(self) -> float:
        """Estimate the sampling of one step's answers, if there is any. It lasts until the longest one may end."""
        work = self.work
        sampling = work.sampling
        if sampling is None:
            return 0
        flops_per_token = work.cost.forward_flops(work.example_length)
        prefill = self._computing(self._step_tokens(work.longest_prompt) * flops_per_token)

        devices = self.hardware.devices
        answers = work.rows * sampling.group
        weight_bytes = (work.frozen_bytes + work.itemsize * work.trained) / self.strategy.weight_shards
        cache_bytes = work.cache_bytes(answers, sampling.max_new_tokens) / devices
        reading = (weight_bytes + cache_bytes) / (self.hardware.chip.memory_gb * 1e9 * self.share_of_peak)
        arithmetic = self._computing(answers * flops_per_token / devices)
        layers = len(work.arch.layers)
        summed = 2 * layers * answers / self.strategy.dp * work.arch.hidden * work.itemsize  # A sum goes round twice.
        exchanging = self._moving(2 * summed) if self.strategy.weight_shards > 1 else 0
        per_token = max(reading, arithmetic) + exchanging + LAYER_LATENCY * layers
        return prefill + sampling.max_new_tokens * per_token

    def _tower_flops(self, trains: bool) -> float:
        """Count a device's share of the vision tower's FLOPs in a step."""
        work = self.work
        tower = work.cost.tower
        if not (tower and work.images):
            return 0
        attended = 2 * int(work.patches(work.images.largest))  # A patch sees all its image, and not half of it.
        flops = tower.forward_flops(attended)
        if trains:
            trained = 0 if work.recipe.model.lora else tower.weights
            flops = tower.full_row_flops(attended, trained) * (1 + RECOMPUTED[self.strategy.remat])
        return work.patches(self._step_tokens(work.images.in_row)) * flops

    def _step_tokens(self, width: int) -> float:
        """Count a device's share of a step's tokens. Rows of padding take time too."""
        strategy = self.strategy
        return strategy.accumulation * strategy.tokens(self.work.rows, width) / strategy.tp

    def _computing(self, flops: float) -> float:
        return flops / (self.hardware.chip.tflops * 1e12 * self.share_of_peak)

    def _moving(self, size: float) -> float:
        return size / (self.hardware.chip.link_gb * 1e9)

    def _weight_traffic(self) -> float:
        """Count the bytes that a chip moves in a step to gather weights and to sum gradients."""
        work = self.work
        moved: float = work.trained
        if self.strategy.gathers_weights:
            moved += work.cost.weights + sum(cost.weights / 2 for cost in work.costs_in_loss)
        return self.strategy.accumulation * 4 * moved / self.strategy.tp

    def _activation_traffic(self) -> float:
        """Count the bytes that a chip exchanges in a step for `tp` and `sp`."""
        arch = self.work.arch
        exchanges = 12 * (self.strategy.tp - 1)
        if self.strategy.sp > 1:
            exchanges += 8
        return 2 * self._step_tokens(self.work.width) * len(arch.layers) * arch.hidden * exchanges
