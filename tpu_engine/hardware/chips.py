"""This machine's accelerators are found here without JAX, which would take a TPU's lock and a GPU's memory."""

import contextlib
import importlib.util
import os
from pathlib import Path

HELD_FILES = ("/dev/accel", "/dev/vfio/", "/tmp/libtpu_lockfile")
PCI_DEVICES = Path("/sys/bus/pci/devices")
DEVICE_FILES = Path("/dev")
CUDA_PLUGINS = ("jax_cuda13_plugin", "jax_cuda12_plugin")
GOOGLE = "0x1ae0"
# These are the PCI ids of the TPUs from v2 to 7x.
TPU_DEVICES = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def count() -> int:
    """Count the TPU chips."""
    return len([device for device in PCI_DEVICES.glob("*") if _is_tpu(device)])


def _is_tpu(pci_device: Path) -> bool:
    vendor = (pci_device / "vendor").read_text().strip()
    model = (pci_device / "device").read_text().strip()
    return vendor == GOOGLE and model in TPU_DEVICES


def gpu_count() -> int:
    """Count the GPUs that NVIDIA's driver offers."""
    return len(list(DEVICE_FILES.glob("nvidia[0-9]*")))


def count_of(platform: str) -> int:
    """Count the chips that a job on this platform takes. One that runs on the CPU takes none."""
    if platform == "tpu":
        return count()
    return gpu_count() if platform == "cuda" else 0


def has_cuda_plugin() -> bool:
    """Tell whether this Python's JAX has what it needs to run on a GPU."""
    return any(map(importlib.util.find_spec, CUDA_PLUGINS))


def platform_for(wanted: str, is_remote: bool = False) -> str:
    """Return the platform to ask JAX for. `auto` takes an accelerator that is there, unless a variable rules it out.

    The flow's own machine may be a laptop whose GPU is not meant for training, so there it takes the plugin too.
    """
    if wanted != "auto":
        return wanted
    allowed = set((os.environ.get("JAX_PLATFORMS") or "tpu,cuda").split(","))
    if "tpu" in allowed and count():
        return "tpu"
    gpu_is_allowed = allowed & {"cuda", "gpu"} and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    if gpu_is_allowed and gpu_count() and (is_remote or has_cuda_plugin()):
        return "cuda"
    return "auto"


def holders() -> dict[int, str]:
    """Find the other processes that have a chip or libtpu's lock open. Only root sees those of other users."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            opened = [os.path.realpath(link) for link in (process / "fd").iterdir()]
            holds = any(path.startswith(HELD_FILES) for path in opened)
            if holds and int(process.name) != os.getpid():
                # Only the name is shown, since another program's arguments may hold a secret.
                found[int(process.name)] = f"process {process.name} ({(process / 'comm').read_text().strip()})"
    return found
