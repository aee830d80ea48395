"""The evaluate stage: every score of the base, the tuned model and the champion."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tpu_engine import runs, store
from tpu_engine.data.rows import Rows
from tpu_engine.data.tokenizer import encode_prompt
from tpu_engine.evaluation import intervals
from tpu_engine.evaluation.generated import answer, generation_counts
from tpu_engine.evaluation.held_out import measure
from tpu_engine.job import Job, emit
from tpu_engine.model import Model, tokenizer_of
from tpu_engine.models.layers import Weights
from tpu_engine.objectives import objective_for
from tpu_engine.objectives.base import Feed
from tpu_engine.sharding import any_process, platform


def held_out_counts(job: Job, feed: Feed, weights: Weights) -> intervals.Counts:
    counts = {name: np.stack(mean, axis=1).tolist() for name, mean in measure(feed, weights).items()}
    if job.recipe.evaluate.metrics:
        tokenizer = tokenizer_of(job.converted, job.recipe.data)
        counts |= generation_counts(job, feed.model, weights, tokenizer, feed.rows)
    return counts


def evaluate(job: Job, model: Model, trained: Callable[[], Weights]) -> dict[str, Any]:
    """One model is on the devices at a time."""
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
    if job.run_dir:
        cards["tuned"] = _card(job, model, model.load_frozen(job.converted) | trained())
        if jax.process_index() == 0:
            runs.write_counts(job.run_dir, job.eval_data and Rows(job.eval_data).digest, cards["tuned"]["counts"])
    result: dict[str, Any] = {name: _summary(cards[name]) for name in ("base", "tuned", "champion") if name in cards}
    if job.champion:
        result["champion"]["id"] = job.champion.rsplit("/", 1)[-1]
    if job.run_dir:
        others = [name for name in cards if name != "tuned"]
        result["tuned"]["versus"] = {n: intervals.compare(cards["tuned"]["counts"], cards[n]["counts"]) for n in others}
    return result


def _card(job: Job, model: Model, weights: Weights) -> dict[str, Any]:
    recipe, settings = job.recipe, job.recipe.evaluate
    card: dict[str, Any] = {"format": runs.FORMAT, "counts": {}}
    if job.eval_data:
        card["counts"] |= held_out_counts(job, objective_for(recipe).feed(job, model, Rows(job.eval_data)), weights)
    if settings.tasks:
        from tpu_engine.evaluation.harness import task_counts

        card["counts"] |= task_counts(model, weights, tokenizer_of(job.converted, recipe.data))
    if settings.prompts:
        tokenizer = tokenizer_of(job.converted, recipe.data)
        prompts = [encode_prompt(tokenizer, recipe.data, prompt) for prompt in settings.prompts]
        card["answers"] = dict(
            zip(settings.prompts, answer(model, weights, tokenizer, prompts, settings.max_new_tokens), strict=True)
        )
    return card


def _cached(job: Job, model: Model, converted: str, load: Callable[[], tuple[Model, Weights]]) -> dict[str, Any]:
    """A stored model's card is kept by content. A harness task's data is not pinned, so it is always scored."""
    recipe = job.recipe
    models = [folder.rsplit("/", 1)[-1] for folder in (converted, job.converted, *job.others.values())]
    method = recipe.model_dump(include={"seed", "method", recipe.method}, exclude_defaults=True)
    data = [
        job.eval_data and Rows(job.eval_data).digest,
        recipe.data.model_dump(exclude={"train", "eval"}, exclude_defaults=True),
    ]
    inputs = [
        runs.FORMAT,
        models,
        method,
        data,
        recipe.evaluate.scoring(),
        job.code,
        model.setup.dtype,
        platform(model.setup.mesh),
    ]
    path = store.join(recipe.store, "scores", f"{store.digest(inputs)}.json")
    if not recipe.evaluate.tasks and not any_process(not store.exists(path)):
        emit(
            "log",
            level="info",
            message=f"The {'champion' if converted == job.champion else 'base'}'s scores are cached.",
        )
        return store.read_json(path)
    card = _card(job, *load())
    if jax.process_index() == 0:
        store.write_json(path, card)
    return card


def _summary(card: dict[str, Any]) -> dict[str, Any]:
    answers = {"answers": card["answers"]} if "answers" in card else {}
    return {**intervals.point_scores(card["counts"]), "intervals": intervals.intervals(card["counts"]), **answers}
