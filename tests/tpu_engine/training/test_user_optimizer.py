"""`train.optimizer: FILE.py:FUNCTION` does what plain Optax does to a model with separate layers."""

import shutil
from functools import partial

import jax
import numpy as np
import optax
import pytest

from tasks.checks.pinning import pin_recipe
from tests import tiny
from tests.engine import Engine, assert_same
from tests.examples import MUON, write_examples
from tpu_engine.errors import BadInput
from tpu_engine.methods.sft.objective import SftObjective
from tpu_engine.models.spec.config import read_config
from tpu_engine.planning.search import plan
from tpu_engine.protocol.stages import parse_job
from tpu_engine.protocol.stages.plan import PlanJob, PlanRequest
from tpu_engine.recipe import load_recipe
from tpu_engine.storage import store
from tpu_engine.training import optimizer
from tpu_engine.training.checkpoints import read_facts
from tpu_engine.training.step import abstract_state
from tpu_engine.worker import handlers
from tpu_engine.worker.readiness import check_ready

SHAPES = {"embed.weight": (12, 8), "layers.q.weight": (2, 16, 8), "layers.attn_norm.weight": (2, 8)}
RATES = [0.1, 0.05, 0.02]
OWN = """
import jax
import optax

NUMBER = 3

def adam(learning_rate):
    return optax.inject_hyperparams(optax.adam)(learning_rate=learning_rate)

def odd_state(learning_rate):
    copy = optax.GradientTransformation(lambda weights: weights, lambda grads, state, weights: (grads, state))
    noise = optax.add_noise(1e-6, 0.5, jax.random.key(0))
    return optax.apply_if_finite(optax.chain(copy, noise, optax.sgd(learning_rate)), 1)

def no_argument():
    return optax.sgd(0.1)

def no_transformation(learning_rate):
    return optax.sgd

def own_rate(learning_rate):
    return optax.sgd(0.1)

def number_only(learning_rate):
    return optax.scale(-learning_rate)

def needs_the_loss(learning_rate):
    return optax.lbfgs(learning_rate)
"""


@pytest.fixture
def project(tmp_path):
    write_examples(tmp_path)
    (tmp_path / "own.py").write_text(OWN)
    few_tensors = {"lora": {"rank": 4, "targets": ["q_proj"], "also_train": ["embed_tokens"]}}  # They compile quickly.
    return tiny.write_project(tmp_path, model=few_tensors, train={"steps": 3, "save_every": 2})


def draws(count):
    random = np.random.default_rng(0)
    return [{name: random.standard_normal(shape, np.float32) for name, shape in SHAPES.items()} for _ in range(count)]


def updated(recipe):
    weights, *gradients = draws(1 + len(RATES))
    state = optimizer.init(recipe, weights)
    update = jax.jit(partial(optimizer.update, recipe))
    for grads, rate in zip(gradients, RATES, strict=True):
        weights, state, _ = update(weights, state, grads, np.float32(rate))
    return weights


def test_muon_is_that_of_plain_optax_on_each_layers_matrix(project):
    found = updated(load_recipe(project, {"train.optimizer": MUON, "train.weight_decay": 0.1}))

    def apart(weights):
        """Optax takes matrices as [inputs, outputs], and gives Adam all that has another rank."""
        matrices = [x.T for x in weights["layers.q.weight"]]
        return {"q": matrices, "norm": list(weights["layers.attn_norm.weight"]), "embed": weights["embed.weight"][None]}

    def schedule(count):
        return jax.numpy.array(RATES)[count]

    weights, *gradients = map(apart, draws(1 + len(RATES)))
    muon = optax.contrib.muon(schedule, consistent_rms=0.2)
    plain = optax.chain(optax.clip_by_global_norm(1.0), muon)
    state = plain.init(weights)
    for grads, rate in zip(gradients, RATES, strict=True):
        changes, state = jax.jit(plain.update)(grads, state, weights)
        decayed = jax.tree.map(lambda x, kept=1 - 0.1 * rate: x * kept if x.ndim > 1 else x, weights)
        weights = optax.apply_updates(decayed, changes)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), apart(found), weights)


def test_adam_as_ones_own_is_the_built_in_with_its_rates_clipping_and_decay(project):
    own, built_in = (
        load_recipe(project, {"train.optimizer": name, "train.weight_decay": 0.1}) for name in ("own.py:adam", "adamw")
    )
    assert_same(updated(own), updated(built_in), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("adam", "the optimizers are adamw, lion, adafactor, and your own as FILE.py:FUNCTION"),
        ("gone.py:adam", r"train.optimizer: .*gone.py:adam: no such file"),
        ("own.py:absent", r"train.optimizer: .*own.py has no function absent"),
        ("own.py:NUMBER", "is of type int, and must be a function"),
        ("own.py:no_argument", "unexpected keyword argument 'learning_rate'"),
        ("own.py:no_transformation", "must return an Optax transformation"),
        ("own.py:number_only", r"failed at line \d+: TypeError.*called with a schedule"),
        ("own.py:own_rate", "does not use its learning_rate"),
        ("own.py:needs_the_loss", "train.optimizer: .*value_fn"),
    ],
)
def test_a_wrong_optimizer_is_refused_by_name(project, name, said):
    with pytest.raises(BadInput, match=said):
        updated(pin_recipe(load_recipe(project, {"train.optimizer": name})).recipe)


def test_betas_are_refused_and_a_host_tries_the_function_before_it_trains(project):
    with pytest.raises(BadInput, match="betas does not reach your own optimizer"):
        load_recipe(project, {"train.optimizer": MUON, "train.betas": [0.8, 0.9]})
    with pytest.raises(BadInput, match="must return an Optax transformation"):
        check_ready(Engine(project, {"train.optimizer": "own.py:no_transformation"}).train_job)


@pytest.mark.parametrize("lora", [None, {"rank": 8, "targets": ["all-linear"]}], ids=["full", "lora"])
def test_its_state_is_sharded_like_the_weights(project, lora):
    overrides = {"train.optimizer": MUON, "model.lora": lora, "compute.mesh": {"fsdp": 4, "tp": 2}}
    state = abstract_state(Engine(project, overrides, devices=8).model(), SftObjective())
    of_weights = {(x.shape[-2:], x.sharding.shard_shape(x.shape)[-2:]) for x in state.weights.values() if x.ndim == 3}
    of_state = {(x.shape, x.sharding.shard_shape(x.shape)) for x in state.optimizer if x.ndim == 2}
    assert of_weights <= of_state and all(whole != shard for whole, shard in of_state)


def test_a_plan_counts_its_state_and_auto_gives_it_adams_rate(project):
    def planned(name):
        recipe = pin_recipe(load_recipe(project, {"train.optimizer": name, "model.lora": None})).recipe
        config = read_config(str(project.parent / "model/config.json"))
        return plan(PlanJob(recipe=recipe, plan=PlanRequest(tpu="v5e-1", config=config, compile=False)))

    adamw, own, muon = (planned(name).memory_gib.optimizer for name in ("adamw", "own.py:adam", MUON))
    assert own == pytest.approx(adamw, rel=1e-3) and 0.5 * adamw < muon < 0.7 * adamw
    rates = {
        Engine(project, {"train.optimizer": name, "train.learning_rate": "auto"}).recipe.train.learning_rate
        for name in ("adamw", MUON)
    }
    assert len(rates) == 1


@pytest.mark.full
def test_its_content_names_the_run_and_decides_what_may_go_on_from_it(project):
    folder = project.parent
    first = Engine(project, {"train.optimizer": "own.py:odd_state"})
    first.run("train")
    (folder / "moved").mkdir()
    (folder / "own.py").rename(folder / "moved/other.py")
    moved = {"train.optimizer": "moved/other.py:odd_state"}
    assert Engine(project, moved).dir == first.dir
    assert Engine(project, moved | {"train.start_from": first.dir}).run("train")["final_step"] == 3

    (folder / "moved/other.py").write_text(OWN.replace("1e-6", "1e-5"))
    assert Engine(project, moved).dir != first.dir
    with pytest.raises(BadInput, match=r"that run has train\.optimizer: odd_state \(code "):
        Engine(project, moved | {"train.start_from": first.dir})


@pytest.mark.full
def test_a_job_carries_muon_to_a_mesh_where_it_resumes_to_the_same_weights(project):
    alone = Engine(project, {"train.optimizer": MUON, "store": "alone"})
    spread = Engine(
        project, {"train.optimizer": MUON, "compute.mesh": {"fsdp": 2, "tp": 2}, "train.accumulation": 2}, 4
    )
    project.with_name("muon.py").unlink()
    alone.run("train")
    whole = spread.run("train")
    assert spread.metrics() == pytest.approx(alone.metrics(), abs=1e-4) and alone.metrics()[-1] < alone.metrics()[0]

    checkpoints = store.join(spread.dir, "checkpoints")
    checksums = read_facts(checkpoints, 3).checksums
    shutil.rmtree(store.join(checkpoints, "3"))
    resumed = handlers.run(parse_job(spread.train_job.model_dump_json()), spread.devices)
    assert (resumed["resumed_from"], resumed["digest"]) == (2, whole["digest"])
    assert read_facts(checkpoints, 3).checksums == checksums
