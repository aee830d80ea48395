"""Each program that a run compiles is lowered here from shapes alone, with a count of what else the devices hold."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from tpu_engine.data.images.columns import ImageShape, image_columns
from tpu_engine.data.rows import Rows, as_columns
from tpu_engine.evaluation.generated import prompts_at_once
from tpu_engine.evaluation.likelihoods import endings_at_once, likelihoods
from tpu_engine.generation.sampler import Shape
from tpu_engine.generation.sequences import Sampling
from tpu_engine.hardware.sharding import round_up, sharding, shards
from tpu_engine.methods.batches import AXES, Batch, BatchModel, coarse_width, pass_shape
from tpu_engine.methods.export_check import export_objective
from tpu_engine.methods.forward import images_in
from tpu_engine.methods.objective import measure_batch, objective_for
from tpu_engine.methods.other_models import last_scores
from tpu_engine.methods.registry import method_of
from tpu_engine.models.families import tensor_table
from tpu_engine.models.inputs import Images
from tpu_engine.models.quantized import Quantized, quantize
from tpu_engine.models.spec.weight_specs import weight_specs
from tpu_engine.planning.programs.part import Part
from tpu_engine.planning.programs.sampling import SamplingParts
from tpu_engine.planning.workload import Workload
from tpu_engine.training.step import abstract_state, train_step
from tpu_engine.weights.export import tensor_files, tensor_reads
from tpu_engine.weights.export.write import in_float32
from tpu_engine.weights.loading import AbstractWeights, as_read
from tpu_engine.weights.peft import merge
from tpu_engine.weights.sharded_model import ShardedModel, bytes_per_device

TASK_TOKENS = 2048  # A harness task's row is taken to have this many tokens.


class Programs:
    """This lowers each of `Workload.programs`. `rows` gives the columns that only some data has, such as T5's."""

    def __init__(self, work: Workload, model: ShardedModel, rows: Rows | None = None) -> None:
        self.work = work
        self.model = model
        self.rows = rows
        self.objective = objective_for(work.recipe)
        self.weights = model.frozen() | model.trained()
        self.state = abstract_state(model, self.objective)
        self.residents = [model.for_residents().alongside(*resident) for resident in work.residents]
        self.resident = bytes_per_device([other.untrained() for other in self.residents])
        named = zip(self.objective.models_in_batch, self.residents, strict=False)
        self.in_batch: Batch = {name: BatchModel(other.setup, other.untrained()) for name, other in named}
        self.optimizer = bytes_per_device(self.state) - bytes_per_device(model.trained())

    def parts(self, program: str) -> list[Part]:
        lowerers = {
            "train": self._train,
            "sample": self._sample,
            "reference": self._reference,
            "evaluate": self._evaluate,
            "export": self._export,
        }
        return list(lowerers[program]())

    def _train(self) -> Iterator[Part]:
        batch = self._batch(self.model, self.model.recipe.train.passes, self.work.width, self.objective.extra_columns)
        rate = self._replicated((), "float32")
        seed = self._replicated((), "int32")
        number = self._replicated((), "int32")
        step = train_step(self.model.for_rows(self.rows) if self.rows else self.model, self.objective)
        frozen = self.model.frozen()
        traced = step.trace(self.state, frozen, batch | self.in_batch, rate, seed, number)
        yield Part(traced, self.resident - bytes_per_device(self.in_batch))
        if stacks := [x for x in frozen.values() if isinstance(x, Quantized)]:
            largest = max(stacks, key=bytes_per_device)
            other_bytes = self.resident + bytes_per_device(frozen) - bytes_per_device(largest)
            yield Part(quantize.trace(largest.unquantized, largest), other_bytes)

    def _sample(self) -> Iterator[Part]:
        yield from self._rollouts(self.work.rows, self.resident + self.optimizer)

    def _rollouts(self, prompts: int, other_bytes: int) -> Iterator[Part]:
        sampling = self.objective.sampling(self.work.recipe, (0,))
        assert sampling
        yield from self._sampler(sampling, prompts, other_bytes)
        for other in self.residents:
            if other.setup.arch.scores:
                count = round_up(prompts * sampling.group, shards(other.setup.mesh, "batch"))
                width = coarse_width(self.work.longest_prompt + sampling.max_new_tokens, other.setup)
                ids = self._replicated((count, width), "int32")
                traced = last_scores.trace(
                    other.setup, other.untrained(), ids, self._replicated((count,), "int32"), self._images(count, width)
                )
                yield Part(traced, other_bytes + bytes_per_device(self.weights) - bytes_per_device(other.untrained()))

    def _reference(self) -> Iterator[Part]:
        trace = self.objective.trace_reference
        assert trace
        reference = self.model.alongside(self.work.config, self.model.frozen_format)
        if self.work.reference:
            reference = self.model.alongside(self.work.reference)
        weights: Any = reference.untrained()
        passes = 1
        other_bytes = 0
        if self.work.scores_while_training:
            passes = self.model.recipe.train.passes
            held = bytes_per_device(self.weights) + self.optimizer + self.resident
            other_bytes = max(held - bytes_per_device(weights), 0)
        batch: Any = self._batch(reference, passes, self.work.width, self.objective.extra_columns)
        yield Part(trace(reference.setup, weights, batch), other_bytes)

    def _evaluate(self) -> Iterator[Part]:
        """Lower the evaluation. A quantized model is scored as it is during training, and unquantized after it."""
        during_training = bool(self.work.recipe.evaluate.every)
        if during_training or not self.model.is_quantized:
            yield from self._scores(self.resident + (self.optimizer if during_training else 0))
        if self.model.is_quantized:
            yield from Programs(self.work, self.model.unquantized(), self.rows)._scores(self.resident)

    def _scores(self, other_bytes: int) -> Iterator[Part]:
        recipe = self.work.recipe
        settings = recipe.evaluate
        setup = self.model.setup
        if "sample" in self.work.programs:
            yield from self._rollouts(pass_shape(self.work.rows, 1, self.model.recipe.train, setup).rows, other_bytes)
        if self.in_batch or "sample" not in self.work.programs:
            batch = self._batch(self.model, 1, self.work.width, self.objective.extra_columns) | self.in_batch
            traced = measure_batch.trace(setup, self.objective, self.weights, batch)
            yield Part(traced, other_bytes - bytes_per_device(self.in_batch))
        if settings.answers_rows or settings.prompts or settings.tasks:
            prompts = prompts_at_once(recipe) if settings.answers_rows or settings.tasks else len(settings.prompts)
            yield from self._sampler(Sampling(settings.answer_length, (0,)), prompts, other_bytes)
        if settings.tasks:
            shape = (endings_at_once(setup), coarse_width(min(TASK_TOKENS, self.model.context), setup))
            ids = self._replicated(shape, "int32")
            yield Part(likelihoods.trace(setup, self.weights, ids, ids, self._replicated(shape, "bool")), self.resident)

    def _export(self) -> Iterator[Part]:
        """Lower the check of the trained weights' loss, and the merge, write and read of the largest weights."""
        model = in_float32(self.model.unquantized())
        mesh = model.setup.mesh
        specs = weight_specs(model.setup.arch)
        weights = model.abstract_weights(dict.fromkeys(model.frozen(), self.work.source_dtype))
        weights |= model.trained()
        written = model.abstract_weights(dict.fromkeys(specs, self.work.export_dtype))
        held = max(weights, written, key=bytes_per_device)

        objective = export_objective(self.work.recipe)
        batch = self._batch(model, 1, self.work.prepared_width, objective.extra_columns)
        with jax.default_matmul_precision("highest"):
            yield Part(measure_batch.trace(model.setup, objective, held, batch), 0)

        def all_but(argument: jax.ShapeDtypeStruct) -> int:
            return bytes_per_device(held) - bytes_per_device(argument)

        pairs = jax.eval_shape(lambda arrays: {name: merge.pair_of(name, arrays) for name in specs}, weights)
        largest = max(specs, key=lambda name: (bool(pairs[name]), weights[name].size))
        weight = as_read(weights[largest])
        pair = [self._replicated(factor.shape, "float32") for factor in pairs[largest]]
        program = merge.program_for(weight.dtype, self.work.export_dtype)
        traced = program.trace(weight, pair, model.setup.lora_scale, self.work.export_dtype, weight.sharding)
        yield Part(traced, all_but(weights[largest]))

        tensor = max(tensor_table(model.config).values(), key=lambda x: math.prod(specs[x.weight].shape[len(x.at) :]))
        weight = written[tensor.weight]
        index = tuple(self._replicated((), "int32") for _ in tensor.at)
        yield Part(tensor_files.gather.trace(weight, index, mesh), all_but(weight))
        filled = as_read(weight)
        rows = tensor_reads.rows_like(filled, len(index), tensor.transposed)
        traced = tensor_reads.place_rows.trace(filled, index, rows, tensor.transposed, filled.sharding)
        yield Part(traced, all_but(weight))

    def _batch(self, model: ShardedModel, passes: int, tokens: int, extra_columns: tuple[str, ...]) -> AbstractWeights:
        count, width = pass_shape(self.work.rows, tokens, model.recipe.train, model.setup)
        tokens_of_row = np.zeros((1, width), method_of(self.work.recipe).example_type.token)
        one_row = as_columns(tokens_of_row)
        one_row |= {name: np.zeros((1, width), np.int32) for name in ("positions", "segments")}
        if image_shape := self._image_shape():
            one_row |= image_columns([()], width, image_shape)
        if self.rows:
            one_row |= self.rows.take([-1], width)
        one_row |= {name: np.zeros((1, width), np.float32) for name in extra_columns}
        if extra_columns:
            lists = self.objective.list_columns
            one_row |= {name: np.zeros((1, width, count), np.int32) for name, count in lists.items()}
        batch = {}
        for name, column in one_row.items():
            shape = (passes, count, *column.shape[1:])
            batch[name] = jax.ShapeDtypeStruct(shape, column.dtype, sharding=sharding(model.setup.mesh, shape, AXES))
        return batch

    def _image_shape(self) -> ImageShape | None:
        tower = self.work.arch.vision
        return tower.image_shape(self.work.images.in_row) if tower and self.work.images else None

    def _images(self, rows: int, width: int) -> Images | None:
        """Describe the images of so many rows that come from the host."""
        image_shape = self._image_shape()
        columns = image_columns([()], width, image_shape) if image_shape else {}
        return images_in({name: self._replicated((rows, *x.shape[1:]), x.dtype.name) for name, x in columns.items()})

    def _sampler(self, sampling: Sampling, prompts: int, other_bytes: int) -> Iterator[Part]:
        shape = Shape(prompts, self.work.longest_prompt)
        largest_image = self.work.images.largest if self.work.images else 0
        yield from SamplingParts(self.model.setup, self.weights, sampling, shape, other_bytes, largest_image).all()

    def _replicated(self, shape: tuple[int, ...], dtype: str) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(self.model.setup.mesh))
