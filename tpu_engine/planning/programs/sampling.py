"""The sampling engine's compiled functions are traced here from shapes alone, at the largest sizes that it uses."""

from typing import Any

import jax
import numpy as np

from tpu_engine.generation.cache_rows import prefills_in_place
from tpu_engine.generation.decoding import Extras, Visit, decoding_programs
from tpu_engine.generation.engine import spare_caches
from tpu_engine.generation.image_encoder import encode_images, no_images, padded_tokens, tower_input
from tpu_engine.generation.prefill import WIDTHS, chunks_for, prefill_program, reads_source, width_with_images
from tpu_engine.generation.sampler import Shape
from tpu_engine.generation.sequences import Sampling, Seed, TokenSequence
from tpu_engine.generation.weights import abstract_for_decoding, copies, copying_program, drafts
from tpu_engine.hardware.sharding import sharding
from tpu_engine.models.cache import abstract_cache, row_of_each_replica
from tpu_engine.models.inputs import Tokens
from tpu_engine.models.quantized import quantize
from tpu_engine.models.setup import Setup
from tpu_engine.planning.programs.part import Part
from tpu_engine.weights.loading import AbstractWeights
from tpu_engine.weights.sharded_model import bytes_per_device


class SamplingParts:
    """These are the parts of sampling from `weights`, while each device holds `other_bytes` besides."""

    def __init__(
        self,
        setup: Setup,
        weights: AbstractWeights,
        sampling: Sampling,
        shape: Shape,
        other_bytes: int = 0,
        largest_image: int = 0,
    ) -> None:
        self.setup = setup
        self.weights = weights
        self.other_bytes = other_bytes
        self.largest_image = largest_image
        self.model = abstract_for_decoding(setup, weights)
        self.size = shape.cache_size(self.model.setup, sampling)
        self.longest = TokenSequence([0] * max(shape.longest, 2), sampling, Seed((0, 0), 0))
        self.to_copy = {name: weights[name] for name in copies(setup, weights)}
        self.drafts = drafts(setup, weights)

    def all(self) -> list[Part]:
        return [*self.preparation(), *self.images(), self.prefill(), *self.visit()]

    def preparation(self) -> list[Part]:
        """Trace the copy of the weights that train, and the quantizing of a draft's largest stack."""
        parts = []
        if self.to_copy:
            not_copied = bytes_per_device(self.weights) - bytes_per_device(self.to_copy)
            traced = copying_program(self.setup, self.weights).trace(self.to_copy)
            parts.append(Part(traced, self.other_bytes + not_copied))
        if self.drafts:
            largest = max(self.drafts.values(), key=bytes_per_device)
            the_rest = bytes_per_device([self.to_copy, self.model.draft]) - bytes_per_device(largest)
            parts.append(Part(quantize.trace(largest.unquantized, largest), self.other_bytes + the_rest))
        return parts

    def images(self) -> list[Part]:
        """Trace the tower on the largest image, and a prefill of its tokens."""
        if not (self.largest_image and self.model.tower):
            return []
        setup, weights = self.model.tower
        assert setup.arch.vision
        traced = encode_images.trace(setup, weights, tower_input(setup, [], padded_tokens(self.largest_image)))
        caches = [
            abstract_cache(self.model.setup, size) for size in (self.size, *spare_caches(self.model.setup, self.size))
        ]
        held = bytes_per_device([self.weights, self.to_copy, self.drafts, caches]) - bytes_per_device(weights)
        whole = self.largest_image if setup.arch.vision.two_way_tokens else 0
        width = width_with_images(max(min(len(self.longest.tokens) - 1, WIDTHS[-1]), whole))
        return [Part(traced, self.other_bytes + held), self.prefill(width)]

    def prefill(self, width_of_images: int = 0) -> Part:
        setup = self.model.setup
        size = self.size
        held = [self.to_copy, self.drafts, self._tower_weights()]
        if not prefills_in_place(self.model):
            held.append(abstract_cache(setup, size))
            size = row_of_each_replica(setup, size)
        width = width_of_images or max(chunk.width for chunk in chunks_for(setup, size, self.longest))
        chunk: Any = np.zeros((size.rows, width), np.int32)
        tokens = Tokens(chunk, chunk, chunk, images=no_images(setup, size.rows, width) if width_of_images else None)
        program = prefill_program(setup, size, reads_source(setup, self.longest))
        traced = program.trace(self.model.weights, abstract_cache(setup, size), tokens)
        return Part(traced, self.other_bytes + bytes_per_device(held))

    def visit(self) -> list[Part]:
        """Trace the decoding loop or, where there is a draft, its loop and the check of its tokens."""
        model = self.model
        cache = abstract_cache(model.setup, self.size)
        spares = [abstract_cache(model.setup, size) for size in spare_caches(model.setup, self.size)]
        other_bytes = self.other_bytes + bytes_per_device([self.to_copy, spares, self._tower_weights()])
        first_token = TokenSequence([0], self.longest.sampling, self.longest.seed)
        visit = Visit.of([first_token] * self.size.rows, self.size.slots, most_steps=1, patience=0)
        programs = decoding_programs(model.setup, self.size, Extras.of([self.longest]))
        if model.draft is None:
            return [Part(programs.decode.trace(model.weights, cache, visit), other_bytes)]

        drafting = programs.draft.trace(model.draft, cache, visit)
        everywhere = sharding(model.setup.mesh)
        drafted = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere), drafting.out_info)
        verifying = programs.verify.trace(model.weights, cache, visit, drafted)
        return [Part(drafting, other_bytes), Part(verifying, other_bytes + bytes_per_device(self.drafts))]

    def _tower_weights(self) -> AbstractWeights:
        return self.model.tower.weights if self.model.tower else {}
