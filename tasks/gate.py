"""The gate, and the champion that a run has to match."""

from tasks.artifacts import show_markdown
from tasks.convert import convert
from tasks.release import catalogue
from tasks.run import Run
from tasks.stage import Outcome, stage
from tpu_engine import preflight, runs
from tpu_engine.evaluation.gate import verdict
from tpu_engine.markdown import table
from tpu_engine.pinning import Pinned
from tpu_engine.recipe.schema import Model
from tpu_engine.source import pin_source


def face_champion(run: Run) -> None:
    """Have the run's evaluation score the champion too. A run that has been promoted has had its match."""
    stored, rules = catalogue.StoredRun(run.directory), run.recipe.gate
    if not rules or rules.champion == {} or catalogue.was_promoted(stored):
        return
    run.opponent = runs.champion_of(stored.home) or ""
    if run.opponent:
        model = Model(source=runs.model_of(run.opponent))
        champion = Pinned(run.recipe.model_copy(update={"model": model}), pin_source(model), {}, {})
        preflight.check_champion(run.recipe, champion.model)
        run.train_job = run.train_job.model_copy(update={"champion": convert(champion).result["directory"]})


@stage()
def gate(run: Run) -> Outcome:
    found = verdict(run.recipe, run.outcomes["evaluate"].result if "evaluate" in run.outcomes else {})
    rows = [["passed" if check["passed"] else "FAILED", check["text"]] for check in found["checks"]]
    show_markdown(table(["gate", "check"], rows), key="gate")
    return Outcome(found, cached="evaluate" not in run.outcomes or run.outcomes["evaluate"].cached)
