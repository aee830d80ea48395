"""A model's first weights, when it has no checkpoint."""

import math
import zlib

import jax
import jax.numpy as jnp

from tpu_engine.models.architecture import Spec
from tpu_engine.models.families import Config, architecture
from tpu_engine.models.modules import Weights


def random_weights(config: Config, specs: dict[str, Spec], seed: int) -> Weights:
    """Norms start as the identity, biases at zero, and the rest is normal. It is the same on any mesh."""
    arch, weights = architecture(config), {}
    for name, (shape, _) in specs.items():
        if name.endswith((".bias", "norm.weight")):
            weights[name] = jnp.full(shape, float(name.endswith(".weight") and arch.norm != "rms_plus_one"))
        else:
            key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(name.encode()))
            # Drawn flat: many dimensions are slow to compile.
            weights[name] = jax.random.normal(key, (math.prod(shape),)).reshape(shape) * _spread(config, name, shape)
    return weights


def _spread(config: Config, name: str, shape: tuple[int, ...]) -> float:
    config = config.get("text_config") or config
    if "initializer_factor" not in config:
        return config.get("initializer_range") or config["init_std"]
    # T5 goes by each layer's inputs, and starts its queries small in place of scaling its scores.
    inputs = 1 if name == "embed.weight" else shape[-1] * (config["d_kv"] if name.endswith("q.weight") else 1)
    return config["initializer_factor"] * inputs**-0.5
