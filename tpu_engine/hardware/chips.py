"""This machine's TPU chips, seen without JAX, which would take their lock."""

import contextlib
import os
from pathlib import Path

HELD_FILES = ("/dev/accel", "/dev/vfio/", "/tmp/libtpu_lockfile")
GOOGLE = "0x1ae0"
TPU_DEVICES = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}  # PCI ids, from v2 to 7x.


def count() -> int:
    return len([device for device in Path("/sys/bus/pci/devices").glob("*") if _is_tpu(device)])


def _is_tpu(pci_device: Path) -> bool:
    vendor = (pci_device / "vendor").read_text().strip()
    model = (pci_device / "device").read_text().strip()
    return vendor == GOOGLE and model in TPU_DEVICES


def platform_for(wanted: str) -> str:
    """The platform to ask JAX for. `auto` takes a TPU that is there, unless JAX_PLATFORMS rules it out."""
    tpu_is_allowed = "tpu" in (os.environ.get("JAX_PLATFORMS") or "tpu")
    if wanted == "auto" and tpu_is_allowed and count():
        return "tpu"
    return wanted


def holders() -> dict[int, str]:
    """The other processes that have a chip or libtpu's lock open. Only root sees those of other users."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            opened = [os.path.realpath(link) for link in (process / "fd").iterdir()]
            holds = any(path.startswith(HELD_FILES) for path in opened)
            if holds and int(process.name) != os.getpid():
                # The name only: another program's arguments may hold a secret.
                found[int(process.name)] = f"process {process.name} ({(process / 'comm').read_text().strip()})"
    return found
