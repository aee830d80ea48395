"""A recipe's model on a mesh, with its settings resolved and its weights split into trained and frozen ones."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from tpu_engine.data.chat.format import ChatFormat
from tpu_engine.data.chat.tokenizer import load_tokenizer, recipe_tokenizer
from tpu_engine.data.images.processor import ImageLimit, ImageReader
from tpu_engine.data.rows import Rows
from tpu_engine.hardware.sharding import (
    chip_of,
    device_memory,
    host_memory,
    platform,
    resting_sharding,
    sharding,
    shards,
)
from tpu_engine.models.families import Config, architecture, context_limit, for_images, is_for_images, tensor_table
from tpu_engine.models.kernels.splash import SHORT_EXAMPLE
from tpu_engine.models.offloaded import HOST_MEMORY, in_memory, is_on_host
from tpu_engine.models.quantized import Quantized
from tpu_engine.models.setup import Setup, Weights
from tpu_engine.models.spec import reward_head
from tpu_engine.models.spec.config import image_reader
from tpu_engine.models.spec.cost import ModelCost
from tpu_engine.models.spec.frozen_formats import FrozenFormat, layer_matrices
from tpu_engine.models.spec.integer_formats import INTEGER_FORMATS
from tpu_engine.models.spec.kernel_choice import choose_kernel
from tpu_engine.models.spec.lora import adapter_specs, is_factor
from tpu_engine.models.spec.shapes import Spec
from tpu_engine.models.spec.weight_specs import constants, is_vision, weight_specs
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.data import Data
from tpu_engine.storage import runs, store
from tpu_engine.storage.model_files import pin_model
from tpu_engine.weights.export.tensor_reads import read_weights
from tpu_engine.weights.files.carried_tower import tower_weights
from tpu_engine.weights.files.read import Weight
from tpu_engine.weights.files.source_format import SourceFormat
from tpu_engine.weights.loading import AbstractWeights, abstract, restore_converted
from tpu_engine.weights.scratch import added_weights, random_weights

MOST_FOR_WEIGHTS = 0.8  # The rest of a device's memory is for gathered weights and activations.


@dataclass(frozen=True)
class ShardedModel:
    """This is a model as a recipe trains it on a mesh. It describes and loads the weights, and does not hold them."""

    recipe: Recipe
    config: Config
    setup: Setup
    new_head: bool = False  # If set, the model gets a reward model's head, which the source lacks.
    frozen_format: FrozenFormat = "plain"
    resident_dtype: str | None = None  # If set, the other models that stay on the devices compute in this type.

    @classmethod
    def on(
        cls, mesh: Mesh, recipe: Recipe, config: Config, *, as_classifier: bool = False, dropout: bool = True
    ) -> "ShardedModel":
        """Describe a model on a mesh.

        `as_classifier` gives it a head with one score, and `dropout` applies the dropout that its config asks for.
        """
        new_head = as_classifier and not architecture(config).scores
        if new_head:
            config = config | reward_head.head_settings(config)
        arch = architecture(config)
        dtype: str = recipe.model.dtype
        if dtype == "auto":
            dtype = "float32" if platform(mesh) == "cpu" else "bfloat16"
        kernel = choose_kernel(arch, recipe.model.attention, platform(mesh), dtype, dropout, chip_of(mesh))
        setup = Setup(arch, recipe.model.quantize, mesh=mesh, dtype=dtype, attention=kernel, dropout=dropout)
        if platform(mesh) == "tpu":
            setup = replace(setup, grouped="megablox")
        if lora := recipe.model.lora:
            setup = replace(setup, lora_scale=lora.scale, lora_dropout=lora.dropout)
        return cls(recipe, config, setup, new_head, recipe.model.quantize or "plain")

    @classmethod
    def for_inference(cls, mesh: Mesh, recipe: Recipe, config: Config, stored_dtype: str) -> "ShardedModel":
        """Describe a model that only writes. Under `auto`, float32 files stay so if they fit, as they were scored."""
        model = cls.on(mesh, recipe, config, dropout=False)
        may_widen = recipe.model.dtype == "auto" and not model.is_quantized
        if may_widen and stored_dtype == "float32" and model.has_room_for_float32():
            return cls.on(mesh, with_dtype(recipe, "float32"), config, dropout=False)
        return model

    @property
    def is_quantized(self) -> bool:
        return self.frozen_format in INTEGER_FORMATS

    def unquantized(self) -> "ShardedModel":
        """Return the model as it is exported and scored. One that had to be quantized is offloaded to the hosts."""
        return replace(self, frozen_format="host") if self.is_quantized else self

    @property
    def context(self) -> int:
        """The context is the most tokens that the model was made for."""
        return context_limit(self.config)

    def added_specs(self) -> dict[str, Spec]:
        """Describe what trains whether or not the source's weights do: the adapter, and a reward model's head."""
        specs = {}
        if self.setup.arch.scores:
            specs["score.weight"] = weight_specs(self.setup.arch)["score.weight"]
        if lora := self.recipe.model.lora:
            specs |= adapter_specs(self.config, lora, vision=self.recipe.model.vision == "trained")
        return specs

    def trained(self) -> AbstractWeights:
        """Describe the weights that train. They are always float32: in bfloat16 a small update rounds to nothing."""
        specs = self.added_specs() | weight_specs(self.setup.arch)
        frozen = self.frozen()
        return {name: abstract(spec, self.setup.mesh, "float32") for name, spec in specs.items() if name not in frozen}

    def frozen(self) -> AbstractWeights:
        """Describe the weights that do not train: under LoRA all the source's, or else a tower's and constants."""
        added = self.added_specs()
        source = {name: x for name, x in self.untrained().items() if name not in added}
        if self.recipe.model.lora:
            return source
        never_trained = constants(self.setup.arch)
        has_frozen_tower = self.recipe.model.vision == "frozen"
        return {
            name: x for name, x in source.items() if name in never_trained or (has_frozen_tower and is_vision(name))
        }

    def untrained(self) -> AbstractWeights:
        """Describe the weights for inference, with matrices in the compute type and the small rest in float32.

        The layers' matrices rest where decoding uses them, so sampling never copies them.
        """
        specs = weight_specs(self.setup.arch)
        dtypes = {name: self.setup.dtype if "embed" in spec.axes else "float32" for name, spec in specs.items()}
        return self.abstract_weights(dtypes, resting=True)

    def abstract_weights(self, dtypes: Mapping[str, Any], resting: bool = False) -> AbstractWeights:
        """Describe the named weights in these types, with the layers' matrices stored as `frozen_format` says."""
        specs = weight_specs(self.setup.arch)
        mesh = self.setup.mesh
        weights: AbstractWeights = {name: abstract(specs[name], mesh, dtype) for name, dtype in dtypes.items()}
        for name in layer_matrices(self.setup.arch).keys() & weights.keys():
            if resting:
                weights[name] = weights[name].update(sharding=resting_sharding(mesh, *specs[name]))
            if self.is_quantized:
                weights[name] = Quantized.abstract(specs[name], mesh, self.frozen_format, dtypes[name])
            elif self.frozen_format == "host":
                weights[name] = in_memory(weights[name], HOST_MEMORY)
        return weights

    def for_residents(self) -> "ShardedModel":
        """Return the model beside which a teacher or a reward model is described."""
        return replace(self, recipe=with_dtype(self.recipe, self.resident_dtype)) if self.resident_dtype else self

    def alongside(self, config: Config, frozen_format: FrozenFormat = "plain") -> "ShardedModel":
        """Describe another model on the same mesh, such as a reference, a teacher or a reward model."""
        recipe = self.recipe.model_copy(update={"model": self.recipe.model.model_copy(update={"lora": None})})
        return self._untrained_model(recipe, config, frozen_format)

    def _untrained_model(self, recipe: Recipe, config: Config, frozen_format: FrozenFormat) -> "ShardedModel":
        """Describe a model that never trains, with this one's experts' kernel and its limit on blocks."""
        config = for_images(config, is_for_images(self.config))
        model = ShardedModel.on(self.setup.mesh, recipe, config, dropout=False)  # Dropout would rule out kernels.
        setup = replace(model.setup, grouped=self.setup.grouped, block_limit=self.setup.block_limit)
        return replace(model, setup=setup, frozen_format=frozen_format)

    def other(self, converted: str, frozen_format: FrozenFormat = "plain") -> tuple["ShardedModel", Weights]:
        """Load another converted model onto the same mesh, and return its description with its weights."""
        record = manifest(converted)
        if any(map(is_factor, record["dtypes"])):  # It is the start of a run whose adapter goes on training.
            model = self._untrained_model(self.recipe, record["config"], frozen_format)
            return model, model.load_frozen(converted) | model.load_start(converted)
        model = self.alongside(record["config"], frozen_format)
        if not store.exists(store.join(converted, "weights")):  # It is the start of a run from scratch.
            return model, model.load_frozen(converted) | model.load_start(converted)
        return model, model.restore(converted, model.untrained())

    def start_model(self, converted: str) -> tuple["ShardedModel", Weights]:
        """Load the model as it was before training, as a reference. It is quantized if this one is, to start equal."""
        if self.is_quantized:
            return self, self.load_frozen(converted) | self.load_start(converted)
        return self.other(converted, self.frozen_format)

    def read_untrained(self, stored: dict[str, Weight]) -> Weights:
        """Read a Hugging Face checkpoint's weights for inference, without converting it first."""
        return read_weights(stored, self.untrained())

    def load_frozen(self, converted: str) -> Weights:
        """Load the weights that do not train."""
        return self.restore(converted, self.frozen())

    def load_start(self, converted: str) -> Weights:
        """Load or initialize the weights that train, as they are before the first step."""
        trained = self.trained()
        if self.recipe.model.from_scratch:
            return self._from_scratch(trained)
        continued = manifest(converted)["dtypes"] if self.recipe.model.adapter else {}
        new = {name: spec for name, spec in self.added_specs().items() if self._is_new(name, continued)}
        stored = {name: x for name, x in trained.items() if name not in new}
        draw_new = jax.jit(partial(added_weights, new), out_shardings={name: trained[name].sharding for name in new})
        return self.restore(converted, stored) | draw_new(self.recipe.seed)

    def _from_scratch(self, like: AbstractWeights) -> Weights:
        specs = {name: spec for name, spec in weight_specs(self.setup.arch).items() if name in like}
        draw = partial(random_weights, self.config, specs)
        return jax.jit(draw, out_shardings={name: x.sharding for name, x in like.items()})(self.recipe.seed)

    def restore(self, converted: str, like: AbstractWeights) -> Weights:
        """Load converted weights. A device reads the chunks of its FSDP shard, wherever the weight is then to lie."""
        if not like:
            return {}
        if not manifest(converted)["dtypes"]:  # Even the weights that never train start from scratch.
            return self._from_scratch(like)
        tower = self._carried_tower(converted)
        of_tower = {name: x for name, x in like.items() if name in tower}
        like = {name: x for name, x in like.items() if name not in tower}
        matrices = layer_matrices(self.setup.arch)
        chunked = {name: sharding(self.setup.mesh, *spec) for name, spec in matrices.items() if name in like}
        weights = restore_converted(store.join(converted, "weights"), like, chunked)
        return weights | read_weights(tower, of_tower) if of_tower else weights

    def stored_dtypes(self, converted: str) -> dict[str, str]:
        """Name the type that each weight has in a converted model. One from scratch has none."""
        dtypes = manifest(converted)["dtypes"]
        return dtypes and dtypes | {name: x.dtype.name for name, x in self._carried_tower(converted).items()}

    def _carried_tower(self, converted: str) -> dict[str, Weight]:
        if not is_for_images(self.config):
            return {}
        return tower_weights(self.config, SourceFormat.of_converted(converted).carried)

    def _is_new(self, name: str, continued: Mapping[str, str]) -> bool:
        """Tell whether a weight must be initialized, because the converted model lacks it."""
        if is_factor(name):
            return name not in continued
        return self.new_head and name == "score.weight"

    def for_rows(self, rows: Rows) -> "ShardedModel":
        """Return the model with the size of attention block that suits these rows."""
        is_short = rows.is_packed and rows.usual_example_length < SHORT_EXAMPLE
        return replace(self, setup=replace(self.setup, short_examples=is_short))

    def fewest_passes(self, rows: int, width: int, beside: int) -> int:
        """Estimate into how many passes a step's rows must be split under full remat.

        A pass may take half of the memory that the weights, and `beside` bytes of other models, leave on a device.
        """
        setup = self.setup
        cost = ModelCost.of(setup.arch)
        tp = setup.mesh.shape["tp"]
        scores = 4 * cost.largest_layer.score_heads * self._scored_keys(width)
        values_per_token = cost.saved_values("full", tp) + cost.backward_values(tp) + scores
        bytes_per_token = values_per_token * jnp.dtype(setup.dtype).itemsize
        bytes_per_row = bytes_per_token * width / shards(setup.mesh, "length")
        rows_per_device = max(int((self._free_bytes() - beside) / 2 / bytes_per_row), 1)
        return math.ceil(rows / (rows_per_device * shards(setup.mesh, "batch")))

    def with_remat(self, rows: int, width: int) -> "ShardedModel":
        """Return the model with its remat policy chosen, for passes of this many rows of `width` tokens."""
        remat = self.recipe.train.remat
        if remat == "auto":
            remat = "none" if self._fits_without_remat(rows, width) else "full"
        return replace(self, setup=replace(self.setup, remat=remat))

    def has_room_for_float32(self) -> bool:
        """Tell whether there is memory to hold every weight in float32, and still to work."""
        mesh = self.setup.mesh
        widened = self.abstract_weights(dict.fromkeys(weight_specs(self.setup.arch), "float32"))
        on_host = len(mesh.local_devices) * sum(_shard_bytes(x) for x in widened.values() if is_on_host(x))
        tensors = [widened[tensor.weight].shape[len(tensor.at) :] for tensor in tensor_table(self.config).values()]
        in_passing = 2 * 4 * max(map(math.prod, tensors))  # Each device holds a tensor whole twice as it is read back.
        fits_devices = bytes_per_device(widened) + in_passing <= MOST_FOR_WEIGHTS * device_memory(mesh)
        return fits_devices and on_host <= MOST_FOR_WEIGHTS * host_memory()

    def _fits_without_remat(self, rows: int, width: int) -> bool:
        """Estimate whether every activation fits in half the memory that the weights leave."""
        setup = self.setup
        cost = ModelCost.of(setup.arch)
        itemsize = jnp.dtype(setup.dtype).itemsize
        kept = cost.saved_values("none", tp=1) + 4 * cost.decoder.score_heads * self._scored_keys(width)
        activations = kept * rows * width * itemsize / shards(setup.mesh, "tokens")
        return activations < self._free_bytes() / 2

    def _scored_keys(self, width: int) -> int:
        """Count the attention scores that the kernel keeps for each query."""
        return width if self.setup.attention in ("vanilla", "sdpa") else 0

    def _free_bytes(self) -> int:
        """Estimate what the weights, their gradients and the optimizer's state leave of a device's memory."""
        state = 4 * bytes_per_device(self.trained()) + bytes_per_device(self.frozen())
        return device_memory(self.setup.mesh) - state


def with_dtype(recipe: Recipe, dtype: str) -> Recipe:
    return recipe.model_copy(update={"model": recipe.model.model_copy(update={"dtype": dtype})})


def manifest(converted: str) -> dict[str, Any]:
    """Read a converted model's manifest, and refuse a format that is too new."""
    record = store.read_json(store.join(converted, store.MANIFEST))
    store.check_format(converted, record, runs.FORMAT)
    return record


def config_of(converted: str, has_images: bool) -> Config:
    return for_images(manifest(converted)["config"], has_images)


def tokenizer_of(converted: str, data: Data) -> Any:
    return load_tokenizer(pin_model(store.join(converted, "source")).side_folder(), data)


def images_for(converted: str, data: Data) -> ImageReader | None:
    return image_reader(pin_model(store.join(converted, "source")).side_folder(), ImageLimit.of(data))


def chat_format_of(converted: str, recipe: Recipe) -> ChatFormat:
    """Load the format in which the recipe prompts its converted model, and reads that model's answers."""
    folder = pin_model(store.join(converted, "source")).side_folder()
    return ChatFormat(recipe_tokenizer(folder, recipe), recipe.data, images_for(converted, recipe.data))


def bytes_per_device(weights: Any) -> int:
    """Count the bytes that a tree of arrays takes on each device, without the arrays that lie on the hosts."""
    return sum(_shard_bytes(x) for x in jax.tree.leaves(weights) if not is_on_host(x))


def _shard_bytes(x: jax.ShapeDtypeStruct) -> int:
    return math.prod(x.sharding.shard_shape(x.shape)) * jax.dtypes.itemsize_bits(x.dtype) // 8
