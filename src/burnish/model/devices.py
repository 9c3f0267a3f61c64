"""Which device a run computes on, and in what precision."""

from collections.abc import Mapping
from typing import Any

import torch

from burnish.errors import InputError
from burnish.ranks import ALONE, Ranks

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# Where torch's fused attention has given wrong values with no error, for permuted inputs (pytorch issue
# 181133), masks that heads share (184180) and causal attention in 16 bits (195910). The probe would not see
# a fault that the model's own forward pass has too.
UNFUSED_ATTENTION = {"mps"}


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


def choose_dtype(
    name: str, device: torch.device, recorded: Mapping[str, Any] | None = None, ranks: Ranks = ALONE
) -> torch.dtype:
    """Under `auto`, a resumed run keeps its `recorded` precision on the same kind of device, if it can."""
    if name != "auto":
        return _DTYPES[name]
    offers = ranks.gather(lambda: native_dtypes(device))
    common = [each for each in offers[0] if all(each in offer for offer in offers)]
    last = recorded.get("dtype") if recorded and recorded.get("device", "").startswith(device.type) else None
    return _DTYPES[last if last in common else common[0]]


def native_dtypes(device: torch.device) -> list[str]:
    """Those that the device is quick at, the best first."""
    if device.type != "cuda":
        return ["float32"]
    return ["bfloat16"] * torch.cuda.is_bf16_supported(including_emulation=False) + ["float16", "float32"]


class HalfOverflow(InputError):
    """The model's activations are too large for float16."""


def check_range(dtype: torch.dtype, *outputs: torch.Tensor) -> None:
    if dtype == torch.float16 and not all(output.isfinite().all() for output in outputs):
        raise HalfOverflow(
            "The model's outputs are not finite in float16, which holds no number above 65,504. Set "
            "dtype=float32, or dtype=bfloat16 on a device that has it."
        )
