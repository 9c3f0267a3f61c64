"""Keeps freed memory in the process.

By default glibc hands every large tensor back to the kernel, and the next one is faulted in again
page by page. A training step frees and allocates gigabytes, so that costs real time on a CPU.
"""

import ctypes
import platform

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def keep_freed_memory() -> None:
    """Set glibc's allocator for the rest of the process. Does nothing with another C library."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the largest value that glibc accepts
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
