"""How data preparation scales, and how it compares with TRL's on the same rows.

    .venv/bin/python -m benchmarks.data_scale --trl-python .venv-reference/bin/python

Each measurement is a fresh process with empty caches, timed after its imports from the JSONL file to packed rows with
assistant-only labels. Prints one JSON line for each.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import tests.offline  # noqa: F401

MODEL, MAX_LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 2048
WORDS = ["my", "order", "has", "not", "come", "please", "send", "a", "refund", "for", "the", "broken", "lamp", "today"]


def write_rows(path: Path, count: int) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for i in range(count):
            question, answer = (" ".join(rng.choices(WORDS, k=rng.randint(3, 20))) for _ in range(2))
            turns = [{"role": "user", "content": f"{i}: {question}"}, {"role": "assistant", "content": answer}]
            file.write(json.dumps({"messages": turns}) + "\n")


def podtune(path: str, model: str, scratch: str) -> Callable[[], int]:
    from transformers import AutoTokenizer  # noqa: F401 (imported before the clock starts, as for TRL)

    from tpu_engine.data.encoding import example_types
    from tpu_engine.data.preparation import prepare
    from tpu_engine.recipe import Recipe
    from tpu_engine.storage.model_files import pin_model

    data = {"train": path, "eval": [], "max_length": MAX_LENGTH, "packing": True}
    recipe = Recipe.model_validate({"store": scratch, "model": {"source": model}, "data": data})
    return lambda: prepare(recipe, pin_model(model), example_types.SINGLE).audit["train"]["tokens"]


def trl(path: str, model: str, scratch: str, workers: int | None = None) -> Callable[[], int]:
    import datasets
    import pyarrow.compute as pc
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model, num_hidden_layers=1))
    settings = {"max_length": MAX_LENGTH, "packing": True, "assistant_only_loss": True, "dataset_num_proc": workers}
    config = SFTConfig(scratch, use_cpu=True, bf16=False, report_to=[], **settings)

    def run() -> int:
        rows = datasets.load_dataset("json", data_files=path, split="train", cache_dir=scratch)
        trainer = SFTTrainer(network, config, train_dataset=rows, processing_class=AutoTokenizer.from_pretrained(model))
        return pc.sum(pc.list_value_length(trainer.train_dataset.data.column("input_ids"))).as_py()

    return run


TOOLS = {"podtune": podtune, "trl": trl, "trl-all-cores": lambda *given: trl(*given, workers=os.cpu_count())}


def measure(tool: str, path: str, model: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PODTUNE_CACHE"] = scratch
        run = TOOLS[tool](path, model, scratch)
        wall, cpu = time.perf_counter(), sum(os.times()[:4])
        tokens = run()
        return {
            "seconds": round(time.perf_counter() - wall, 1),
            "cpu_seconds": round(sum(os.times()[:4]) - cpu, 1),
            "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
            "tokens": tokens,
            "load_average": round(os.getloadavg()[0], 1),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--trl-python", help="a Python with TRL, which is run on the first row count")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(*options.measure)))
        return

    from tpu_engine.storage.model_files import pin_model

    model = str(pin_model(MODEL).side_folder())
    runs = [("podtune", sys.executable, count) for count in options.rows]
    runs += [(tool, options.trl_python, options.rows[0]) for tool in ("trl", "trl-all-cores") if options.trl_python]
    for tool, python, count in runs:
        with tempfile.TemporaryDirectory() as folder:
            write_rows(path := Path(folder) / "rows.jsonl", count)
            command = [python, "-m", "benchmarks.data_scale", "--measure", tool, str(path), model]
            figures = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
            print(json.dumps({"tool": tool, "rows": count, **figures}), flush=True)


if __name__ == "__main__":
    main()
