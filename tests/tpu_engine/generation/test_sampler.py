from dataclasses import replace

import jax
import numpy as np
import pytest

from tests import tiny
from tests.engine import Engine
from tests.marks import slow
from tests.tpu_engine.generation.whole_pass import assert_same_completions
from tests.tpu_engine.models import cases
from tpu_engine.generation import draws
from tpu_engine.generation.decoding import Extras, decoding_programs
from tpu_engine.generation.draws import pick
from tpu_engine.generation.sampler import Shape, engine_for, generate, in_order, sequences_of
from tpu_engine.generation.sequences import Sampling
from tpu_engine.generation.weights import for_decoding
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.inputs import CAUSAL, Tokens
from tpu_engine.models.kernels import kv_cache

PROMPTS = [[1, 50, 60], [1], list(range(3, 40))]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    recipe = tiny.write_project(tmp_path_factory.mktemp("sampler"))
    tiny.write_model(recipe.with_name("model"), tie_word_embeddings=False)
    return Engine(recipe)


def test_cached_greedy_output_is_that_of_a_whole_pass(engine):
    setup, weights = engine.model().setup, engine.start_weights()
    completions, ids = generate(setup, weights, PROMPTS, Sampling(12)), np.zeros((3, 49), int)
    for row, prompt, completion in zip(ids, PROMPTS, completions, strict=True):
        row[: len(prompt) + 12] = prompt + completion.ids
    model = Decoder(setup, weights)
    log_probs = jax.nn.log_softmax(model.head(model(Tokens(ids, np.tile(np.arange(49), (3, 1)), np.ones_like(ids)))))
    for row, prompt, completion in zip(np.asarray(log_probs), PROMPTS, completions, strict=True):
        assert row[len(prompt) - 1 :][:12].argmax(-1).tolist() == completion.ids
        np.testing.assert_allclose(row[len(prompt) - 1 :][:12].max(-1), completion.log_probs, atol=1e-5)

    stop = completions[0].ids[3]
    stopped = generate(setup, weights, PROMPTS, Sampling(12, (stop,)))
    assert [c.ids for c in stopped] == [c.ids[: [*c.ids, stop].index(stop) + 1] for c in completions]
    rough = generate(setup, weights, PROMPTS, Sampling(12, int8_cache=True))
    gaps = [abs(a.log_probs[1] - b.log_probs[1]) for a, b in zip(rough, completions, strict=True)]
    assert 0 < max(gaps) < 0.05


def test_a_prompts_draws_depend_on_its_number_and_lengths_compile_nothing(engine):
    setup, weights, sampling = engine.model().setup, engine.start_weights(), Sampling(6, temperature=1.0, group=2)
    together = generate(setup, weights, PROMPTS, sampling, shape=Shape(3, 40))
    sampler = engine_for(for_decoding(setup, weights), sampling, Shape(3, 40))
    decode = decoding_programs(sampler.model.setup, sampler.limit, Extras()).decode
    alone = list(in_order(sampler, sequences_of([(1, PROMPTS[1])], sampling)))
    assert alone == together[2:4] and alone[0].ids != alone[1].ids
    assert decode._cache_size() == 1


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({"temperature": 1.0}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1.0, "top_k": 2}, [0, 4, 0, 3]),
        ({"temperature": 1.0, "top_p": 0.75}, [0, 4, 2, 3]),
        ({"temperature": 1.0, "top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
    ],
)
def test_draws_follow_the_filtered_distribution(settings, shares):
    logits, keys = np.log(np.tile([0.1, 0.4, 0.2, 0.3], (4000, 1))), jax.random.split(jax.random.key(0), 4000)
    drawn = np.bincount(pick(logits, keys, **{"top_k": 0, "top_p": 1.0} | settings)[0], minlength=4) / 4000
    np.testing.assert_allclose(drawn, np.divide(shares, sum(shares)), atol=0.03)
    assert (drawn > 0).tolist() == [share > 0 for share in shares]


@pytest.mark.parametrize("seed", range(5))
def test_the_filters_keep_what_a_sort_would(seed):
    rng = np.random.default_rng(seed)
    log_probs = np.asarray(jax.nn.log_softmax(rng.normal(0, 3, (32, 500)).astype(np.float32)))
    top_ks, top_ps = rng.choice([0, 1, 7, 50, 9999], (32, 1)), rng.choice([0, 0.3, 0.9, 1], (32, 1))
    kept = np.isfinite(jax.jit(draws._keep_top)(log_probs, top_ks, top_ps))
    for row, (top_k,), (top_p,), found in zip(log_probs, top_ks, top_ps, kept, strict=True):
        best = np.argsort(-row)[: top_k or None]
        shares = np.exp(row[best].astype(float)) / np.exp(row[best].astype(float)).sum()
        count = len(best) if top_p == 1 else np.searchsorted(shares.cumsum(), top_p) + 1
        assert set(np.flatnonzero(found)) == set(best[:count])


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "int8"),
    [("gemma2", True), ("gpt_oss", False), ("mpt", False), *(slow(name, False) for name in ("t5", "gemma4"))],
)
def test_a_cache_read_in_blocks_gives_what_one_read_gives(monkeypatch, family, int8):
    setup, weights = cases.random_model(cases.FAMILIES[family])
    prompts, sampling = [list(range(3, 63)), [1, 5]], Sampling(15, int8_cache=int8)
    monkeypatch.setitem(kv_cache.SLOTS_PER_READ, "cpu", 256)
    expected = generate(setup, weights, prompts, sampling)
    monkeypatch.setitem(kv_cache.SLOTS_PER_READ, "cpu", 24)
    assert_same_completions(generate(replace(setup, dropout=False), weights, prompts, sampling), expected)


def test_the_part_of_the_cache_that_is_not_filled_is_not_read():
    slots = 4 * kv_cache.SLOTS_PER_READ["cpu"]
    values = np.ones((1, 1, 1, slots, 4), np.float32)
    values[..., slots // 2 :, :] = np.nan
    position = np.full((1, 1), slots // 2 - 1)
    tokens = Tokens(position, position, np.ones_like(position))
    q = np.ones((1, 1, 2, 4), np.float32)
    out = kv_cache.attend_to_cache(q, {"k": values, "v": values}, 0, tokens, CAUSAL, cases.mesh())
    np.testing.assert_allclose(out, 1)
