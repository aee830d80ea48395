"""The judge stage has an endpoint compare the saved answers. It runs on this machine, and holds no hosts.

Its win rates join the evaluation's record, so whatever reads a run's scores finds them there.
"""

from prefect import get_run_logger

from tasks.dispatch.leases import locks
from tasks.reporting.artifacts import show_markdown
from tasks.reporting.markdown import table
from tasks.reporting.score_tables import verdict_table
from tasks.reporting.warnings import warn
from tasks.run import Run
from tasks.stage import Outcome, Relay, stage
from tpu_engine.data.images.stored import StoredImages
from tpu_engine.data.rows import Rows
from tpu_engine.errors import PodtuneError
from tpu_engine.evaluation import win_rate
from tpu_engine.evaluation.intervals import Counts
from tpu_engine.evaluation.score_names import WIN_RATE, WIN_RATES
from tpu_engine.evaluation.win_rate import Comparison
from tpu_engine.generation.graders.judge import JudgeClient, verdict_of
from tpu_engine.protocol.progress import reporting_progress
from tpu_engine.protocol.stages.evaluate import Evaluation, ModelScores
from tpu_engine.recipe import Recipe
from tpu_engine.storage import answers, records, runs, store
from tpu_engine.storage.answers import ScoredAnswer
from tpu_engine.storage.json_lines import write_lines

VERDICTS = "verdicts"


@stage(retry_delays=(2, 30))
def judge(run: Run) -> Outcome:
    """Judge the run's answers, unless this judge has, and put the win rates among its scores."""
    assert run.recipe.evaluate.judge
    identity = store.digest(run.recipe.evaluate.judge.identity())
    with locks.exclusive(run.directory, Relay()):
        folder, record = run.evaluate_job.finished_place() or ("", None)
        if record is None:
            raise PodtuneError(f"{run.directory} was evaluated anew meanwhile. Running the recipe again judges that.")
        cached = record.result["tuned"].get("judge", {}).get("id") == identity
        if not cached:
            images = Rows(run.data.eval).images if run.data.eval and run.train_job.has_images else None
            record.result["tuned"] = _judged_scores(run.recipe, folder, record.result, images)
            record.result["tuned"]["judge"]["id"] = identity
            records.save_record(folder, "evaluate", record)
    run.outcomes["evaluate"] = Outcome(record.result, run.outcomes["evaluate"].cached)
    counted = record.result["tuned"]["judge"]["verdicts"]
    _report(record.result, answers.answers_uri(folder, VERDICTS))
    return Outcome(counted, cached)


def _judged_scores(recipe: Recipe, folder: str, scores: Evaluation, images: StoredImages | None) -> ModelScores:
    assert recipe.evaluate.judge
    saved = answers.read_answers(folder, "tuned")
    tuned = list(filter(win_rate.is_compared, saved))
    others = {model: _answers_to_same(tuned, folder, model) for model in WIN_RATES if model in scores}
    with JudgeClient(recipe.evaluate.judge, recipe.store) as client, reporting_progress(Relay()):
        comparisons = {
            model: win_rate.compare_answers(client, tuned, theirs, images) for model, theirs in others.items()
        }
    set_names = [answer.get("set", "") for answer in tuned]
    counts = {model: win_rate.win_counts(found, set_names) for model, found in comparisons.items()}

    _save_verdicts(folder, tuned, comparisons)
    for place, answer in enumerate(tuned):
        own = {WIN_RATES[model]: found[place].score for model, found in comparisons.items()}
        answer["scores"] = win_rate.without_win_rates(answer["scores"]) | own
    answers.write_answers(folder, "tuned", saved)
    _save_counts(folder, counts["base"])
    verdicts = {model: win_rate.count_verdicts(found) for model, found in comparisons.items()}
    return win_rate.with_win_rates(scores["tuned"], counts) | {"judge": {"verdicts": verdicts}}


def _answers_to_same(tuned: list[ScoredAnswer], folder: str, model: str) -> list[ScoredAnswer]:
    theirs = list(filter(win_rate.is_compared, answers.read_answers(folder, model)))
    if not tuned or [each["prompt"] for each in tuned] != [each["prompt"] for each in theirs]:
        store.remove(records.record_path(folder, "evaluate"))
        raise PodtuneError(f"the answers in {folder} are missing or damaged. Running the recipe again writes them.")
    return theirs


def _save_verdicts(folder: str, tuned: list[ScoredAnswer], comparisons: dict[str, list[Comparison]]) -> None:
    rows = (
        {
            "prompt": answer["prompt"],
            "against": model,
            "tuned_is": position,
            "verdict": verdict_of(response),
            "reply": response.refusal or response.content,
        }
        for model, found in comparisons.items()
        for answer, comparison in zip(tuned, found, strict=True)
        for position, response in zip("AB", comparison.responses, strict=False)
    )
    write_lines(answers.answers_uri(folder, VERDICTS), rows)


def _save_counts(folder: str, against_base: Counts) -> None:
    kept = runs.read_counts(folder)
    counts = win_rate.without_win_rates(kept.counts) | against_base
    runs.write_counts(folder, runs.ExampleCounts(rows=kept.rows, counts=counts))


def _report(scores: Evaluation, verdicts_uri: str) -> None:
    logger = get_run_logger()
    for model, counted in scores["tuned"]["judge"]["verdicts"].items():
        rate = scores["tuned"].get(WIN_RATES[model])
        if rate is not None:
            logger.info(f"The judge gives the tuned model a {WIN_RATE} of {rate:.3g} against the {model}.")
        if counted["unreadable"]:
            outcome = "there is no win rate" if rate is None else f"{counted['left_out']:,} prompt(s) are left out"
            unreadable = f"{counted['unreadable']:,} of the judge's verdicts against the {model} are unreadable"
            warn(f"{unreadable}, so {outcome}. Its replies are in {verdicts_uri}.", logger)
    show_markdown(table(*verdict_table(scores)), key="judge")
