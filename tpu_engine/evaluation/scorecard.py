"""The evaluate stage: every score of the base, the tuned model and the champion."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from pydantic import BaseModel

from tpu_engine.data.rows import Rows
from tpu_engine.data.tokenizer import encode_prompt
from tpu_engine.evaluation import intervals
from tpu_engine.evaluation.generated import answer, generation_counts
from tpu_engine.evaluation.held_out import measure
from tpu_engine.hardware.sharding import any_process, platform
from tpu_engine.methods import objective_for
from tpu_engine.methods.objective import Feed
from tpu_engine.models.setup import Weights
from tpu_engine.protocol.events import LogEvent, emit
from tpu_engine.protocol.job import Job
from tpu_engine.storage import runs, store
from tpu_engine.weights.reloading import read_for_scoring
from tpu_engine.weights.sharded_model import ShardedModel, tokenizer_of

REVISION = 2  # Raise this when the same model would get other scores, so that kept ones are not reused.


class Scorecard(BaseModel):
    """One model's numbers for each example, and its answers to the recipe's prompts."""

    format: int = runs.FORMAT
    counts: intervals.Counts
    answers: dict[str, str] | None = None


def held_out_counts(job: Job, feed: Feed, weights: Weights) -> intervals.Counts:
    counts = {name: np.stack(mean, axis=1).tolist() for name, mean in measure(feed, weights).items()}
    if job.recipe.evaluate.metrics:
        tokenizer = tokenizer_of(job.converted, job.recipe.data)
        counts |= generation_counts(job, feed.model, weights, tokenizer, feed.rows)
    return counts


def evaluate(job: Job, model: ShardedModel, exported: str | None) -> dict[str, Any]:
    """Score the base, the champion and the export in the folder `exported`, with one on the devices at a time.

    The tuned model is read from the exported files, so that its scores are those of what is published.
    """
    if job.recipe.method == "dpo" and job.eval_data:  # Its reference is scored now, while there is room for it.
        objective_for(job.recipe).feed(job, model, Rows(job.eval_data))
    cards = {
        "base": _cached(
            job,
            model,
            job.converted,
            lambda: (model, model.load_frozen(job.converted) | model.load_start(job.converted)),
        )
    }
    if job.champion:
        cards["champion"] = _cached(job, model, job.champion, lambda: model.other(job.champion))
    if exported:
        cards["tuned"] = _card(job, model, read_for_scoring(model, job.converted, exported))
        if jax.process_index() == 0:
            rows = job.eval_data and Rows(job.eval_data).digest
            runs.write_counts(exported, runs.ExampleCounts(rows=rows, counts=cards["tuned"].counts))
    result: dict[str, Any] = {name: _summary(cards[name]) for name in ("base", "tuned", "champion") if name in cards}
    if job.champion:
        result["champion"]["id"] = job.champion.rsplit("/", 1)[-1]
    if exported:
        others = [name for name in cards if name != "tuned"]
        result["tuned"]["versus"] = {n: intervals.compare(cards["tuned"].counts, cards[n].counts) for n in others}
    return result


def _card(job: Job, model: ShardedModel, weights: Weights) -> Scorecard:
    recipe = job.recipe
    settings = recipe.evaluate
    card = Scorecard(counts={})
    if job.eval_data:
        card.counts |= held_out_counts(job, objective_for(recipe).feed(job, model, Rows(job.eval_data)), weights)
    if settings.tasks:
        from tpu_engine.evaluation.harness import task_counts

        card.counts |= task_counts(model, weights, tokenizer_of(job.converted, recipe.data))
    if settings.prompts:
        tokenizer = tokenizer_of(job.converted, recipe.data)
        prompts = [encode_prompt(tokenizer, recipe.data, prompt) for prompt in settings.prompts]
        answers = answer(model, weights, tokenizer, prompts, settings.max_new_tokens)
        card.answers = dict(zip(settings.prompts, answers, strict=True))
    return card


def _cached(
    job: Job, model: ShardedModel, converted: str, load: Callable[[], tuple[ShardedModel, Weights]]
) -> Scorecard:
    """A stored model's card is kept by content. A harness task's data is not pinned, so it is always scored."""
    recipe = job.recipe
    models = [folder.rsplit("/", 1)[-1] for folder in (converted, job.converted, *job.others.values())]
    method = recipe.model_dump(include={"seed", "method", recipe.method}, exclude_defaults=True)
    data = [
        job.eval_data and Rows(job.eval_data).digest,
        recipe.data.model_dump(exclude={"train", "eval"}, exclude_defaults=True),
    ]
    inputs = [
        REVISION,
        models,
        method,
        data,
        recipe.evaluate.scoring(),
        job.code,
        model.setup.dtype,
        platform(model.setup.mesh),
    ]
    path = store.join(recipe.store, "scores", f"{store.digest(inputs)}.json")
    card = None if recipe.evaluate.tasks else _read_card(path)
    if not any_process(card is None) and card:
        whose = "champion" if converted == job.champion else "base"
        emit(LogEvent(message=f"The {whose}'s scores are cached."))
        return card
    card = _card(job, *load())
    if jax.process_index() == 0:
        store.write_json(path, dict(card))
    return card


def _read_card(path: str) -> Scorecard | None:
    try:
        return store.read_stored(path, Scorecard, runs.FORMAT)
    except (FileNotFoundError, store.DamagedFile):
        return None


def _summary(card: Scorecard) -> dict[str, Any]:
    summary: dict[str, Any] = {**intervals.point_scores(card.counts), "intervals": intervals.intervals(card.counts)}
    if card.answers is not None:
        summary["answers"] = card.answers
    return summary
