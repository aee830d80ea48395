"""How long a whole flow takes when there is next to no arithmetic: the cost of starting, dispatching and reporting.

python -m benchmarks.tiny_flow local . ../other-checkout    # One process, and a store on disk.
python -m benchmarks.tiny_flow hosts . ../other-checkout    # Two ssh hosts and a bucket, both on loopback.

The checkouts take turns on one Prefect server. Each run has a new store, new hosts and no compiled programs.
"""

import argparse
import contextlib
import os
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import tests.offline  # noqa: F401

# isort: split
from tests import tiny
from tests.command import command_line
from tests.standins.gcs import BUCKET, GcsServer
from tests.standins.prefect_server import running_server
from tests.standins.sshd import running_cluster


def time_flow(checkout: Path, gcs: GcsServer | None) -> float:
    """Run the tiny recipe with a checkout's code, on hosts if there is a bucket, and return the seconds."""
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        sections = {}
        if gcs:
            cluster = stack.enter_context(running_cluster(folder, gcs.env_for))
            sections = {"store": f"gs://{BUCKET}/{uuid.uuid4().hex}", "compute": cluster.compute()}
        recipe = tiny.write_project(folder, shows_answers=True, **sections)
        env = os.environ | {"PYTHONPATH": str(checkout.resolve()), "PODTUNE_CACHE": str(folder / "cache")}
        began = time.monotonic()
        subprocess.run(command_line("run", recipe), env=env, stdout=subprocess.DEVNULL, check=True)
        return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=["local", "hosts"])
    parser.add_argument("checkouts", type=Path, nargs="+")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as home, running_server(Path(home)) as server, GcsServer() as gcs:
        os.environ.update(gcs.env, PREFECT_HOME=home, PREFECT_API_URL=server.api_url)
        for _ in range(options.turns):
            for checkout in options.checkouts:
                seconds = time_flow(checkout, gcs if options.target == "hosts" else None)
                print(f"{checkout}: {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()
