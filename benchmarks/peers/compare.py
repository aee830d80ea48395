"""podtune and its peers on the same rows of SmolLM2-135M-Instruct: float32 AdamW, no remat.

python benchmarks/peers/compare.py dense DATA_FOLDER VENVS_FOLDER [--only podtune trl]

The trainers take turns of half a second on the whole machine, so that a host whose speed drifts slows all alike. Each
prints a JSON line when a step ends, and this process holds the clocks. A rate leaves out step 1, which compiles.
"""

import argparse
import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

HERE = Path(__file__).parent
TURN_SECONDS = 0.5
RATE, BETA, NEW_TOKENS = 1e-5, 0.1, 64
SYSTEMS = {
    "dense": ["podtune", "trl", "tunix", "easydel"],
    "gsm8k": ["podtune", "trl", "trl-unpadded"],
    "dpo": ["podtune", "trl", "trl-unpadded"],
    "grpo": ["podtune", "trl"],
}
EXAMPLES_A_STEP = {"dense": 4, "gsm8k": 8, "dpo": 4, "grpo": 2}
# Packed rows, as many as hold about that many examples.
RECIPES = {
    "dense": {"data": {"max_length": 256, "packing": False, "truncation": "keep_start"}, "train": {"batch_size": 4}},
    "gsm8k": {"data": {"max_length": 512}, "train": {"batch_size": 4}},
    "dpo": {"method": "dpo", "dpo": {"beta": BETA}, "data": {"max_length": 512}, "train": {"batch_size": 2}},
    "grpo": {
        "method": "grpo",
        "grpo": {"rewards": ["rewards.py:digits"]},
        "data": {"max_length": 512, "max_completion_length": NEW_TOKENS},
        "train": {"batch_size": 2},
    },
}


def rows_of(work: str, data: Path, model: str, count: int) -> list[dict]:
    tokenizer = AutoTokenizer.from_pretrained(model)
    name = "preference_pairs.jsonl" if work == "dpo" else "gsm8k.train.jsonl"
    source = [json.loads(line) for line in (data / name).read_text().splitlines()]

    def turn(role: str, text: str) -> list[dict]:
        return [{"role": {"human": "user", "gpt": "assistant"}.get(role, role), "content": text}]

    if work == "dense":
        texts = ["\n".join(row["question"] + row["answer"] for row in source[6 * i : 6 * i + 6]) for i in range(count)]
        return [{"text": text, "input_ids": tokenizer(text)["input_ids"][:256]} for text in texts]
    if work == "dpo":
        pairs = (
            {"prompt": [t for said in row["conversations"] for t in turn(said["from"], said["value"])]}
            | {side: turn("assistant", row[side]["value"]) for side in ("chosen", "rejected")}
            for row in source
        )

        def is_short(pair: dict) -> bool:
            sides = [pair["prompt"] + pair[side] for side in ("chosen", "rejected")]
            return max(map(len, tokenizer.apply_chat_template(sides, return_dict=False))) <= 512

        return list(itertools.islice(filter(is_short, pairs), count))
    return [
        {"prompt": turn("user", row["question"])}
        | ({"completion": turn("assistant", row["answer"])} if work == "gsm8k" else {})
        for row in source[:count]
    ]


def command(system: str, work: str, folder: Path, model: str, venvs: Path) -> list[str]:
    if system != "podtune":
        peer, _, variant = system.partition("-")
        task = {"work": work, "model": model, "rows": str(folder / "rows.jsonl"), "unpadded": bool(variant)}
        task |= {"batch": EXAMPLES_A_STEP[work], "rate": RATE, "beta": BETA, "new_tokens": NEW_TOKENS}
        return [str(venvs / peer / "bin/python"), str(HERE / f"with_{peer}.py"), json.dumps(task)]
    recipe = RECIPES[work] | {"name": str(time.time_ns()), "model": {"source": model}}
    recipe["data"] = {"train": "rows.jsonl", "eval": [], "packing": True} | recipe["data"]
    recipe["train"] |= {"epochs": 1, "warmup_steps": 0}  # As the peers are set.
    recipe["train"] |= {"learning_rate": RATE, "schedule": "constant", "remat": "none", "shuffle": work != "dense"}
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    (folder / "rewards.py").write_text((HERE / "rewards.py").read_text())
    return [str(Path(sys.executable).with_name("podtune")), "train", "recipe.yaml", "--json", "--progress", "json"]


class Trainer:
    """A command that runs only during its turns, with a clock that counts only those."""

    def __init__(self, words: list[str], folder: Path) -> None:
        self.spent, self.since, self.peak = 0.0, None, 0
        self.steps, self.said, self.turns, self.training_starts = [], [], [], []
        self.child = psutil.Popen(words, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self.suspended = [self.child]
        self.suspend()
        self.reader = threading.Thread(target=self.read, daemon=True)
        self.reader.start()

    def read(self) -> None:
        for line in self.child.stdout:
            at = self.spent + (time.perf_counter() - since if (since := self.since) else 0)
            self.said.append(line)
            if line.startswith("Training "):
                self.training_starts.append(time.perf_counter())
            with contextlib.suppress(ValueError):
                event = json.loads(line[line.index('{"') :])
                self.steps += [event | {"at": at}] * ("loss" in event and "examples" in event)

    def reference_seconds(self) -> float:
        """podtune scores all pairs before its first step, and reports a time that includes the others' turns."""
        results = [json.loads(line) for line in self.said if line.startswith('{"format"')]
        if not results:
            return 0.0
        ended = self.training_starts[-1]
        began = ended - results[0]["train"]["reference_seconds"]
        return sum(max(0.0, min(end, ended) - max(start, began)) for start, end in self.turns)

    def take_turn(self) -> None:
        self.since = start = time.perf_counter()
        self.resume()
        time.sleep(TURN_SECONDS)
        self.suspend()
        end = time.perf_counter()
        self.since, self.spent = None, self.spent + end - start
        self.turns.append((start, end))

    def suspend(self) -> None:
        held = 0
        with contextlib.suppress(psutil.NoSuchProcess):
            self.suspended = [self.child, *self.child.children(recursive=True)]
        for process in self.suspended:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
                held += process.memory_info().rss
        self.peak = max(self.peak, held)

    def resume(self) -> None:
        """Children first, since podtune restarts a job that looks frozen. Some may be orphans by now."""
        for process in reversed(self.suspended):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()

    def figures(self) -> dict:
        self.resume()
        self.reader.join()
        was_restarted = len(self.training_starts) > 1
        if self.child.returncode or was_restarted or len(steps := self.steps) < 2:
            return {"failed": "".join(self.said[-20:])}
        timed, everything = (sum(step["examples"] for step in part) for part in (steps[1:], steps))
        reference = self.reference_seconds()
        seconds = steps[-1]["at"] - steps[0]["at"] + reference * timed / everything
        return {
            "examples_per_second": round(timed / seconds, 4),
            "examples_per_step": round(everything / len(steps), 1),
            "reference_seconds": round(reference, 1),
            "first_step_ends": round(steps[0]["at"], 1),
            "peak_gb": round(self.peak / 1e9, 2),
            "losses": [round(step["loss"], 4) for step in steps],
            "answer_tokens": [step["completion_length"] for step in steps if "completion_length" in step],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=SYSTEMS)
    parser.add_argument("data", type=Path, help="has gsm8k.train.jsonl and preference_pairs.jsonl")
    parser.add_argument("venvs", type=Path, help="made by install.sh")
    parser.add_argument("--only", nargs="+", help="they are all in memory at once")
    parser.add_argument("--rounds", type=int, default=1, help="from the second, caches are warm")
    parser.add_argument("--steps", type=int, default=4)
    asked = parser.parse_args()
    model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    os.environ.update(JAX_PLATFORMS="cpu", ENABLE_DISTRIBUTED_INIT="0", WANDB_MODE="offline", DO_NOT_TRACK="1")
    os.environ.update(NO_GCE_CHECK="true", TPU_SKIP_MDS_QUERY="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    with tempfile.TemporaryDirectory() as name:
        rows = rows_of(asked.work, asked.data, model, asked.steps * EXAMPLES_A_STEP[asked.work])
        Path(name, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        for _ in range(asked.rounds):
            for references in Path(name).glob("*/references/*/*"):  # The reference pass counts every time.
                references.unlink()
            trainers = {
                system: Trainer(command(system, asked.work, Path(name), model, asked.venvs.absolute()), Path(name))
                for system in asked.only or SYSTEMS[asked.work]
            }
            while running := [trainer for trainer in trainers.values() if trainer.child.poll() is None]:
                for trainer in running:
                    trainer.take_turn()
            for system, trainer in trainers.items():
                print(json.dumps({"work": asked.work, "system": system, **trainer.figures()}), flush=True)


if __name__ == "__main__":
    main()
