"""GRPO's losses. Each completion's share is fixed before the batch is cut, so the cut changes nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.config.schema import Config

_MAX_LOG_RATIO = 20.0  # keeps exp, and the product of two, finite in fp32


@dataclass(frozen=True)
class Terms:
    """Sums over each completion's tokens, [completions] each."""

    loss: Tensor
    kl: Tensor
    clipped_low: Tensor
    clipped_high: Tensor
    bounded: Tensor


def completion_weights(lengths: Sequence[int], config: Config) -> list[float]:
    """What each completion's summed token loss is multiplied by.

    `lengths` counts the unmasked tokens of the whole batch, including completions that are never computed.
    """
    if config.loss == "grpo":
        return [1 / (len(lengths) * max(length, 1)) for length in lengths]
    tokens = len(lengths) * config.max_new_tokens if config.loss == "dr_grpo" else max(sum(lengths), 1)
    return [1 / tokens] * len(lengths)


def loss_terms(
    log_probs: Tensor, old: Tensor, reference: Tensor | None, advantages: Tensor, mask: Tensor, config: Config
) -> Terms:
    """All are [completions, tokens], but for `advantages` [completions]. `old` is the policy that sampled."""
    advantages = advantages[:, None]
    token_log_ratio = log_ratio = torch.where(mask, log_probs - old, 0)
    if config.ratio == "sequence":
        log_ratio = token_log_ratio.sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)
    ratio, bounded = _bounded_exp(log_ratio), log_ratio > _MAX_LOG_RATIO

    if config.loss == "cispo":
        low, high = 0.0, config.upper_clip
        loss = -ratio.clamp(max=high).detach() * advantages * log_probs
    else:
        low, high = 1 - config.clip_low, 1 + config.upper_clip
        loss = -torch.minimum(ratio * advantages, ratio.clamp(low, high) * advantages)

    kl = torch.zeros_like(log_probs)
    if reference is not None:
        gap = torch.where(mask, reference - log_probs, 0)
        bounded = bounded | (gap > _MAX_LOG_RATIO)
        gap = gap.clamp(max=_MAX_LOG_RATIO)
        # The ratio is 1 on-policy, but its gradient makes this the gradient of the true KL.
        kl = (gap.expm1() - gap) * _bounded_exp(token_log_ratio)

    def total(values: Tensor) -> Tensor:
        return torch.where(mask, values.float(), 0).sum(1)

    return Terms(
        loss=total(loss + config.beta * kl),
        kl=total(kl.detach()),
        clipped_low=total((ratio < low) & (advantages < 0)),
        clipped_high=total((ratio > high) & (advantages > 0)),
        bounded=total(bounded),
    )


def _bounded_exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=_MAX_LOG_RATIO).exp()
