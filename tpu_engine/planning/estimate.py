"""Arithmetic estimates a strategy's memory. It errs high, and narrows the search: the compiler has the last word.

`benchmarks/gpu_memory.py` holds it to the figures of XLA's GPU compiler.
"""

import math
from dataclasses import dataclass, replace

from tpu_engine.evaluation.generated import prompts_at_once
from tpu_engine.evaluation.shown_answers import LONGEST_PROMPT, shown_count, shown_length
from tpu_engine.generation.engine import SIZE_FACTOR
from tpu_engine.generation.image_encoder import padded_tokens
from tpu_engine.generation.prefill import WIDTHS
from tpu_engine.hardware.sharding import round_up
from tpu_engine.models.kernels.attention import QUERIES_PER_BLOCK
from tpu_engine.models.kernels.grouped import MOST_COPIED_WEIGHTS
from tpu_engine.models.kernels.kv_cache import SLOTS_PER_READ
from tpu_engine.models.scoring.tiled_head import LOGITS_PER_CHUNK, WEIGHTS_PER_TILE
from tpu_engine.models.spec.cost import ModelCost
from tpu_engine.models.spec.frozen_formats import device_bytes
from tpu_engine.models.spec.kernel_choice import choose_kernel
from tpu_engine.planning.durations import BEST_SHARE_OF_PEAK, Durations
from tpu_engine.planning.hardware import Hardware, platform_of
from tpu_engine.planning.strategies import Strategy, allowed_strategies
from tpu_engine.planning.workload import Workload

GIB = 2**30
# A program may take this share of a chip's memory. The rest is for the batch that is loading, and for the runtime.
HEADROOM = 0.97
MOST_GATHERED_HEAD = 2**29  # The compiler gathers up to this many of the head's weights ahead of their use.
GPU_WORKSPACE = 2**26  # On a GPU, a program has about so many bytes of scratch for the matrix products.
# So many float32 copies of a chunk's logits, or of a block's attention scores, exist at once.
FORWARD_COPIES = 2
BACKWARD_COPIES = 2.5


@dataclass(frozen=True)
class MemoryEstimate:
    """A training step takes this much of a chip's memory, in GiB."""

    weights: float
    optimizer: float
    gradients: float
    saved: float  # The layers keep this for the gradient.
    working: float  # One layer, or the head, takes this while it is at work.

    @property
    def total(self) -> float:
        return self.weights + self.optimizer + self.gradients + self.saved + self.working


@dataclass(frozen=True)
class Estimate:
    """This is the arithmetic of a workload on some hardware. Private methods count the bytes of one device."""

    work: Workload
    hardware: Hardware

    def strategies(self) -> list[Strategy]:
        """List the allowed strategies, fastest first. Between equal estimates, fewer passes are faster."""

        def preference(strategy: Strategy) -> tuple[float, int, float]:
            durations = Durations(self.work, self.hardware, strategy, BEST_SHARE_OF_PEAK)
            seconds = durations.update() + durations.sampling()
            return seconds, strategy.accumulation, self.memory(strategy).total

        return sorted(allowed_strategies(self.work, self.hardware.devices), key=preference)

    def least_memory(self) -> float:
        strategies = allowed_strategies(self.work, self.hardware.devices)
        return min((max(self.peaks(strategy).values()) for strategy in strategies), default=math.inf)

    def memory(self, strategy: Strategy) -> MemoryEstimate:
        work = self.work
        trained = work.trained / strategy.weight_shards
        untrained = (work.resident_bytes + work.frozen_bytes) / strategy.weight_shards
        tokens = strategy.tokens(work.rows, work.width)
        saved = work.itemsize * work.cost.saved_values(strategy.remat, strategy.tp)
        if strategy.remat == "none" and self._kernel() in ("vanilla", "sdpa"):
            saved += 4 * BACKWARD_COPIES * work.cost.decoder.score_heads * work.width / strategy.tp
        others = [self._forward(cost, strategy, tokens, work.itemsize) for cost in work.costs_in_loss]
        return MemoryEstimate(
            weights=(4 * trained + untrained) / GIB,
            optimizer=work.optimizer_bytes * trained / GIB,
            gradients=4 * trained * min(strategy.accumulation, 2) / GIB,  # These are one pass's, and the sum so far.
            saved=(tokens * saved + self._saved_for_images(strategy)) / GIB,
            working=(max(self._backward(work.cost, strategy, tokens), self._tower_in_step(strategy)) + sum(others))
            / GIB,
        )

    def peaks(self, strategy: Strategy) -> dict[str, float]:
        """Estimate each program's peak on one chip, in GiB."""
        work = self.work
        step = self.memory(strategy)
        held = step.weights + step.optimizer
        peaks = {"train": step.total}
        if work.recipe.model.quantize:  # Each stack is on the chips whole before it is quantized.
            loading = step.weights + work.itemsize * work.largest_weight / strategy.weight_shards / GIB
            peaks["train"] = max(step.total, loading)
        if work.sampling:
            sampling = self._sampling(strategy, work.rows, work.sampling.group, work.sampling.max_new_tokens)
            peaks["sample"] = held + sampling / GIB
        if "reference" in work.programs:
            forward = self._forward(
                work.reference_cost, strategy, strategy.tokens(work.rows, work.width), work.itemsize
            )
            frozen_format = "plain" if work.reference else work.frozen_format
            alone = device_bytes(work.reference_cost.arch, frozen_format, work.itemsize) / strategy.weight_shards / GIB
            peaks["reference"] = (held if work.scores_while_training else alone) + forward / GIB
        peaks["evaluate"] = (held if work.recipe.evaluate.every else step.weights) + self._evaluating(strategy) / GIB
        peaks["export"] = self._exporting(strategy) / GIB
        return peaks

    def shown_answers(self, strategy: Strategy) -> float:
        """Estimate the peak of the answers for the report, in GiB. A run does without them if they do not fit."""
        recipe = self.work.recipe
        if not shown_count(recipe):
            return 0
        short = replace(self, work=replace(self.work, prepared_width=min(self.work.prepared_width, LONGEST_PROMPT)))
        prompts = min(shown_count(recipe), prompts_at_once(recipe))
        return self.memory(strategy).weights + short._sampling(strategy, prompts, 1, shown_length(recipe)) / GIB

    def _patches(self, strategy: Strategy) -> float:
        work = self.work
        return work.patches(strategy.tokens(work.rows, work.images.in_row)) if work.images else 0

    def _saved_for_images(self, strategy: Strategy) -> float:
        """Count the bytes of a step's patches and embeddings, and what a tower that trains keeps for its gradient."""
        work = self.work
        tower = work.arch.vision
        if not (tower and work.images and work.cost.tower):
            return 0
        each: float = strategy.accumulation * tower.image_shape(1).values
        if work.trains_tower:
            each += work.itemsize * work.cost.tower.saved_values(strategy.remat, strategy.tp)
        embeddings = strategy.tokens(work.rows, work.width) * tower.levels * work.arch.hidden * work.itemsize
        return self._patches(strategy) * each + embeddings

    def _tower_in_step(self, strategy: Strategy) -> float:
        """Count what one layer of the vision tower takes, which works before or after all of the decoder's."""
        work = self.work
        if not (work.images and work.cost.tower):
            return 0
        if work.trains_tower:
            return self._backward(work.cost.tower, strategy, self._patches(strategy))
        return self._layers_forward(work.cost.tower, strategy, self._patches(strategy), work.itemsize)

    def _backward(self, cost: ModelCost, strategy: Strategy, tokens: float) -> float:
        """Count what the gradient of the largest layer takes or, if that is more, the gradient of the head."""
        work = self.work
        layer = tokens * work.itemsize * cost.backward_values(strategy.tp)
        layer += tokens * BACKWARD_COPIES * self._scores(cost, strategy)
        head = tokens * 4 * 3 * cost.arch.hidden + BACKWARD_COPIES * self._logits(cost, strategy, tokens)
        return max(layer, head) + self._weights_at_work(cost, strategy, work.itemsize)

    def _forward(self, cost: ModelCost, strategy: Strategy, tokens: float, itemsize: int) -> float:
        """Count what a pass without a gradient takes, in its largest layer, its vision tower or its head."""
        decoder = self._layers_forward(cost, strategy, tokens, itemsize)
        if not (self.work.images and cost.tower):
            return decoder
        return max(decoder, self._layers_forward(cost.tower, strategy, self._patches(strategy), itemsize))

    def _layers_forward(self, cost: ModelCost, strategy: Strategy, tokens: float, itemsize: int) -> float:
        layer = tokens * (itemsize * cost.forward_values(strategy.tp) + FORWARD_COPIES * self._scores(cost, strategy))
        head = tokens * 2 * itemsize * cost.arch.hidden + FORWARD_COPIES * self._logits(cost, strategy, tokens)
        return max(layer, head) + self._weights_at_work(cost, strategy, itemsize)

    def _kernel(self) -> str:
        work = self.work
        model = work.recipe.model
        dtype = "bfloat16" if model.dtype == "auto" else model.dtype
        return choose_kernel(work.arch, model.attention, platform_of(self.hardware), dtype, False, self.hardware.chip)

    def _scores(self, cost: ModelCost, strategy: Strategy) -> float:
        """Count one layer's attention scores that exist at once, for each token. cuDNN is counted as blockwise."""
        kernel = self._kernel()
        if kernel == "splash":
            return 0
        queries = self.work.width if kernel in ("vanilla", "sdpa") else min(QUERIES_PER_BLOCK, self.work.width)
        return 4 * queries * cost.largest_layer.score_heads / strategy.tp

    def _logits(self, cost: ModelCost, strategy: Strategy, tokens: float) -> float:
        """Count the float32 logits of one chunk of tokens and one tile of the vocabulary."""
        platform = platform_of(self.hardware)
        tile = min(WEIGHTS_PER_TILE[platform] / cost.arch.hidden, cost.arch.vocab / strategy.tp)
        return 4 * min(tokens * tile, LOGITS_PER_CHUNK[platform])

    def _weights_at_work(self, cost: ModelCost, strategy: Strategy, itemsize: int) -> float:
        """Count the products' scratch, and a layer's weights as they are read, expanded and gathered ahead."""
        layer = cost.largest_layer.weights + cost.largest_layer.idle_weights
        values = 2 * layer if self.work.recipe.model.quantize else layer
        if strategy.gathers_weights:
            values += layer + min(cost.arch.vocab * cost.arch.hidden, MOST_GATHERED_HEAD)
        if platform_of(self.hardware) == "tpu":
            return itemsize * values / strategy.tp
        tiled_experts = min(cost.largest_layer.idle_weights, MOST_COPIED_WEIGHTS)
        return itemsize * (values + tiled_experts) / strategy.tp + GPU_WORKSPACE

    def _sampling(self, strategy: Strategy, prompts: int, group: int, new_tokens: int) -> float:
        """Count the caches, the copy of the weights that train, and the larger of a prefill and a token's logits."""
        work = self.work
        decoding = strategy.for_decoding
        copy = work.itemsize * work.trained / strategy.weight_shards
        multiple = self.hardware.devices // math.gcd(strategy.weight_shards, *work.cached_heads)
        rows = round_up(prompts * group, multiple)
        shrunk = round_up(rows // SIZE_FACTOR, multiple) if rows > multiple else 0
        caches = work.cache_bytes(rows + shrunk + multiple, new_tokens) / self.hardware.devices

        longest = work.longest_prompt
        chunk = longest if work.arch.encoder else min(longest, WIDTHS[-1])
        prefill = chunk * work.itemsize * work.cost.forward_values(decoding.tp)
        slots = SLOTS_PER_READ[platform_of(self.hardware)]
        prefill += chunk * FORWARD_COPIES * 4 * slots * work.cost.largest_layer.score_heads / decoding.tp
        logits = 4 * 4 * decoding.tokens(rows, 1) * work.arch.vocab / strategy.tp
        working = max(prefill, logits) + self._weights_at_work(work.cost, decoding, work.itemsize)
        if work.images and work.cost.tower:
            patches = work.patches(padded_tokens(work.images.largest)) / strategy.sp
            working = max(working, self._layers_forward(work.cost.tower, strategy, patches, work.itemsize))
        return copy + caches + working

    def _evaluating(self, strategy: Strategy) -> float:
        work = self.work
        asked = work.recipe.evaluate
        tokens = strategy.tokens(work.rows, work.width)
        needs = [sum(self._forward(cost, strategy, tokens, work.itemsize) for cost in (work.cost, *work.costs_in_loss))]
        if work.sampling:
            prompts = math.ceil(work.rows / strategy.accumulation)
            needs.append(self._sampling(strategy, prompts, work.sampling.group, work.sampling.max_new_tokens))
        if asked.metrics or asked.tasks or asked.prompts:
            prompts = prompts_at_once(work.recipe) if asked.metrics or asked.tasks else len(asked.prompts)
            needs.append(self._sampling(strategy, prompts, 1, asked.answer_length))
        return max(needs)

    def _exporting(self, strategy: Strategy) -> float:
        """Count the weights, and the largest of a pass in float32, a merged stack, and a table as it is read back."""
        work = self.work
        written = 4 if work.export_dtype == "float32" else 2
        held: float = 4 * work.trained
        if work.recipe.model.lora:
            held += (4 if work.source_dtype == "float32" else 2) * work.not_offloaded
        weights = max(held, written * work.not_offloaded) / strategy.weight_shards

        is_merged_in_place = work.recipe.model.lora and work.source_dtype == work.export_dtype
        stacks = 0 if is_merged_in_place else 1
        if work.recipe.model.quantize:  # The stack that is merged is not among the weights.
            stacks += 1
        merged = stacks * written * work.largest_weight / strategy.weight_shards
        table = min(self.hardware.devices, 2) * written * work.largest_table
        forward = self._forward(work.cost, strategy, strategy.tokens(work.rows, work.prepared_width), itemsize=4)
        return weights + max(forward, merged, table)
