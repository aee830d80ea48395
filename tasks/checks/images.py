"""These checks find whether a run's models can take the images that its rows have. They read no weights."""

from dataclasses import replace

import numpy as np

from tpu_engine.data.audit.records import Audit, audit_sides
from tpu_engine.data.images.processor import ImageLimit, ImageReader
from tpu_engine.errors import BadInput
from tpu_engine.models.families import architecture, for_images
from tpu_engine.models.spec.config import image_reader, read_config
from tpu_engine.recipe import Recipe
from tpu_engine.storage.model_files import PinnedModel
from tpu_engine.weights.convert.hf_checkpoint import open_checkpoint


def has_images(audit: Audit) -> bool:
    return any("images" in side for side in audit_sides(audit).values())


def reader_of(recipe: Recipe, model: PinnedModel) -> ImageReader | None:
    return image_reader(model.side_folder(), ImageLimit.of(recipe.data))


def check_images(recipe: Recipe, model: PinnedModel, others: dict[str, PinnedModel], audit: Audit) -> None:
    """Check a run's own model, and each of the `others` under the words that name it."""
    asked = recipe.model
    learns_from_images = audit["train"] is None or "images" in audit["train"]
    if asked.vision == "trained" and not learns_from_images:
        has_tower_anyway = architecture(read_config(model.uri("config.json"))).vision
        if not has_tower_anyway:
            raise BadInput("model.vision is trained, and no training row has an image")
    if not has_images(audit):
        return
    if asked.from_scratch and asked.vision == "frozen":
        raise BadInput("model.vision: a tower that starts from scratch must be trained")
    _check_tower(model)
    for words, other in others.items():
        check_same_images(recipe, model, other, words)


def check_same_images(recipe: Recipe, model: PinnedModel, other: PinnedModel, words: str) -> None:
    """Refuse another model that cannot read the patches which were prepared for `model`."""
    ours = reader_of(recipe, model)
    theirs = reader_of(recipe, other)
    assert ours
    if theirs is None:
        raise BadInput(f"{words} takes no images, and the rows have them")
    if theirs.processor != ours.processor or not np.array_equal(theirs.normalization, ours.normalization):
        raise BadInput(f"{words} has another image processor than model.source; use a model of the same family")
    _check_tower(other)


def _check_tower(model: PinnedModel) -> None:
    config = for_images(read_config(model.uri("config.json")))
    architecture(config)
    if model.has_weights:
        open_checkpoint(replace(model, by_ranges=True), config, headers_only=True)
