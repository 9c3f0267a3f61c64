"""KTO's losses. Each tensor has a value for each row, and so has each result."""

import torch
from torch import Tensor


def kto(
    completion: Tensor,
    ref_completion: Tensor,
    desirable: Tensor,
    kl: float,
    beta: float,
    desirable_weight: float,
    undesirable_weight: float,
) -> Tensor:
    """A good reply should gain more on the reference than an unrelated one does, and a bad reply less."""
    gain = beta * (completion - ref_completion - kl)
    return torch.where(
        desirable > 0, desirable_weight * (-gain).sigmoid(), undesirable_weight * gain.sigmoid()
    )


def apo_zero_unpaired(
    completion: Tensor,
    ref_completion: Tensor,
    desirable: Tensor,
    beta: float,
    desirable_weight: float,
    undesirable_weight: float,
) -> Tensor:
    return kto(completion, ref_completion, desirable, 0.0, beta, desirable_weight, undesirable_weight)
