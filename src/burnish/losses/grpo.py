"""GRPO's losses. Each tensor has a value for each trained token, and so has each result."""

import math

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
    max_ratio: float = math.inf,
) -> Tensor:
    """PPO's surrogate. The losses grpo, dapo, dr_grpo, bnpo and luspo are this, under different averages."""
    rho = bounded_exp(log_ratio(logprobs, old_logprobs, sequence_ids, ratio))
    inside = rho.clamp(1 - clip_low, 1 + clip_high)
    return -torch.minimum(rho.clamp(max=max_ratio) * advantage, inside * advantage)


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


def sapo(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantage: Tensor,
    sequence_ids: Tensor,
    ratio: str,
    temperature_pos: float = 1.0,
    temperature_neg: float = 1.05,
) -> Tensor:
    """A smooth gate in place of the clip. Its slope is 1 where the ratio is."""
    rho = bounded_exp(log_ratio(logprobs, old_logprobs, sequence_ids, ratio))
    sharpness = torch.where(advantage > 0, temperature_pos, temperature_neg)
    return -4 / sharpness * (sharpness * (rho - 1)).sigmoid() * advantage


def vespo(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantage: Tensor,
    sequence_ids: Tensor,
    k_pos: float = 2.0,
    lambda_pos: float = 3.0,
    k_neg: float = 3.0,
    lambda_neg: float = 2.0,
) -> Tensor:
    """REINFORCE, weighted by w^k exp(lambda (1 - w)), where w is the product of the sequence's ratios."""
    own = (logprobs.detach() - old_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    log_w = _sequence_sums(own, sequence_ids).clamp(math.log(1e-8), MAX_LOG_RATIO)
    power, decay = (
        torch.where(advantage < 0, k_neg, k_pos),
        torch.where(advantage < 0, lambda_neg, lambda_pos),
    )
    return -(power * log_w - decay * log_w.expm1()).exp() * advantage * logprobs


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
    return _sequence_sums(own, sequence_ids) / torch.bincount(sequence_ids).index_select(0, sequence_ids)


def _sequence_sums(values: Tensor, sequence_ids: Tensor) -> Tensor:
    """For each token, the sum over its sequence."""
    sums = values.new_zeros(len(torch.bincount(sequence_ids))).index_add(0, sequence_ids, values)
    return sums.index_select(0, sequence_ids)


def bounded_exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()


def importance_ratio(
    old_logprobs: Tensor, sampler_logprobs: Tensor, sequence_ids: Tensor, correction: str
) -> Tensor:
    """How much likelier the trainer finds each token than its sampler did, or the token's whole sequence."""
    own = old_logprobs - sampler_logprobs
    return bounded_exp(_sequence_sums(own, sequence_ids) if correction == "sequence" else own)
