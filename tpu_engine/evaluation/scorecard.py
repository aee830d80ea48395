"""The evaluate stage measures every score of the base, the tuned model and the champion."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from pydantic import BaseModel

from tpu_engine.data.chat.prompting import as_trained
from tpu_engine.data.rows import Rows
from tpu_engine.errors import BadInput
from tpu_engine.evaluation import intervals
from tpu_engine.evaluation.generated import Scored, answer, score_answers
from tpu_engine.evaluation.held_out import measure
from tpu_engine.evaluation.shown_answers import Question, choose_questions, try_to_answer
from tpu_engine.hardware.sharding import any_process, platform
from tpu_engine.methods.objective import BatchSource, objective_for
from tpu_engine.methods.other_models import loading_once
from tpu_engine.methods.registry import method_of
from tpu_engine.models.setup import Weights
from tpu_engine.protocol.events import LogEvent, emit
from tpu_engine.protocol.job import RunJob
from tpu_engine.protocol.stages.evaluate import EvaluateJob, Evaluation, ModelScores, ShownAnswer
from tpu_engine.recipe.data import Data
from tpu_engine.storage import answers, runs, store
from tpu_engine.storage.answers import ScoredAnswer
from tpu_engine.weights.export.read_back import read_for_scoring
from tpu_engine.weights.sharded_model import ShardedModel, chat_format_of, tokenizer_of

REVISION = 4  # Raise this when the same model would get other scores, so that kept ones are not reused.
Load = Callable[[], tuple[ShardedModel, Weights]]


class Scorecard(BaseModel):
    """A scorecard has one model's numbers for each example, the answers that were scored, and those to be shown."""

    format: int = runs.FORMAT
    counts: intervals.Counts
    scored_answers: list[ScoredAnswer] = []
    answers: dict[str, str] | None = None
    shown_answers: list[ShownAnswer] | None = None

    def summary(self) -> ModelScores:
        scores: ModelScores = {**intervals.point_scores(self.counts), "intervals": intervals.intervals(self.counts)}
        if self.answers is not None:
            scores["answers"] = self.answers
        if self.shown_answers is not None:
            scores["shown_answers"] = self.shown_answers
        return scores


def evaluate(job: EvaluateJob, model: ShardedModel, exported: str | None) -> Evaluation:
    """Score the base, the champion and the export in the folder `exported`, with one on the devices at a time.

    The tuned model is read from the exported files, so that its scores are those of what is published.
    """
    if job.eval_data:
        objective_for(job.recipe).precompute(job, model, Rows(job.eval_data))
    with loading_once(), model.setup.exact_products():
        return _score_each(job, model, exported)


def _score_each(job: EvaluateJob, model: ShardedModel, exported: str | None) -> Evaluation:
    def load_base() -> tuple[ShardedModel, Weights]:
        return model, model.load_frozen(job.converted) | model.load_start(job.converted)

    # The model's recipe asks for no answers if the devices have no room for them.
    questions = choose_questions(model.recipe, Rows(job.eval_data)) if job.eval_data else []
    others = {"base": _kept_scorecard(job, model, "base", job.converted, load_base, questions)}
    if job.champion:
        load_champion = partial(model.other, job.champion, model.frozen_format)
        others["champion"] = _kept_scorecard(job, model, "champion", job.champion, load_champion, [])
    result = {"base": others["base"].summary()}
    if others["base"].scored_answers and not exported:
        folder = _kept_at(job, model, job.converted, questions)
        _save_answers(folder, others)
        result["base"]["answers_file"] = answers.answers_uri(folder, "base")
    if exported:
        weights = read_for_scoring(model, job.converted, exported)
        tuned = _scorecard(job, model, weights, job.converted, questions)
        _save_answers(exported, others | {"tuned": tuned})
        if jax.process_index() == 0:
            runs.write_counts(exported, runs.ExampleCounts(rows=_rows_digest(job), counts=tuned.counts))
        versus = {name: intervals.compare(tuned.counts, other.counts) for name, other in others.items()}
        result["tuned"] = tuned.summary() | {"versus": versus}
    if job.champion:
        result["champion"] = others["champion"].summary() | {"id": job.champion.rpartition("/")[2]}
    return result


def _save_answers(folder: str, cards: dict[str, Scorecard]) -> None:
    if jax.process_index() == 0:
        store.remove(store.join(folder, answers.FOLDER))
        for name, card in cards.items():
            if card.scored_answers:
                answers.write_answers(folder, name, card.scored_answers)


def score_held_out(job: RunJob, source: BatchSource, weights: Weights, with_answers: bool) -> Scored:
    """Measure the method's own scores on the held-out rows and, if asked, those of the answers to their prompts."""
    source.scored_answers = []
    counts = {name: np.stack(mean, axis=1).tolist() for name, mean in measure(source, weights).items()}
    if (first := method_of(job.recipe).scores(job.recipe)[0].name) not in counts:
        raise BadInput(f"method: its first score is {first}, and its objective measures only {', '.join(counts)}")
    set_names = source.rows.set_names()
    if any(set_names) and len(counts[first]) != len(set_names):
        raise BadInput("method: its loss gives some examples no weight, so its scores cannot be split into named sets")
    scored = Scored(intervals.with_sets(counts, set_names), source.scored_answers)
    if not with_answers:
        return scored
    answered = score_answers(job, source.model, weights, chat_format_of(job.converted, job.recipe), source.rows)
    return Scored(scored.counts | answered.counts, answered.answers + scored.answers)


def _scorecard(
    job: RunJob, model: ShardedModel, weights: Weights, converted: str, questions: list[Question]
) -> Scorecard:
    """Score a model. Harness tasks, which bring their own rows, ask it through the template of `converted`."""
    recipe = job.recipe
    settings = recipe.evaluate
    card = Scorecard(counts={})
    if job.eval_data:
        source = objective_for(recipe).batch_source(job, model, Rows(job.eval_data))
        card.counts, card.scored_answers = score_held_out(job, source, weights, settings.answers_rows)
    if settings.tasks:
        from tpu_engine.evaluation.harness import score_tasks
        from tpu_engine.evaluation.harness_tasks import task_folder_of

        is_own = converted == job.converted
        chat = chat_format_of(converted, recipe) if is_own else as_trained(tokenizer_of(converted, Data()))
        of_tasks = score_tasks(model, weights, chat, task_folder_of(job))
        card.counts |= of_tasks.counts
        card.scored_answers += of_tasks.answers
    if settings.prompts:
        chat = chat_format_of(job.converted, recipe)
        prompts = [chat.prompt_ids(prompt) for prompt in settings.prompts]
        replies = answer(model, weights, chat, prompts, settings.answer_length)
        card.answers = {prompt: reply.content for prompt, reply in zip(settings.prompts, replies, strict=True)}
    if questions:
        card.shown_answers = try_to_answer(model, weights, job.converted, questions)
    return card


def _kept_scorecard(
    job: RunJob, model: ShardedModel, whose: str, converted: str, load: Load, questions: list[Question]
) -> Scorecard:
    """Score a converted model. The store keeps the result unless it has harness tasks, whose data is not pinned."""
    path = f"{_kept_at(job, model, converted, questions)}.json"
    card = None if job.recipe.evaluate.tasks else _read_scorecard(path)
    if not any_process(card is None) and card:
        emit(LogEvent(message=f"The {whose}'s scores are cached."))
        return card
    card = _scorecard(job, *load(), converted, questions)
    is_whole = card.shown_answers is not None or not questions
    if is_whole and not job.recipe.evaluate.tasks and jax.process_index() == 0:
        store.write_json(path, dict(card))
    return card


def _kept_at(job: RunJob, model: ShardedModel, converted: str, questions: list[Question]) -> str:
    """Return where the store keeps a model's scores, without a suffix."""
    recipe = job.recipe
    models = [folder.rpartition("/")[2] for folder in (converted, job.converted, *job.others.values())]
    section = method_of(recipe).section or "method"
    method = recipe.model_dump(include={"seed", "method", section}, exclude_defaults=True)
    data = [_rows_digest(job), recipe.data.model_dump(exclude={"train", "eval"}, exclude_defaults=True)]
    if recipe.evaluate.answers_rows and job.eval_data:
        data.append(Rows(job.eval_data).notes_digest)
    if questions:
        data.append(store.digest(questions))
    arithmetic = [model.setup.dtype, platform(model.setup.mesh)]
    code = [job.code, job.wheels] if job.wheels else job.code
    settings = [recipe.evaluate.scoring(), method_of(recipe).also_fingerprinted(recipe)]
    key = store.digest([REVISION, models, method, data, settings, code, *arithmetic])
    return store.join(recipe.store, "scores", key)


def _rows_digest(job: RunJob) -> str | None:
    return Rows(job.eval_data).digest if job.eval_data else None


def _read_scorecard(path: str) -> Scorecard | None:
    try:
        return store.read_stored(path, Scorecard, runs.FORMAT)
    except (FileNotFoundError, store.DamagedFile):
        return None
