"""Under LoRA, the weights that train are the added pairs, named as PEFT names them, and those of `also_train`."""

from tpu_engine.errors import BadInput
from tpu_engine.models.families import Config, architecture, family, module_names
from tpu_engine.models.layers.experts import Experts
from tpu_engine.models.layers.kind import count_weights
from tpu_engine.models.spec import expert_lora
from tpu_engine.models.spec.architecture import STACKED, Architecture
from tpu_engine.models.spec.shapes import Spec
from tpu_engine.models.spec.weight_specs import is_vision, outer_linears, stacked_linears, weight_specs
from tpu_engine.recipe.schema import Lora


def targets(config: Config, lora: Lora, vision: bool = False) -> dict[str, str]:
    """Map our name of each adapted linear layer to the last part of the checkpoint's.

    With `vision`, the vision tower's layers are included.
    """
    modules = module_names(config)
    arch = architecture(config)
    in_layers = [name for name in stacked_linears(arch) if vision or not is_vision(name)]
    only_by_name = outer_linears(arch)
    if _optional_factors(arch, lora.rank, expert_lora.SHARED_GATE):
        only_by_name.append(STACKED + expert_lora.SHARED_GATE)
    # Gemma 4's tower has each projection's matrix in a module of its own, named `linear`.
    known = {name: modules[name].removesuffix(".linear").rpartition(".")[2] for name in [*in_layers, *only_by_name]}
    names = list(dict.fromkeys(known.values()))
    if _optional_factors(arch, lora.rank):
        names += [expert_lora.TARGET, expert_lora.ROUTER]
    if unknown := set(lora.targets) - {"all-linear", *names}:
        choices = ", ".join(names)
        raise BadInput(f"model.lora.targets: cannot adapt {min(unknown)} here; use all-linear, or some of {choices}")
    implied = {known[name] for name in in_layers} if "all-linear" in lora.targets else set()
    return {ours: theirs for ours, theirs in known.items() if theirs in implied or theirs in lora.targets}


def adapter_specs(config: Config, lora: Lora, vision: bool = False) -> dict[str, Spec]:
    """Describe every weight that an adapter holds."""
    arch = architecture(config)
    weights = weight_specs(arch)
    adapted = targets(config, lora, vision)
    if vision and arch.vision and not any(map(is_vision, adapted)):
        own = ", ".join(theirs for ours, theirs in targets(config, Lora(), vision).items() if is_vision(ours))
        raise BadInput(f"model.vision is trained, and model.lora.targets has none of the tower's layers: {own}")
    in_full = also_trained(config, lora)
    specs = {name: spec for name, spec in weights.items() if name.rpartition(".")[0] in in_full}
    for name in adapted:
        if name in in_full:
            raise BadInput(f"model.lora.also_train: {adapted[name]} is a target too; list the other targets by name")
        specs |= pair_specs(name, weights[f"{name}.weight"], lora.rank)
    if expert_lora.TARGET in lora.targets:
        if lora.dropout:
            raise BadInput("model.lora.dropout: PEFT cannot load an adapter of experts that has dropout; leave it out")
        if lora.gate_up_rank and "gate_up_proj" not in family(config).expert_parameters:
            raise BadInput("model.lora.gate_up_rank: this model's experts have no gate; leave it out")
        specs |= _optional_factors(arch, lora.gate_up_rank or lora.rank, expert_lora.GATE_UP_PAIR)
        specs |= _optional_factors(arch, lora.rank, expert_lora.DOWN_PAIR)
    elif lora.gate_up_rank:
        raise BadInput("model.lora.gate_up_rank: it is a rank of the experts, and model.lora.targets lacks `experts`")
    if expert_lora.ROUTER in lora.targets:
        if lora.dropout and not family(config).has_linear_router:
            raise BadInput("model.lora.dropout: PEFT cannot load an adapter of routers that has dropout; leave it out")
        specs |= _optional_factors(arch, lora.rank, expert_lora.ROUTER)
    return specs


def factor_specs(arch: Architecture) -> dict[str, Spec]:
    """Describe every factor that any adapter of this model can have, at rank 1."""
    weights = weight_specs(arch)
    specs = _optional_factors(arch, rank=1)
    for name in [*stacked_linears(arch), *outer_linears(arch)]:
        specs |= pair_specs(name, weights[f"{name}.weight"], rank=1)
    return specs


def _optional_factors(arch: Architecture, rank: int, prefix: str = "") -> dict[str, Spec]:
    """Describe the factors of the experts and their gates whose names within a layer start with `prefix`."""
    return {
        STACKED + name: spec.stacked(len(depths))
        for kind, depths in arch.depths.items()
        for name, spec in kind.optional_factors(arch.hidden, rank).items()
        if name.startswith(prefix)
    }


def weights_per_token(arch: Architecture, specs: dict[str, Spec]) -> int:
    """Count the adapter's weights that a token is multiplied with. Of the experts, only the chosen ones count."""
    of_experts = count_weights({name: spec for name, spec in specs.items() if ".experts." in name})
    idle = max((1 - kind.chosen / kind.number for kind in arch.depths if isinstance(kind, Experts)), default=0)
    return count_weights(specs) - round(idle * of_experts)


def pair_specs(module: str, adapted: Spec, rank: int) -> dict[str, Spec]:
    """Describe the factors of a linear module's weight, which may be a stack."""
    *layers, outputs, inputs = adapted.shape
    *layer_axes, output_axis, input_axis = adapted.axes
    return {
        f"{module}.lora_A": Spec((*layers, rank, inputs), (*layer_axes, None, input_axis)),
        f"{module}.lora_B": Spec((*layers, outputs, rank), (*layer_axes, output_axis, None)),
    }


def is_factor(weight: str) -> bool:
    return weight.endswith((".lora_A", ".lora_B"))


def also_trained(config: Config, lora: Lora) -> set[str]:
    """Return our names of the modules that train in full. A tied head is the embedding, so either name trains both."""
    choices = _whole_modules(config)
    if unknown := set(lora.also_train) - choices.keys():
        raise BadInput(f"model.lora.also_train: cannot train {min(unknown)} here; use some of {', '.join(choices)}")
    return {module for name in lora.also_train for module in choices[name]}


def _whole_modules(config: Config) -> dict[str, set[str]]:
    """Map the last part of a name in transformers, as PEFT matches it, to our modules that can train in full."""
    arch = architecture(config)
    theirs = module_names(config)
    found = {"embed_tokens": {"embed"}}
    if not arch.scores:
        found["lm_head"] = {arch.head, "head"}  # A tied head may have a bias of its own.
        found[theirs["head"]] = found["lm_head"]
    for weight in weight_specs(arch):
        module, _, leaf = weight.rpartition(".")
        # transformers fuses the experts and renames the routers when it loads them.
        is_renamed = "experts." in module or module.endswith("router")
        is_loose = leaf not in ("weight", "bias")  # It belongs to a module that holds other modules too.
        if not (is_renamed or is_loose or is_vision(module)):
            found.setdefault(theirs[module].rpartition(".")[2], set()).add(module)
    return found
