"""A model's FLOPs and activations are summed from its layer kinds. MFU, plans and the choice of remat read them."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, fields

from tpu_engine.models.layers.kind import LayerCost, count_weights
from tpu_engine.models.spec.architecture import Architecture
from tpu_engine.models.spec.stacks import Stack
from tpu_engine.models.spec.weight_specs import weight_specs


@dataclass(frozen=True)
class ModelCost:
    """This is what an architecture costs to train. Activations are counted in values, for one token."""

    arch: Architecture
    weights: int  # This counts all the model's weights.
    decoder: LayerCost  # This is the cost of all its layers together.
    encoder: LayerCost | None
    largest_layer: LayerCost  # Each count here is the largest that any one layer has.
    # Under each remat policy, all the layers keep so many values of the hidden size, and so many that `tp` splits.
    saved: dict[str, tuple[int, int]]

    @classmethod
    def of(cls, arch: Architecture) -> "ModelCost":
        stacks: list[Stack] = [arch, arch.encoder.stack] if arch.encoder else [arch]
        layers = [_sum(stack.cost(kind) for kind in layer) for stack in stacks for layer in set(stack.layers)]
        return cls(
            arch=arch,
            weights=count_weights(weight_specs(arch)),
            decoder=_stack_cost(arch),
            encoder=_stack_cost(arch.encoder.stack) if arch.encoder else None,
            largest_layer=LayerCost(*map(max, zip(*layers, strict=True))),
            saved={remat: _saved(stacks, remat) for remat in ("none", "dots", "full")},
        )

    @functools.cached_property
    def tower(self) -> "ModelCost | None":
        """Return the cost of the vision tower's layers, as that of a model whose tokens are patches."""
        if self.arch.vision is None:
            return None
        stack = self.arch.vision.stack
        return ModelCost.of(Architecture(**{each.name: getattr(stack, each.name) for each in fields(stack)}, vocab=0))

    def step_flops(self, tokens: float, supervised: float, attended: float, added: int, frozen: bool) -> float:
        """Count the FLOPs that a step needs. Padding, masked attention, recomputation and images do not count.

        `attended` counts pairs of a query and a key. `added` weights, as LoRA's, train even if the rest is `frozen`.
        """
        if self.encoder:  # A token goes through one stack only.
            products = self.encoder.weights * (tokens - supervised) + self.decoder.weights * supervised
        else:
            products = self.decoder.weights * tokens
        products += self.arch.vocab * self.arch.hidden * supervised
        flops_per_product = 4 if frozen else 6  # A frozen weight needs no gradient.
        return flops_per_product * products + 6 * added * tokens + self._mixing_flops(tokens, attended)

    def full_row_flops(self, example_length: int, trained: int) -> float:
        """Count the FLOPs for one token of a full row, taking it through the whole model as a plan does."""
        used = self.weights - self.decoder.idle_weights - (self.tower.weights if self.tower else 0)
        if table := self.arch.per_layer:  # The table is looked up, and not multiplied.
            used -= table.vocab * table.width * len(self.arch.layers)
        return 4 * used + 2 * min(trained, used) + self._mixing_flops(1, example_length / 2)

    def forward_flops(self, example_length: int) -> float:
        """Count one token's FLOPs in a pass without a gradient, which are a third of those of training in full."""
        return self.full_row_flops(example_length, self.weights) / 3

    def saved_values(self, remat: str, tp: int) -> float:
        """Count the activations that all the layers keep of a token, for the gradient."""
        whole, split = self.saved[remat]
        return whole + split / tp + self._per_layer_inputs()

    def backward_values(self, tp: int) -> float:
        """Count a token's activations in the layer whose gradient is being taken, with their gradients."""
        layer = self.largest_layer
        inner = layer.kept_values + 2 * layer.inner_width + layer.passing_values
        return 12 * self.arch.residual_width + inner / tp + 2 * self._per_layer_inputs()

    def forward_values(self, tp: int) -> float:
        """Count a token's activations in the layer that is at work, in a pass without a gradient."""
        layer = self.largest_layer
        return (
            4 * self.arch.residual_width
            + (3 * layer.inner_width + layer.passing_values / 2) / tp
            + self._per_layer_inputs()
        )

    def _per_layer_inputs(self) -> int:
        return self.arch.per_layer.width * len(self.arch.layers) if self.arch.per_layer else 0

    def _mixing_flops(self, tokens: float, attended: float) -> float:
        """Count the FLOPs that use no weights. The backward pass takes twice as many as the forward pass."""
        return 3 * (self.decoder.token_flops * tokens + self.decoder.pair_flops * attended)


def _sum(costs: Iterable[LayerCost]) -> LayerCost:
    return functools.reduce(LayerCost.plus, costs)


def _stack_cost(stack: Stack) -> LayerCost:
    return _sum(stack.cost(kind) for layer in stack.layers for kind in layer)


def _saved(stacks: list[Stack], remat: str) -> tuple[int, int]:
    """Count what a remat policy keeps of a token: the values of the hidden size, and those between the projections."""
    whole = 0
    inner = 0
    for stack in stacks:
        norms_outputs = stack.block in ("sandwich", "output", "post")
        if remat == "full" or (remat == "dots" and norms_outputs):  # Otherwise `dots` needs no layer's last product.
            whole += len(stack.layers) * stack.residual_width
        if remat == "full":
            continue
        for kind, depths in stack.depths.items():
            cost = stack.cost(kind)
            if remat == "none":  # A branch keeps its input before its norm and after it, and the input of a last norm.
                whole += len(depths) * stack.residual_width * (3 if norms_outputs else 2)
                inner += len(depths) * cost.kept_values
                continue
            inner += len(depths) * cost.other_products
            for spec in stack.linears(kind).values():
                if spec.axes[0] == "embed":
                    whole += len(depths) * spec.shape[0]
                else:
                    inner += len(depths) * spec.shape[0]
    return whole, inner
