"""The settings that a log's numbers give away. Each is stated only if it reproduces them."""

from itertools import pairwise, product
from typing import Any

import numpy as np

from burnish.doctor.optimizer_rules import restarts
from burnish.logs.log import Log, Numbers, Series


def infer(log: Log) -> dict[str, Any]:
    with np.errstate(all="ignore"):
        found = {"schedule": _schedules(log), "beta": _beta(log), "reward_weights": _weights(log)}
    return {name: value for name, value in found.items() if value}


def in_words(inferred: dict[str, Any]) -> list[str]:
    parts = []
    for part in inferred.get("schedule", ()):
        words = f"a {part['schedule']} rate of {part['lr']:g}"
        words += f" over {part['steps']:,} steps" if part.get("steps") else ""
        words += f", warming up for {part['warmup']:,}" if part["warmup"] else ""
        words += f", down to {part['min_lr_ratio']:.0%}" if part.get("min_lr_ratio") else ""
        parts.append(words + (f" from step {part['from_step']:,}" if len(inferred["schedule"]) > 1 else ""))
    if "beta" in inferred:
        parts.append(f"beta {inferred['beta']:g}")
    if weights := inferred.get("reward_weights"):
        parts.append("reward weights " + ", ".join(f"{name} x{weight:g}" for name, weight in weights.items()))
    return parts


def _tidy(value: float) -> float:
    return float(f"{value:.3g}")


def _schedules(log: Log) -> list[dict[str, Any]]:
    rate = log["learning_rate"]
    if len(rate) < 4 or not log.has_steps or rate.values.max() <= 0:
        return []
    borders = [0, *restarts(rate), len(rate)]
    parts = [rate[start:end] for start, end in pairwise(borders)] if len(borders) < 6 else []
    fits = [(part, _schedule(part, log.facts.get("max_steps"))) for part in parts if len(part) >= 4]
    return [fit | {"from_step": part.span[0]} for part, fit in fits if fit]


def _schedule(rate: Series, max_steps: float | None) -> dict[str, Any] | None:
    """Trainers log the rate of the step that was taken or, in older releases, that of the next."""
    top, last = int(rate.values.argmax()), rate.span[1]
    if rate.values.min() == rate.values.max():
        return {"schedule": "constant", "lr": _tidy(rate.values[0]), "warmup": 0}
    low, high = (int(rate.steps[index]) for index in (max(0, top - 1), min(top + 1, len(rate) - 1)))
    warmups = {
        0,
        *np.linspace(max(low - 1, 0) if top else 0, high, min(high - low + 2, 120))
        .round()
        .astype(int)
        .tolist(),
    }
    fall = (
        (rate.values[top + 1] - rate.values[-1]) / (last - rate.steps[top + 1]) if top + 2 < len(rate) else 0
    )
    end = last + round(rate.values[-1] / fall) if fall > 0 and rate.values[-1] < 1e9 * fall else last
    totals = dict.fromkeys([int(max_steps or last), last, end, end - 1])
    shown = np.unique([*np.linspace(0, len(rate) - 1, 60).astype(int), *range(max(0, top - 3), top + 1)])
    best: tuple[float, dict[str, Any] | None] = 2e-3, None
    for lag, kind, total, warmup in product(
        (1, 0), ("constant", "linear", "cosine"), totals, sorted(warmups)
    ):
        done = rate.steps[shown] - lag
        if (done > warmup).sum() < 3 or total <= warmup:
            continue
        progress = ((done - warmup) / (total - warmup)).clip(0, 1)
        decay = {
            "constant": 1 + 0 * progress,
            "linear": 1 - progress,
            "cosine": (1 + np.cos(np.pi * progress)) / 2,
        }[kind]
        shape = np.where(done < warmup, done / max(warmup, 1), decay)
        for terms in ([shape], [shape, np.where(done < warmup, 0, 1 - decay)])[: 1 + (kind == "cosine")]:
            (peak, *floor), error = _fit(terms, rate.values[shown] / rate.values[top])
            # A straight line fits many settings, and people choose round ones.
            lr = peak * rate.values[top]
            error += 3e-4 * (abs(float(f"{lr:.2g}") - lr) > 1e-3 * lr)
            if error < best[0] / 2 and 0 <= sum(floor) < peak:
                found = {"schedule": kind, "lr": _tidy(lr), "warmup": warmup}
                found |= (
                    {}
                    if kind == "constant"
                    else {"steps": total, "min_lr_ratio": round(sum(floor) / peak, 3)}
                )
                best = error, found
        if best[0] < 1e-9:
            break
    return best[1]


def _fit(terms: list[Numbers], values: Numbers) -> tuple[list[float], float]:
    """The factor of each term, and the largest error."""
    design = np.stack(terms, 1)
    factors = np.linalg.lstsq(design, values, rcond=None)[0]
    return factors.tolist(), float(np.abs(design @ factors - values).max())


def _beta(log: Log) -> float | None:
    """On-policy, the terms of a group cancel, which leaves a loss of beta times KL."""
    if stated := log["beta"]:
        return _tidy(stated.median)
    kl = log["kl"][log["kl"].values > 0]
    loss = log["loss"].at(kl.steps)
    rounding = 5.1e-5 if (np.round(loss, 4) == loss).all() else 1e-6
    telling = loss > 8 * rounding
    if telling.sum() < 3:
        return None
    ratio = np.median(loss[telling] / kl.values[telling])
    betas = (float(f"{ratio:.{digits}g}") for digits in (1, 2))
    return next(
        (b for b in betas if (np.abs(loss - b * kl.values) < rounding + 0.02 * loss).mean() > 0.8), None
    )


def _weights(log: Log) -> dict[str, float]:
    """That of a reward that is always 0 cannot be told."""
    reward = log["reward"][:2000]
    means = {name: log[f"rewards/{name}/mean"].at(reward.steps) for name in log.rewards}
    means = {name: values for name, values in means.items() if np.isfinite(values).all() and values.any()}
    if (
        not means
        or len(reward) < len(means) + 3
        or np.linalg.matrix_rank(np.stack([*means.values()])) < len(means)
    ):
        return {}
    weights, error = _fit(list(means.values()), reward.values)
    if error > 2e-3 * np.abs(reward.values).max():
        return {}
    return {name: round(weight, 2) + 0.0 for name, weight in zip(means, weights, strict=True)}
