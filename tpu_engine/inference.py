"""Load a model and generate with it from Python: `load(source).generate(prompt)`."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jax

from tpu_engine.data.chat.format import Prompt
from tpu_engine.data.chat.prompting import Prompter, as_trained
from tpu_engine.data.chat.tokenizer import load_tokenizer
from tpu_engine.data.conversations.training_keys import NO_IMAGES
from tpu_engine.data.images.processor import ImageLimit
from tpu_engine.data.images.references import find_images, load_image
from tpu_engine.data.record import BadRow
from tpu_engine.errors import BadInput
from tpu_engine.generation.sampler import Shape, engine_for, in_order, sequences_of
from tpu_engine.generation.sequences import Sampling
from tpu_engine.generation.weights import DecodingModel, for_decoding
from tpu_engine.hardware import chips
from tpu_engine.hardware.sharding import make_mesh
from tpu_engine.methods.registry import method_of
from tpu_engine.models.families import Config, architecture, for_images, image_processor
from tpu_engine.models.setup import Setup, Weights
from tpu_engine.models.spec.config import image_reader, read_config
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.data import Data
from tpu_engine.storage import exports
from tpu_engine.storage.kept_checkpoints import checkpoint_at
from tpu_engine.storage.model_files import PinnedModel
from tpu_engine.training.checkpoint_model import CheckpointModel
from tpu_engine.weights.convert.hf_checkpoint import main_dtype, open_with_format
from tpu_engine.weights.convert.model_source import pin_source
from tpu_engine.weights.files.carried_tower import tower_weights
from tpu_engine.weights.files.read import StoredTensor
from tpu_engine.weights.files.source_format import SourceFormat
from tpu_engine.weights.sharded_model import ShardedModel, manifest

NOT_LOADED = "the model was loaded with images=False"


@dataclass(frozen=True)
class LoadedModel(Prompter):
    setup: Setup
    weights: Weights

    @cached_property
    def decoding(self) -> DecodingModel:
        return for_decoding(self.setup, self.weights)

    @property
    def tokenizer(self) -> Any:
        return self.chat.tokenizer

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return self.chat.stop_ids

    def generate(
        self,
        prompt: Prompt | list[Prompt],
        *,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 0,
        chat: bool | None = None,
        batch_size: int = 16,
    ) -> Any:
        """Return the answer to messages, or to a string.

        A string is a user's turn or raw text as in training, unless `chat` says otherwise. A list of strings or of
        conversations gets a list of answers, of which `batch_size` are written at once.
        """
        if batch_size < 1:
            raise BadInput(f"batch_size is at least 1, not {batch_size}")
        if max_new_tokens < 1:
            raise BadInput(f"max_new_tokens is at least 1, not {max_new_tokens}")
        is_single = isinstance(prompt, str) or any(isinstance(item, dict) for item in prompt)
        prompts: list[Any] = [prompt] if is_single else list(prompt)
        encoded = [self._encode_with_images(each, chat) for each in prompts]
        for ids in encoded:
            self.check_room(ids, max_new_tokens)
        if not encoded:
            return []
        sampling = Sampling(max_new_tokens, self.stop_ids, temperature, top_k, top_p)
        shape = Shape(min(batch_size, len(encoded)), max(map(len, encoded)))
        sampled = self.sample(enumerate(encoded), sampling, seed, shape)
        answers = [
            self.chat.read(ids, written, raw=self.chat.is_raw(each, chat)).content
            for each, ids, written in zip(prompts, encoded, sampled, strict=True)
        ]
        return answers[0] if is_single else answers

    def _encode_with_images(self, prompt: Prompt, chat: bool | None) -> list[int]:
        if isinstance(prompt, str):
            return self.encode(prompt, chat)
        try:
            marked, files = find_images(prompt, load_image)
            return self.encode(marked, chat, images=self.read_images(files))
        except BadRow as error:
            raise BadInput(f"the prompt cannot be used: {error}") from None

    def sample(
        self, numbered_prompts: Iterable[tuple[int, list[int]]], sampling: Sampling, seed: int, shape: Shape
    ) -> Iterator[list[int]]:
        """Yield the ids of each prompt's answer, in order. Its draws depend on the seed and its number alone.

        The longest prompt is rounded up to a power of two, so that few programs are compiled.
        """
        longest = min(2 ** (shape.longest - 1).bit_length(), self.context - sampling.max_new_tokens)
        engine = engine_for(self.decoding, sampling, shape._replace(longest=longest))
        for completion in in_order(engine, sequences_of(numbered_prompts, sampling, jax.random.key(seed))):
            yield completion.ids


def load(
    source: str | os.PathLike[str],
    *,
    dtype: str = "auto",
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    images: bool = True,
) -> LoadedModel:
    """Load a Hub id, a model's folder, a run, one of its checkpoints or a name's best, over this machine's devices.

    `adapter` is a PEFT adapter to merge in, as a recipe's `model.adapter`. An adapter alone will do as the source.
    Without `images`, a model's vision tower is not loaded.
    """
    if dtype not in ("auto", "float32", "bfloat16", "float16"):
        raise BadInput(f"dtype is auto, float32, bfloat16 or float16, not {dtype}")
    recipe = _recipe_for(source, revision, adapter)
    if checkpoint := checkpoint_at(recipe.model.source):
        if revision:
            raise BadInput(f"revision applies to Hub models, and {source} is a checkpoint")
        if adapter:
            raise BadInput(f"{source} is a checkpoint, which takes no adapter; export it first")
        return _load_checkpoint(CheckpointModel.open(checkpoint), dtype, images)
    pinned = _pin_files(recipe)
    config = read_config(pinned.uri("config.json"))
    if architecture(config).scores:
        raise BadInput(f"{source} is a reward model, which writes no text")
    stored, source_format = open_with_format(pinned, config)
    no_images = _why_no_images(config, source_format.carried) if images else NOT_LOADED
    config = for_images(config, not no_images)
    stored |= tower_weights(config, source_format.carried)
    model = _on_local_devices(recipe, config, dtype, main_dtype(stored))
    return _loaded(model, model.read_untrained(stored), pinned.side_folder(), no_images)


def _why_no_images(config: Config, carried: dict[str, StoredTensor]) -> str:
    """Say why a model cannot be given images, if it cannot. A tower that is of no use does not keep it from text."""
    if image_processor(config) is None:
        return NO_IMAGES
    try:
        tower_weights(for_images(config), carried)
    except BadInput as error:
        return str(error)
    return ""


def content_digest(source: str, adapter: str | None = None) -> str:
    """Return a digest of the model that `load` would give now.

    A folder, a Hub id or a name's best may be another one tomorrow.
    """
    recipe = _recipe_for(source, None, adapter)
    if checkpoint := checkpoint_at(recipe.model.source):
        return checkpoint.digest()
    return _pin_files(recipe).digest()


def _recipe_for(source: str | os.PathLike[str], revision: str | None, adapter: str | os.PathLike[str] | None) -> Recipe:
    named = {"source": os.fspath(source), "revision": revision, "adapter": os.fspath(adapter) if adapter else None}
    return Recipe.model_validate({"model": named, "store": "/"})


def _pin_files(recipe: Recipe) -> PinnedModel:
    files = exports.model_of(recipe.model.source)
    return pin_source(recipe.model.model_copy(update={"source": files}))


def _load_checkpoint(kept: CheckpointModel, dtype: str, images: bool) -> LoadedModel:
    if method_of(kept.recipe).trains_classifier:
        raise BadInput(f"{kept.checkpoint.uri} is a reward model, which writes no text")
    config = manifest(kept.converted)["config"]
    if kept.recipe.model.vision == "trained":  # The checkpoint has the tower's weights.
        no_images = ""
    else:
        no_images = _why_no_images(config, SourceFormat.of_converted(kept.converted).carried) if images else NOT_LOADED
    model = _on_local_devices(kept.recipe, for_images(config, not no_images), dtype)
    return _loaded(model, kept.weights(model), kept.side_folder(model), no_images)


def _on_local_devices(recipe: Recipe, config: Config, dtype: str, stored_dtype: str = "") -> ShardedModel:
    if not chips.count():
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # An installed libtpu would ask a metadata server that is not there.
    tp = math.gcd(jax.local_device_count(), architecture(config).heads)
    mesh = make_mesh({"dp": 1, "fsdp": jax.local_device_count() // tp, "tp": tp, "sp": 1}, jax.local_devices())
    settings = recipe.model.model_copy(update={"dtype": dtype, "attention": "auto"})
    return ShardedModel.for_inference(mesh, recipe.model_copy(update={"model": settings}), config, stored_dtype)


def _loaded(model: ShardedModel, weights: Weights, side_folder: Path, no_images: str) -> LoadedModel:
    images = None if no_images else image_reader(side_folder, ImageLimit.for_context(model.context))
    chat = as_trained(load_tokenizer(side_folder, Data()), images)
    return LoadedModel(chat, model.context, model.setup, weights, no_images=no_images)
