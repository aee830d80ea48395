"""lm-evaluation-harness tasks run through an adapter on our scorer and sampler. They need the `benchmarks` extra."""

from typing import Any

import jax
import numpy as np
from lm_eval import simple_evaluate
from lm_eval.api.model import LM
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from tpu_engine.data.chat.format import ChatFormat
from tpu_engine.evaluation.generated import answer
from tpu_engine.evaluation.harness_tasks import find_tasks, generation_of
from tpu_engine.evaluation.intervals import Counts
from tpu_engine.evaluation.likelihoods import endings_at_once, likelihoods
from tpu_engine.methods.batches import coarse_width
from tpu_engine.models.setup import Weights
from tpu_engine.protocol.progress import Progress
from tpu_engine.recipe.data import Data
from tpu_engine.weights.sharded_model import ShardedModel

Continuation = tuple[list[int], list[int]]
"""A request has the token ids of a context, and those of the ending that is scored after it."""


class HarnessModel(LM):
    """The harness puts its three kinds of request to a model through this adapter."""

    def __init__(self, model: ShardedModel, weights: Weights, tokenizer: Any) -> None:
        super().__init__()
        self.model = model
        self.weights = weights
        self.tokenizer = tokenizer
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
            context_ids = self.tokenizer.encode(context.rstrip())
            return context_ids, self.tokenizer.encode(context + ending)[len(context_ids) :]
        ids = self.tokenizer.encode(ending, add_special_tokens=False)
        has_start = ids[:1] == [self.start_id]
        return [self.start_id], ids[1:] if has_start else ids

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
            sums, greedy = jax.device_get(likelihoods(setup, self.weights, ids, segments, labels > 0))
            found |= {i: (float(sums[row]), bool(greedy[row])) for row, i in enumerate(part)}
            progress.advance(len(part))
        return [found[i] for i in range(len(rows))]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        texts = []
        for request in requests:
            ids = self.tokenizer.encode(request.args[0])
            windows = get_rolling_token_windows(ids, self.start_id, self.max_length, 1)
            texts.append([make_disjoint_window(window) for window in windows])
        scores = iter(self._score([window for windows in texts for window in windows]))
        return [sum(next(scores)[0] for _ in windows) for windows in texts]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        generations = [generation_of(request, self.max_length) for request in requests]
        limits = [(generation.max_new_tokens, tuple(generation.stops)) for generation in generations]
        chat = ChatFormat(self.tokenizer, Data())
        texts: dict[int, str] = {}
        for most, stops in sorted(set(limits)):
            part = [i for i, limit in enumerate(limits) if limit == (most, stops)]
            prompts = [self.tokenizer.encode(requests[i].args[0])[most - self.max_length :] for i in part]
            replies = answer(self.model, self.weights, chat, prompts, most, raw=True, stops=stops)
            texts |= {i: reply.content for i, reply in zip(part, replies, strict=True)}
        for i, generation in enumerate(generations):
            for stop in generation.stops:
                texts[i] = texts[i].partition(stop)[0]
        return [texts[i] for i in range(len(requests))]


def task_counts(model: ShardedModel, weights: Weights, tokenizer: Any, folder: str | None) -> Counts:
    """Run the tasks, and name each score TASK/METRIC or TASK/FILTER/METRIC.

    A score that is no mean over documents is one row, and so has no interval.
    """
    settings = model.recipe.evaluate
    manager = find_tasks(settings, folder)
    adapter = HarnessModel(model, weights, tokenizer)
    found = simple_evaluate(
        adapter, tasks=[*settings.tasks], task_manager=manager, limit=settings.task_limit, bootstrap_iters=0
    )
    counts = {}
    for task, results in (found or {})["results"].items():
        for key, value in results.items():
            metric, comma, variant = key.partition(",")
            if comma and not metric.endswith("_stderr"):
                each = [
                    sample.get(metric)
                    for sample in (found or {})["samples"].get(task, ())
                    if sample["filter"] == variant
                ]
                is_mean = each and all(map(np.isscalar, each)) and np.isclose(np.mean(each), value)
                name = f"{task}/{metric}" if variant == "none" else f"{task}/{variant}/{metric}"
                counts[name] = [[float(x), 1] for x in (each if is_mean else [value])]
    return counts
