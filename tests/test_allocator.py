"""Freed memory stays in the process until the heap has crept past what a step needs."""

import json
import platform
import subprocess
import sys

import pytest

# In a process of its own, whose heap has no history. Each step shrinks its blocks where they lie, which
# leaves holes, and the next asks for blocks that are larger by `growth`.
STEPS = """
import ctypes, json, sys, psutil
from burnish.model.allocator import Heap, keep_freed_memory

keep_freed_memory()
libc, heap, sizes = ctypes.CDLL(None), Heap(), []
libc.malloc.restype = ctypes.c_void_p
for step in range(8):
    size = 2**21 + step * int(sys.argv[1])
    blocks = [ctypes.c_void_p(ctypes.memset(libc.malloc(size), 1, size)) for _ in range(50)]
    sizes.append(psutil.Process().memory_info().rss)
    for block in blocks:
        libc.realloc(block, 16)
    heap.after_step()
    sizes.append(psutil.Process().memory_info().rss)
print(json.dumps([sizes[::2], sizes[1::2]]))
"""

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is set")


def resident(growth, script=STEPS):
    """Bytes during each step, and after it."""
    return json.loads(subprocess.check_output([sys.executable, "-c", script, str(growth)]))


def test_holes_that_no_later_step_fits_go_back_to_the_kernel():
    untended, _ = resident(2**16, STEPS.replace("heap.after_step()", ""))
    during, _ = resident(2**16)
    assert max(untended) > 5 * untended[0]
    assert max(during) < 3 * during[0]


def test_a_heap_that_has_settled_keeps_its_pages():
    during, after = resident(-(2**12))
    assert min(after) > 0.95 * during[0]
