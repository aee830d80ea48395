"""Weights are cast a layer at a time. A cast of a whole stack is a second copy of the model."""

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

from tests.tpu_engine.models import cases
from tpu_engine.methods.objective import measure_batch
from tpu_engine.methods.sft.objective import SftObjective
from tpu_engine.models.families import architecture
from tpu_engine.models.setup import Setup
from tpu_engine.models.spec.config import with_defaults
from tpu_engine.models.spec.weight_specs import stacked_linears, weight_specs
from tpu_engine.training.step import gradients
from tpu_engine.weights.peft.merge import merge, merge_one, merge_over


def made_arrays(jaxpr):
    """The shape and type of all that a program computes, inside its loops too."""
    for equation in jaxpr.eqns:
        yield from ((each.aval.shape, str(each.aval.dtype)) for each in equation.outvars)
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from made_arrays(inner)


def described(family, held, computed):
    arch = architecture(with_defaults(cases.FAMILIES[family], "a test"))
    weights = {name: jax.ShapeDtypeStruct(spec.shape, held) for name, spec in weight_specs(arch).items()}
    return Setup(arch, mesh=cases.mesh(fsdp=2), dtype=computed), weights


def batch():
    tokens = cases.rows(20, [cases.example(20)], [cases.example(20)])
    columns = {"ids": tokens.ids, "positions": tokens.positions, "segments": tokens.segments}
    return {name: x[None] for name, x in (columns | {"supervised": tokens.positions > 0}).items()}


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize(("held", "computed"), [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_scoring_casts_no_whole_stack(family, held, computed):
    setup, weights = described(family, held, computed)
    stacks = {(x.shape, computed) for x in weights.values() if x.ndim > 2}
    made = set(made_arrays(measure_batch.trace(setup, SftObjective(), weights, batch()).jaxpr.jaxpr))
    assert stacks and not stacks & made
    assert any((shape[1:], dtype) in made for shape, dtype in stacks)


def test_training_stacks_its_gradients_in_the_compute_type():
    setup, weights = described("llama", "float32", "bfloat16")
    program = jax.make_jaxpr(lambda x: gradients(setup, SftObjective(), x, {}, batch(), None))(weights)
    scans = [equation for equation in program.eqns if equation.primitive.name == "scan"]
    stacked = {(each.aval.shape, str(each.aval.dtype)) for scan in scans for each in scan.outvars}
    for name in stacked_linears(setup.arch):
        shape = weights[f"{name}.weight"].shape
        assert (shape, "bfloat16") in stacked and (shape, "float32") not in stacked


@pytest.mark.parametrize("program", [merge_one, merge_over])
def test_a_merge_widens_a_layer_at_a_time(program):
    rng = np.random.default_rng(0)
    weight = jnp.asarray(rng.standard_normal((3, 8, 6)), "bfloat16")
    lora_a, lora_b = (rng.standard_normal(shape, np.float32) for shape in ((3, 2, 6), (3, 8, 2)))
    arguments = (weight, [lora_a, lora_b], 0.5, "bfloat16", weight.sharding)
    assert ((3, 8, 6), "float32") not in set(made_arrays(program.trace(*arguments).jaxpr.jaxpr))
    expected = np.asarray(weight, np.float32) + 0.5 * lora_b @ lora_a
    np.testing.assert_allclose(np.asarray(program(*arguments), np.float32), expected, rtol=2**-8)


def test_a_merge_that_keeps_the_type_never_holds_a_stack_twice():
    placed = jax.NamedSharding(cases.mesh(fsdp=2, tp=2), jax.P(None, "tp", "fsdp"))
    weight = jnp.ones((32, 64, 64), device=placed)
    pair = [jnp.ones((32, 2, 64)), jnp.ones((32, 64, 2))]
    memory = merge_over.lower(weight, pair, 0.5, "float32", placed).compile().memory_analysis()
    assert memory.alias_size_in_bytes == weight.nbytes / 4
    assert memory.temp_size_in_bytes < memory.alias_size_in_bytes / 4

    merged = merge({"q.weight": weight, "q.lora_A": pair[0], "q.lora_B": pair[1]}, 0.5, "float32")["q.weight"]
    assert weight.is_deleted() and merged.sharding == placed
    np.testing.assert_array_equal(merged, 2)
