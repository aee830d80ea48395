"""Pins a release: `python -m tests.release.make NAME`, in a checkout of it, writes tests/release/NAME.

The tests here then hold every later commit to that folder, which is never written again.
"""

import tests.offline  # noqa: F401

# isort: split
import contextlib
import json
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import yaml
from safetensors.numpy import save_file

from flows.finetune import finetune
from flows.retrain import retrain
from tests import tiny
from tests.command import podtune
from tests.release import archive, surface
from tests.release.outcome import outcome
from tpu_engine.errors import Stopped
from tpu_engine.inference import load
from tpu_engine.storage.runs import read_metrics

SIZES = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
STOPPED_AFTER = 3
PAIRS = {"train": "pairs.jsonl", "eval": "pairs.eval.jsonl"}
COMMON = {
    "store": "store",
    "model": {"source": "./model"},
    "data": {"train": "chat.jsonl", "eval": "chat.eval.jsonl", "max_length": 128},
    "train": {"batch_size": 4, "steps": 6, "learning_rate": 0.01, "keep_checkpoints": 1},
}
RECIPES = {
    "sft": {"gate": {"max": {"loss": 10}}, "evaluate": {"prompts": ["1 red"], "max_new_tokens": 4}},
    "dpo": {"method": "dpo", "data": PAIRS},
    "grpo": {
        "method": "grpo",
        "data": PAIRS | {"max_completion_length": 8},
        "grpo": {"rewards": ["rewards.py:capitals"]},
    },
    "lora": {"model": {"source": "./model-bfloat16", "lora": {"rank": 2}}},
    # Training makes these held-out rows less likely, so the best step is one from before the stop.
    "stopped": {
        "model": {"lora": {"rank": 2, "dropout": 0.1}},
        "data": {"eval": "unlike.eval.jsonl"},
        "evaluate": {"every": 2, "keep_best": True},
    },
}
# It leaves training to the release's defaults, and is stopped after one step.
BARE = {
    "store": "store",
    "model": {"source": "./model", "lora": {}},
    "data": {"train": "many.jsonl", "max_length": 128},
}


def write_project(project):
    tiny.write_model(project / "model", **SIZES)
    tiny.write_model(project / "model-bfloat16", dtype=ml_dtypes.bfloat16, **SIZES)
    tiny.write_rows(project / "chat.jsonl", tiny.chat_rows(26))
    tiny.write_rows(project / "chat.eval.jsonl", tiny.chat_rows(13, seed=1))
    tiny.write_rows(project / "pairs.jsonl", tiny.pair_rows(26))
    tiny.write_rows(project / "pairs.eval.jsonl", tiny.pair_rows(13, seed=1))
    unlike = [{"prompt": f"{number} red", "completion": "#" * 40} for number in range(4)]
    tiny.write_rows(project / "unlike.eval.jsonl", unlike)
    tiny.write_rows(project / "many.jsonl", tiny.chat_rows(200))
    (project / "bare.yaml").write_text(yaml.safe_dump(BARE))
    (project / "rewards.py").write_text(tiny.REWARDS)
    for name, sections in RECIPES.items():
        recipe = dict(COMMON)
        for key, value in sections.items():
            recipe[key] = COMMON[key] | value if key in COMMON else value
        (project / f"{name}.yaml").write_text(yaml.safe_dump(recipe))


def stop_after(recipe, steps):
    """A run whose time is up at once does one step."""
    for _ in range(steps):
        with contextlib.suppress(Stopped):
            finetune(recipe, {"train.time_limit": "0.001s"})


def run_project(project):
    """Fills the project's store, and returns what later releases must find there."""
    unbroken = finetune(str(project / "stopped.yaml"), {"store": str(project.parent / "unbroken")})
    assert unbroken["train"]["final_step"] < STOPPED_AFTER
    save_file(outcome(unbroken["run_dir"]), project / "unbroken.safetensors")
    stop_after(str(project / "stopped.yaml"), STOPPED_AFTER)
    bare = finetune(str(project / "bare.yaml"), {"store": str(project.parent / "unbroken")})
    stop_after(str(project / "bare.yaml"), 1)

    results = {"sft": retrain(str(project / "sft.yaml"))}
    results |= {name: finetune(str(project / f"{name}.yaml")) for name in ("dpo", "grpo", "lora")}
    assert results["lora"]["export"]["dtype"] == "bfloat16"
    results["stopped"] = unbroken
    results["bare"] = bare
    listed = podtune("runs", "list", "--store", project / "store")["runs"]
    return {
        "runs": {name: f"{name}/{Path(result['run_dir']).name}" for name, result in results.items()},
        "stopped_after": STOPPED_AFTER,
        "best_step": unbroken["train"]["final_step"],
        "bare_metrics": [[row["learning_rate"], row["loss"]] for row in read_metrics(bare["run_dir"])],
        "champion_answers": {"1 red": load(project / "store/runs/sft").generate("1 red", max_new_tokens=4)},
        "listed": listed,
        "result_keys": {name: sorted(surface.json_keys(result)) for name, result in results.items()},
    }


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def main():
    release = Path(__file__).with_name(sys.argv[1])
    release.mkdir()
    write_json(release / "surface.json", {name: table() for name, table in surface.TABLES.items()})
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder).resolve() / "project"
        write_project(project)
        write_json(project / "expected.json", run_project(project))
        archive.pack(project, release)


if __name__ == "__main__":
    main()
