"""Initializing the weights that no checkpoint gives. Their values depend on the seed and the name, not on the mesh."""

import math
import zlib

import jax
import jax.numpy as jnp

from tpu_engine.models.families import Config, architecture
from tpu_engine.models.setup import Weights
from tpu_engine.models.spec.shapes import Spec
from tpu_engine.models.spec.weight_specs import initial_values, is_vision


def random_weights(config: Config, specs: dict[str, Spec], seed: int) -> Weights:
    """Initialize a model from scratch. Norms start as the identity, biases at zero, and the rest is normal."""
    arch = architecture(config)
    given = initial_values(arch)
    weights = {}
    for name, spec in specs.items():
        if name in given:
            weights[name] = jnp.broadcast_to(jnp.array(given[name], jnp.float32), spec.shape)
        elif name.endswith(".bias"):
            weights[name] = jnp.zeros(spec.shape)
        elif name.endswith("norm.weight"):
            norm_identity = 0.0 if arch.norm == "rms_plus_one" and not is_vision(name) else 1.0
            # A weak type would not outlast the first step, and the second would compile again.
            weights[name] = jnp.full(spec.shape, norm_identity, jnp.float32)
        else:
            flat = jax.random.normal(_key(seed, name), (math.prod(spec.shape),))  # Many dimensions compile slowly.
            weights[name] = flat.reshape(spec.shape) * _standard_deviation(config, name, spec.shape)
    return weights


def added_weights(specs: dict[str, Spec], seed: int) -> Weights:
    """Initialize LoRA's factors and a new head.

    A is uniform as in PEFT, and the rest is zero, so that training starts at the source model.
    """
    weights = {}
    for name, spec in specs.items():
        if name.endswith("lora_A"):
            bound = spec.shape[-1] ** -0.5
            weights[name] = jax.random.uniform(_key(seed, name), spec.shape, minval=-bound, maxval=bound)
        else:
            weights[name] = jnp.zeros(spec.shape)
    return weights


def _key(seed: int, name: str) -> jax.Array:
    return jax.random.fold_in(jax.random.key(seed), zlib.crc32(name.encode()))


def _standard_deviation(config: Config, name: str, shape: tuple[int, ...]) -> float:
    config = config.get("text_config") or config
    if "initializer_factor" not in config:
        return config.get("initializer_range") or config["init_std"]
    # T5 goes by each layer's inputs, and starts its queries small in place of scaling its scores.
    inputs = 1 if name == "embed.weight" else shape[-1]
    if name.endswith("q.weight"):
        inputs *= config["d_kv"]
    return config["initializer_factor"] * inputs**-0.5
