"""One job's memory must not weigh on the next in the same process, since a plan gives each job the chips alone."""

import ctypes
import gc
import platform

import jax

M_TRIM_THRESHOLD = -1  # These are the numbers of glibc's malloc.h.
M_MMAP_THRESHOLD = -3
MIB = 2**20


def tune_allocator(takes_steps: bool) -> None:
    """Set the size from which glibc returns freed buffers to the system.

    Threads that move weights would keep their freed buffers. Returning them slows a CPU's steps by a tenth.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    threshold = 32 * MIB if takes_steps else 2 * MIB  # Left alone, glibc raises it to 32 MiB by itself.
    glibc = ctypes.CDLL(None)
    glibc.mallopt(M_MMAP_THRESHOLD, threshold)
    glibc.mallopt(M_TRIM_THRESHOLD, 2 * threshold)
    glibc.malloc_trim(0)


def free_devices() -> None:
    """Free the arrays of a job that has ended. On an accelerator its compiled programs take memory too."""
    if jax.default_backend() != "cpu":
        jax.clear_caches()
    gc.collect()
