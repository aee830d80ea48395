"""Check the kernels, and time training and sampling on one accelerator, beside transformers in PyTorch.

python benchmarks/accelerator.py [--torch-python PATH] [--tiny]

It needs only the engine's libraries: the weights are random, and nothing is downloaded. docs/gpu.md says what is
measured. It exits 1 if a kernel or a measurement of podtune's fails, and not for a missed aim.
"""

import argparse
import importlib.util
import json
import math
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))  # The clone need not be installed.

from benchmarks.peers.measuring import LORA_RANK, MARK, Case, Figures
from benchmarks.shapes import llama
from tpu_engine.planning.on_devices.timings import KernelCheck, check_line

ROOT = Path(__file__).parents[1]
AIMED_SPEEDUP = 1.3
WORKS = ("train", "sample")
TORCH_DEVICES = {"gpu": "cuda", "cpu": "cpu"}  # The keys are JAX's platforms.

QWEN3_5_9B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
# This has 12 of Qwen3-30B-A3B's 48 layers, and so about as many weights as the other two models.
QWEN3_MOE = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
MODELS = {"llama": llama("llama-3.1-8b"), "qwen3.5": QWEN3_5_9B, "experts": QWEN3_MOE}
TINY_SIZES = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "num_experts": 4,
    "num_experts_per_tok": 2,
}

Side = dict[str, Figures]
"""A side has what one process reported, by name. Each of `WORKS` has its figures, or a `failure`."""


class Comparison(NamedTuple):
    model: str
    work: str
    ours: Figures
    theirs: Figures | None  # It is None if PyTorch was not run.


def case_for(model: str, is_tiny: bool, layers: int | None = None) -> Case:
    config = MODELS[model]
    case = Case(config)
    if is_tiny:
        config = {key: TINY_SIZES.get(key, value) for key, value in config.items()}
        case = Case(config, rows=2, length=128, prompts=2, prompt_length=16, new_tokens=8, is_tiny=True)
    return case._replace(config=config | {"num_hidden_layers": layers}) if layers else case


def run_side(command: list[str], seconds: float) -> Side:
    """Run one side in a process of its own for at most so long, and keep what it has reported by then."""
    try:
        ended = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, timeout=max(seconds, 0))
        output = ended.stdout
        failure = f"its process ended with code {ended.returncode}"
    except subprocess.TimeoutExpired as expired:
        output = expired.stdout or b""
        failure = "out of time: raise --seconds"
    side: Side = {work: {"failure": failure} for work in WORKS}
    for line in output.decode(errors="replace").splitlines():
        if line.startswith(MARK):
            side |= json.loads(line.removeprefix(MARK))
    if not math.isfinite(side["train"].get("loss", 0)):
        side["train"] = {"failure": f"the loss is {side['train']['loss']}"}
    return side


def speed(figures: Figures) -> float:
    return figures["tokens"] / figures["seconds"]


def failure_of(comparison: Comparison) -> str | None:
    """Say why the two sides cannot be compared, if one has failed or they did different work."""
    ours = comparison.ours
    theirs = comparison.theirs
    if "failure" in ours:
        return f"podtune FAILED: {ours['failure']}"
    if theirs is None:
        return None
    if "failure" in theirs:
        return f"PyTorch failed: {theirs['failure']}"
    for count in ("tokens", "trained_weights"):
        if ours.get(count) != theirs.get(count):
            return f"not the same work: {count} is {ours[count]:,} in podtune, and {theirs[count]:,} in PyTorch"
    return None


def cells_of(figures: Figures | None, mfu: float | None) -> list[str]:
    if figures is None or "failure" in figures:
        return ["n/a"] * 3
    return [f"{speed(figures):,.0f}", f"{mfu:.1%}" if mfu else "n/a", f"{figures['peak_gib']:.2f}"]


def table_row(comparison: Comparison) -> str:
    model, work, ours, theirs = comparison
    their_mfu = None
    verdict = ["n/a", "n/a", failure_of(comparison) or "n/a"]
    if theirs and not failure_of(comparison):
        speedup = speed(ours) / speed(theirs)
        memory = ours["peak_gib"] / theirs["peak_gib"]
        their_mfu = ours["mfu"] / speedup if ours.get("mfu") else None  # The work, and so its arithmetic, is the same.
        verdict = [f"{speedup:.2f}", f"{memory:.2f}", "met" if speedup >= AIMED_SPEEDUP and memory <= 1 else "missed"]
    cells = [model, work, *cells_of(ours, ours.get("mfu")), *cells_of(theirs, their_mfu), *verdict]
    return f"| {' | '.join(cells)} |"


def print_report(case: Case, ours: dict[str, Side], theirs: dict[str, Side]) -> None:
    """Print Markdown. Both sides are keyed by the model."""
    sides = [*ours.values(), *theirs.values()]
    libraries = {name: version for side in sides for name, version in side.get("libraries", {}).items()}
    print(f"- {sides[0]['device']['kind']}; " + ", ".join(f"{name} {version}" for name, version in libraries.items()))
    print(f"- train: LoRA of rank {LORA_RANK} in bfloat16 with full remat, on {case.rows} rows of {case.length} tokens")
    print(f"- sample: {case.new_tokens} greedy tokens after each of {case.prompts} prompts of {case.prompt_length}")
    for model, side in ours.items():
        for formula, check in side.get("kernels", {}).items():
            print(f"{check_line(KernelCheck(**check), formula)} ({model})")
    print(
        "\n| Model | Work | Tokens/s | MFU | Peak GiB | PyTorch's tokens/s | MFU | Peak GiB "
        f"| Speed ratio | Memory ratio | {AIMED_SPEEDUP} times the speed in no more memory |"
    )
    print("|---" * 11 + "|")
    for model, side in ours.items():
        for work in WORKS:
            print(table_row(Comparison(model, work, side[work], theirs.get(model, {}).get(work))))


def has_failed(side: Side) -> bool:
    kernels_agree = all(check["agrees"] for check in side.get("kernels", {}).values())
    return not kernels_agree or any("failure" in side[work] for work in WORKS)


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tiny", action="store_true", help="take sizes that a CPU runs in seconds")
    parser.add_argument("--layers", type=int, help="give each model this many layers, for a device with less memory")
    parser.add_argument("--seconds", type=float, default=465, help="stop after this long, and report what there is")
    parser.add_argument(
        "--torch-python",
        default=sys.executable if importlib.util.find_spec("torch") else None,
        help="a Python with torch and transformers; by default this one, if it has torch",
    )
    arguments = parser.parse_args(words)
    if arguments.layers is not None and (arguments.layers <= 0 or arguments.layers % 4):
        parser.error("--layers must be a positive multiple of 4, since Qwen3.5's layers repeat in fours")
    if arguments.torch_python:
        python = shutil.which(arguments.torch_python)
        if not python:
            parser.error(f"--torch-python: there is no program {arguments.torch_python}")
        arguments.torch_python = str(Path(python).absolute())
    return arguments


def main(words: list[str] | None = None) -> int:
    arguments = parse_arguments(words)
    began = time.monotonic()
    cases = {model: case_for(model, arguments.tiny, arguments.layers) for model in arguments.models}

    def measure(name: str, command: list[str]) -> Side:
        spent = time.monotonic() - began
        print(f"{spent:.0f} s: {name}", file=sys.stderr)
        return run_side(command, arguments.seconds - spent)

    ours = {}
    for model, case in cases.items():
        command = [sys.executable, "-m", "benchmarks.peers.with_podtune", json.dumps(case)]
        ours[model] = measure(f"{model} in podtune", command)
        first = next(iter(ours.values()))
        if "device" not in first:
            sys.exit(f"podtune did not start: {first['train']['failure']}")

    theirs = {}
    torch_device = TORCH_DEVICES.get(first["device"]["platform"])
    if arguments.torch_python and torch_device:
        for model, case in cases.items():
            command = [arguments.torch_python, "benchmarks/peers/with_transformers.py", json.dumps(case), torch_device]
            theirs[model] = measure(f"{model} in PyTorch", command)
    else:
        print("PyTorch is left out: it needs --torch-python, and a GPU or a CPU.", file=sys.stderr)

    print_report(case, ours, theirs)
    print(f"\nThis took {time.monotonic() - began:.0f} s.")
    return int(any(map(has_failed, ours.values())))


if __name__ == "__main__":
    sys.exit(main())
