"""Holds the default training settings against real small models.

python -m benchmarks.defaults rates FOLDER [CASE ...]: the share of the best of four rates' gain that the default gets.
FOLDER has alpaca.json and gsm8k.train.jsonl.

python -m benchmarks.defaults methods [METHOD ...]: each method's gain with no `train` section, and its interval.

The stages run in this process, so that runs share their compiled programs. Nothing is kept in a store.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from tasks.checks.pinning import pin_recipe
from tpu_engine.data.preparation import prepare
from tpu_engine.methods.registry import main_score, method_of
from tpu_engine.protocol.stages.evaluate import EvaluateJob
from tpu_engine.protocol.stages.export import ExportJob
from tpu_engine.protocol.stages.train import TrainJob
from tpu_engine.recipe.reader import bundled, make_recipe, read_values
from tpu_engine.storage import runs, store
from tpu_engine.worker import handlers


class Task(NamedTuple):
    model: str
    file: str


# The first model has much to learn from its rows. The second has little, and so can overfit them.
TASKS = {
    "gsm8k": Task("distilbert/distilgpt2", "gsm8k.train.jsonl"),
    "alpaca": Task("HuggingFaceTB/SmolLM2-135M", "alpaca.json"),
}
RATES = {"lora": [1e-4, 3e-4, 1e-3, 3e-3], "full": [1e-5, 3e-5, 1e-4, 3e-4]}
TRAIN_ROWS = 64
EVAL_ROWS = 32
MAX_LENGTH = 128
METHODS = {"dpo": "animals-dpo", "kto": "animals-dpo", "grpo": "animals-grpo"}


def converted_job(values: dict[str, Any], overrides: dict[str, Any], folder: str = "") -> TrainJob:
    """The train job of a recipe whose model is converted and whose data is prepared."""
    pinned = pin_recipe(make_recipe(values, overrides, "the benchmark", folder))
    for conversion in pinned.conversions():
        handlers.run(conversion)
    return pinned.job(prepare(pinned.recipe, pinned.model, method_of(pinned.recipe).example_type))


def sft_recipe(task: Task, way: str, folder: Path) -> dict[str, Any]:
    source = str(folder / task.file)
    return {
        "model": {"source": task.model, "lora": {} if way == "lora" else None},
        "data": {
            "train": {"source": source, "split": f"train[:{TRAIN_ROWS}]"},
            "eval": {"source": source, "split": f"train[-{EVAL_ROWS}:]"},
            "max_length": MAX_LENGTH,
        },
        "evaluate": {"every": 10**6},  # The last step is always evaluated.
    }


def final_loss(job: TrainJob) -> float:
    handlers.run(job)
    loss = runs.read_metrics(job.run_dir)[-1]["eval"]["loss"]
    store.remove(job.run_dir)
    return loss


def compare_rates(case: str, folder: Path) -> None:
    """A case is a task and a way to train, as in gsm8k/lora."""
    task, way = case.split("/")
    values = sft_recipe(TASKS[task], way, folder)
    with tempfile.TemporaryDirectory() as root:
        default = converted_job(values, {"store": root})
        base = handlers.run(EvaluateJob.of(default, run_dir=""))["base"]["loss"]
        print(f"{case}: the base has {base:.3f}", flush=True)
        losses = {}
        for rate in RATES[way]:
            losses[rate] = final_loss(converted_job(values, {"store": root, "train.learning_rate": rate}))
            print(f"{case}: {rate:g} gives {losses[rate]:.3f}", flush=True)
        loss = final_loss(default)
    share = (base - loss) / (base - min(losses.values()))
    print(f"{case}: the default, {default.recipe.train.learning_rate:g}, gives {loss:.3f}: {share:.0%}", flush=True)


def measure_gain(method: str) -> None:
    values, path = read_values(bundled()[METHODS[method]])
    del values["train"]
    with tempfile.TemporaryDirectory() as root:
        job = converted_job(values, {"store": root, "method": method, "model.lora": {}}, str(Path(path).parent))
        steps = handlers.run(job)["steps"]
        handlers.run(ExportJob.of(job))
        scores = handlers.run(EvaluateJob.of(job))
    for name in (main_score(job.recipe), "exact_match"):
        low, high = scores["tuned"]["versus"]["base"][name]["interval"]
        change = f"{scores['base'][name]:.3f} to {scores['tuned'][name]:.3f} ({low:+.3f} to {high:+.3f})"
        print(f"{method}: {job.recipe.train.learning_rate:g} for {steps} steps; {name} {change}", flush=True)


def main(what: str, *arguments: str) -> None:
    if what == "rates":
        for case in arguments[1:] or [f"{task}/{way}" for task in TASKS for way in RATES]:
            compare_rates(case, Path(arguments[0]).resolve())
    else:
        for method in arguments or METHODS:
            measure_gain(method)


if __name__ == "__main__":
    main(*sys.argv[1:])
