import jax
import numpy as np
import pytest

from tests import tiny
from tests.engine import Engine
from tpu_engine.models import sampler
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.inputs import Tokens
from tpu_engine.models.sampler import Sampling, generate, pick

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


def test_a_prompts_draws_do_not_depend_on_its_company_and_lengths_compile_nothing(engine):
    setup, weights, sampling = engine.model().setup, engine.start_weights(), Sampling(6, temperature=1.0, group=2)
    together = generate(setup, weights, PROMPTS, sampling, shape=(3, 40))
    compiled = sampler.sample._cache_size()
    alone = generate(setup, weights, PROMPTS[1:2], sampling, shape=(3, 40), names=[1])
    assert [c.ids for c in alone] == [c.ids for c in together[2:4]] and alone[0].ids != alone[1].ids
    assert sampler.sample._cache_size() == compiled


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
