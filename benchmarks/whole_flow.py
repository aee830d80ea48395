"""What each machine moves and holds in a whole flow, from a random model in a bucket to the Hub, on two ssh hosts.

python -m benchmarks.whole_flow --layers 20    # 50 MB a layer, or 100 MB with --dtype float32

The hosts, the bucket and the Hub are the tests' stand-ins, on loopback. The hosts' devices are CPUs, so their memory
includes their shards.
"""

import argparse
import contextlib
import json
import os
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import tests.offline  # noqa: F401

# isort: split
import ml_dtypes  # noqa: F401  It teaches NumPy the name bfloat16.
import numpy as np
import psutil

from tests import tiny
from tests.command import command_line
from tests.standins.gcs import BUCKET, GcsServer
from tests.standins.hub import TOKEN, Hub
from tests.standins.sshd import Cluster, running_cluster
from tpu_engine.storage import store

MB = 1e6
SOURCE = f"gs://{BUCKET}/source"


@dataclass
class JobUse:
    """What one host's process took for one stage."""

    began: float
    seconds: float = 0
    peak_mb: float = 0
    export_read_before: int = 0  # The bytes of the exported files that the host had read when the stage began.


Uses = dict[tuple[str, str], JobUse]  # By stage and host.


def write_source(folder: Path, layers: int, dtype: str) -> int:
    """Put the model in the bucket, and give its size."""
    sizes = {"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": layers}
    tiny.write_model(folder, dtype=np.dtype(dtype), **sizes)
    for file in folder.iterdir():
        store.write_bytes(f"{SOURCE}/{file.name}", file.read_bytes())
    return (folder / "model.safetensors").stat().st_size


def write_recipe(folder: Path, cluster: Cluster, hub: Hub, shard_gb: float, dtype: str) -> Path:
    env = {"JAX_NUM_CPU_DEVICES": "2", "HF_ENDPOINT": hub.url_for("hosts"), "HF_HUB_DISABLE_XET": "1"}
    return tiny.write_project(
        folder,
        store=f"gs://{BUCKET}/store",
        model={"source": SOURCE, "dtype": dtype, "lora": {"rank": 4}},
        data={"max_length": 64},
        train={"steps": 2, "learning_rate": 1e-3},
        export={"dtype": dtype, "shard_gb": shard_gb},
        compute=cluster.compute(env=env),
        gate={"base": {}, "champion": {}},  # The weights are random, so two steps need not help.
        publish={"repo": "me/bot"},
    )


def run_and_watch(recipe: Path, cluster: Cluster, gcs: GcsServer) -> Uses:
    uses: Uses = {}
    flow = subprocess.Popen(command_line("run", recipe), stdout=subprocess.DEVNULL)
    while flow.poll() is None:
        for host in cluster.hosts:
            for job in host.jobs():
                with contextlib.suppress(psutil.Error, OSError, IndexError):  # It has just ended.
                    stage = json.loads(Path(job.cwd(), job.cmdline()[-1]).read_text())["stage"]
                    if (stage, host.name) not in uses:
                        read = gcs.traffic(host.name, "/model/").read
                        uses[stage, host.name] = JobUse(time.time(), export_read_before=read)
                    use = uses[stage, host.name]
                    use.seconds = time.time() - use.began
                    use.peak_mb = max(use.peak_mb, job.memory_info().rss / MB)
        time.sleep(0.1)
    if flow.returncode:
        raise SystemExit(flow.returncode)
    return uses


def report_traffic(gcs: GcsServer, hub: Hub, cluster: Cluster, uses: Uses, size: int) -> None:
    in_bucket = gcs.traffic("orchestrator")
    on_hub = hub.traffic["orchestrator"]
    moved = in_bucket.read + in_bucket.written + on_hub.uploaded + on_hub.downloaded
    print(f"Model: {size / MB:.0f} MB. Through the orchestrator: {moved / MB:.2f} MB, {moved / size:.2%}.")
    print(f"Uploaded by the hosts: {hub.traffic['hosts'].uploaded / size:.2f} of the model.")
    share = size / len(cluster.hosts)
    for host in cluster.hosts:
        read = uses["evaluate", host.name].export_read_before  # Evaluation follows the export.
        written = gcs.traffic(host.name, "/runs/").written
        print(f"{host.name}, of its share of the export: wrote {written / share:.2f}, read back {read / share:.2f}.")
        print(f"{host.name} made {gcs.traffic(host.name).requests} requests in all.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=20)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--shard-gb", type=float, default=0.1)
    parser.add_argument("--latency", type=float, default=0.02, help="of each request to the bucket, in seconds")
    parser.add_argument("--bandwidth", type=float, default=50, help="of each connection, in MB a second")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name, GcsServer() as gcs, Hub() as hub:
        folder = Path(name)
        os.environ.update(gcs.env, HF_ENDPOINT=hub.url, HF_TOKEN=TOKEN, HF_HOME=f"{folder}/hf")
        os.environ.update(HF_HUB_DISABLE_XET="1", PREFECT_HOME=f"{folder}/prefect", PODTUNE_CACHE=f"{folder}/cache")
        size = write_source(folder / "source", options.layers, options.dtype)
        gcs.mend()
        gcs.latency = options.latency
        gcs.bytes_per_second = hub.bytes_per_second = options.bandwidth * MB
        with running_cluster(folder, gcs.env_for) as cluster:
            started = time.monotonic()
            recipe = write_recipe(folder, cluster, hub, options.shard_gb, options.dtype)
            uses = run_and_watch(recipe, cluster, gcs)
            print(f"The flow took {time.monotonic() - started:.0f} s.")
            report_traffic(gcs, hub, cluster, uses, size)
        for (stage, host), use in uses.items():
            print(f"{stage} on {host}: {use.seconds:.0f} s, {use.peak_mb:.0f} MB at most.")


if __name__ == "__main__":
    main()
