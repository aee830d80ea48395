"""The model answers the held-out prompts, greedily and perhaps by sampling, and each answer is scored."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax

from tpu_engine.data.chat.format import ChatFormat
from tpu_engine.data.chat.reply_reader import Reply
from tpu_engine.data.encoding.example_types import last_answer_start
from tpu_engine.data.layouts.generated_answers import scored_answer
from tpu_engine.data.packed.holdout import spread_evenly
from tpu_engine.data.rows import PromptNote, Rows
from tpu_engine.errors import PodtuneError
from tpu_engine.evaluation import intervals
from tpu_engine.evaluation.intervals import Counts
from tpu_engine.evaluation.score_names import pass_sizes
from tpu_engine.generation.graders import functions
from tpu_engine.generation.sampler import Shape, engine_for, in_order, sequences_of
from tpu_engine.generation.sequences import Sampling, StopStrings
from tpu_engine.generation.weights import for_decoding
from tpu_engine.methods.registry import method_of
from tpu_engine.models.setup import Weights
from tpu_engine.protocol.job import RunJob
from tpu_engine.protocol.progress import Progress
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.scoring import CORPUS_METRICS
from tpu_engine.recipe.user_code import short_name
from tpu_engine.storage.answers import ScoredAnswer
from tpu_engine.weights.sharded_model import ShardedModel

PROMPTS_AT_ONCE = 32


class Case(NamedTuple):
    """A case is a held-out example that is to be answered. Its prompt is all before its last answer."""

    prompt: list[int]
    note: PromptNote
    set_name: str


class Scored(NamedTuple):
    counts: Counts
    answers: list[ScoredAnswer]


def prompts_at_once(recipe: Recipe) -> int:
    return max(PROMPTS_AT_ONCE, recipe.train.rows)


def answer_shape(recipe: Recipe, prompts: list[list[int]], samples: int = 1) -> Shape:
    return Shape(min(len(prompts) * samples, prompts_at_once(recipe)), max(map(len, prompts)))


def answer_ids(model: ShardedModel, weights: Weights, prompts: list[list[int]], sampling: Sampling) -> list[list[int]]:
    """Return the tokens of `sampling.group` answers to each prompt, in order. Every model gets the same draws."""
    shape = answer_shape(model.recipe, prompts, sampling.group)
    engine = engine_for(for_decoding(model.setup, weights), replace(sampling, group=1), shape)
    progress = Progress("writing answers", len(prompts) * sampling.group)
    found = []
    for completion in in_order(engine, sequences_of(enumerate(prompts), sampling, jax.random.key(model.recipe.seed))):
        found.append(completion.ids)
        progress.advance()
    return found


def greedy(chat: ChatFormat, most: int, stops: tuple[str, ...] = ()) -> Sampling:
    """Return the settings for an answer of up to `most` tokens, which ends with the token that completes a stop."""
    stop_strings = StopStrings(stops, partial(chat.tokenizer.decode, skip_special_tokens=True)) if stops else None
    return Sampling(most, chat.stop_ids, stop_strings=stop_strings)


def answer(
    model: ShardedModel,
    weights: Weights,
    chat: ChatFormat,
    prompts: list[list[int]],
    most: int,
    raw: bool | None = None,
) -> list[Reply]:
    """Answer prompts greedily. `raw` is as for `ChatFormat.read`."""
    written = answer_ids(model, weights, prompts, greedy(chat, most))
    return [chat.read(prompt, ids, raw=raw) for prompt, ids in zip(prompts, written, strict=True)]


def score_answers(job: RunJob, model: ShardedModel, weights: Weights, chat: ChatFormat, rows: Rows) -> Scored:
    settings = job.recipe.evaluate
    cases = held_out_cases(job.recipe, chat, rows)
    replies = answer(model, weights, chat, [case.prompt for case in cases], settings.answer_length)
    counts = {short_name(metric): _counts(job, metric, cases, replies) for metric in settings.metrics}
    answers = []
    for place, (case, reply) in enumerate(zip(cases, replies, strict=True)):
        scores = intervals.point_scores({name: each[place : place + 1] for name, each in counts.items()})
        answers.append(scored_answer(case.note, reply, scores, case.set_name))
    if settings.samples:
        sampled = _score_samples(job, model, weights, chat, cases)
        counts |= sampled.counts
        answers += sampled.answers
    return Scored(intervals.with_sets(counts, [case.set_name for case in cases]), answers)


def pass_at(k: int, samples: int, passed: int) -> float:
    """Return the chance that k of the samples, drawn without replacement, include one that passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def _score_samples(job: RunJob, model: ShardedModel, weights: Weights, chat: ChatFormat, cases: list[Case]) -> Scored:
    settings = job.recipe.evaluate
    samples = settings.samples
    assert samples and settings.pass_metric
    sampling = Sampling(settings.answer_length, chat.stop_ids, settings.temperature, group=samples)
    repeated = [case for case in cases for _ in range(samples)]
    written = answer_ids(model, weights, [case.prompt for case in cases], sampling)
    replies = [chat.read(case.prompt, ids) for case, ids in zip(repeated, written, strict=True)]
    values = [value for value, _ in _counts(job, settings.pass_metric, repeated, replies)]
    answers = []
    for place, (case, reply, value) in enumerate(zip(repeated, replies, values, strict=True)):
        scores = {short_name(settings.pass_metric): value}
        answers.append(scored_answer(case.note, reply, scores, case.set_name, sample=place % samples))
    passed = [sum(value > 0 for value in values[start : start + samples]) for start in range(0, len(values), samples)]
    counts = {f"pass@{k}": [[pass_at(k, samples, count), 1] for count in passed] for k in pass_sizes(samples)}
    return Scored(counts, answers)


def _counts(job: RunJob, metric: str, cases: list[Case], replies: list[Reply]) -> list[list[float]]:
    notes = [case.note for case in cases]
    if metric in CORPUS_METRICS:
        texts = [reply.content.strip() for reply in replies]
        return intervals.ngram_counts(metric, texts, [note["answer"] or "" for note in notes])
    stripped = [replace(reply, completion=reply.completion.strip()) for reply in replies]
    values = functions.load(metric, job.code)(notes, stripped, [case.prompt for case in cases])
    if not all(map(math.isfinite, values)):
        raise PodtuneError(f"{metric} gave a number that is not finite")
    return [[value, 1] for value in values]


def held_out_cases(recipe: Recipe, chat: ChatFormat, rows: Rows) -> list[Case]:
    """Choose the examples that are to be answered, evenly from each set."""
    rows_are_prompts = method_of(recipe).example_type.prompts_only
    set_names = rows.set_names()
    by_set: dict[str, list[int]] = {}
    for index in rows.noted():
        by_set.setdefault(set_names[index], []).append(index)
    chosen = [index for each in by_set.values() for index in spread_evenly(each, recipe.evaluate.max_generated)]
    return [_case(rows, index, chat, rows_are_prompts, set_names[index]) for index in chosen]


def _case(rows: Rows, index: int, chat: ChatFormat, rows_are_prompts: bool, set_name: str) -> Case:
    tokens = rows.example(index)
    note = rows.note(index)
    if rows_are_prompts:
        return Case(rows.prompt(index), note, set_name)
    tokens = tokens[tokens["branches"] < 2]
    start = last_answer_start(tokens)
    prompt = rows.prompt(index, tokens["ids"][:start])
    if note["answer"] is None:  # It calls a tool, and only the template knows how that is written.
        own_ids = tokens["ids"][start:][tokens["supervised"][start:]]
        note["answer"] = chat.read(prompt, own_ids.tolist()).content.strip()
    return Case(prompt, note, set_name)
