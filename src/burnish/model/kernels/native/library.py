"""The C kernels in this folder, compiled on first use and kept in the user's cache folder.

They need Linux and gcc, whose OpenMP threads are the ones that torch uses. Burnish runs without them.
"""

import ctypes
import hashlib
import logging
import math
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from ctypes import c_float, c_int, c_long, c_void_p
from functools import cache
from pathlib import Path

import numpy as np
import torch
from platformdirs import user_cache_path
from torch import Tensor

from burnish.errors import describe

_FOLDER = Path(__file__).parent
_ALIGNMENT = 64  # bytes
_FLAGS = [
    *("-O3", "-shared", "-fPIC", "-fopenmp"),
    "-Wl,-Bsymbolic",  # or a kernel that calls `linear` may get another library's function of that name
    "--param=avoid-fma-max-bits=0",  # or newer compilers round a tile of one row otherwise than the rest
]
_INSTRUCTIONS = {"AVX512": ["-mavx512f", "-mfma"], "AVX2": ["-mavx2", "-mfma"]}
_ARGUMENTS: dict[str, list[type]] = {  # each kernel also takes the number of threads
    "decoder_layer": [*[c_void_p] * 8, c_long, c_long],
    "grouped_linear": [c_void_p, c_void_p, c_void_p, c_void_p, c_long],
    "linear": [c_void_p, c_void_p, c_void_p, c_long],
    "paged_attention": [c_void_p, c_void_p, c_void_p],
    "product": [c_void_p, c_void_p, c_void_p, c_long, c_long],
    "rms_norm": [c_void_p, c_void_p, c_void_p, c_long, c_long, c_float],
    "rms_norm_backward": [*[c_void_p] * 4, c_long, c_long, c_float],
    "rotate": [*[c_void_p] * 4, *[c_long] * 4],
    "swiglu": [*[c_void_p] * 3, c_long],
    "swiglu_backward": [*[c_void_p] * 5, c_long],
    "tree_attention": [c_void_p] * 2,
    "tree_attention_backward": [c_void_p] * 6,
    "scan_step": [*[c_void_p] * 8, *[c_long] * 7],
    "softmax": [c_void_p, c_void_p, c_void_p, c_long, c_long, c_float],
}


@cache
def library() -> ctypes.CDLL | None:
    if sys.platform != "linux":
        return None
    try:
        kernels = ctypes.CDLL(str(_built()))
    except (OSError, RuntimeError, subprocess.CalledProcessError) as error:  # RuntimeError: no home folder
        if shutil.which("gcc"):
            said = getattr(error, "stderr", "").splitlines()
            logging.getLogger("burnish").warning(
                "Burnish does without its C kernels, which is slower: %s. They need gcc 8 or later with "
                "OpenMP, and a cache folder (XDG_CACHE_HOME) in which programs can be written and run.",
                next((line for line in said if "error" in line), describe(error)),
            )
        return None
    for name, arguments in _ARGUMENTS.items():
        function = getattr(kernels, name)
        function.argtypes, function.restype = [*arguments, c_int], None
    return kernels


def _built() -> Path:
    """An earlier build serves even if gcc is gone or has changed, so a resumed run rounds as before."""
    flags = _FLAGS + _INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), [])
    sources = [path.read_text(encoding="utf-8") for path in sorted(_FOLDER.glob("*.[ch]"))]
    # The hosts of a cluster may share a home folder and differ in all of these.
    key = repr([sources, flags, platform.machine(), platform.libc_ver()])
    folder = user_cache_path("burnish", ensure_exists=True)
    path = folder / f"kernels-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # another rank may be compiling too
            built = Path(scratch, path.name)
            command = ["gcc", *flags, *map(str, sorted(_FOLDER.glob("*.c"))), "-lm", "-o", str(built)]
            subprocess.run(command, check=True, capture_output=True, errors="replace")
            built.replace(path)
    return path


def readable(tensor: Tensor) -> Tensor:
    """In fp32 and in one piece. The caller must hold it for as long as a kernel has its address."""
    return tensor if tensor.dtype == torch.float32 and tensor.is_contiguous() else tensor.float().contiguous()


def empty(shape: Sequence[int]) -> Tensor:
    """For a kernel's fp32 output. It is aligned by hand, within a block from plain `malloc`.

    torch asks glibc for aligned blocks. Each such request is padded, so it does not fit the hole that a
    tensor of the same size has left, and the heap grows to about twice the activations.
    """
    size = math.prod(shape)
    block = np.empty(size + _ALIGNMENT // 4, np.float32)
    start = -block.ctypes.data % _ALIGNMENT // 4
    return torch.from_numpy(block[start : start + size].reshape(shape))
