"""The evaluate stage measures every score of the base, the tuned model and the champion."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from pydantic import BaseModel

from tpu_engine.data.rows import Rows
from tpu_engine.errors import BadInput
from tpu_engine.evaluation import intervals
from tpu_engine.evaluation.generated import answer, generation_counts
from tpu_engine.evaluation.held_out import measure
from tpu_engine.evaluation.shown_answers import Question, choose_questions, try_to_answer
from tpu_engine.hardware.sharding import any_process, platform
from tpu_engine.methods.objective import BatchSource, objective_for
from tpu_engine.methods.other_models import loading_once
from tpu_engine.methods.registry import main_score, method_of
from tpu_engine.models.setup import Weights
from tpu_engine.protocol.events import LogEvent, emit
from tpu_engine.protocol.job import RunJob
from tpu_engine.protocol.stages.evaluate import EvaluateJob, Evaluation, ModelScores, ShownAnswer
from tpu_engine.storage import runs, store
from tpu_engine.weights.export.read_back import read_for_scoring
from tpu_engine.weights.sharded_model import ShardedModel, chat_format_of, tokenizer_of

REVISION = 3  # Raise this when the same model would get other scores, so that kept ones are not reused.
Load = Callable[[], tuple[ShardedModel, Weights]]


class Scorecard(BaseModel):
    """A scorecard has one model's numbers for each example, and its answers to the recipe's and to held-out prompts."""

    format: int = runs.FORMAT
    counts: intervals.Counts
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
    with loading_once():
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
    if exported:
        tuned = _scorecard(job, model, read_for_scoring(model, job.converted, exported), questions)
        if jax.process_index() == 0:
            runs.write_counts(exported, runs.ExampleCounts(rows=_rows_digest(job), counts=tuned.counts))
        versus = {name: intervals.compare(tuned.counts, other.counts) for name, other in others.items()}
        result["tuned"] = tuned.summary() | {"versus": versus}
    if job.champion:
        result["champion"] = others["champion"].summary() | {"id": job.champion.rpartition("/")[2]}
    return result


def held_out_counts(job: RunJob, source: BatchSource, weights: Weights) -> intervals.Counts:
    counts = {name: np.stack(mean, axis=1).tolist() for name, mean in measure(source, weights).items()}
    if (main := main_score(job.recipe)) not in counts:
        raise BadInput(f"method: its first score is {main}, and its objective measures only {', '.join(counts)}")
    if job.recipe.evaluate.metrics:
        chat = chat_format_of(job.converted, job.recipe)
        counts |= generation_counts(job, source.model, weights, chat, source.rows)
    return counts


def _scorecard(job: RunJob, model: ShardedModel, weights: Weights, questions: list[Question]) -> Scorecard:
    recipe = job.recipe
    settings = recipe.evaluate
    card = Scorecard(counts={})
    if job.eval_data:
        source = objective_for(recipe).batch_source(job, model, Rows(job.eval_data))
        card.counts |= held_out_counts(job, source, weights)
    if settings.tasks:
        from tpu_engine.evaluation.harness import task_counts
        from tpu_engine.evaluation.harness_tasks import task_folder_of

        card.counts |= task_counts(model, weights, tokenizer_of(job.converted, recipe.data), task_folder_of(job))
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
    path = store.join(job.recipe.store, "scores", f"{_scorecard_key(job, model, converted, questions)}.json")
    card = None if job.recipe.evaluate.tasks else _read_scorecard(path)
    if not any_process(card is None) and card:
        emit(LogEvent(message=f"The {whose}'s scores are cached."))
        return card
    card = _scorecard(job, *load(), questions)
    is_whole = card.shown_answers is not None or not questions
    if is_whole and jax.process_index() == 0:
        store.write_json(path, dict(card))
    return card


def _scorecard_key(job: RunJob, model: ShardedModel, converted: str, questions: list[Question]) -> str:
    recipe = job.recipe
    models = [folder.rpartition("/")[2] for folder in (converted, job.converted, *job.others.values())]
    section = method_of(recipe).section or "method"
    method = recipe.model_dump(include={"seed", "method", section}, exclude_defaults=True)
    data = [_rows_digest(job), recipe.data.model_dump(exclude={"train", "eval"}, exclude_defaults=True)]
    if recipe.evaluate.metrics and job.eval_data:
        data.append(Rows(job.eval_data).notes_digest)
    if questions:
        data.append(store.digest(questions))
    arithmetic = [model.setup.dtype, platform(model.setup.mesh)]
    code = [job.code, job.wheels] if job.wheels else job.code
    return store.digest([REVISION, models, method, data, recipe.evaluate.scoring(), code, *arithmetic])


def _rows_digest(job: RunJob) -> str | None:
    return Rows(job.eval_data).digest if job.eval_data else None


def _read_scorecard(path: str) -> Scorecard | None:
    try:
        return store.read_stored(path, Scorecard, runs.FORMAT)
    except (FileNotFoundError, store.DamagedFile):
        return None
