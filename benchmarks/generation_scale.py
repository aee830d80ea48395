"""How generation scales with the number of rows. The model is tiny, so all but its arithmetic is measured.

    python -m benchmarks.generation_scale [--rows 10000 100000]

Prints one JSON line for each way and size, with the peak memory of the command and of its largest job.
"""

import argparse
import contextlib
import json
import subprocess
import tempfile
import time
from pathlib import Path

import tests.offline  # isort: skip

import psutil

from tests import tiny
from tests.command import command_line
from tests.standins.sshd import Cluster, running_cluster

GRADER = "def odd(completions): return [len(text) % 2 for text in completions]"
NEW_TOKENS = 8


def commands(folder: Path, count: int, cluster: Cluster) -> dict[str, list[str]]:
    generate = {"max_new_tokens": NEW_TOKENS, "keep": ["graders.py:odd"]}
    data = {"train": [{"source": "prompts.jsonl", "generate": generate}]}
    recipe = tiny.write_project(folder, data=data, compute=cluster.compute())
    # A third of its tokens end an answer, so that most answers end in time.
    (folder / "model/generation_config.json").write_text(json.dumps({"eos_token_id": [2, *range(100, 190)]}))
    (folder / "graders.py").write_text(GRADER)
    source = tiny.write_rows(folder / "prompts.jsonl", [{"prompt": f"{number:06}?"} for number in range(count)])
    answering = [
        "generate",
        folder / "model",
        f"--input={source}",
        f"--max-new-tokens={NEW_TOKENS}",
        "--batch-size=128",
    ]
    return {
        "generate": command_line(*answering, "--output", folder / "here.jsonl"),
        "generate on two hosts": command_line(*answering, "--output", folder / "hosts.jsonl", "--recipe", recipe),
        "data on two hosts": command_line("data", recipe),
    }


def measure(command: list[str], cluster: Cluster) -> dict[str, int]:
    began = time.monotonic()
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    own = 0
    job = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            own = max(own, process.memory_info().rss)
            job = max([job, *(each.memory_info().rss for each in cluster.jobs())])
        time.sleep(0.5)
    assert process.returncode == 0
    return {"seconds": round(time.monotonic() - began), "command_mib": own // 2**20, "job_mib": job // 2**20}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    with tempfile.TemporaryDirectory() as hosts, running_cluster(Path(hosts), tests.offline.SETTINGS) as cluster:
        for count in parser.parse_args().rows:
            with tempfile.TemporaryDirectory() as folder:
                for way, command in commands(Path(folder), count, cluster).items():
                    print(json.dumps({"way": way, "rows": count, **measure(command, cluster)}), flush=True)
                here, on_hosts = (
                    Path(folder, name).read_bytes().splitlines() for name in ("here.jsonl", "hosts.jsonl")
                )
                differing = sum(first != second for first, second in zip(here, on_hosts, strict=True))
                print(json.dumps({"rows": count, "differing": differing}), flush=True)


if __name__ == "__main__":
    main()
