"""Distillation's losses. Each tensor has a value for each sampled token, and so has each result."""

from torch import Tensor

from burnish.losses.grpo import clipped

_LEAST = 1e-6  # of the probability that is left. Below it, 1 - p is only rounding


def reverse_kl(
    logprobs: Tensor,
    old_logprobs: Tensor,
    teacher_logprobs: Tensor,
    sequence_ids: Tensor,
    clip_low: float,
    clip_high: float,
) -> Tensor:
    """On-policy, its value and its gradient are unbiased for KL(student || teacher) at each token."""
    advantage = teacher_logprobs - old_logprobs
    return clipped(logprobs, old_logprobs, advantage, sequence_ids, "token", clip_low, clip_high)


def forward_kl(top_logprobs: Tensor, teacher_top_logprobs: Tensor) -> Tensor:
    """KL(teacher || student) over two outcomes: the teacher's likeliest token, and any other.

    It teaches a token that the student would hardly ever sample, which the reverse KL cannot.
    """
    own_rest, their_rest = ((-top.expm1()).clamp(min=_LEAST) for top in (top_logprobs, teacher_top_logprobs))
    of_top = teacher_top_logprobs.exp() * (teacher_top_logprobs - top_logprobs)
    return of_top + their_rest * (their_rest / own_rest).log()
