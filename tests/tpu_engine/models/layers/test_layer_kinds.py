"""A model of unlike layers, with a recurrent mixer that only this file defines, works as any other does."""

import functools
import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.engine import Engine, tensors
from tests.tpu_engine.generation.batched import batched_answers
from tests.tpu_engine.models import cases
from tests.tpu_engine.models.cases import placed, rows
from tpu_engine.generation.sampler import generate
from tpu_engine.generation.sequences import Sampling
from tpu_engine.models import families
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.families import llama_like, presets
from tpu_engine.models.families.definition import Family, in_layers
from tpu_engine.models.layers.attention import Attention
from tpu_engine.models.layers.kind import LayerCost, LayerKind, LayerOutput, count_weights
from tpu_engine.models.layers.mlp import Mlp
from tpu_engine.models.scoring.scorer import score
from tpu_engine.models.spec.architecture import Architecture
from tpu_engine.models.spec.cost import ModelCost
from tpu_engine.models.spec.rope import plain_rope
from tpu_engine.models.spec.shapes import Spec, StateSpec
from tpu_engine.models.spec.stacks import LayerGroup, uniform_layers
from tpu_engine.models.spec.weight_specs import weight_specs

close = functools.partial(np.testing.assert_allclose, rtol=0, atol=3e-5)


@dataclass(frozen=True, kw_only=True)
class Recurrence(LayerKind):
    """A decaying sum of the example's tokens so far."""

    role = "recurrence"

    width: int

    def linears(self, hidden):
        return {
            "write": Spec((self.width, hidden), ("mlp", "embed")),
            "read": Spec((hidden, self.width), ("embed", "mlp")),
        }

    def parameters(self, hidden):
        return {"decay.weight": Spec((self.width,), (None,))}

    def state_specs(self, size):
        return {"sum": StateSpec((size.rows, self.width), ("rows", "mlp"), "float32")}

    def cost(self, hidden):
        return LayerCost(count_weights(self.linears(hidden)), token_flops=2 * self.width, inner_width=self.width)

    def apply(self, module, inputs):
        tokens, cache = inputs.context.tokens, inputs.cache
        written = module.linear["write"](inputs.x, inputs.seeds)
        decay = jax.nn.sigmoid(2 + module.parameter("decay.weight"))

        def step(state, column):
            new, position, segment = column
            updated = jnp.where(position[:, None] == 0, 0, decay * state) + new
            state = jnp.where(segment[:, None] > 0, updated, state)
            return state, state

        start = cache[self.name]["sum"][inputs.kind_index] if cache is not None else jnp.zeros_like(written[:, 0])
        last, sums = jax.lax.scan(step, start, (written.swapaxes(0, 1), tokens.positions.T, tokens.segments.T))
        if cache is not None:
            cache = cache | {self.name: {"sum": cache[self.name]["sum"].at[inputs.kind_index].set(last)}}
        return LayerOutput(module.linear["read"](jnp.tanh(sums.swapaxes(0, 1)), inputs.seeds), cache)


MLP = Mlp(width=48)
FIRST = (Attention(prefix="first.", heads=2, kv_heads=1, head_dim=12, rope=plain_rope(12)), MLP)
RECURRENT = (Recurrence(width=20), MLP)
ATTENDING = (Attention(heads=4, kv_heads=2, head_dim=8, rope=plain_rope(8)), MLP)
GROUPS = (LayerGroup((FIRST,), 1), LayerGroup((RECURRENT, RECURRENT, ATTENDING), 2))
MODULES = {
    **llama_like.MODULES,
    **in_layers(
        "model.layers", recurrence_norm="input_layernorm", write="mixer.w", read="mixer.r", decay="mixer.decay"
    ),
    **in_layers("model.layers", "layers.first.", attn_norm="input_layernorm"),
    **in_layers("model.layers", "layers.first.", **{name: f"self_attn.{name}_proj" for name in "qkvo"}),
}
CONFIG = {"model_type": "hybrid", **cases.COMMON, "hidden_size": 32}


def hybrid(config):
    return Architecture(vocab=config["vocab_size"], hidden=config["hidden_size"], groups=GROUPS, norm_eps=1e-5)


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "hybrid", Family(hybrid, "Hybrid", MODULES, defaults=presets.DEFAULTS))
    return cases.random_model(CONFIG)


@functools.partial(jax.jit, static_argnums=0)
def logits(setup, weights, tokens):
    decoder = Decoder(setup, weights)
    return decoder.head(decoder(tokens))


def test_weights_are_stacked_by_kind_and_saved_by_layer(model):
    setup, _ = model
    specs = weight_specs(setup.arch)
    assert specs["layers.first.q.weight"].shape == (1, 24, 32)
    assert specs["layers.q.weight"].shape == (2, 32, 32)
    assert specs["layers.write.weight"].shape == (4, 20, 32)
    assert specs["layers.up.weight"].shape == (7, 48, 32)
    table = families.tensor_table(CONFIG)
    mixer_norms = [table[f"model.layers.{depth}.input_layernorm.weight"][:2] for depth in range(7)]
    assert mixer_norms == [
        ("layers.first.attn_norm.weight", (0,)),
        ("layers.recurrence_norm.weight", (0,)),
        ("layers.recurrence_norm.weight", (1,)),
        ("layers.attn_norm.weight", (0,)),
        ("layers.recurrence_norm.weight", (2,)),
        ("layers.recurrence_norm.weight", (3,)),
        ("layers.attn_norm.weight", (1,)),
    ]


def test_kinds_whose_names_clash_are_refused(model):
    setup, _ = model
    groups = uniform_layers(1, *RECURRENT) + uniform_layers(1, Recurrence(width=8), MLP)
    with pytest.raises(ValueError, match="'recurrence' shares names"):
        weight_specs(replace(setup.arch, groups=groups))


def test_the_cost_is_the_sum_of_the_kinds(model):
    setup, _ = model
    first, attending, recurrent, mlp, head = (
        32 * (24 + 12 + 12 + 24),
        32 * (32 + 16 + 16 + 32),
        2 * 32 * 20,
        3 * 32 * 48,
        264 * 32,
    )
    products = 10 * (first + 2 * attending + 4 * recurrent + 7 * mlp) + 3 * head
    mixing = 55 * 4 * (24 + 2 * 32) + 10 * 4 * 2 * 20
    found = ModelCost.of(setup.arch).step_flops(tokens=10, supervised=3, attended=55, added=0, frozen=False)
    assert found == 6 * products + 3 * mixing


def test_packed_examples_leave_each_other_alone(model):
    first, second = cases.example(14), cases.example(18, seed=1)
    found = np.asarray(logits(*model, rows(32, [second], [first, second], [first + 1, second])))
    close(found[1, 14:], found[0, :18])
    close(found[2, 14:], found[0, :18])
    assert np.abs(found[2, :14] - found[1, :14]).max() > 0.1


def test_cached_sampling_equals_a_whole_pass(model):
    prompts = [cases.example(size, seed=size).tolist() for size in (3, 20, 11)]
    completions = generate(*model, prompts, Sampling(10, temperature=1.0, group=2))[1::2]
    whole = rows(32, *([prompt + completion.ids] for prompt, completion in zip(prompts, completions, strict=True)))
    log_probs = np.asarray(jax.nn.log_softmax(logits(*model, whole)))
    for row, prompt, completion in zip(log_probs, prompts, completions, strict=True):
        close(row[len(prompt) - 1 + np.arange(10), completion.ids], completion.log_probs)


@pytest.mark.full
def test_the_scan_equals_its_layers_one_by_one(model):
    setup, weights = model
    one_by_one = tuple(LayerGroup((layer,), 1) for layer in setup.arch.layers)
    tokens = rows(16, [cases.example(16)])
    close(logits(replace(setup, arch=replace(setup.arch, groups=one_by_one)), weights, tokens), logits(*model, tokens))


@pytest.mark.full
def test_a_mesh_and_remat_change_neither_loss_nor_gradient(model):
    setup, weights = model
    tokens = rows(32, [cases.example(14), cases.example(18, seed=1)], [cases.example(25, seed=2)])

    def loss_and_gradient(setup):
        def loss(weights):
            decoder = Decoder(setup, weights)
            return -score(decoder, decoder(tokens), tokens.ids, tokens.positions > 0).mean()

        return jax.device_get(jax.jit(jax.value_and_grad(loss))(placed(setup, weights)))

    expected = loss_and_gradient(setup)
    jax.tree.map(close, loss_and_gradient(replace(setup, remat="full", mesh=cases.mesh(fsdp=2, tp=2, sp=2))), expected)
    for name, gradient in expected[1].items():
        assert np.abs(gradient).reshape(len(gradient) if name.startswith("layers.") else 1, -1).max(1).min() > 1e-4, (
            name
        )


@pytest.mark.full
def test_the_server_grows_and_reuses_rows_of_any_state(model):
    requests = [(cases.example(size, seed=size).tolist(), new) for size, new in [(120, 20), (9, 3), (5, 6)]]
    batched, alone = batched_answers(*model, requests)
    assert batched == alone


@pytest.mark.full
def test_it_trains_and_its_export_is_read_back(model, tmp_path):
    train = {"steps": 30, "learning_rate": 0.01, "save_every": 30}
    engine = Engine(cases.write_project(tmp_path, CONFIG, model={"from_scratch": True}, train=train))
    result = engine.run("train", "export")
    losses = engine.metrics()
    assert losses[0] == pytest.approx(math.log(264), abs=0.2)
    assert losses[-1] < 0.6 * losses[0]
    assert result["reloaded_loss"] == pytest.approx(result["trainer_loss"], abs=1e-5)
    assert tensors(f"{engine.dir}/model")["model.layers.5.mixer.w.weight"].shape == (20, 32)
