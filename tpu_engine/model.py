"""A recipe's model on a mesh: its settings resolved, and its weights split into those that train and the rest."""

import math
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from tpu_engine import preflight, runs, store
from tpu_engine.data.tokenizer import load_tokenizer
from tpu_engine.hub import pin_model
from tpu_engine.models import reward_head
from tpu_engine.models.architecture import Spec, is_vision, weight_specs
from tpu_engine.models.families import Config, architecture
from tpu_engine.models.kernel_choice import choose_kernel
from tpu_engine.models.lora import adapter_specs
from tpu_engine.models.modules import Setup, Weights
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.data import Data
from tpu_engine.sharding import make_mesh, platform, shards
from tpu_engine.weights.loading import abstract, restore
from tpu_engine.weights.scratch import random_weights


@dataclass(frozen=True)
class Model:
    recipe: Recipe
    config: Config
    setup: Setup
    new_head: bool = False  # A reward model's, which the source lacks.

    @classmethod
    def on(cls, mesh: Mesh, recipe: Recipe, config: Config) -> "Model":
        new_head = recipe.method == "reward" and not architecture(config).scores
        config = config | reward_head.head_settings(config) if new_head else config
        asked, device = recipe.model, platform(mesh)
        dtype = asked.dtype if asked.dtype != "auto" else "float32" if device == "cpu" else "bfloat16"
        dropout = recipe.method == "sft"  # The others compare log-probabilities, which dropout would blur.
        kernel = choose_kernel(architecture(config), asked.attention, device, dtype, dropout)
        setup = Setup(architecture(config), mesh, dtype, kernel, dropout=dropout)
        if lora := asked.lora:
            setup = replace(setup, lora_scale=lora.alpha / lora.rank, lora_dropout=lora.dropout)
        return cls(recipe, config, setup, new_head)

    @classmethod
    def open(cls, recipe: Recipe, converted: str, devices: Sequence[Any], training: bool = False) -> "Model":
        config = manifest(converted)["config"]
        sizes = preflight.mesh_sizes(recipe, architecture(config), len(devices), training)
        return cls.on(make_mesh(sizes, devices), recipe, config)

    @property
    def context(self) -> int:
        """The most tokens that the model was made for."""
        keys = ("max_position_embeddings", "n_positions", "max_seq_len")
        return next(filter(None, map((self.config.get("text_config") or self.config).get, keys)), 2048)

    def added_specs(self) -> dict[str, Spec]:
        """What trains whether or not the source's weights do: LoRA's pairs, and a reward model's head."""
        head = {name: spec for name, spec in weight_specs(self.setup.arch).items() if name == "score.weight"}
        lora, vision = self.recipe.model.lora, self.recipe.model.vision == "trained"
        return head | (adapter_specs(self.config, lora, vision) if lora else {})

    def trained(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Always float32: in bfloat16 a small update rounds to nothing."""
        specs, frozen = self.added_specs() | weight_specs(self.setup.arch), self.frozen()
        return {name: abstract(spec, self.setup.mesh, "float32") for name, spec in specs.items() if name not in frozen}

    def frozen(self) -> dict[str, jax.ShapeDtypeStruct]:
        asked, added = self.recipe.model, self.added_specs()
        kept = {name: x for name, x in self.untrained().items() if name not in added}
        return {name: x for name, x in kept.items() if asked.lora or (is_vision(name) and asked.vision == "frozen")}

    def untrained(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The model as it is held when it does not train: matrices in the compute type, and the small rest exact."""
        specs, dtypes = weight_specs(self.setup.arch), {True: self.setup.dtype, False: "float32"}
        return {name: abstract(spec, self.setup.mesh, dtypes["embed" in spec.axes]) for name, spec in specs.items()}

    def other(self, converted: str) -> tuple["Model", Weights]:
        """A reference or a reward model, loaded on the same mesh."""
        # Not sft, whose dropout would rule out kernels.
        plain = {"method": "dpo", "model": self.recipe.model.model_copy(update={"lora": None})}
        model = Model.on(self.setup.mesh, self.recipe.model_copy(update=plain), manifest(converted)["config"])
        if not store.exists(folder := store.join(converted, "weights")):  # The start of a run from scratch.
            return model, model.load_start(converted)
        return model, restore(folder, model.untrained())

    def load_frozen(self, converted: str) -> Weights:
        return restore(store.join(converted, "weights"), like) if (like := self.frozen()) else {}

    def load_start(self, converted: str) -> Weights:
        """The trained weights, before the first step."""
        like = self.trained()
        if self.recipe.model.from_scratch:
            start = partial(random_weights, self.config, weight_specs(self.setup.arch))
            return jax.jit(start, out_shardings={name: x.sharding for name, x in like.items()})(self.recipe.seed)
        added = {name: spec for name, spec in self.added_specs().items() if "lora_" in name or self.new_head}
        stored = {name: x for name, x in like.items() if name not in added}
        fresh = jax.jit(partial(_initialise, added), out_shardings={name: like[name].sharding for name in added})
        return (restore(store.join(converted, "weights"), stored) if stored else {}) | fresh(self.recipe.seed)

    def with_remat(self, rows: int, width: int) -> "Model":
        """`auto` keeps every activation if they fit in half the memory that the weights leave, by a rough count."""
        setup, arch, remat = self.setup, self.setup.arch, self.recipe.train.remat
        if remat == "auto":
            scores = 4 * arch.heads * width * (setup.attention in ("vanilla", "sdpa"))
            values = arch.layers * (10 * arch.hidden + 3 * arch.active_mlp + scores) * rows * width
            activations = values * jnp.dtype(setup.dtype).itemsize / shards(setup.mesh, "tokens")
            state = 4 * _bytes_a_device(self.trained()) + _bytes_a_device(self.frozen())
            # Without remat, FSDP also keeps each layer's gathered weights for the backward pass.
            gathered = sum(math.prod(s.shape) for s in weight_specs(arch).values()) * jnp.dtype(setup.dtype).itemsize
            remat = "none" if activations + gathered < (_device_memory(setup.mesh) - state) / 2 else "full"
        return replace(self, setup=replace(setup, remat=remat))


def manifest(converted: str) -> dict[str, Any]:
    record = store.read_json(store.join(converted, store.MANIFEST))
    store.check_format(converted, record, runs.FORMAT)
    return record


def tokenizer_of(converted: str, data: Data) -> Any:
    return load_tokenizer(pin_model(store.join(converted, "source")).side_folder(), data)


def _initialise(specs: dict[str, Spec], seed: int) -> Weights:
    """LoRA's A is uniform within 1 / sqrt(inputs), as in PEFT. The rest is zero, so training starts at the source."""
    weights = {}
    for name, (shape, _) in specs.items():
        key, bound = jax.random.fold_in(jax.random.key(seed), zlib.crc32(name.encode())), shape[-1] ** -0.5
        is_random = name.endswith("lora_A")
        weights[name] = jax.random.uniform(key, shape, minval=-bound, maxval=bound) if is_random else jnp.zeros(shape)
    return weights


def _bytes_a_device(weights: dict[str, Any]) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in weights.values())


def _device_memory(mesh: Mesh) -> int:
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"]
    # The CPU's devices share memory with each other. Every process must choose alike, so free memory is no guide.
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // mesh.size
