"""Before a sampling job loads any weights, the devices' own compiler finds how many answers they can write at once."""

from dataclasses import replace

from tpu_engine.errors import BadInput
from tpu_engine.generation.sampler import Shape
from tpu_engine.generation.synthetic.on_devices import sampling_of, shape_for
from tpu_engine.hardware.agreement import first_finding
from tpu_engine.hardware.sharding import device_memory, platform
from tpu_engine.planning.on_devices.device_fit import compile_part
from tpu_engine.planning.on_devices.faults import kernel_fault
from tpu_engine.planning.on_devices.kernel_check import check_experts
from tpu_engine.planning.programs.sampling import SamplingParts
from tpu_engine.protocol.events import LogEvent, emit
from tpu_engine.protocol.stages.generate import SampleJob
from tpu_engine.weights.sharded_model import ShardedModel

ANSWERS_PER_DEVICE = 64
MOST_ANSWERS = 1024  # Beyond this, the host's work for each visit outweighs the devices'.


def fit_sampling(job: SampleJob, model: ShardedModel, stop_ids: tuple[int, ...]) -> tuple[ShardedModel, Shape]:
    """Return the model with a kernel that works, and the largest shape that fits."""
    mesh = model.setup.mesh
    at_once = job.batch_size or min(ANSWERS_PER_DEVICE * mesh.size, MOST_ANSWERS)
    shape = shape_for(at_once, job.draws, job.prompts.count, job.prompts.longest)
    if platform(mesh) == "cpu":
        return model, shape
    check = check_experts(model.setup, shape.longest)
    if check and not check.agrees:
        message = f"{kernel_fault(check, 'experts').message} Sampling falls back to the experts' plain product."
        emit(LogEvent(level="warning", message=message))
        model = replace(model, setup=replace(model.setup, grouped="tiled"))
    while problem := _first_fault(job, model, shape, stop_ids):
        if shape.prompts == 1 or job.batch_size:
            remedy = "Write fewer answers at once" if shape.prompts > 1 else "Take shorter answers, or more chips"
            raise BadInput(f"this job does not fit its devices. {problem} {remedy}")
        shape = shape._replace(prompts=shape.prompts // 2)
        emit(LogEvent(message=f"{problem} Sampling steps down to {shape.prompts} answers at once."))
    return model, shape


def _first_fault(job: SampleJob, model: ShardedModel, shape: Shape, stop_ids: tuple[int, ...]) -> str | None:
    sampling = sampling_of(job.draws, stop_ids)
    parts = SamplingParts(
        model.setup, model.untrained(), sampling, shape, largest_image=job.prompts.largest_image
    ).all()
    faults = (compile_part(part, "sample", device_memory(model.setup.mesh)) for part in parts)
    return first_finding(next((fault.message for fault in faults if fault), None))
