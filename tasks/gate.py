"""The gate decides whether a run may be promoted. A run must also match the champion, if there is one."""

from prefect import get_run_logger

from tasks.checks import preflight
from tasks.checks.images import check_same_images, has_images
from tasks.checks.pinning import Pinned
from tasks.checks.prompting import check_prompting, compares_tasks_only
from tasks.convert import convert, left_to_hosts
from tasks.release.against_base import objections, require_a_comparison
from tasks.release.catalogue import StoredRun
from tasks.release.verdict import judge
from tasks.reporting.artifacts import show_markdown
from tasks.reporting.markdown import table
from tasks.reporting.warnings import warn
from tasks.run import Run
from tasks.stage import Outcome, stage
from tpu_engine.data.audit.records import scores_training_data
from tpu_engine.data.packed.earlier_runs import share_trained_by
from tpu_engine.data.preparation import Prepared
from tpu_engine.errors import BadInput
from tpu_engine.protocol.results import Verdict
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.schema import Model
from tpu_engine.storage import champions, exports
from tpu_engine.weights.convert.model_source import pin_source


def compare_with_champion(run: Run, pinned: Pinned) -> None:
    """Have the run's evaluation score the model that it has to match, and refuse now what could not be compared.

    That model is the champion. For a run that has been the champion, it is the export that a new one would replace.
    """
    stored = StoredRun(run.directory)
    rules = run.recipe.gate
    if not (rules or run.recipe.publish):
        return
    require_a_comparison(run.recipe, has_rows=bool(run.data.eval))
    champion = champions.champion_of(stored.home) or ""  # A damaged file is found now, before training.
    if not rules or rules.champion == {}:
        return
    if not stored.was_promoted:
        run.champion = champion
    elif _replaces_its_export(run):
        champion = run.directory
    else:
        return
    if champion:
        # A run's own recipe.yaml may be damaged, and is about to be written again.
        chat = run.recipe.data.chat if champion == run.directory else StoredRun(champion).recipe().data.chat
        rival = pin_champion(pinned, run.data, champion, chat)
        run.protect(rival.converted(rival.model))
        converted = convert(rival, with_hosts=True).result["directory"]
        run.conversions += left_to_hosts(rival)
        run.champion_model = converted


def pin_champion(challenger: Pinned, data: Prepared, champion: str, chat: bool) -> Pinned:
    """Pin the export of the run `champion`, or refuse it if it cannot be scored on the challenger's rows.

    `chat` is the champion's `data.chat`.
    """
    model = Model(source=exports.model_of(champion))
    rival = Pinned(challenger.recipe.model_copy(update={"model": model}), pin_source(model), {})
    preflight.check_champion(challenger.recipe, rival.model)
    if has_images(data.audit):
        check_same_images(challenger.recipe, challenger.model, rival.model, f"gate.champion: {rival.model.source}")
    check_prompting(challenger, data, rival.model, chat)
    _check_rows_are_new_to(champion, challenger.recipe, data)
    return rival


def _check_rows_are_new_to(champion: str, recipe: Recipe, data: Prepared) -> None:
    """Refuse held-out rows that the champion has trained on, since no honest run could match it there."""
    if not data.eval or scores_training_data(data.audit) or compares_tasks_only(recipe):
        return
    share = share_trained_by(champion, data.eval)
    named = StoredRun(champion).id
    if share == 1 and recipe.data.eval:
        sentence = f"The champion {named} was trained on all of data.eval, so its scores are of training data."
        warn(sentence, get_run_logger())
    elif share:
        raise BadInput(
            f"gate.champion: the champion {named} was trained on {share:.1%} of this run's held-out rows, so the two "
            "cannot be compared; keep its seed and data.holdout, give a data.eval that neither trains on, or set "
            "`gate.champion: {}` for this run"
        )


def _replaces_its_export(run: Run) -> bool:
    """Tell whether the run has a whole export, and its recipe now makes another."""
    current = run.export_job.current_export()
    if current and current.folder == exports.installed_folder(run.directory):
        return False
    try:
        exports.verified_export(run.directory)
    except BadInput:  # The new export mends it.
        return False
    return True


def verdict_on(run: Run) -> Verdict:
    """Return the verdict of the recipe's gate, and of the checks that hold without one."""
    scores = run.outcomes["evaluate"].result if "evaluate" in run.outcomes else {}
    return judge(run.recipe, scores, objections(run.recipe, scores, run.result()["export"]))


@stage()
def gate(run: Run) -> Outcome:
    found = verdict_on(run)
    rows = [["passed" if check["passed"] else "FAILED", check["text"]] for check in found["checks"]]
    show_markdown(table(["gate", "check"], rows), key="gate")
    return Outcome(found, cached="evaluate" not in run.outcomes or run.outcomes["evaluate"].cached)
