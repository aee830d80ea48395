"""The sampling engine's images are encoded here, once each, before a prefill reads their tokens.

The tower runs on the mesh for training, with an image for each of its rows. The hosts keep the embeddings.
"""

from collections.abc import Iterable, Sequence
from functools import partial

import jax
import numpy as np
from jax import Array

from tpu_engine.data.images.columns import IMAGE_TILE, image_columns
from tpu_engine.data.images.patches import ImagePatches, PlacedImage
from tpu_engine.generation.weights import DecodingModel
from tpu_engine.hardware.sharding import constrain, round_up, shards
from tpu_engine.models.inputs import EncodedImages, Images
from tpu_engine.models.setup import Setup, Weights
from tpu_engine.models.towers.vision import VisionTower


def padded_tokens(tokens: int) -> int:
    """Round an image's tokens up to one of two sizes for each power of two, so that few programs are compiled."""
    return round_up(tokens, max(IMAGE_TILE, 2 ** (tokens - 1).bit_length() // 4))


def tower_input(setup: Setup, images: Sequence[ImagePatches], tokens: int) -> Images:
    """Lay out up to one image for each of the mesh's rows, with room for so many tokens in each."""
    assert setup.arch.vision
    rows: list[list[PlacedImage]] = [[PlacedImage(image, np.arange(image.tokens))] for image in images]
    rows += [[]] * (shards(setup.mesh, "batch") - len(rows))
    return Images(**image_columns(rows, tokens, setup.arch.vision.image_shape(tokens)))  # type: ignore[arg-type]


def no_images(setup: Setup, rows: int, width: int) -> EncodedImages:
    """Make the images of a prefill's chunk, as arrays of zeros on the host."""
    assert setup.arch.vision
    places = np.zeros((rows, width, 5), np.int32)
    embeddings = np.zeros((rows, width, setup.arch.vision.levels, setup.arch.hidden), jax.numpy.dtype(setup.dtype))
    return EncodedImages(places, embeddings)  # type: ignore[arg-type]


@partial(jax.jit, static_argnums=0)
def encode_images(setup: Setup, weights: Weights, images: Images) -> Array:
    by_row = jax.tree.map(lambda x: constrain(x, setup.mesh, "batch"), images)
    return constrain(VisionTower(setup, weights)(by_row), setup.mesh)


class ImageEncoder:
    def __init__(self, model: DecodingModel) -> None:
        self.model = model
        self.embeddings: dict[str, np.ndarray] = {}  # Each is [tokens, levels, hidden], under its image's name.

    def prepare(self, wanted: Iterable[ImagePatches], upcoming: Iterable[ImagePatches]) -> None:
        """Encode the wanted images. Upcoming ones fill the rest of the tower's rows, and all others are forgotten."""
        now = {image.name: image for image in wanted}
        if not now:
            return
        assert self.model.tower
        setup, weights = self.model.tower
        soon = now | {image.name: image for image in upcoming}
        self.embeddings = {name: x for name, x in self.embeddings.items() if name in soon}
        for image in now.values():
            if image.name in self.embeddings:
                continue
            # An image gets its own size whatever its neighbours are, since another would round otherwise.
            tokens = padded_tokens(image.tokens)
            missing = [each for each in soon.values() if each.name not in self.embeddings]
            together = [each for each in missing if padded_tokens(each.tokens) == tokens][: shards(setup.mesh, "batch")]
            encoded = np.asarray(encode_images(setup, weights, tower_input(setup, together, tokens)))
            self.embeddings |= {each.name: x[: each.tokens] for each, x in zip(together, encoded, strict=False)}

    def fill(self, chunk: EncodedImages, row: int, images: Sequence[PlacedImage], tokens: range) -> None:
        """Write into a row of a chunk what a sequence's images have among these of its tokens."""
        for image, indices in images:
            is_inside = (indices >= tokens.start) & (indices < tokens.stop)
            if is_inside.any():
                at = indices[is_inside] - tokens.start
                np.asarray(chunk.places)[row, at] = image.places(1)[is_inside]
                np.asarray(chunk.embeddings)[row, at] = self.embeddings[image.name][is_inside]
