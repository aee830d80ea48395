"""An export is compared with the trainer's model by a loss that depends on nothing but the weights and the rows."""

import numpy as np

from tpu_engine.data.rows import Rows
from tpu_engine.methods.objective import BatchSource, Objective, objective_for
from tpu_engine.methods.registry import method_of
from tpu_engine.methods.sft.objective import SftObjective
from tpu_engine.protocol.job import RunJob
from tpu_engine.recipe import Recipe
from tpu_engine.weights.sharded_model import ShardedModel


def export_objective(recipe: Recipe) -> Objective:
    """Return the method's own objective if that will do, and otherwise the likelihood of the rows."""
    return objective_for(recipe) if method_of(recipe).export_checks_own_loss else SftObjective()


def export_source(job: RunJob, model: ShardedModel, rows: Rows) -> BatchSource:
    """Make the batches for `export_objective`. They need no teacher or reward model, whose memory the export needs."""
    method = method_of(job.recipe)
    objective = export_objective(job.recipe)
    if method.export_checks_own_loss:
        return objective.batch_source(job, model, rows)
    source = PromptSource if method.example_type.prompts_only else BatchSource
    return source(objective, model, rows)


class PromptSource(BatchSource):
    """This source makes labels of the prompts' own tokens, since sampled answers would differ between two models."""

    def take(self, indices: np.ndarray, width: int) -> dict[str, np.ndarray]:
        columns = super().take(indices, width)
        return columns | {"supervised": columns["positions"] > 0}
