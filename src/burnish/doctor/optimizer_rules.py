"""Rules for the gradient and the learning rate, whatever the method."""

from collections.abc import Iterator

import numpy as np

from burnish.doctor.findings import Finding
from burnish.doctor.run_log import SUSTAINED, RunLog, final_run, local_median, longest_run
from burnish.logs.log import Series


def non_finite(run: RunLog) -> Iterator[Finding]:
    log = run.log
    flags = {
        name: Series(series.steps, 1.0 - np.isfinite(series.values))
        for name in ("grad_norm", "loss", "eval_loss", "reward", "entropy", "kl")
        if (series := log.metrics.get(name))
    }
    if skipped := log["skipped_update"]:  # Burnish stores no NaN
        flags["grad_norm"] = skipped
    for name, flag in flags.items():
        if bad := flag[flag.values > 0]:
            lasts = len(final_run(flag, flag.values > 0)) >= min(3, len(flag)) or len(bad) > len(flag) / 4
            evidence = f"{name} is not finite in {len(bad):,} of {len(flag):,} records."
            if name == "kl" and log["grad_norm"] and log["completions/clipped_ratio"].values.any():
                advice = "The gradient is finite, so this is probably only the metric, over an empty mask."
                yield Finding("non-finite", "info", bad.span, name, evidence, advice)
            elif lasts:
                advice = (
                    "Go back to a checkpoint from before, lower optimizer.lr, and use bf16 or fp32 for fp16."
                )
                yield Finding("non-finite", "critical", bad.span, name, evidence, advice)
            else:
                advice = (
                    "A few are normal with fp16, whose scaler skips those steps. If they recur, lower "
                    "optimizer.lr."
                )
                yield Finding("non-finite", "warning", bad.span, name, evidence, advice)
            return
    if "grad_norm" not in flags:
        run.need("grad_norm")  # Trainer hides a loss that is NaN, so a clean loss proves nothing


def zero_gradient(run: RunLog) -> Iterator[Finding]:
    norm = run.need("grad_norm", 1 if run.stage == "before" else 3)
    if run.ties:  # `no-signal` speaks of those steps
        norm = norm[~(run.ties[1].at(norm.steps) >= 0.75)]
    is_zero = norm.values == 0
    if not is_zero.any():
        return
    stretch = norm if is_zero.mean() > 0.9 else longest_run(norm, is_zero)
    if len(stretch) >= min(len(norm), 2 * SUSTAINED) and (len(norm) >= 3 or run.stage == "before"):
        evidence = (
            f"grad_norm is exactly 0 in {int((stretch.values == 0).sum()):,} of {len(stretch):,} records, "
            "so nothing was learned from them."
        )
        advice = (
            "Check that some weights are trainable (a loaded adapter is frozen unless is_trainable=True), "
            "and that no mask hides every token."
        )
        lasts = stretch.span[1] == norm.span[1]
        yield Finding(
            "zero-gradient", "critical" if lasts else "warning", stretch.span, "grad_norm", evidence, advice
        )


def gradient_spikes(run: RunLog) -> Iterator[Finding]:
    norm = run.need("grad_norm", 2 * SUSTAINED)
    norm = norm[norm.values > 0]
    if len(norm) < 2 * SUSTAINED:
        return
    ratio = norm.values / local_median(norm)
    # Where half of the steps carry next to no signal, the others are not spikes.
    is_spike = (ratio > 10) & (norm.values > 3 * np.quantile(norm.values, 0.8))
    is_spike &= norm.values > 3 * norm[:3].median  # nor is a gradient that began large
    if spikes := norm[is_spike]:
        worst = int(np.where(is_spike, ratio, 0).argmax())
        evidence = (
            f"grad_norm is over 10 times its usual size in {len(spikes):,} of {len(norm):,} records, and "
            f"reaches {norm.values[worst]:.3g} at step {norm.steps[worst]:,}."
        )
        is_grave = ratio[worst] > 100 or len(spikes) >= max(3, len(norm) / 100)
        advice = (
            "Keep optimizer.max_grad_norm on. If the loss or the reward suffers there, lower optimizer.lr."
        )
        yield Finding(
            "gradient-spikes", "warning" if is_grave else "info", spikes.span, "grad_norm", evidence, advice
        )


def restarts(rate: Series) -> list[int]:
    """The places at which the rate begins to rise again after it has decayed."""
    moves = np.diff(rate.values)
    places = np.flatnonzero(np.abs(moves) > 1e-6 * rate.values.max())
    turns = places[1:][(moves[places[:-1]] < 0) & (moves[places[1:]] > 0)]
    return [int(turn) + 1 for turn in turns if rate.values[turn : turn + 50].max() > 1.1 * rate.values[turn]]


def lr_restart(run: RunLog) -> Iterator[Finding]:
    rate = run.need("learning_rate", 3)
    if turns := restarts(rate):
        gaps, (was, now) = np.diff(rate.steps[turns], prepend=0), rate.values[turns[0] - 1 : turns[0] + 1]
        span = rate[turns[0] : turns[-1] + 1].span
        evidence = (
            f"The learning rate had decayed to {was:.2g}, and goes back up to {now:.2g} at step {span[0]:,}."
        )
        if len(turns) > 1 and gaps.max() < 1.3 * gaps.min():
            yield Finding(
                "lr-restart",
                "info",
                span,
                "learning_rate",
                evidence,
                "It does so regularly, as a cyclic schedule does.",
            )
        else:
            advice = (
                "A resume with more steps or a new scheduler does that. State the whole length at the "
                "start, or use a constant rate."
            )
            yield Finding("lr-restart", "warning", span, "learning_rate", evidence, advice)
    idle = final_run(rate, rate.values == 0)
    # A rate that is shown with too few digits is 0 from the start, or takes only a few values.
    if (
        len(idle) >= SUSTAINED
        and (positive := rate.values[rate.values > 0]).size
        and not _is_rounded(positive)
    ):
        evidence = f"The learning rate is 0 for the last {len(idle):,} records, which change no weight."
        yield Finding(
            "lr-restart",
            "warning",
            idle.span,
            "learning_rate",
            evidence,
            "Give the schedule the run's true length.",
        )


def _is_rounded(rates: np.ndarray) -> bool:
    """Whether many records share the last value before 0, which a real decay passes through at once."""
    return bool((rates == rates.min()).sum() > 2 and rates[-1] == rates.min())
