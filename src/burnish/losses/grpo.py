"""GRPO's losses. Each tensor has a value for each trained token, and so has each result."""

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0  # keeps exp, and the product of two, finite in fp32


def clipped(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantage: Tensor,
    sequence_ids: Tensor,
    ratio: str,
    clip_low: float,
    clip_high: float,
) -> Tensor:
    """PPO's surrogate. The losses grpo, dapo and dr_grpo are this, under different averages."""
    rho = bounded_exp(log_ratio(logprobs, old_logprobs, sequence_ids, ratio))
    return -torch.minimum(rho * advantage, rho.clamp(1 - clip_low, 1 + clip_high) * advantage)


def cispo(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantage: Tensor,
    sequence_ids: Tensor,
    ratio: str,
    clip_high: float,
) -> Tensor:
    """The ratio is capped as a weight, so no token loses its gradient."""
    rho = bounded_exp(log_ratio(logprobs, old_logprobs, sequence_ids, ratio))
    return -rho.clamp(max=clip_high).detach() * advantage * logprobs


def kl_penalty(logprobs: Tensor, old_logprobs: Tensor, ref_logprobs: Tensor, beta: float) -> Tensor:
    gap = (ref_logprobs - logprobs).clamp(max=MAX_LOG_RATIO)
    # The ratio is 1 on-policy, but its gradient makes this the gradient of the true KL.
    return beta * (gap.expm1() - gap) * bounded_exp(logprobs - old_logprobs)


def entropy_term(entropy: Tensor, entropy_bonus: float) -> Tensor:
    return -entropy_bonus * entropy


def log_ratio(logprobs: Tensor, old_logprobs: Tensor, sequence_ids: Tensor, ratio: str) -> Tensor:
    """Each token's own or, if `ratio` is "sequence", the mean over its sequence."""
    own = logprobs - old_logprobs
    if ratio == "token":
        return own
    lengths = torch.bincount(sequence_ids)
    means = own.new_zeros(len(lengths)).index_add(0, sequence_ids, own) / lengths.clamp(min=1)
    return means.index_select(0, sequence_ids)


def bounded_exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()
