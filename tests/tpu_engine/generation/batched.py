"""Drives the server's batcher in the test's own process."""

import queue
from types import SimpleNamespace

import jax

from tpu_engine.generation.batcher import Batcher, FinishReason, GenerationRequest
from tpu_engine.generation.sampler import generate
from tpu_engine.generation.sequences import Sampling
from tpu_engine.inference import LoadedModel


def batched_answers(setup, weights, requests):
    """For requests of (prompt, new tokens): their answers from a batcher of two rows, and each one alone."""
    batcher = Batcher(
        LoadedModel(setup, weights, SimpleNamespace(stop_ids=()), 512), max_running=2, max_waiting=len(requests)
    )
    inboxes = [queue.Queue() for _ in requests]
    for seed, (prompt, new) in enumerate(requests):
        assert batcher.submit(GenerationRequest(prompt, new, 1.0, 0, 1.0, seed, inboxes[seed].put))
    batched, alone = [], []
    sampling = Sampling(max(new for _, new in requests), temperature=1.0)
    shape = (1, max(len(prompt) for prompt, _ in requests))
    for seed, (prompt, new) in enumerate(requests):
        batched.append([inboxes[seed].get(timeout=120) for _ in range(new)])
        assert inboxes[seed].get(timeout=120) is FinishReason.LENGTH
        [completion] = generate(setup, weights, [prompt], sampling, jax.random.key(seed), shape)
        alone.append(completion.ids[:new])
    return batched, alone
