"""Runs the engine's stages in the test's own process, without Prefect."""

import jax
import numpy as np

from tasks.checks import preflight
from tasks.checks.pinning import pin_recipe
from tasks.synthetic.generation import generations_of, with_rows_so_far
from tpu_engine.data.rows import Rows
from tpu_engine.generation.endpoint import Endpoint
from tpu_engine.generation.synthetic.by_endpoint import sample_by_endpoint
from tpu_engine.methods.objective import objective_for
from tpu_engine.methods.placement import open_model
from tpu_engine.models.quantized import Quantized
from tpu_engine.protocol.stages.evaluate import EvaluateJob
from tpu_engine.protocol.stages.export import ExportJob
from tpu_engine.recipe import load_recipe
from tpu_engine.storage import runs, store
from tpu_engine.training.step import gradients
from tpu_engine.weights.files.read import read_header
from tpu_engine.worker import handlers


class Engine:
    def __init__(self, path, overrides=None, devices=1):
        pinned, self.devices = pin_recipe(load_recipe(path, overrides)), jax.devices()[:devices]
        preflight.check_models(pinned)
        for generation in generations_of(pinned):
            make_rows_by_endpoint(generation)
        pinned = with_rows_so_far(pinned)
        self.data = pinned.prepare()
        self.train_job = pinned.job(self.data)
        self.recipe = self.train_job.recipe
        self.converted, self.dir = self.train_job.converted, self.train_job.run_dir
        for job in pinned.conversions():
            handlers.run(job)

    def job(self, stage):
        return {
            "train": self.train_job,
            "export": ExportJob.of(self.train_job),
            "evaluate": EvaluateJob.of(self.train_job),
        }[stage]

    def run(self, *names):
        if self.train_job.run_dir:
            runs.describe(self.dir, self.recipe, self.train_job.inputs())
        return [handlers.run(self.job(name), self.devices) for name in names][-1]

    def model(self):
        return open_model(self.recipe, self.converted, self.devices, self.train_job.has_images)

    def start_weights(self):
        return self.model().load_frozen(self.converted) | self.model().load_start(self.converted)

    def metrics(self, name="loss"):
        return [row[name] for row in runs.read_metrics(self.dir)]

    def examples(self, side="train"):
        """For each prepared row, its examples as lists: what a reference is given."""
        rows = Rows(getattr(self.data, side))
        batch = {
            name: x
            for name, x in rows.take(range(len(rows)), rows.width).items()
            if not name.endswith("_at") and x.ndim == 2
        }
        return [
            [{name: x[i][segments == s].tolist() for name, x in batch.items()} for s in range(1, segments.max() + 1)]
            for i, segments in enumerate(batch["segments"])
        ]


def make_rows_by_endpoint(generation):
    with Endpoint(generation.key, generation.settings, generation.recipe.store) as endpoint:
        sample_by_endpoint(generation.samples_folder, endpoint, generation.questions.prompts, generation.draws)
    handlers.run(generation.grade_job())
    generation.write_rows()


def whole_gradient(engine, noise=0.1, alter=lambda batch: batch, start=None):
    """The metrics and the gradient of one step that holds all of the training rows."""
    model, rows, train = engine.model(), Rows(engine.data.train), engine.recipe.train
    assert len(rows) <= train.batch_size
    source = objective_for(engine.recipe).batch_source(engine.job("train"), model, rows, training=True)
    loaded, frozen = source.load(np.arange(len(rows)), source.passes), model.load_frozen(engine.converted)
    batch, _ = source.complete(loaded, engine.start_weights(), {}, 1)
    # Away from the start, where LoRA's B is zero and hides the rest.
    start = start or model.load_start(engine.converted)
    weights = {
        name: x + noise * np.random.default_rng(0).standard_normal(x.shape, np.float32) for name, x in start.items()
    }
    compiled = jax.jit(gradients, static_argnums=(0, 1))
    setup = model.with_remat(*source.shape).setup
    return jax.device_get(compiled(setup, source.objective, weights, frozen, alter(batch), jax.random.key(0)))


def unshared(example):
    """An example with branches as one plain example for each answer."""
    columns = {name: np.array(values) for name, values in example.items()}
    kept = [np.isin(columns["branches"], (0, number)) for number in range(1, max(example["branches"]) + 1)]
    return [{name: values[mask].tolist() for name, values in columns.items()} for mask in kept]


def tensors(folder):
    files = [store.join(str(folder), name) for name in store.files(str(folder)) if name.endswith(".safetensors")]
    return {name: tensor.read() for file in files for name, tensor in read_header(file).items()}


def as_floats(weight):
    if not isinstance(weight, Quantized):
        return np.asarray(weight)
    values, scales = (np.asarray(x).astype(np.float32) for x in (weight.values, weight.scales))
    return values * scales.repeat(values.shape[-2] // scales.shape[-2], axis=-2)


def assert_same(first, second, atol=0.0):
    assert first.keys() == second.keys() and first
    for name in first:
        np.testing.assert_allclose(first[name], second[name], rtol=0, atol=atol, err_msg=name)
