"""One short real run of an alignment method on SmolLM2-135M-Instruct, with its held-out scores before and after.

python benchmarks/alignment.py dpo preference_pairs.jsonl
python benchmarks/alignment.py grpo gsm8k.train.jsonl
"""

import json
import sys
import tempfile
from pathlib import Path

from tasks.checks.pinning import pin_recipe
from tasks.release.verdict import numbers
from tpu_engine.data.preparation import prepare
from tpu_engine.methods.method import method_of
from tpu_engine.recipe import load_recipe
from tpu_engine.worker import handlers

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
        pinned = pin_recipe(load_recipe(f"{folder}/recipe.yaml"))
        job = pinned.job(prepare(pinned.recipe, pinned.model, method_of(pinned.recipe).form))
        for each in (*pinned.conversions(), job, job.model_copy(update={"stage": "evaluate"})):
            result = handlers.run(each)
    scores = {name: numbers(found) for name, found in result.items()}
    print(json.dumps({"method": method, **scores, "changes": result["tuned"]["versus"]["base"]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
