"""lm-evaluation-harness tasks, through an adapter on our scorer and sampler. It needs the `benchmarks` extra."""

import math
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from lm_eval import simple_evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from tpu_engine.errors import BadInput
from tpu_engine.evaluation.generated import answer
from tpu_engine.evaluation.intervals import Counts
from tpu_engine.hardware.sharding import constrain, shards
from tpu_engine.methods.batches import row_width
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.inputs import Tokens
from tpu_engine.models.scorer import score
from tpu_engine.models.setup import Setup, Weights
from tpu_engine.weights.sharded_model import ShardedModel


class HarnessModel(TemplateLM):
    def __init__(self, model: ShardedModel, weights: Weights, tokenizer: Any) -> None:
        super().__init__()
        self.model = model
        self.weights = weights
        self.tokenizer = tokenizer
        self.max_length = model.context

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens is not False)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        setup = self.model.setup
        found: dict[int, tuple[float, bool]] = {}
        rows = [((context + ending)[-self.max_length - 1 :], len(ending)) for _, context, ending in requests]
        order = sorted(range(len(rows)), key=lambda i: len(rows[i][0]))
        count = math.lcm(8, shards(setup.mesh, "batch"))
        for part in (order[start : start + count] for start in range(0, len(order), count)):
            width = row_width(max(64, 1 << (len(rows[part[-1]][0]) - 1).bit_length()), setup)
            ids, segments, labels = np.zeros((3, count, width), np.int32)
            for row, (tokens, size) in enumerate(rows[i] for i in part):
                ids[row, : len(tokens)] = tokens
                segments[row, : len(tokens)] = 1
                labels[row, len(tokens) - size : len(tokens)] = 1
            sums, greedy = jax.device_get(_likelihoods(setup, self.weights, ids, segments, labels > 0))
            found |= {i: (float(sums[row]), bool(greedy[row])) for row, i in enumerate(part)}
        return [found[i] for i in range(len(rows))]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        def total(text: str) -> float:
            windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1)
            return sum(
                found for found, _ in self._loglikelihood_tokens([(None, *make_disjoint_window(w)) for w in windows])
            )

        return [total(request.args[0]) for request in requests]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        options = [request.args[1] for request in requests]
        if any(option.get("do_sample") for option in options):
            raise BadInput("evaluate.tasks: a task asks for sampling, and only greedy generation is supported")
        limits = [option.get("max_gen_toks", 256) for option in options]
        texts: dict[int, str] = {}
        for most in sorted(set(limits)):
            part = [i for i, limit in enumerate(limits) if limit == most]
            prompts = [self.tok_encode(requests[i].args[0])[most - self.max_length :] for i in part]
            texts |= dict(zip(part, answer(self.model, self.weights, self.tokenizer, prompts, most), strict=True))
        for i, option in enumerate(options):
            for stop in filter(None, [until] if isinstance(until := option.get("until", []), str) else until):
                texts[i] = texts[i].partition(stop)[0]
        return [texts[i] for i in range(len(requests))]


@partial(jax.jit, static_argnums=0)
def _likelihoods(setup: Setup, weights: Weights, ids: Array, segments: Array, labels: Array) -> tuple[Array, Array]:
    model = Decoder(setup, weights)
    hidden = model(Tokens(ids, segments.cumsum(1) - 1, segments))
    # Near temperature 0, only the likeliest token keeps a probability above a half.
    greedy = (score(model, hidden, ids, labels, 1e-6) > -math.log(2)).all(1)
    return constrain(score(model, hidden, ids, labels).sum(1), setup.mesh), constrain(greedy, setup.mesh)


def task_counts(model: ShardedModel, weights: Weights, tokenizer: Any) -> Counts:
    """Named TASK/METRIC, or TASK/FILTER/METRIC. A score that is no mean over documents is one row: no interval."""
    settings = model.recipe.evaluate
    manager = TaskManager(include_path=settings.task_folder, include_defaults=not settings.task_folder)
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
