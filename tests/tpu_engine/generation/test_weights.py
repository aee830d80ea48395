"""Decoding leaves every weight in its shards, and gives the tokens that one device gives."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from benchmarks.sampling_traffic import a_token
from tests.marks import extra, slow
from tests.tpu_engine.generation.whole_pass import assert_same_completions
from tests.tpu_engine.models import cases
from tpu_engine.generation.sampler import Shape, engine_for, generate, in_order, sequences_of
from tpu_engine.generation.sequences import Sampling
from tpu_engine.generation.weights import copies, for_decoding
from tpu_engine.models.spec.config import with_defaults
from tpu_engine.models.spec.lora import is_factor
from tpu_engine.recipe import Recipe
from tpu_engine.weights.sharded_model import ShardedModel

PROMPTS = [[1, 50, 0, 60], [1, 0], [*range(3, 40), 0]]
SAMPLING = Sampling(8, temperature=1.0, top_k=20, top_p=0.9, group=2)
LORA = {"lora": {"rank": 2}}


def model_on(config, axes, settings):
    recipe = Recipe.model_validate({"model": {"source": "random/weights", **settings}, "store": "/"})
    return ShardedModel.on(cases.mesh(**axes), recipe, with_defaults(config, "a test"))


def random_weights(model):
    """Place the same numbers as the model wants them, whatever its mesh."""
    values = cases.random_model(model.config)[1]
    rng = np.random.default_rng(0)
    values |= {name: 0.1 * rng.standard_normal(spec.shape, np.float32) for name, spec in model.added_specs().items()}
    wanted = model.frozen() | model.trained()
    return {name: jax.device_put(values[name], like.sharding) for name, like in wanted.items()}


@pytest.mark.parametrize(
    ("config", "axes", "settings"),
    [
        slow(cases.FAMILIES["llama"], {"dp": 2, "fsdp": 4}, {}),
        slow(cases.shallow("qwen3_5_moe"), {"fsdp": 4, "sp": 2}, LORA),
        extra(cases.FAMILIES["gpt_oss"], {"fsdp": 2, "tp": 2}, LORA),
        extra(cases.FAMILIES["t5"], {"dp": 2, "fsdp": 2, "tp": 2}, {}),
        slow(
            cases.FAMILIES["nemotron_h"],
            {"fsdp": 2, "tp": 2, "sp": 2},
            {"lora": {"targets": ["all-linear", "experts"]}},
        ),
        slow(cases.FAMILIES["deepseek_v3"], {"fsdp": 4, "tp": 2}, LORA),
    ],
    ids=["llama", "qwen3_5_moe", "gpt_oss", "t5", "nemotron_h", "deepseek_v3"],
)
def test_a_mesh_gives_what_one_device_gives(config, axes, settings):
    def sampled(axes):
        model = model_on(config, axes, settings)
        return generate(model.setup, random_weights(model), PROMPTS * 3, SAMPLING, shape=Shape(2, 38))

    assert_same_completions(sampled(axes), sampled({}))


def test_a_frozen_base_is_used_where_it_lies():
    model = model_on(cases.shallow("qwen3_5_moe"), {"fsdp": 4, "tp": 2}, LORA)
    weights = random_weights(model)
    assert all(map(is_factor, copies(model.setup, weights)))

    def buffers(x):
        return [shard.data.unsafe_buffer_pointer() for shard in x.addressable_shards]

    decoding = for_decoding(model.setup, weights).weights
    assert all(buffers(decoding[name]) == buffers(weights[name]) for name in model.frozen())


WIDE = {"hidden_size": 512, "intermediate_size": 2048, "head_dim": 128}
WIDE_LATENT = {"hidden_size": 512, "intermediate_size": 2048, "q_lora_rank": 64, "kv_lora_rank": 64, "v_head_dim": 64}
RECURRENT = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "num_hidden_layers": 2}


@pytest.mark.parametrize(
    ("config", "axes", "settings"),
    [
        (cases.FAMILIES["llama"] | WIDE, {"fsdp": 8}, {}),
        slow(cases.FAMILIES["llama"] | WIDE, {"fsdp": 2, "tp": 2, "sp": 2}, LORA | {"quantize": "int8"}),
        slow(cases.FAMILIES["llama"] | WIDE | {"intermediate_size": 1536}, {"fsdp": 8}, LORA | {"quantize": "int8"}),
        slow(cases.FAMILIES["qwen3_moe"] | WIDE | {"num_experts": 8, "moe_intermediate_size": 256}, {"fsdp": 8}, LORA),
        slow(cases.FAMILIES["qwen3_5_text"] | WIDE | RECURRENT, {"fsdp": 8}, LORA),
        slow(cases.FAMILIES["glm4_moe_lite"] | WIDE_LATENT, {"fsdp": 8}, LORA),
    ],
    ids=["dense", "quantized", "groups that do not divide", "sparse", "recurrent", "latent"],
)
def test_a_token_moves_no_weights(config, axes, settings):
    """A matrix that travelled would add as much for 8 answers as for 16."""
    model = model_on(config, axes, settings)
    weights = model.frozen() | model.trained()
    few, many = (a_token(model.setup, weights, SAMPLING, Shape(prompts, 64)) for prompts in (4, 8))
    assert 0 < many.collective_bytes == pytest.approx(2 * few.collective_bytes, rel=0.02)
    assert few.collective_bytes < sum(x.size for x in jax.tree.leaves(weights)) / 10
    assert few.sorted_values < config["vocab_size"]


@pytest.mark.parametrize("family", [slow("llama"), slow("qwen3_5_moe")])
def test_weights_on_the_hosts_are_read_once_for_many_tokens_and_give_their_own(family):
    model = model_on(cases.shallow(family), {"fsdp": 2}, LORA | {"quantize": "int8"}).unquantized()
    plain = replace(model, frozen_format="plain")
    sampling = Sampling(40, temperature=1.0)
    engine = engine_for(for_decoding(model.setup, random_weights(model)), sampling, Shape(2, 38))
    found = list(in_order(engine, sequences_of(enumerate(PROMPTS), sampling)))
    assert_same_completions(found, generate(plain.setup, random_weights(plain), PROMPTS, sampling))
    assert engine.model.draft and engine.work.visits <= 12
