"""Tokens a second and MFU of the training step on this machine's accelerators, with random weights and full rows.

python benchmarks/throughput.py llama-3.2-1b --rows 8 --length 2048 --set model.lora.rank=16
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from tpu_engine.hardware.sharding import make_mesh
from tpu_engine.methods import batches
from tpu_engine.methods.sft import SftObjective
from tpu_engine.models.config import read_config
from tpu_engine.models.families import Config, architecture
from tpu_engine.models.mesh_sizes import mesh_sizes
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.reader import load_recipe
from tpu_engine.recipe.strict_yaml import parse_yaml
from tpu_engine.training import step, throughput
from tpu_engine.weights.sharded_model import ShardedModel

KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "smollm2-135m": ((576, 1536, 30, 9, 3), 49152, True),
    "llama-3.2-1b": ((2048, 8192, 16, 32, 8), 128256, True),
    "llama-3.2-3b": ((3072, 8192, 28, 24, 8), 128256, True),
    "llama-3.1-8b": ((4096, 14336, 32, 32, 8), 128256, False),
    "llama-3.1-70b": ((8192, 28672, 80, 64, 8), 128256, False),
}


class FullRows:
    """One example a row, all of it supervised."""

    def take(self, indices: np.ndarray, width: int) -> dict[str, np.ndarray]:
        positions = np.tile(np.arange(width, dtype=np.int32), (len(indices), 1))
        ids = np.random.default_rng(0).integers(0, 1000, positions.shape, np.int32)
        return {"ids": ids, "positions": positions, "segments": np.ones_like(ids), "supervised": positions > 0}


def llama(shape: str) -> Config:
    sizes, vocab, tied = SHAPES[shape]
    return dict(zip(KEYS, sizes, strict=True), model_type="llama", vocab_size=vocab, tie_word_embeddings=tied)


def recipe_for(shape: str, overrides: dict[str, object]) -> tuple[Recipe, Config]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(llama(shape)))
        Path(folder, "recipe.yaml").write_text("model: {source: .}")
        return load_recipe(f"{folder}/recipe.yaml", overrides), read_config(f"{folder}/config.json")


def random_like(weights: dict[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
    def draw() -> dict[str, jax.Array]:
        keys = dict(zip(weights, jax.random.split(jax.random.key(0), len(weights)), strict=True))
        noise = {name: 0.02 * jax.random.normal(keys[name], x.shape, x.dtype) for name, x in weights.items()}
        return {name: x + 1 if "norm" in name else x for name, x in noise.items()}

    return jax.jit(draw, out_shardings=step.shardings(weights))()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--pod", action="store_true", help="every host of a TPU pod runs this command")
    asked = parser.parse_args()
    if asked.pod:
        jax.distributed.initialize()
    overrides = {key: parse_yaml(value, key) for key, value in (item.split("=", 1) for item in asked.set)}
    recipe, config = recipe_for(asked.shape, {"train.batch_size": asked.rows, **overrides})
    mesh = make_mesh(mesh_sizes(recipe, architecture(config), jax.device_count()), jax.devices())
    model = ShardedModel.on(mesh, recipe, config)
    passes = model.recipe.train.passes
    model = model.with_remat(asked.rows // passes, asked.length)
    state = step.first_state(model, SftObjective(), random_like(model.trained()))
    frozen = random_like(model.frozen())
    shape = (passes, asked.rows // passes, asked.length)
    batch = batches.load_batch(FullRows(), np.arange(asked.rows), shape, model.setup)
    run = step.train_step(model, SftObjective())
    seconds = []
    losses = []
    for number in range(asked.steps + 1):
        start = time.perf_counter()
        state, found = run(state, frozen, batch, np.float32(1e-4), np.int32(0), np.int32(number))
        row = {name: value.item() for name, value in jax.device_get(found).items()}
        seconds.append(time.perf_counter() - start)
        losses.append(round(row["loss"], 4))
    flops = throughput.step_flops(model, row["tokens"], row["supervised_tokens"], row["attended"])
    speed = throughput.speed(model, row["tokens"], flops, statistics.median(seconds[1:]))
    speed["tokens_per_second_a_chip"] = speed["tokens_per_second"] / jax.device_count()
    facts = {"device": jax.devices()[0].device_kind, "devices": jax.device_count(), "jax": jax.__version__}
    settings = {name: getattr(model.setup, name) for name in ("dtype", "attention", "remat")}
    print(json.dumps({**vars(asked), **facts, **settings, **speed, "losses": [losses[0], losses[-1]]}))


if __name__ == "__main__":
    main()
