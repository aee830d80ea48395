"""One short real run of an alignment method on SmolLM2-135M-Instruct, with its held-out scores before and after.

python benchmarks/alignment.py dpo preference_pairs.jsonl
python benchmarks/alignment.py grpo gsm8k.train.jsonl
"""

import json
import sys
import tempfile
from pathlib import Path

from flows.finetune import finetune
from tpu_engine import runs
from tpu_engine.evaluation.gate import numbers

PAIRS = {"max_length": 128, "max_prompt_length": 64}
SHORT = "def short(completions): return [-len(text) / 100 for text in completions]"
SETTINGS = {
    "dpo": {"data": PAIRS, "train": {"batch_size": 4, "learning_rate": 5e-4}},
    "orpo": {"data": PAIRS, "train": {"batch_size": 4, "learning_rate": 5e-4}},
    "reward": {"data": PAIRS, "train": {"batch_size": 4, "learning_rate": 5e-4}},
    "grpo": {
        "data": {"max_length": 128, "max_completion_length": 24},
        "train": {"batch_size": 2, "steps": 10, "learning_rate": 2e-3},
        "grpo": {"rewards": ["gsm8k", "rewards.py:short"]},
    },
}
TRAIN_ROWS, HELD_OUT_ROWS = 40, 12


def main(method: str, source: str) -> None:
    lines = Path(source).read_text().splitlines(keepends=True)
    recipe = {"method": method, "model": {"source": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora": {}}}
    recipe |= SETTINGS[method]
    recipe["data"] = {"train": "train.jsonl", "eval": "eval.jsonl", **recipe["data"]}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.jsonl").write_text("".join(lines[:TRAIN_ROWS]))
        Path(folder, "eval.jsonl").write_text("".join(lines[-HELD_OUT_ROWS:]))
        Path(folder, "rewards.py").write_text(SHORT)
        Path(folder, "recipe.yaml").write_text(json.dumps(recipe))
        result = finetune(f"{folder}/recipe.yaml")
        steps = [
            round(row["reward" if method == "grpo" else "loss"], 3) for row in runs.read_metrics(result["run_dir"])
        ]
    scores = {name: numbers(found) for name, found in result["eval"].items()}
    changes = result["eval"]["tuned"]["versus"]["base"]
    print(json.dumps({"method": method, "steps": steps, **scores, "changes": changes, "export": result["export"]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
