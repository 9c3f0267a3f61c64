"""Keeps freed memory in the process, within bounds.

By default glibc hands every large tensor back to the kernel, and the next one is faulted in again
page by page. A training step frees and allocates gigabytes, so that costs real time on a CPU.
"""

import ctypes
import platform
from functools import cache

import psutil

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MOST_GROWTH = 1.15


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Set glibc's allocator for the rest of the process. Does nothing with another C library."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the largest value that glibc accepts
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


class Heap:
    """Tensors of ever new sizes leave holes that later ones do not fit, so a long run's heap creeps up.

    The holes go back to the kernel once the process has outgrown what a step needs. To do so after every
    step would bring back the page faults.
    """

    def __init__(self) -> None:
        self._needed = 0  # the most resident bytes after a step that began without holes
        self._is_fresh = True

    def after_step(self) -> None:
        resident = psutil.Process().memory_info().rss
        if self._is_fresh:
            self._needed, self._is_fresh = max(self._needed, resident), False
        elif resident > _MOST_GROWTH * self._needed and (libc := _glibc()):
            libc.malloc_trim(ctypes.c_size_t(0))
            self._is_fresh = True
