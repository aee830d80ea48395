"""These warnings tell of things in a run that would otherwise pass in silence."""

from prefect import get_run_logger

from tasks.release import catalogue
from tasks.release.verdict import ROUNDING
from tasks.reporting.outcome import score_title
from tasks.reporting.warnings import warn
from tasks.run import Run
from tpu_engine.data.audit.records import scores_training_data
from tpu_engine.data.chat.tokenizer import generation_stop_ids, load_tokenizer
from tpu_engine.data.model_facts import listed_stop_ids
from tpu_engine.methods.registry import main_score, method_of, score_sign
from tpu_engine.storage import store
from tpu_engine.storage.fingerprints import NOT_IN_FINGERPRINT
from tpu_engine.storage.model_files import pin_model


def warn_of_stopped_runs(run: Run) -> None:
    """A user who has changed something may expect a stopped run to go on, and not a new one to start."""
    if store.exists(store.join(run.directory, "lineage.json")):
        return
    for other in catalogue.all_runs(run.recipe.store, run.recipe.name):
        is_stopped = other.summary()["status"] in ("stopped", "unfinished")
        if is_stopped and not store.exists(store.join(other.directory, "stages", "train.json")):
            change = f"This is a new run, because {_what_changed(run, other)}"
            kept = f"It does not resume the unfinished {other.id}, which is kept, and which its own recipe.yaml resumes"
            warn(f"{change}. {kept}.", get_run_logger())


def _what_changed(run: Run, other: catalogue.StoredRun) -> str:
    try:
        differing = catalogue.differing_settings(other.recipe(), run.recipe)
    except store.DamagedFile:
        differing = {}
    ignored = (
        "compute.",
        "export.",
        "publish",
        "wandb",
        "tensorboard",
        "gate",
        *(f"train.{key}" for key in NOT_IN_FINGERPRINT),
    )
    keys = [key for key in differing if not key.startswith(ignored)]
    return f"{', '.join(keys)} changed" if keys else "the content of the data, the model or a function changed"


def warn_of_export(run: Run) -> None:
    """Repeat the export's own warning, or say what an export with no digest was not checked for."""
    exported = run.outcomes["export"].result
    if "note" in exported:
        warn(exported["note"], get_run_logger())
    if "digest" in exported:
        return
    folder = run.export_folder()
    released = "This model was exported by an earlier release"
    if exported["dtype"] != "float32":
        problem = f"which scored it before it was rounded to {exported['dtype']}, so it may be worse than its scores"
        warn(f"{released}, {problem}. export.dtype: float32 exports and scores it again.", get_run_logger())
    tokenizer = load_tokenizer(pin_model(store.join(folder, "model")).side_folder(), run.recipe.data)
    if not method_of(run.recipe).trains_classifier and generation_stop_ids(tokenizer) != listed_stop_ids(
        tokenizer.name_or_path
    ):
        remedy = f"Delete {store.join(folder, 'stages', 'export.json')} to export it again"
        warn(f"{released}, and transformers will not stop at the end of its turn. {remedy}.", get_run_logger())


def warn_of_regression(run: Run) -> None:
    if "evaluate" not in run.outcomes:
        return
    scores = run.outcomes["evaluate"].result
    name = main_score(run.recipe)
    if name not in scores["tuned"]:
        return
    before = scores["base"][name]
    after = scores["tuned"][name]
    if score_sign(run.recipe, name) * (before - after) > ROUNDING:
        change = f"its {score_title(name, scores_training_data(run.data.audit))} went from {before:.6g} to {after:.6g}"
        warn(f"The tuned model is worse than the base: {change}.", get_run_logger())
