"""Drives the server's batcher in the test's own process."""

import queue

import jax

from tpu_engine.generation.batcher import Batcher, GenerationRequest
from tpu_engine.generation.sampler import Shape, generate
from tpu_engine.generation.sequences import FinishReason, Sampling, Seed, TokenSequence
from tpu_engine.generation.weights import for_decoding


def batched_answers(setup, weights, requests):
    """For requests of (prompt, new tokens): their answers from a batcher of two rows, and each one alone."""
    batcher = Batcher(for_decoding(setup, weights), 512, max_running=2, max_waiting=len(requests))
    inboxes = [queue.Queue() for _ in requests]
    samplings = [Sampling(new, temperature=1.0) for _, new in requests]
    for seed, (prompt, _) in enumerate(requests):
        sequence = TokenSequence(list(prompt), samplings[seed], Seed((0, seed), 0))
        assert batcher.submit([GenerationRequest(sequence, inboxes[seed].put)])
    batched, alone = [], []
    for seed, (prompt, new) in enumerate(requests):
        batched.append([inboxes[seed].get(timeout=120).id for _ in range(new)])
        assert inboxes[seed].get(timeout=120) is FinishReason.LENGTH
        [completion] = generate(setup, weights, [prompt], samplings[seed], jax.random.key(seed), Shape(1, 512 - new))
        alone.append(completion.ids)
    return batched, alone
