"""The memory and the time that preparing images takes, and their stored size.

    python -m benchmarks.image_scale [--images 2000 20000]

Each row has a JPEG of its own, of 640 x 480 pixels, which Qwen3.5's processor makes 300 tokens of. Each count is
prepared in a fresh process, and prints one JSON line.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tests.offline  # noqa: F401  # isort: skip

import numpy as np
from PIL import Image

from tasks.checks.pinning import pin_recipe
from tests import images, tiny
from tpu_engine.recipe import load_recipe


def write_project(folder: Path, count: int) -> Path:
    recipe = images.write_project(folder, "qwen3_5", data={"max_length": 2048})
    config = images.CONFIGS["qwen3_5"]
    images.write_model(folder / "model", config | {"vision_config": config["vision_config"] | {"patch_size": 16}})
    processor = {"patch_size": 16, "size": {"shortest_edge": 2**16, "longest_edge": 2**24}}
    (folder / "model/preprocessor_config.json").write_text(json.dumps(processor))
    rng = np.random.default_rng(0)
    for number in range(count):
        Image.fromarray(rng.integers(0, 256, (24, 32, 3), np.uint8)).resize((640, 480)).save(folder / f"{number}.jpg")
    rows = [{"prompt": "What is this?", "completion": str(number), "image": f"{number}.jpg"} for number in range(count)]
    tiny.write_rows(folder / "train.jsonl", rows)
    return recipe


def measure(recipe: str) -> dict[str, float]:
    pinned = pin_recipe(load_recipe(recipe))
    began = time.perf_counter()
    train = pinned.prepare().audit["train"]
    assert train
    return {
        "images": train["images"]["count"],
        "seconds": round(time.perf_counter() - began),
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        "stored_gb": round(train["images"]["bytes"] / 1e9, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[2000, 20_000])
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options.measure)))
        return
    for count in options.images:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "benchmarks.image_scale", "--measure", write_project(Path(folder), count)]
            subprocess.run(command, check=True, env=os.environ | {"PODTUNE_CACHE": f"{folder}/cache"})


if __name__ == "__main__":
    main()
