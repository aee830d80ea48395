"""The loss of distillation is a divergence between the student's and the teacher's distributions."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from tpu_engine.data.rows import Rows
from tpu_engine.generation.sequences import Sampling
from tpu_engine.methods.batches import Batch, BatchModel
from tpu_engine.methods.forward import by_example, run_model
from tpu_engine.methods.objective import BatchSource, Mean, Means, Objective
from tpu_engine.methods.other_models import load_other
from tpu_engine.methods.sampling_source import OwnAnswerSource
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.scoring.divergence import Prediction, compare
from tpu_engine.protocol.job import RunJob
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.data import Data
from tpu_engine.weights.sharded_model import ShardedModel, tokenizer_of


@dataclass(frozen=True)
class DistillObjective(Objective):
    beta: float
    temperature: float
    on_policy: bool

    def loss(self, model: Decoder, batch: Batch, key: Array | None) -> Means:
        teacher = Decoder(batch["teacher"].setup, batch["teacher"].weights)
        # The student can sample a row of its padding that the teacher lacks.
        known_ids = jnp.minimum(batch["ids"], teacher.setup.arch.vocab - 1)
        teacher_hidden, _ = run_model(teacher, batch | {"ids": known_ids}, None)
        hidden, penalty = run_model(model, batch, key)
        labels = batch["supervised"]
        predictions = Prediction(model, hidden), Prediction(teacher, teacher_hidden)
        found = compare(*predictions, labels, self.beta, self.temperature, batch["teacher"].own_ids_from)
        count = by_example(labels, batch)
        return {
            "loss": Mean(by_example(found.divergence, batch) + penalty * count, count),
            "agreement": Mean(by_example(found.agreement, batch), count),
        }

    def batch_source(self, job: RunJob, model: ShardedModel, rows: Rows, training: bool = False) -> BatchSource:
        settings = job.recipe.distill
        assert settings.teacher
        converted = job.others[settings.teacher]
        teacher, weights = load_other(model.for_residents(), converted, settings.quantize or "plain")
        tokenizer = tokenizer_of(job.converted, job.recipe.data)
        end = max(tokenizer.get_vocab().values()) + 1
        teacher_has_more = len(tokenizer_of(converted, Data())) > len(tokenizer)
        others = {"teacher": BatchModel(teacher.setup, weights, own_ids_from=end if teacher_has_more else None)}
        if not self.on_policy:
            return BatchSource(self, model, rows, others)
        return OwnAnswerSource(self, job, model, rows, others)

    def sampling(self, recipe: Recipe, stop_ids: tuple[int, ...]) -> Sampling | None:
        return Sampling(recipe.data.completion_length, stop_ids, self.temperature) if self.on_policy else None

    @property
    def models_in_batch(self) -> tuple[str, ...]:
        return ("teacher",)
