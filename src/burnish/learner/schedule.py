"""The learning rate, as a function of the step."""

import math

from burnish.config.schema import OptimizerConfig


def learning_rate(settings: OptimizerConfig, peak: float, total: int, step: int) -> float:
    return peak * rate_factor(settings, step, total)


def rate_factor(settings: OptimizerConfig, step: int, total: int) -> float:
    """The share of the peak rate that `step` uses. Steps count from 1, and a warm-up starts at 0."""
    done = step - 1
    warmup = int(settings.warmup) if settings.warmup >= 1 else math.ceil(settings.warmup * total)
    if done < warmup:
        return done / warmup
    if settings.schedule == "constant":
        return 1.0
    span = max(1, total - warmup)
    if settings.schedule == "linear":
        decay = (total - done) / span
    else:
        decay = 0.5 * (1 + math.cos(math.pi * ((done - warmup) / span)))
    return decay * (1 - settings.min_lr_ratio) + settings.min_lr_ratio
