"""`podtune generate` beside transformers' batched `generate`, on 512 prompts whose answers have long-tailed lengths.

python -m benchmarks.sampling_speed DATA TORCH_PYTHON

DATA holds alpaca.json and gsm8k.test.jsonl. Both sides answer greedily in float32, with 32 slots. They take turns of
half a second, and each one's time is that of its whole process, with loading and compiling.
"""

import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.peers.compare import HERE, Trainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = 512
SLOTS = 32
NEW_TOKENS = 384


def prompts_in(data: Path) -> list[str]:
    tasks = json.loads((data / "alpaca.json").read_text())
    questions = [json.loads(line)["question"] for line in (data / "gsm8k.test.jsonl").read_text().splitlines()]
    instructions = [f"{task['instruction']}\n\n{task['input']}".strip() for task in tasks]
    return (instructions + questions)[:PROMPTS]


def slots_in_fixed_batches(lengths: list[int]) -> int:
    """Count the slots that are decoded if each batch waits for its slowest answer."""
    return sum(SLOTS * max(lengths[first : first + SLOTS]) for first in range(0, len(lengths), SLOTS))


def main(data: Path, torch_python: str) -> None:
    model = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    os.environ.update(JAX_PLATFORMS="cpu", HF_HUB_OFFLINE="1", PYTHONPATH=str(HERE.parents[1]))
    pythons = {"podtune": sys.executable, "transformers": os.path.abspath(torch_python)}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["PODTUNE_CACHE"] = str(folder / "cache")
        rows = [json.dumps({"prompt": prompt}) for prompt in prompts_in(data)]
        (folder / "prompts.jsonl").write_text("\n".join(rows))
        arguments = [model, str(SLOTS), str(NEW_TOKENS)]
        sides = {
            side: Trainer([python, str(HERE / "answering.py"), side, *arguments], folder)
            for side, python in pythons.items()
        }
        while running := [side for side in sides.values() if side.child.poll() is None]:
            for side in running:
                side.take_turn()
        if failed := [side for side in sides.values() if side.child.returncode]:
            sys.exit("".join(failed[0].said[-20:]))
        ours, theirs = (json.loads((folder / f"{side}.json").read_text()) for side in sides)

    lengths = [len(ids) for ids in ours["answers"]]
    found = {
        "answer_tokens": {"median": statistics.median(lengths), "mean": statistics.mean(lengths), "most": max(lengths)},
        "equal_answers": sum(one == other for one, other in zip(ours["answers"], theirs["answers"], strict=True)),
        "useful_slots": sum(lengths) / ours["decoded"],
        "useful_slots_in_fixed_batches": sum(lengths) / slots_in_fixed_batches(lengths),
        "seconds": {name: side.spent for name, side in sides.items()},
        "ratio": sides["transformers"].spent / sides["podtune"].spent,
    }
    print(json.dumps(found, indent=2))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
