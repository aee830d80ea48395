"""Before a job loads any weights, the devices' own compiler finds the settings under which its programs run.

Each stage has settings of its own, so an export that needs small passes does not slow the training. The search depends
on the job and the devices alone. So a resumed run, and a later stage in another process, find the same settings again.
"""

from dataclasses import replace
from typing import NamedTuple

from tpu_engine.hardware.agreement import first_finding
from tpu_engine.hardware.sharding import device_memory
from tpu_engine.methods.batches import pass_shape
from tpu_engine.planning.estimate import GIB, HEADROOM
from tpu_engine.planning.on_devices.faults import QUOTED_CHARACTERS, Fault, compiler_fault, kernel_fault
from tpu_engine.planning.on_devices.kernel_check import PLAIN_ATTENTION, check_attention, check_experts
from tpu_engine.planning.on_devices.step_down import step_down, with_train_keys
from tpu_engine.planning.programs.job import JobProgram, programs_of, shown_answers_parts
from tpu_engine.planning.programs.part import Part
from tpu_engine.planning.programs.run import Programs
from tpu_engine.planning.workload import Workload
from tpu_engine.protocol.events import LogEvent, emit
from tpu_engine.protocol.job import RunJob
from tpu_engine.protocol.stages.evaluate import EvaluateJob
from tpu_engine.protocol.stages.export import ExportJob
from tpu_engine.protocol.stages.train import TrainJob
from tpu_engine.weights.sharded_model import ShardedModel, bytes_per_device


def fit_to_devices(job: RunJob, model: ShardedModel) -> ShardedModel:
    """Return the model with settings under which the job runs. Training is refused too if a later stage would be."""
    fitted = _fit_stage(job, model)
    if isinstance(job, TrainJob):
        for later in (ExportJob.of(job), EvaluateJob.of(job)):
            if later.has_work:
                _fit_stage(later, model)
    return _with_answers_that_fit(job, fitted) if isinstance(job, EvaluateJob) else fitted


def _with_answers_that_fit(job: EvaluateJob, model: ShardedModel) -> ShardedModel:
    """Compile the sampling of the report's answers. They are turned off after any fault, and change no setting."""
    memory = device_memory(model.setup.mesh)
    try:
        faults = (compile_part(part, "answering", memory) for part in shown_answers_parts(job, model))
        problem = next((fault.message for fault in faults if fault), None)
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"[:QUOTED_CHARACTERS]
    problem = first_finding(problem)
    if problem is None:
        return model
    emit(LogEvent(level="warning", message=f"The report lacks the answers to held-out rows. {problem}"))
    settings = model.recipe.evaluate.model_copy(update={"shown_answers": 0})
    return replace(model, recipe=model.recipe.model_copy(update={"evaluate": settings}))


class _Failure(NamedTuple):
    program: JobProgram
    fault: Fault


def _fit_stage(job: RunJob, model: ShardedModel) -> ShardedModel:
    programs = programs_of(job, model.config)
    model = _at_the_start(job, model, programs[0].work)
    while failure := _first_failure(model, programs):
        program, fault = failure
        model, change, is_fallback = step_down(model, job.recipe, fault, program.name, program.work.rows)
        if is_fallback:
            message = f"{fault.message} The {job.stage} stage falls back to {change}, which is slower."
            emit(LogEvent(level="warning", message=message))
        else:
            emit(LogEvent(message=f"{fault.message} The {job.stage} stage steps down to {change}."))
        programs = [program, *(other for other in programs if other is not program)]  # It is the likeliest to fail.
    return model


def _at_the_start(job: RunJob, model: ShardedModel, work: Workload) -> ShardedModel:
    """Choose the first values for `auto`: the plan's or, without one, those of a rough count."""
    train = job.recipe.train
    if job.planned:
        remat = job.planned.remat if train.remat == "auto" else train.remat
        return with_train_keys(model, accumulation=train.accumulation or job.planned.accumulation, remat=remat)
    beside = bytes_per_device(Programs(work, model).in_batch)
    passes = train.accumulation or model.fewest_passes(work.rows, work.width, beside)
    model = with_train_keys(model, accumulation=passes)
    shape = pass_shape(work.rows, work.width, model.recipe.train, model.setup)
    return with_train_keys(model, remat=model.with_remat(*shape).setup.remat)


def _first_failure(model: ShardedModel, programs: list[JobProgram]) -> _Failure | None:
    """Check the kernels, and then compile. The processes compare notes after each, so all go the same way."""
    for program in programs:
        if fault := _kernel_fault(model, program):
            return _Failure(program, fault)
    for program in programs:
        emit(LogEvent(message=f"Compiling the {program.name} program for these devices."))
        for part in program.parts(model):
            own = compile_part(part, program.name, device_memory(model.setup.mesh))
            if agreed := first_finding(own.model_dump_json() if own else None):
                return _Failure(program, Fault.model_validate_json(agreed))
    return None


def _kernel_fault(model: ShardedModel, program: JobProgram) -> Fault | None:
    width = program.work.width if program.rows else model.context
    for setup in (each.setup for each in program.models(model)):
        if setup.attention not in PLAIN_ATTENTION and not (check := check_attention(setup, width)).agrees:
            return kernel_fault(check, "attention")
        if (experts := check_experts(setup, width)) and not experts.agrees:
            return kernel_fault(experts, "experts")
    return None


def compile_part(part: Part, program: str, memory: int) -> Fault | None:
    """Compile a part, which leaves it in the compilation cache. A GPU's compiler refuses none for its size."""
    try:
        compiled = part.lowered.compile()
    except Exception as error:  # Mosaic has errors of its own, beside XLA's.
        if fault := compiler_fault(program, f"{type(error).__name__}: {error}"):
            return fault
        raise
    analysis = compiled.memory_analysis()
    assert analysis
    peak = analysis.peak_memory_in_bytes + part.other_bytes
    if peak <= HEADROOM * memory:
        return None
    sizes = f"{peak / GIB:.3g} GiB of a device, which has room for {HEADROOM * memory / GIB:.3g}"
    return Fault(kind="memory", message=f"The {program} program needs {sizes}.")
