"""In a sparse mixture of experts, each token goes through its chosen experts only. No token is dropped."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from tpu_engine.models.layers.kind import LayerCost, LayerInput, LayerKind, LayerOutput
from tpu_engine.models.layers.mlp import Mlp
from tpu_engine.models.spec import expert_lora
from tpu_engine.models.spec.shapes import Spec

if TYPE_CHECKING:
    from jax import Array

    from tpu_engine.models.inputs import Tokens
    from tpu_engine.models.kernels.grouped import GroupedKernel
    from tpu_engine.models.modules import LayerModule

SORTED_COPIES = 4  # A token's row is copied for each chosen expert as it is sorted and tiled, going in and coming out.
ROOM_OVER_MEAN = 2  # A device with some of the experts takes so many times its even share of the choices in one round.


class ExpertStack(NamedTuple):
    """This holds one weight of all a layer's experts.

    With LoRA, `left` times `right` is added to each expert's matrix.
    """

    values: Any
    left: Any = None  # [experts, rows, rank]
    right: Any = None  # [experts, rank, columns]


ExpertWeights = dict[str, ExpertStack]


class RowGroups(NamedTuple):
    """The first `sizes[0]` rows go through the first expert, and so on."""

    sizes: Array
    kernel: GroupedKernel


class Routing(NamedTuple):
    chosen: Array  # [batch, length, chosen]. These are the experts' numbers.
    shares: Array  # [batch, length, chosen]
    statistics: Array | None = None  # [batch, length, 2, experts]


@dataclass(frozen=True, kw_only=True)
class Experts(LayerKind):
    """The experts are gated MLPs behind a top-k router."""

    role = "mlp"

    width: int  # Each expert is this wide.
    number: int
    chosen: int
    renormalised: bool  # If true, the chosen experts' shares are scaled to add up to 1.
    balance: float  # This is the balancing loss's coefficient.
    activation: str = "silu"

    def parameters(self, hidden: int) -> dict[str, Spec]:
        return {"router.weight": Spec((self.number, hidden), (None, "embed"))} | self._expert_specs(hidden)

    def optional_factors(self, hidden: int, rank: int) -> dict[str, Spec]:
        of_router = expert_lora.gate_specs(expert_lora.ROUTER, hidden, self.number, rank)
        return of_router | expert_lora.factor_specs(hidden, self.width, self.number, rank)

    def _expert_specs(self, hidden: int) -> dict[str, Spec]:
        """Describe the weights that each device gets a slice of. The `mlp` axis of each is the experts' width."""
        linears = Mlp(width=self.width).linears(hidden)
        return {f"experts.{name}.weight": spec.stacked(self.number, "experts") for name, spec in linears.items()}

    def cost(self, hidden: int) -> LayerCost:
        """Return the cost of one MLP as wide as the chosen experts together."""
        chosen = Mlp(width=self.width * self.chosen).cost(hidden)
        others = Mlp(width=self.width * (self.number - self.chosen)).cost(hidden)
        return chosen._replace(
            idle_weights=others.weights,
            kept_values=chosen.kept_values + hidden + 4 * self.number,
            other_products=chosen.kept_values + hidden,
            passing_values=SORTED_COPIES * self.chosen * hidden,
        )

    def apply(self, module: LayerModule, inputs: LayerInput) -> LayerOutput:
        routing = self._route(self._router_logits(module, inputs.x, inputs.seeds))
        return LayerOutput(self._mix_on_mesh(module, inputs.x, routing), inputs.cache, routing.statistics)

    def _router_logits(self, module: LayerModule, x: Array, seeds: Array | None) -> Array:
        import jax.numpy as jnp

        from tpu_engine.models.modules import project_weight

        def logits_of(x: Array) -> Array:
            router = module.parameter("router.weight").astype(x.dtype)
            logits = project_weight(x, router, (None, "embed"), module.setup.mesh, jnp.float32)
            return with_gate_lora(logits, module, expert_lora.ROUTER, x, seeds)

        return module.recomputed(logits_of)(x)

    def _route(self, logits: Array) -> Routing:
        import jax
        import jax.numpy as jnp

        probabilities = jax.nn.softmax(logits)
        shares, chosen = jax.lax.top_k(probabilities, self.chosen)
        if self.renormalised:
            shares /= shares.sum(-1, keepdims=True)
        is_chosen = jax.nn.one_hot(chosen, self.number).sum(-2)
        return Routing(chosen, shares, jnp.stack([is_chosen, probabilities], axis=2))

    def _mix_on_mesh(self, module: LayerModule, x: Array, routing: Routing) -> Array:
        """Run the experts. Their gradient keeps at most their products, and neither sorted rows nor weights."""
        return module.recomputed(partial(self._mix_by_device, module), "dots")(x, routing.chosen, routing.shares)

    def _mix_by_device(self, module: LayerModule, x: Array, chosen: Array, shares: Array) -> Array:
        """Have each device sort its own tokens, and run them through its part of the experts.

        In training that is a slice of every expert's width. In decoding it is whatever part rests there.
        """
        import jax
        from jax.sharding import PartitionSpec

        from tpu_engine.hardware.sharding import axis_names, is_for_decoding, resting_sharding, sharding
        from tpu_engine.models.remat import as_product

        mesh = module.setup.mesh
        rows = sharding(mesh, x.shape, ("batch", "length")).spec
        split = resting_sharding if is_for_decoding(mesh) else sharding
        number_axes, width_axes = split(mesh, (self.number, self.width), ("experts", "mlp")).spec

        def narrowed(weight: Array) -> Array:
            """A weight travels in the narrower of its own type and the compute type. The kernel widens it."""
            return weight.astype(x.dtype) if weight.dtype.itemsize >= x.dtype.itemsize else weight

        weights = {}
        slices = {}
        for name, spec in self._expert_specs(x.shape[-1]).items():
            axes = [width_axes if axis == "mlp" else None for axis in spec.axes]
            weights[name] = jax.tree.map(narrowed, self._with_pair(module, name))
            slices[name] = ExpertStack(PartitionSpec(number_axes, *axes[1:]))
            if weights[name].left is not None:
                left = PartitionSpec(number_axes, axes[1])
                right = PartitionSpec(number_axes, None, axes[2])
                slices[name] = slices[name]._replace(left=left, right=right)

        def on_device(x: Array, chosen: Array, shares: Array, weights: ExpertWeights) -> Array:
            if number_axes:
                y = self._mix_own(x, chosen, shares, weights, module.setup.grouped, jax.lax.axis_index(number_axes))
            else:
                y = self._mix(x, chosen, shares, weights, module.setup.grouped)
            partial_axes = axis_names(number_axes) + axis_names(width_axes)
            return jax.lax.psum(y, partial_axes) if partial_axes else y

        mix = jax.shard_map(on_device, mesh=mesh, in_specs=(rows, rows, rows, slices), out_specs=rows, check_vma=False)
        return as_product(mix(x, chosen, shares, weights))

    def _with_pair(self, module: LayerModule, name: str) -> ExpertStack:
        from tpu_engine.hardware.sharding import is_for_decoding

        values = module.parameter(name)
        if name not in expert_lora.PLACES or not module.has(expert_lora.factor_names(name)[0]):
            return ExpertStack(values)
        lora_a, lora_b = map(module.parameter, expert_lora.factor_names(name))
        if not is_for_decoding(module.setup.mesh):  # There each expert has its own factors already.
            lora_a = expert_lora.split_a(lora_a, self.number)
            lora_b = expert_lora.split_b(lora_b, self.number)
        right, left = expert_lora.for_kernels(name, lora_a * module.setup.lora_scale, lora_b)
        return ExpertStack(values, left, right)

    def _mix(self, x: Array, chosen: Array, shares: Array, weights: ExpertWeights, kernel: GroupedKernel) -> Array:
        import jax.numpy as jnp

        by_expert = jnp.argsort(chosen.ravel())
        sizes = jnp.bincount(chosen.ravel(), length=self.number)
        outputs = self._run_choices(x, by_expert, shares, RowGroups(sizes, kernel), weights)
        return _sum_by_token(outputs, by_expert, chosen.shape)

    def _mix_own(
        self, x: Array, chosen: Array, shares: Array, weights: ExpertWeights, kernel: GroupedKernel, shard: Array
    ) -> Array:
        """Run the choices that fell on this shard of the experts, in as many rounds as they need."""
        import jax
        import jax.numpy as jnp

        from tpu_engine.hardware.sharding import round_up

        count = len(next(iter(weights.values())).values)
        own_number = chosen - shard * count
        is_own = (own_number >= 0) & (own_number < count)
        own_number = jnp.where(is_own, own_number, count).ravel()  # The other choices go last.
        by_expert = jnp.argsort(own_number)
        ends = jnp.bincount(own_number, length=count).cumsum()
        own_shares = jnp.where(is_own, shares, 0)
        room = min(chosen.size, round_up(ROOM_OVER_MEAN * chosen.size * count // self.number or 1, 8))

        def run_round(number: Array, outputs: Array) -> Array:
            start = jnp.minimum(number * room, chosen.size - room)
            choices = jax.lax.dynamic_slice_in_dim(by_expert, start, room)
            ends_here = (ends - start).clip(0, room).at[-1].set(room)  # The last expert takes others, with no share.
            groups = RowGroups(jnp.diff(ends_here, prepend=0), kernel)
            found = self._run_choices(x, choices, own_shares, groups, weights)
            return jax.lax.dynamic_update_slice_in_dim(outputs, found, start, axis=0)

        nothing = jnp.zeros((chosen.size, x.shape[-1]), x.dtype)
        outputs = jax.lax.fori_loop(0, (ends[-1] + room - 1) // room, run_round, nothing)
        return _sum_by_token(outputs, by_expert, chosen.shape)

    def _run_choices(self, x: Array, choices: Array, shares: Array, groups: RowGroups, weights: ExpertWeights) -> Array:
        """Return the outputs for `choices`, which are sorted by expert, and index all the tokens' choices in turn."""
        rows = x.reshape(-1, x.shape[-1])[choices // self.chosen]  # [choices, hidden]
        inner = self._activate(rows, groups, weights)  # [choices, width]
        # The shares scale the narrow rows. On the wide outputs, their gradient would keep all of those.
        inner = (inner * shares.ravel()[choices, None]).astype(x.dtype)
        return self._project_down(inner, groups, weights)

    def _activate(self, rows: Array, groups: RowGroups, weights: ExpertWeights) -> Array:
        from tpu_engine.models.modules import ACTIVATIONS
        from tpu_engine.models.remat import as_product

        gate = grouped_product(rows, groups, weights["experts.gate.weight"], transposed=True)
        up = grouped_product(rows, groups, weights["experts.up.weight"], transposed=True)
        return ACTIVATIONS[self.activation](as_product(gate)) * as_product(up)

    def _project_down(self, inner: Array, groups: RowGroups, weights: ExpertWeights) -> Array:
        return grouped_product(inner, groups, weights["experts.down.weight"], transposed=True)

    def statistics_shape(self) -> tuple[int, ...] | None:
        """Give each token two statistics for each expert: whether it was chosen, and its probability."""
        return (2, self.number) if self.balance else None

    def penalty(self, statistics: Array, tokens: Tokens) -> Array:
        """Return the balancing loss of the sequence that each token is in.

        Taken over a batch, as transformers takes it, the loss would depend on which examples share a pass.
        """
        import jax

        totals = _sum_over_sequences(statistics, tokens)
        times_chosen = totals[:, :, 0]
        probabilities = totals[:, :, 1]
        length = jax.lax.stop_gradient(probabilities.sum(-1))  # A token's probabilities add up to 1.
        return self.balance * (self.number * (times_chosen * probabilities).sum(-1) / length**2)


def _sum_by_token(outputs: Array, by_expert: Array, shape: tuple[int, ...]) -> Array:
    """Put the outputs back in the order of the choices, which have this shape, and add up each token's."""
    import jax.numpy as jnp

    by_token = outputs[jnp.argsort(by_expert)].reshape(*shape, -1)  # [batch, length, chosen, hidden]
    return by_token.sum(-2, dtype=jnp.float32).astype(outputs.dtype)


def with_gate_lora(logits: Array, module: LayerModule, gate: str, x: Array, seeds: Array | None) -> Array:
    """Add LoRA's part to the logits that a router or a shared expert's gate made of `x`, if it has a pair."""
    import jax.numpy as jnp

    if not module.has(f"{gate}.lora_A"):
        return logits
    x = module.dropout(x, module.setup.lora_dropout, seeds, gate)
    update = module.setup.lora_scale * module.parameter(f"{gate}.lora_B") @ module.parameter(f"{gate}.lora_A")
    return logits + jnp.einsum("btd,ed->bte", x, update.astype(x.dtype), preferred_element_type=logits.dtype)


def grouped_product(rows: Array, groups: RowGroups, kernels: ExpertStack, transposed: bool = False) -> Array:
    """Multiply each group of rows by its own expert's kernel, which is [in, out] or, if `transposed`, [out, in]."""
    from tpu_engine.models.kernels.grouped import multiply

    by_group = partial(multiply, sizes=groups.sizes, kernel=groups.kernel, transposed=transposed)
    product = by_group(rows, kernels.values)
    if kernels.left is not None:
        first, second = (kernels.right, kernels.left) if transposed else (kernels.left, kernels.right)
        product += by_group(by_group(rows, first), second)
    return product


def _sum_over_sequences(values: Array, tokens: Tokens) -> Array:
    """Give each token the sum over its sequence, which is its example or, with branches, its answer and the prompt."""
    import jax
    import jax.numpy as jnp

    from tpu_engine.models.modules import take

    branches = tokens.branches
    parts_per_example = branches.answers + 1 if branches else 1
    part_count = (values.shape[1] + 1) * parts_per_example
    prompt_part = tokens.segments * parts_per_example
    own_part = prompt_part + branches.numbers if branches else prompt_part
    sums = jax.vmap(lambda row, parts: jax.ops.segment_sum(row, parts, part_count))(values, own_part)
    totals = take(sums, own_part)
    if branches:
        is_answer = branches.numbers > 0
        totals += jnp.where(is_answer[..., None, None], take(sums, prompt_part), 0)
    return totals
