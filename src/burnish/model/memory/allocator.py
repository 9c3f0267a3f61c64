"""Tells glibc whether to keep freed memory in the process. Does nothing with another C library.

By default glibc hands every large tensor back to the kernel, and the next one is faulted in again
page by page. A training step frees and allocates gigabytes, so that costs real time on a CPU.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LARGEST_KEPT = 32 << 20  # the largest threshold that glibc accepts
_options = {_M_MMAP_THRESHOLD: _LARGEST_KEPT}  # as they were last set


def keep_freed_memory() -> None:
    """For the rest of the process."""
    _set(_M_MMAP_THRESHOLD, _LARGEST_KEPT)
    _set(_M_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    """For work that keeps small tensors among large temporary ones, whose holes the heap would never fill."""
    _set(_M_MMAP_THRESHOLD, 128 << 10)


@contextmanager
def returning_freed_memory() -> Iterator[None]:
    earlier = _options[_M_MMAP_THRESHOLD]
    return_freed_memory()
    try:
        yield
    finally:
        _set(_M_MMAP_THRESHOLD, earlier)


def _set(option: int, value: int) -> None:
    _options[option] = value
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)
