"""lm-evaluation-harness tasks run through an adapter on our scorer and sampler. They need the `benchmarks` extra."""

import math
import numbers
from typing import Any

import jax
import numpy as np
from lm_eval import simple_evaluate
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from tpu_engine.data.chat.format import ChatFormat
from tpu_engine.evaluation.generated import Scored, answer_ids, greedy
from tpu_engine.evaluation.harness_tasks import TemplatedModel, find_tasks, generation_of, task_options
from tpu_engine.evaluation.intervals import Counts
from tpu_engine.evaluation.likelihoods import endings_at_once, likelihoods
from tpu_engine.methods.batches import coarse_width
from tpu_engine.models.setup import Weights
from tpu_engine.protocol.progress import Progress
from tpu_engine.storage.answers import ScoredAnswer
from tpu_engine.weights.sharded_model import ShardedModel

Continuation = tuple[list[int], list[int]]
"""A request has the token ids of a context, and those of the ending that is scored after it."""


class HarnessModel(TemplatedModel):
    """The harness puts its three kinds of request to a model through this adapter."""

    def __init__(self, model: ShardedModel, weights: Weights, chat: ChatFormat) -> None:
        super().__init__(chat)
        tokenizer = chat.tokenizer
        self.model = model
        self.weights = weights
        self.tokenizer = tokenizer
        asked = model.recipe.evaluate.think_end_token
        self.think_end = chat.end_of_reasoning if asked is None else asked
        self.max_length = model.context
        # This token is the context of a text that has no other.
        self.start_id = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        return self._score([self._tokenize(*request.args) for request in requests])

    def _tokenize(self, context: str, ending: str) -> Continuation:
        """Tokenize a context and its ending as the harness's own models do, so that the scores can be compared.

        The two are tokenized as one text, and any white space between them is scored with the ending.
        """
        if context:
            context_ids = self._encode(context.rstrip())
            return context_ids, self._encode(context + ending)[len(context_ids) :]
        ids = self.tokenizer.encode(ending, add_special_tokens=False)
        has_start = ids[:1] == [self.start_id]
        return [self.start_id], ids[1:] if has_start else ids

    def _encode(self, text: str) -> list[int]:
        """Tokenize a text, which gets no second start token if a template has written one."""
        has_start = text.startswith(self.tokenizer.decode(self.start_id))
        return self.tokenizer.encode(text, add_special_tokens=not has_start)

    def _score(self, continuations: list[Continuation]) -> list[tuple[float, bool]]:
        """Return each ending's log-likelihood, and whether greedy decoding would have written it."""
        setup = self.model.setup
        found: dict[int, tuple[float, bool]] = {}
        rows = [((context + ending)[-self.max_length - 1 :], len(ending)) for context, ending in continuations]
        order = sorted(range(len(rows)), key=lambda i: len(rows[i][0]))
        count = endings_at_once(setup)
        progress = Progress("scoring a task's endings", len(rows))
        for part in (order[start : start + count] for start in range(0, len(order), count)):
            width = coarse_width(len(rows[part[-1]][0]), setup)
            ids, segments, labels = np.zeros((3, count, width), np.int32)
            for row, (tokens, size) in enumerate(rows[i] for i in part):
                ids[row, : len(tokens)] = tokens
                segments[row, : len(tokens)] = 1
                labels[row, len(tokens) - size : len(tokens)] = 1
            sums, is_greedy = jax.device_get(likelihoods(setup, self.weights, ids, segments, labels > 0))
            found |= {i: (float(sums[row]), bool(is_greedy[row])) for row, i in enumerate(part)}
            progress.advance(len(part))
        return [found[i] for i in range(len(rows))]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        texts = []
        for request in requests:
            ids = self._encode(request.args[0])
            windows = get_rolling_token_windows(ids, self.start_id, self.max_length, 1)
            texts.append([make_disjoint_window(window) for window in windows])
        scores = iter(self._score([window for windows in texts for window in windows]))
        return [sum(next(scores)[0] for _ in windows) for windows in texts]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        generations = [generation_of(request, self.max_length) for request in requests]
        # Reasoning may hold a stop string, so an answer that may have some is cut only afterwards.
        limits = [(each.max_new_tokens, () if self.think_end else tuple(each.stops)) for each in generations]
        texts: dict[int, str] = {}
        for most, stops in sorted(set(limits)):
            part = [i for i, limit in enumerate(limits) if limit == (most, stops)]
            prompts = [self._encode(requests[i].args[0])[most - self.max_length :] for i in part]
            written = answer_ids(self.model, self.weights, prompts, greedy(self.chat, most, stops))
            texts |= {i: self._after_reasoning(ids) for i, ids in zip(part, written, strict=True)}
        for i, generation in enumerate(generations):
            for stop in generation.stops:
                texts[i] = texts[i].partition(stop)[0]
        return [texts[i] for i in range(len(requests))]

    def _after_reasoning(self, ids: list[int]) -> str:
        """Decode what follows the last end mark. A special token is looked for as one, since decoding drops it."""
        ends = [i for i, token in enumerate(self.tokenizer.convert_ids_to_tokens(ids)) if token == self.think_end]
        answer = ids[max(ends, default=-1) + 1 :]
        text = self.tokenizer.decode([x for x in answer if x not in self.chat.stop_ids], skip_special_tokens=True)
        return text.rpartition(self.think_end)[2].lstrip() if self.think_end else text


def score_tasks(model: ShardedModel, weights: Weights, chat: ChatFormat, folder: str | None) -> Scored:
    settings = model.recipe.evaluate
    found: Any = simple_evaluate(
        HarnessModel(model, weights, chat),
        task_manager=find_tasks(settings, folder),
        limit=settings.task_limit,
        **task_options(settings, chat),
    )
    answers = [answer for task, samples in found["samples"].items() for answer in _answers(task, samples)]
    return Scored(_counts(found), answers)


def _score_name(task: str, variant: str, metric: str) -> str:
    return f"{task}/{metric}" if variant == "none" else f"{task}/{variant}/{metric}"


def _counts(found: Any) -> Counts:
    """Name each score TASK/METRIC or TASK/FILTER/METRIC. One that is no mean is one row, and so has no interval."""
    counts = {}
    for task, results in found["results"].items():
        for key, value in results.items():
            metric, comma, variant = key.partition(",")
            if not comma or metric.endswith("_stderr"):
                continue
            each = [sample.get(metric) for sample in found["samples"].get(task, ()) if sample["filter"] == variant]
            if metric == "perplexity":  # The counts of a score of this name are logarithms.
                each = [math.log(value)]
            elif not (each and all(map(np.isscalar, each)) and np.isclose(np.mean(each), value)):
                each = [value]
            counts[_score_name(task, variant, metric)] = [[float(x), 1] for x in each]
    return counts


def _answers(task: str, samples: list[Any]) -> list[ScoredAnswer]:
    """Return what the model wrote for each document or, of several endings, the one that it finds likeliest."""
    by_document: dict[int, ScoredAnswer] = {}
    for sample in samples:
        results = [each[0] for each in sample["resps"]]
        prompt = sample["arguments"][0][0]
        reference = sample["target"]
        if isinstance(results[0], str):
            text = results[0]
        elif len(results) > 1:
            endings = [ending for _, ending in sample["arguments"]]
            text = endings[results.index(max(results))]
            reference = dict(enumerate(endings)).get(reference, reference) if isinstance(reference, int) else reference
        else:
            continue
        document = sample["doc_id"]
        blank = ScoredAnswer(
            task=task, document=document, prompt=prompt, reference=str(reference), generated=text, scores={}
        )
        scores = by_document.setdefault(document, blank)["scores"]
        for metric in sample["metrics"]:
            if isinstance(sample[metric], numbers.Real | np.bool_):
                scores[_score_name(task, sample["filter"], metric)] = float(sample[metric])
    return list(by_document.values())
