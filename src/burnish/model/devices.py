"""Which device a run computes on, and in what precision."""

import torch

from burnish.errors import InputError
from burnish.ranks import ALONE, Ranks


def choose_device(name: str, ranks: Ranks = ALONE) -> torch.device:
    """Each rank of a host takes a GPU of its own."""
    available = {
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    device = torch.device(
        next(kind for kind, count in available.items() if count) if name == "auto" else name
    )
    if ranks.size > 1 and device.type != "cpu":
        if device.type == "mps" or (device.index is not None and ranks.local_size > 1):
            raise InputError(
                f"Several ranks cannot share the device '{device}'. Set device=cuda or device=cpu."
            )
        if available["cuda"] > 1 or ranks.local_size > 1:
            device = torch.device("cuda", ranks.local_rank if device.index is None else device.index)
    if (device.index or 0) >= available[device.type]:
        raise InputError(f"torch finds no device '{device}' on this machine. Set device=auto or device=cpu.")
    return device


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if name == "bfloat16" or (name == "auto" and has_bf16) else torch.float32
