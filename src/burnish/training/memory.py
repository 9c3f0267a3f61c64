"""How much memory the run uses, in MiB."""

import sys

import psutil
import torch

_MIB = 2**20


def memory_metrics(device: torch.device) -> dict[str, float | None]:
    now = psutil.Process().memory_info().rss
    allocated = peak = share = None
    if device.type == "cuda":
        allocated, peak = (
            torch.cuda.memory_allocated(device) / _MIB,
            torch.cuda.max_memory_allocated(device) / _MIB,
        )
        share = allocated * _MIB / torch.cuda.get_device_properties(device).total_memory
    elif device.type == "mps":  # it keeps no peak
        allocated = torch.mps.current_allocated_memory() / _MIB
    return {
        "memory_mb": now / _MIB,
        "memory_peak_mb": max(now, peak_process_bytes()) / _MIB,
        "gpu_mem_alloc_mb": allocated,
        "gpu_mem_peak_mb": peak,
        "gpu_mem_share": share,
    }


def peak_process_bytes() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
