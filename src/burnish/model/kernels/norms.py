"""RMS norms in one call, which on a GPU is one kernel. `transformers` spends eight."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def fused_norms(model: nn.Module) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """A forward function for each norm that is named, built and behaves like Llama's."""
    return {
        norm: partial(_rms_norm, norm)
        for norm in model.modules()
        if type(norm).__name__.endswith("RMSNorm") and _is_plain(norm)
    }


@torch.no_grad()
def _is_plain(norm: Any) -> bool:
    if [name for name, _ in norm.named_parameters()] != ["weight"] or not hasattr(norm, "variance_epsilon"):
        return False
    weight = norm.weight
    if weight.ndim != 1:
        return False
    x = torch.linspace(-1, 3, len(weight), device=weight.device)[None, None]
    return torch.allclose(norm(x), F.rms_norm(x, weight.shape, weight.float(), norm.variance_epsilon), 1e-4)


def _rms_norm(norm: Any, x: Tensor) -> Tensor:
    weight = norm.weight
    if x.dtype != weight.dtype:  # the kernel wants them alike
        return type(norm).forward(norm, x)  # type: ignore[no-any-return]
    if x.dtype == torch.float32:
        return torch.rms_norm(x, weight.shape, weight, norm.variance_epsilon)
    with torch.autocast(x.device.type, enabled=False):  # or it may go through fp32
        return F.rms_norm(x, weight.shape, weight, norm.variance_epsilon)
