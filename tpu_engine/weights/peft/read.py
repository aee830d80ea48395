"""Reading the tensors of a PEFT adapter, which are found by the names of the base's own."""

import re
from multiprocessing.pool import ThreadPool

from tpu_engine.errors import BadInput
from tpu_engine.models.families import Config, family, loaded_name, module_names
from tpu_engine.models.families.multimodal import TOWERS, without_towers
from tpu_engine.models.spec import expert_lora
from tpu_engine.models.spec.architecture import STACKED
from tpu_engine.storage.model_files import PinnedAdapter
from tpu_engine.weights.files.read import StoredTensor, read_tensors

PEFT_PREFIX = "base_model.model."
READS_IN_FLIGHT = 16


class AdapterTensors:
    """These are the tensors of an adapter that no weight has taken yet."""

    def __init__(self, adapter: PinnedAdapter, by_ranges: bool = True) -> None:
        self.source = adapter.files.source
        found = read_tensors(adapter.weight_uri(by_ranges))
        # After resizing, PEFT saves all that its wrapper of a table holds: the trained copy, and the unused original.
        self.by_name = {_unwrapped(name): tensor for name, tensor in found.items() if ".original_module." not in name}
        if not self.by_name:
            raise BadInput(f"the adapter {self.source} has no tensors")

    def drop_towers(self) -> None:
        self.by_name = {name: tensor for name, tensor in self.by_name.items() if not re.search(TOWERS, name)}

    def drop_unused(self, config: Config) -> None:
        """Forget the tensors of the text model's modules that never run, such as Gemma 4's unused keys."""
        self.by_name = {name: tensor for name, tensor in self.by_name.items() if not _may_be_unused(config, name)}

    def drop_idle_towers(self, config: Config) -> None:
        """Forget the pairs of towers that never ran in training. Their B is still zero."""
        in_towers = [name for name in self.by_name if re.search(TOWERS, name) and name.endswith(".lora_B.weight")]
        with ThreadPool(READS_IN_FLIGHT) as pool:
            are_trained = pool.map(lambda name: self.by_name[name].read().any(), in_towers)
        for name, is_trained in zip(in_towers, are_trained, strict=True):
            if not is_trained:
                self.take_pair(config, name.replace(".lora_B.", "."))

    def targets(self, config: Config) -> list[str]:
        """List the modules that have LoRA factors, as `model.lora.targets` names them."""
        router = router_name(config)
        known = {module.rpartition(".")[2] for module in module_names(config).values()}
        found = set()
        for name in self.by_name:
            if name.endswith(".lora_A.weight"):
                module = name.removesuffix(".lora_A.weight").removesuffix(".base_layer")
                is_router = router and module.endswith(f".{router}")
                target = module.rpartition(".")[2]
                if target in known or not _may_be_unused(config, name):
                    found.add(expert_lora.ROUTER if is_router else target)
        return sorted(found)

    def whole_modules(self) -> list[str]:
        """List the modules that are saved in full, by the last parts of their names."""
        return sorted({name.rpartition(".")[0].rpartition(".")[2] for name in self.by_name if ".lora_" not in name})

    def take(self, config: Config, name: str) -> StoredTensor | None:
        """Remove and return a tensor. It may have the whole model's name for it, the text model's, or both."""
        loaded = peft_name(config, name)
        found = [self.by_name.pop(spelling, None) for spelling in (loaded, name, without_towers(loaded))]
        return next(filter(None, found), None)

    def take_embeddings(self, config: Config) -> list[StoredTensor]:
        """Take the input embedding, under each name that it is saved by."""
        names = [module_names(config)["embed"], *family(config).copies]
        return [tensor for name in names if (tensor := self.take(config, f"{name}.weight"))]

    def take_pair(self, config: Config, name: str) -> tuple[StoredTensor, StoredTensor] | None:
        """Take LoRA's factors A and B of the tensor `name`, if it has any."""
        module, _, leaf = name.rpartition(".")
        if leaf != "weight":
            return None
        lora_a = self.take(config, f"{module}.lora_A.weight")
        lora_b = self.take(config, f"{module}.lora_B.weight")
        if lora_a and lora_b:
            return lora_a, lora_b
        if lora_a or lora_b:
            raise BadInput(f"the adapter {self.source} has only one of lora_A and lora_B for {module}")
        return None

    def check_all_taken(self, base: str) -> None:
        """Refuse an adapter that has a tensor left over."""
        if not self.by_name:
            return
        name = next(iter(self.by_name))
        if ".lora_embedding_" in name:
            raise BadInput(f"the adapter {self.source} has {name}: LoRA on an embedding is not supported")
        raise BadInput(f"the adapter {self.source} has a tensor {name}, for which {base} has no place")


def peft_name(config: Config, name: str) -> str:
    """Return an adapter's name for a checkpoint's module or tensor. Mixtral's block of experts is loaded as `mlp`."""
    return loaded_name(config, name).replace(".block_sparse_moe.", ".mlp.")


def router_name(config: Config) -> str:
    """Return an adapter's name for the router within a layer, or nothing if the family has no routers."""
    module = module_names(config).get(STACKED + expert_lora.ROUTER, "")
    return peft_name(config, module).rpartition("{}.")[2]


def _may_be_unused(config: Config, name: str) -> bool:
    """Tell whether a tensor of the text model is one that is only carried, unless a weight takes it."""
    return not re.search(TOWERS, name) and any(re.search(pattern, name) for pattern in family(config).carried)


def _unwrapped(name: str) -> str:
    """Strip a tensor's name of the parts that PEFT's wrappers add, but for the one that tells two pairs apart."""
    return re.sub(r"\.(base_layer(?!\.lora_)|modules_to_save)(?=\.)", "", name.removeprefix(PEFT_PREFIX))
