"""The table of docs/sizes.md: the smallest slice of each generation for models of four sizes, by arithmetic.

JAX_PLATFORMS=cpu python -m benchmarks.sizes [--compile]
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.shapes import KEYS, llama
from tpu_engine.hardware.specs import TPU_CHIPS
from tpu_engine.models.families import architecture
from tpu_engine.models.spec.config import read_config
from tpu_engine.models.spec.cost import ModelCost
from tpu_engine.planning.search import plan
from tpu_engine.protocol.stages.plan import PlanJob, PlanRequest
from tpu_engine.recipe import load_recipe

GEMMA_27B = dict(zip(KEYS, (4608, 36864, 46, 32, 16), strict=True), model_type="gemma2", head_dim=128)
MODELS = {"1B": llama("llama-3.2-1b"), "8B": llama("llama-3.1-8b"), "27B": GEMMA_27B, "70B": llama("llama-3.1-70b")}
RECIPE = "{model: {source: ./}, data: {max_length: 2048}, train: {batch_size: 128, accumulation: auto}}"


def print_rows(size: str, folder: Path, use_compiler: bool) -> None:
    (folder / "config.json").write_text(json.dumps(MODELS[size]))
    (folder / "recipe.yaml").write_text(RECIPE)
    config = read_config(str(folder / "config.json"))
    model_gb = 2 * ModelCost.of(architecture(config)).weights / 1e9
    for kind, overrides in {"in full": {}, "LoRA": {"model.lora.rank": 16}}.items():
        recipe = load_recipe(folder / "recipe.yaml", overrides)
        requests = [PlanRequest(tpu=generation, config=config, compile=use_compiler) for generation in TPU_CHIPS]
        plans = [plan(PlanJob(recipe=recipe, plan=request)) for request in requests]
        slices = " | ".join(found.tpu if found.fits else "none" for found in plans)
        checkpoint_gb = plans[0].total.checkpoint_gb
        bucket_gb = 2 * model_gb + (recipe.train.keep_checkpoints + 1) * checkpoint_gb
        print(f"| {size}, {kind} | {slices} | {model_gb:.1f} | {checkpoint_gb:.1f} | {bucket_gb:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="ask the TPU compiler, which takes hours")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        for size in MODELS:
            print_rows(size, Path(name), options.compile)
