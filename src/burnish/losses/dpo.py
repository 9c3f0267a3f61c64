"""DPO's losses. Each tensor has a value for each pair, and so has each result.

`chosen` and `rejected` are the replies' summed log-probabilities, and `ref_` marks the starting policy's.
"""

import torch.nn.functional as F
from torch import Tensor


def sigmoid(
    chosen: Tensor,
    rejected: Tensor,
    ref_chosen: Tensor,
    ref_rejected: Tensor,
    beta: float,
    label_smoothing: float,
) -> Tensor:
    margin = beta * ((chosen - ref_chosen) - (rejected - ref_rejected))
    return -(1 - label_smoothing) * F.logsigmoid(margin) - label_smoothing * F.logsigmoid(-margin)


def sigmoid_norm(
    chosen: Tensor,
    rejected: Tensor,
    ref_chosen: Tensor,
    ref_rejected: Tensor,
    chosen_length: Tensor,
    rejected_length: Tensor,
    beta: float,
    label_smoothing: float,
) -> Tensor:
    margin = beta * ((chosen - ref_chosen) / chosen_length - (rejected - ref_rejected) / rejected_length)
    return -(1 - label_smoothing) * F.logsigmoid(margin) - label_smoothing * F.logsigmoid(-margin)


def robust(
    chosen: Tensor,
    rejected: Tensor,
    ref_chosen: Tensor,
    ref_rejected: Tensor,
    beta: float,
    label_smoothing: float,
) -> Tensor:
    """Unbiased if that share of the labels is flipped."""
    margin, noise = beta * ((chosen - ref_chosen) - (rejected - ref_rejected)), label_smoothing
    return (noise * F.logsigmoid(-margin) - (1 - noise) * F.logsigmoid(margin)) / (1 - 2 * noise)


def hinge(chosen: Tensor, rejected: Tensor, ref_chosen: Tensor, ref_rejected: Tensor, beta: float) -> Tensor:
    return (1 - beta * ((chosen - ref_chosen) - (rejected - ref_rejected))).relu()


def ipo(
    chosen: Tensor,
    rejected: Tensor,
    ref_chosen: Tensor,
    ref_rejected: Tensor,
    chosen_length: Tensor,
    rejected_length: Tensor,
    beta: float,
) -> Tensor:
    gap = (chosen - ref_chosen) / chosen_length - (rejected - ref_rejected) / rejected_length
    return (gap - 1 / (2 * beta)).square()


def sft_term(chosen: Tensor, mean_chosen_length: float, sft_weight: float) -> Tensor:
    """Its mean over the pairs is SFT's loss on the chosen replies."""
    return -sft_weight * chosen / mean_chosen_length
