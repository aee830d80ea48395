"""What `model.quantize` costs on SmolLM2-135M-Instruct: the base's held-out loss as it is held, and the export's.

JAX_PLATFORMS=cpu python benchmarks/quantization.py gsm8k.train.jsonl
"""

import sys
import tempfile
from pathlib import Path

import jax

from tasks.checks.pinning import pin_recipe
from tpu_engine.data.preparation import prepare
from tpu_engine.data.rows import Rows
from tpu_engine.evaluation.held_out import measure
from tpu_engine.methods.objective import objective_for
from tpu_engine.methods.placement import open_model
from tpu_engine.methods.registry import method_of
from tpu_engine.protocol.job import RunJob
from tpu_engine.protocol.stages.evaluate import EvaluateJob
from tpu_engine.protocol.stages.export import ExportJob
from tpu_engine.recipe import Recipe
from tpu_engine.worker import handlers


def recipe_for(source: str, store: str, quantize: str | None) -> Recipe:
    return Recipe.model_validate(
        {
            "store": store,
            "model": {"source": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora": {}, "quantize": quantize},
            "data": {
                "train": {"source": source, "split": "train[:100]"},
                "eval": {"source": source, "split": "train[100:124]"},
                "max_length": 256,
            },
            "train": {"batch_size": 1, "steps": 20, "learning_rate": 1e-3, "warmup_steps": 0},
        }
    )


def loss_as_held(job: RunJob) -> float:
    assert job.eval_data
    model = open_model(job.recipe, job.converted, jax.devices())
    source = objective_for(job.recipe).batch_source(job, model, Rows(job.eval_data))
    total, weight = measure(source, model.load_frozen(job.converted))["loss"]
    return total.sum() / weight.sum()


def main(source: str) -> None:
    lines = []
    with tempfile.TemporaryDirectory() as store:
        for quantize in (None, "int8", "int4"):
            pinned = pin_recipe(recipe_for(source, store, quantize))
            job = pinned.job(prepare(pinned.recipe, pinned.model, method_of(pinned.recipe).example_type))
            later = [ExportJob.of(job), EvaluateJob.of(job)]
            for each in (*pinned.conversions(), job, *later):
                scores = handlers.run(each)
            lines.append(f"{quantize}: base {loss_as_held(job):.4f}, export {scores['tuned']['loss']:.4f}")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main(str(Path(sys.argv[1]).resolve()))
