"""The prepare stage turns the data into packed tokens, once for each content and tokenizer."""

from prefect import get_run_logger

from tasks.checks.cut_rows import check_cut_rows
from tasks.checks.grading import check_graders
from tasks.checks.pinning import Pinned
from tasks.checks.trained_weights import check_stop_is_learnable
from tasks.checks.user_trial import try_user_code
from tasks.reporting.artifacts import show_markdown
from tasks.reporting.audit_report import markdown
from tasks.reporting.warnings import warn
from tasks.stage import Relay, stage
from tpu_engine.data.audit.records import audit_sides
from tpu_engine.data.preparation import Prepared
from tpu_engine.methods.registry import method_of
from tpu_engine.protocol.progress import reporting_progress
from tpu_engine.protocol.stages.train import TrainJob
from tpu_engine.storage.model_files import PinnedModel


@stage(retry_delays=(2, 10, 30))
def prepare(pinned: Pinned) -> Prepared:
    with reporting_progress(Relay()):
        prepared = pinned.prepare()
    check_graders(pinned.recipe, pinned.code, prepared)
    if pinned.has_drafts:  # Its figures would be of made-up answers.
        return prepared
    check_cut_rows(pinned.recipe, prepared.audit)
    for split, audit in audit_sides(prepared.audit).items():
        if audit["rows_read"]:
            dropped = "".join(f", {count:,} dropped ({reason})" for reason, count in audit["dropped"].items())
            get_run_logger().info(f"prepare: {audit['rows_used']:,} {split} rows, {audit['tokens']:,} tokens{dropped}")
    for note in prepared.audit["notes"]:
        warn(f"{note[0].upper()}{note[1:]}.", get_run_logger())
    if train := prepared.audit["train"]:
        for sentence in method_of(pinned.recipe).data_warnings(pinned.recipe, train):
            warn(sentence, get_run_logger())
    show_markdown(markdown(prepared.audit), key="data-audit")
    return prepared


def check_training(job: TrainJob, model: PinnedModel) -> None:
    """Refuse, before any lease, a run that could not learn to stop, or whose rewards or environment fail."""
    check_stop_is_learnable(job, model)
    for sentence in try_user_code(job, model):
        warn(sentence, get_run_logger())
