"""This handler has a converted model answer a file of prompts."""

from collections.abc import Sequence
from typing import Any

from tpu_engine.generation.synthetic.on_devices import sample_into
from tpu_engine.generation.weights import for_decoding
from tpu_engine.hardware.sharding import any_process, make_mesh
from tpu_engine.models.families import architecture
from tpu_engine.models.spec.mesh_sizes import mesh_sizes
from tpu_engine.planning.on_devices.sampling_fit import fit_sampling
from tpu_engine.protocol.events import StageResult
from tpu_engine.protocol.stages.generate import SampleJob
from tpu_engine.weights.sharded_model import ShardedModel, chat_format_of, config_of, manifest
from tpu_engine.worker.handlers.run_stages import begin_with_model


def run(job: SampleJob, devices: Sequence[Any]) -> StageResult:
    if not any_process(job.finished() is None):
        return {}
    begin_with_model(job.recipe, job.converted)
    config = config_of(job.converted, job.prompts.largest_image > 0)
    mesh = make_mesh(mesh_sizes(job.recipe, architecture(config), len(devices)), devices)
    chat = chat_format_of(job.converted, job.recipe)
    model = ShardedModel.for_inference(mesh, job.recipe, config, manifest(job.converted)["dtype"])
    with model.setup.exact_products():
        model, shape = fit_sampling(job, model, chat.stop_ids)
    model, weights = model.other(job.converted, model.frozen_format)
    sample_into(job.folder, for_decoding(model.setup, weights), chat, job.prompts, job.draws, shape)
    return {}
