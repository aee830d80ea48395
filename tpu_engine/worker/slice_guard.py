"""This script deletes a run's Cloud TPU slice from its own hosts, once no flow renews the lease and the job has ended.

A host starts it at boot, as `python3 -c SOURCE SLICE LEASE_URI SECONDS`. Nothing is installed by then, so it keeps to
the standard library of Python 3.8.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote
from urllib.request import Request, urlopen

METADATA = os.environ.get("GCE_METADATA_HOST", "metadata.google.internal")
STORAGE = os.environ.get("STORAGE_EMULATOR_HOST", "https://storage.googleapis.com")
TPU_API = os.environ.get("PODTUNE_TPU_EMULATOR_HOST", "https://tpu.googleapis.com")


def guard(path: str, lease_uri: str, orphan_timeout: float) -> None:
    """Delete the slice once the lease has not changed for `orphan_timeout`. Only this host's clock counts."""
    renewed = None
    changed_at = time.monotonic()
    while True:
        time.sleep(min(orphan_timeout / 10, 60))
        try:
            lease = _read_lease(lease_uri)
            orphan_timeout = lease["compute"]["orphan_timeout"]  # A restarted flow may have another.
            if lease["renewed"] != renewed:
                renewed = lease["renewed"]
                changed_at = time.monotonic()
        except Exception as error:
            print(f"Cannot read {lease_uri}: {error}")
        if time.monotonic() - changed_at < orphan_timeout or _is_job_running(lease_uri):
            continue
        print(f"No orchestrator for {orphan_timeout:.0f} s: deleting {path}")
        try:
            _call("DELETE", f"{TPU_API}/v2/{path}?force=true")
        except Exception as error:
            print(f"Cannot delete {path}: {error}")


def _read_lease(uri: str) -> Any:
    _, _, bucket, name = uri.split("/", 3)
    return _call("GET", f"{STORAGE}/download/storage/v1/b/{bucket}/o/{quote(name, safe='')}?alt=media")


def _is_job_running(lease_uri: str) -> bool:
    """Tell whether the run's supervisor is alive here. If so, it makes the job save and stop by itself."""
    wanted = f"\0supervise\0{lease_uri}\0".encode()
    for entry in os.listdir("/proc"):
        with contextlib.suppress(OSError):
            if Path("/proc", entry, "cmdline").read_bytes().endswith(wanted):
                return True
    return False


def _call(method: str, url: str) -> Any:
    """Make a request in the name of the host's service account."""
    token_url = f"http://{METADATA}/computeMetadata/v1/instance/service-accounts/default/token"
    token = _send(Request(token_url, headers={"Metadata-Flavor": "Google"}))["access_token"]
    return _send(Request(url, method=method, headers={"Authorization": f"Bearer {token}"}))


def _send(request: Request) -> Any:
    with urlopen(request, timeout=60) as response:
        return json.load(response)


if __name__ == "__main__":
    guard(sys.argv[1], sys.argv[2], float(sys.argv[3]))
