"""An architecture implies these weights. Their names and shapes are part of the stored formats."""

from tpu_engine.models.layers.kind import LayerKind
from tpu_engine.models.spec.architecture import STACKED, Architecture
from tpu_engine.models.spec.block import BlockSettings
from tpu_engine.models.spec.shapes import Spec
from tpu_engine.models.spec.stacks import Stack
from tpu_engine.models.towers.kind import OUTER, Tower


def weight_specs(arch: Architecture) -> dict[str, Spec]:
    """Describe every weight of a model, by name."""
    width = arch.embed_dim or arch.hidden
    table = Spec((arch.vocab, width), ("vocab", "embed"))
    specs = {"embed.weight": table}
    if arch.max_positions:
        specs["positions.weight"] = Spec((arch.max_positions + arch.position_offset, arch.hidden), (None, "embed"))
    if arch.embed_dim:
        specs["project_in.weight"] = Spec((arch.hidden, width), ("embed", None))
        specs["project_out.weight"] = Spec((width, arch.hidden), (None, "embed"))
    if arch.per_layer:
        columns = len(arch.layers) * arch.per_layer.width
        specs["per_layer.embed.weight"] = Spec((arch.per_layer.vocab, columns), (None, "embed"))
        specs["per_layer.project.weight"] = Spec((columns, arch.hidden), (None, "embed"))
        specs |= _norm(arch, "per_layer.norm", arch.per_layer.width)
    for prefix, stack in arch.stacks.items():
        specs |= _stack_specs(prefix, stack)
    if arch.final_norm:
        specs |= _norm(arch, "norm", arch.residual_width)
    specs |= {f"{name}.weight": spec for name, spec in arch.head_gates.items()}
    if arch.encoder:
        distances = Spec((arch.encoder.buckets, arch.heads), (None, None))
        specs |= {"distances.weight": distances, "encoder.distances.weight": distances}
        specs |= _norm(arch, "encoder.norm", arch.hidden)
    if arch.vision:
        specs |= _tower_specs(arch.vision, arch.hidden)
    specs[f"{arch.head}.weight"] = Spec((1, width), (None, None)) if arch.scores else table
    if arch.head_bias and not arch.scores:
        specs["head.bias"] = Spec((arch.vocab,), (None,))
    return specs


def stacked_linears(arch: Architecture) -> list[str]:
    """Name the layers' linear modules, which are those that `all-linear` adapts."""
    return [
        prefix + kind.prefix + name
        for prefix, stack in arch.stacks.items()
        for kind in stack.depths
        for name in stack.linears(kind)
        if name not in kind.unadapted
    ]


def outer_linears(arch: Architecture) -> list[str]:
    """Name the linear modules outside the layers that LoRA can adapt."""
    names = ["project_in", "project_out"] if arch.embed_dim else []
    names += arch.head_gates
    return [*names, "per_layer.project"] if arch.per_layer else names


def module_depths(arch: Architecture) -> dict[str, list[int]]:
    """Map each stacked module to the numbers of the layers along its first axis."""
    return {
        prefix + name.rpartition(".")[0]: depths
        for prefix, stack in arch.stacks.items()
        for kind, depths in stack.depths.items()
        for name in [*_kind_specs(stack, kind), *kind.optional_factors(stack.hidden, rank=1)]
    }


def initial_values(arch: Architecture) -> dict[str, float | tuple[float, ...]]:
    """Give the values of the weights that do not start at random in a model from scratch."""
    values = {
        prefix + kind.prefix + name: value
        for prefix, stack in arch.stacks.items()
        for kind in stack.depths
        for name, value in kind.initial_values().items()
    }
    if arch.plain_final_norm:
        values["norm.weight"] = 1.0
    if arch.vision:
        values |= {OUTER + name: value for name, value in arch.vision.initial_values().items()}
    return values


def constants(arch: Architecture) -> set[str]:
    """Name the weights that are loaded and exported, and never train."""
    names = {
        prefix + kind.prefix + name
        for prefix, stack in arch.stacks.items()
        for kind in stack.depths
        for name in kind.constants()
    }
    return names | {OUTER + name for name in arch.vision.constants()} if arch.vision else names


def is_vision(name: str) -> bool:
    return name.removeprefix(STACKED).startswith(OUTER)


def layer_axes(name: str, dimensions: int) -> tuple[int, ...]:
    """Return the axes of a weight that belong to one layer's tensor. A stacked weight's first axis does not."""
    first = 1 if name.startswith(STACKED) else 0
    return tuple(range(first, dimensions))


def _stack_specs(prefix: str, stack: Stack) -> dict[str, Spec]:
    kind_names = [kind.name for kind in stack.depths]
    specs: dict[str, Spec] = {}
    for kind, depths in stack.depths.items():
        own = {prefix + name: spec.stacked(len(depths)) for name, spec in _kind_specs(stack, kind).items()}
        if kind_names.count(kind.name) > 1 or own.keys() & specs.keys():
            raise ValueError(f"the layer kind '{kind.name}' shares names with another; give one of them a prefix")
        specs |= own
    return specs


def _kind_specs(stack: Stack, kind: LayerKind) -> dict[str, Spec]:
    """Describe one layer's weights of this kind."""
    specs: dict[str, Spec] = {}
    for name, width in stack.norms(kind).items():
        specs |= _norm(stack, name, width)
    for name, spec in stack.linears(kind).items():
        specs |= _module(name, spec, biased=name in kind.biased)
    specs |= kind.parameters(stack.hidden)
    return {kind.prefix + name: spec for name, spec in specs.items()}


def _tower_specs(tower: Tower, hidden: int) -> dict[str, Spec]:
    """Describe a vision tower's weights outside its layers."""
    specs = tower.parameters(hidden)
    for name, settings in tower.norms().items():
        specs |= _norm(settings, name, settings.hidden)
    for name, spec in tower.linears(hidden).items():
        specs |= _module(name, spec, biased=tower.has_biases)
    return {OUTER + name: spec for name, spec in specs.items()}


def _module(name: str, weight: Spec, biased: bool) -> dict[str, Spec]:
    specs = {f"{name}.weight": weight}
    if biased:
        specs[f"{name}.bias"] = Spec(weight.shape[:1], (None,))
    return specs


def _norm(stack: BlockSettings, name: str, width: int) -> dict[str, Spec]:
    if stack.norm == "layer_bare":
        return {}
    return _module(name, Spec((width,), (None,)), biased=stack.norm == "layer")
