"""The generate stage samples answers to a source's prompts, grades them, and writes the rows to train on."""

import contextlib

from prefect import get_run_logger

from tasks.checks.host_libraries import check_libraries
from tasks.checks.judge_access import check_judge
from tasks.checks.pinning import Pinned
from tasks.convert import convert, convert_on_hosts, left_to_hosts
from tasks.dispatch import Workers, lease, run_here, sharing_workers
from tasks.dispatch.leases import locks
from tasks.dispatch.leases.usage import stored_cost
from tasks.release.run_result import RunResult
from tasks.reporting.audit_report import yield_in_words
from tasks.reporting.cost import total_cost
from tasks.reporting.warnings import warn
from tasks.stage import Outcome, Relay, run_job, stage, state
from tasks.synthetic.checks import check_generation
from tasks.synthetic.generation import Generation, generations_of, with_rows_so_far
from tpu_engine.errors import BadInput
from tpu_engine.generation.endpoint import Endpoint
from tpu_engine.generation.synthetic.by_endpoint import sample_by_endpoint
from tpu_engine.protocol.job import Job
from tpu_engine.protocol.progress import reporting_progress
from tpu_engine.protocol.stages.generate import FORMAT
from tpu_engine.recipe.endpoint import JUDGE
from tpu_engine.storage import store


def generate(generations: list[Generation], hosts: contextlib.ExitStack) -> Outcome:
    """Make the rows that the store lacks. Workers that this takes are kept for the run, until `hosts` is closed.

    Whatever waits for an endpoint does so before they are taken, or after they are given back.
    """
    unmade = [generation for generation in generations if not generation.made()]
    for generation in unmade:
        _check(generation)
    for generation in unmade:
        if generation.answerer is None:
            ask_endpoint(generation)
            finish(generation)
    on_devices = [generation for generation in unmade if generation.answerer]
    for generation in on_devices:
        _do_jobs(generation, hosts)
    if any(generation.grades_here for generation in on_devices):
        hosts.close()
    for generation in on_devices:
        finish(generation)
    return Outcome({"files": [_reported_file(generation) for generation in generations]}, cached=not unmade)


def generate_alone(pinned: Pinned) -> tuple[Pinned, RunResult]:
    """Make the rows for a flow that does not go on to train. Return the recipe with them, and what was done."""
    generations = generations_of(pinned)
    with contextlib.ExitStack() as hosts:
        outcome = generate(generations, hosts)
    costs = [stored_cost(generation.folder, pinned.recipe.compute.price) for generation in generations]
    result = RunResult(stages={"generate": state(outcome.cached)}, generate=outcome.result)
    return with_rows_so_far(pinned), {**result, **total_cost(costs)}


def _check(generation: Generation) -> None:
    for sentence in check_generation(generation):
        warn(sentence, get_run_logger())
    if JUDGE in generation.settings.keep:
        check_judge(generation.recipe, generation.rows_folder)
    if generation.answerer:
        check_libraries(generation.pinned, [] if generation.grades_here else generation.settings.keep)


def _do_jobs(generation: Generation, hosts: contextlib.ExitStack) -> None:
    assert generation.answerer
    job = generation.sample_job()
    conversions = []
    if job.finished() is None:
        convert(generation.answerer, with_hosts=True)
        conversions = left_to_hosts(generation.answerer)
    hosts.enter_context(sharing_workers(generation.recipe, charged_to=generation.folder))
    with lease(generation.recipe, generation.folder) as workers:
        convert_on_hosts(conversions, workers)
        sample(job, workers)
        if generation.settings.keep and not generation.grades_here:
            grade(generation.grade_job(), workers)


@stage(retry_delays=(1, 10, 60))
def sample(job: Job, workers: Workers) -> Outcome:
    return run_job(job, workers)


@stage(retry_delays=(1, 10, 60))
def grade(job: Job, workers: Workers) -> Outcome:
    return run_job(job, workers)


@stage(retry_delays=(2, 10, 30))
def ask_endpoint(generation: Generation) -> None:
    folder = generation.samples_folder
    with locks.exclusive(generation.folder, Relay()), reporting_progress(Relay()):
        if store.sealed(folder, FORMAT):
            return
        get_run_logger().info(f"sample: asking {generation.settings.model}")
        with Endpoint(generation.key, generation.settings, generation.recipe.store) as endpoint:
            sample_by_endpoint(folder, endpoint, generation.questions.prompts, generation.draws)
        if endpoint.refusals:
            refused = f"refused {len(endpoint.refusals):,} call(s), the first with: {endpoint.refusals[0]}"
            if not endpoint.has_answered:
                store.remove(folder)
                raise BadInput(f"{generation.key}: the endpoint {refused}")
            warn(f"The endpoint {refused}. Their answers count as empty.", get_run_logger())


@stage(retry_delays=(2, 10, 30))
def finish(generation: Generation) -> None:
    """Grade what the hosts have not graded, and write the rows."""
    with locks.exclusive(generation.folder, Relay()):
        if generation.made():
            return
        job = generation.grade_job()
        if job.graders and job.finished() is None:
            run_here(job, Relay())
        try:
            generation.write_rows()
        except store.DamagedFile:
            store.remove(job.folder)
            raise


def _reported_file(generation: Generation) -> str:
    made = generation.made()
    assert made and made.figures
    sentence = yield_in_words(made.figures)
    if not made.figures["rows"]:
        raise BadInput(
            f"{generation.key} made no row to train on. {sentence} They are in {generation.samples_folder}; "
            "more samples, a larger max_new_tokens or other graders may help"
        )
    get_run_logger().info(f"generate: {sentence} The rows are in {made.figures['file']}")
    return made.figures["file"]
