"""The model answers each held-out prompt greedily, and is scored against the row's own answer."""

import math
from dataclasses import replace
from functools import partial

from tpu_engine.data.chat.format import ChatFormat
from tpu_engine.data.chat.reply_reader import Reply
from tpu_engine.data.encoding.example_types import last_answer_start
from tpu_engine.data.packed.holdout import spread_evenly
from tpu_engine.data.rows import PromptNote, Rows
from tpu_engine.errors import PodtuneError
from tpu_engine.evaluation.intervals import Counts, ngram_counts
from tpu_engine.generation.graders import functions
from tpu_engine.generation.sampler import Shape, engine_for, in_order, sequences_of
from tpu_engine.generation.sequences import Sampling, StopStrings
from tpu_engine.generation.weights import for_decoding
from tpu_engine.methods.registry import method_of
from tpu_engine.models.setup import Weights
from tpu_engine.protocol.job import RunJob
from tpu_engine.protocol.progress import Progress
from tpu_engine.recipe import Recipe
from tpu_engine.weights.sharded_model import ShardedModel

PROMPTS_AT_ONCE = 32


def prompts_at_once(recipe: Recipe) -> int:
    return max(PROMPTS_AT_ONCE, recipe.train.rows)


def answer_shape(recipe: Recipe, prompts: list[list[int]]) -> Shape:
    return Shape(min(len(prompts), prompts_at_once(recipe)), max(map(len, prompts)))


def answer(
    model: ShardedModel,
    weights: Weights,
    chat: ChatFormat,
    prompts: list[list[int]],
    most: int,
    raw: bool | None = None,
    stops: tuple[str, ...] = (),
) -> list[Reply]:
    """Answer prompts greedily, up to the token that completes any of `stops`. `raw` is as for `ChatFormat.read`."""
    stop_strings = StopStrings(stops, partial(chat.tokenizer.decode, skip_special_tokens=True)) if stops else None
    sampling = Sampling(most, chat.stop_ids, stop_strings=stop_strings)
    progress = Progress("writing answers", len(prompts))
    engine = engine_for(for_decoding(model.setup, weights), sampling, answer_shape(model.recipe, prompts))
    replies = []
    for prompt, found in zip(prompts, in_order(engine, sequences_of(enumerate(prompts), sampling)), strict=True):
        replies.append(chat.read(prompt, found.ids, raw=raw))
        progress.advance()
    return replies


def generation_counts(job: RunJob, model: ShardedModel, weights: Weights, chat: ChatFormat, rows: Rows) -> Counts:
    settings = job.recipe.evaluate
    cases = held_out_cases(job.recipe, chat, rows)
    notes = [note for _, note in cases]
    replies = answer(model, weights, chat, [ids for ids, _ in cases], settings.answer_length)
    replies = [replace(reply, completion=reply.completion.strip()) for reply in replies]
    texts = [reply.content.strip() for reply in replies]
    counts: Counts = {}
    for metric in settings.metrics:
        if metric in ("bleu", "chrf"):
            counts[metric] = ngram_counts(metric, texts, [note["answer"] or "" for note in notes])
        elif all(map(math.isfinite, values := functions.load(metric, job.code)(notes, replies))):
            counts[metric.rpartition(":")[2]] = [[value, 1] for value in values]
        else:
            raise PodtuneError(f"{metric} gave a number that is not finite")
    return counts


def held_out_cases(recipe: Recipe, chat: ChatFormat, rows: Rows) -> list[tuple[list[int], PromptNote]]:
    """Return the prompt and the note of each example that is to be answered."""
    rows_are_prompts = method_of(recipe).example_type.prompts_only
    chosen = spread_evenly(rows.noted(), recipe.evaluate.max_generated)
    return [_case(rows, index, chat, rows_are_prompts) for index in chosen]


def _case(rows: Rows, index: int, chat: ChatFormat, rows_are_prompts: bool) -> tuple[list[int], PromptNote]:
    """Return an example's prompt, which is all before its last answer, and its note."""
    tokens = rows.example(index)
    note = rows.note(index)
    if rows_are_prompts:
        return tokens["ids"].tolist(), note
    tokens = tokens[tokens["branches"] < 2]
    start = last_answer_start(tokens)
    prompt = tokens["ids"][:start].tolist()
    if note["answer"] is None:  # It calls a tool, and only the template knows how that is written.
        answer_ids = tokens["ids"][start:][tokens["supervised"][start:]]
        note["answer"] = chat.read(prompt, answer_ids.tolist()).content.strip()
    return prompt, note
