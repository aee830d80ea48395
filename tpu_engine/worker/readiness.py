"""A host runs these checks before it trains or evaluates, so that nothing it lacks comes to light hours later."""

import importlib.util
import sys

from tpu_engine.errors import BadInput, PodtuneError
from tpu_engine.generation.graders import functions
from tpu_engine.methods.grader_arguments import check_arguments, graders_by_side
from tpu_engine.methods.user_imports import certain_imports, user_functions
from tpu_engine.protocol.events import LogEvent, emit
from tpu_engine.protocol.job import Job, RunJob
from tpu_engine.protocol.stages.generate import GradeJob
from tpu_engine.storage import disk, store
from tpu_engine.storage.user_modules import load_named
from tpu_engine.worker.installed import differing_module, installed_versions, package_names, unmet_requirements


def check_ready(job: Job) -> None:
    """Refuse a job that this host lacks the disk, the packages or the graders for."""
    _check_room_for_data(job)
    if isinstance(job, GradeJob):
        _check_packages(job)
        _check_wheels(job)
    if not (isinstance(job, RunJob) and job.grades_answers):
        return
    _check_packages(job)
    _check_wheels(job)
    for function in user_functions(job.recipe):
        _check_function(function, job)
    if job.recipe.evaluate.tasks:
        _check_tasks(job)


def _check_packages(job: Job) -> None:
    """Look for `compute.packages` in a Python where podtune installs nothing."""
    compute = job.recipe.compute
    if compute.target != "local" and not compute.python:
        return
    unmet = ", ".join(unmet_requirements(compute.packages, installed_versions(package_names(compute.packages))))
    if unmet and compute.target == "local":  # A rehearsal of a recipe for hosts may well do without them.
        emit(LogEvent(level="warning", message=f"This Python lacks, of compute.packages: {unmet}."))
    elif unmet:
        raise BadInput(f"compute.packages: {compute.python} lacks {unmet}. Install that there, or unset compute.python")


def _check_wheels(job: RunJob | GradeJob) -> None:
    """Refuse another build of a listed wheel, since results are kept under the wheels' content."""
    for name, files in job.wheels.items():
        if module := differing_module(name, files):
            raise BadInput(
                f"compute.packages: {module} in {sys.executable} is not that of the listed wheel of {name}. Install "
                "that wheel there with `pip install --force-reinstall --no-deps`, and run the recipe again"
            )


def _check_room_for_data(job: Job) -> None:
    """Refuse prepared data in a bucket that will not fit this host's disk, from which it is memory-mapped."""
    needed = 0
    for folder in job.prepared_folders():
        if not store.is_local(folder):
            sizes = {store.join(folder, name): size for name, size in store.files(folder).items()}
            needed += sum(size for uri, size in sizes.items() if not store.download_path(uri).exists())
    cache = str(store.cache_dir())
    free = disk.free_bytes(cache)
    if needed > free:
        raise BadInput(
            f"data: the prepared data needs {disk.size_text(needed)} in {cache} on each host, and "
            f"{disk.size_text(free)} is free. Make room, use less data, or set PODTUNE_CACHE in compute.env to a "
            "folder on a larger disk"
        )


def _check_function(function: str, job: RunJob) -> None:
    try:
        _try_out(function, job)
    except PodtuneError as error:
        if not isinstance(error.__cause__, ImportError):
            raise
        raise BadInput(f"{error}. {_remedy(job)}") from None
    for module in certain_imports(function, job.code):  # Those in its body run only when it is called.
        if module not in sys.modules and not importlib.util.find_spec(module):
            raise BadInput(f"{function} imports {module}, which is not installed. {_remedy(job)}")


def _try_out(function: str, job: RunJob) -> None:
    """Load a user's method, optimizer, tool or grader, and refuse one that is not what the recipe takes it for."""
    from tpu_engine.methods.objective import objective_for  # These load Flax and Optax, which not every job needs.
    from tpu_engine.training.user_optimizer import UserOptimizer

    recipe = job.recipe
    if function == recipe.method:
        objective_for(recipe)
    elif function == recipe.train.optimizer:
        UserOptimizer(recipe)
    elif not any(function in graders for graders in graders_by_side(recipe).values()):
        load_named(function, job.code)
    else:
        required = functions.required_arguments(functions.find(function, job.code))
        for side, folder in (("train", job.train_data), ("eval", job.eval_data)):
            if folder and function in graders_by_side(recipe)[side]:
                check_arguments(recipe, function, required, side, folder)


def _check_tasks(job: RunJob) -> None:
    if not importlib.util.find_spec("lm_eval"):
        raise BadInput("evaluate.tasks needs lm-evaluation-harness: install lm-eval in the Python that runs the jobs")
    from tpu_engine.evaluation.harness_tasks import try_tasks

    emit(LogEvent(message="Checking that the harness's tasks can run"))
    try_tasks(job)


def _remedy(job: Job) -> str:
    compute = job.recipe.compute
    if compute.target == "local":
        return "Install the package"
    return f"Install the package in {compute.python}" if compute.python else "List the package in compute.packages"
