"""Rules for how the policy moves: its distance from the reference and the sampler, and its entropy."""

from collections.abc import Iterator

import numpy as np

from burnish.doctor.findings import Finding, Severity
from burnish.doctor.run_log import SUSTAINED, NotChecked, RunLog, longest_run
from burnish.doctor.trend import MIN_RECORDS, Trend
from burnish.logs.log import Series

_LN_2 = 0.6931
_FREEZE = (
    "The reference is probably not the starting policy, as when an SFT adapter is switched off to get it. "
    "Freeze a copy of the starting policy, and turn dropout off."
)


def reference_mismatch(run: RunLog) -> Iterator[Finding]:
    yield from _dpo_start(run) if run.log.method in ("dpo", "kto") else _kl_start(run)


def _kl_start(run: RunLog) -> Iterator[Finding]:
    kl = run.need("kl")
    step, first = int(kl.steps[0]), float(kl.values[0])
    allowed = 0.1 if "actor/ppo_kl" in run.log.metrics else 0.01  # verl's first step is several updates
    if step <= 1 and run.log.has_steps and first > allowed:
        evidence = f"KL is {first:.2g} before any update, where it should be 0."
        yield Finding(
            "reference-mismatch",
            "critical" if first > 0.1 else "warning",
            (step, step),
            "kl",
            evidence,
            _FREEZE,
        )
    # A policy that had moved so far in a few steps would go on moving.
    elif _is_first_record(kl.steps) and len(kl) >= 3 and first > 0.1 and first > kl[1:SUSTAINED].median / 1.5:
        evidence = (
            f"KL is already {first:.2g} at the first record, and does not grow from there. It should start "
            "at 0."
        )
        yield Finding("reference-mismatch", "warning", (step, step), "kl", evidence, _FREEZE)
    for index in np.flatnonzero((kl.values[1:] < kl.values[:-1] / 10) & (kl.values[:-1] > 0.01))[:200] + 1:
        before, after = kl[max(0, index - SUSTAINED) : index], kl[index : index + 3]
        if len(before) == SUSTAINED and len(after) == 3 and after.values.max() < before.values.min() / 10:
            evidence = f"KL falls from {before.median:.2g} to {after.values[0]:.2g} within one record."
            advice = (
                "Unless a reset was meant, a resume replaced the reference or lost the weights. Restore both."
            )
            yield Finding("reference-mismatch", "warning", after[:1].span, "kl", evidence, advice)
            return


def _dpo_start(run: RunLog) -> Iterator[Finding]:
    if run.has_own("loss") and not run.log["logratio_per_token/chosen"]:
        raise NotChecked("the run's own loss has no reference")
    metric = next((name for name in ("rewards/chosen", "rewards/margins") if run.log[name]), "loss")
    series = run.need(metric)
    if series.steps[0] > 1 or not run.log.has_steps:
        raise NotChecked("the log does not hold step 1")
    if (
        len(series) > 1
        and metric == "rewards/chosen"
        and run.log["logps/chosen"]
        and _has_no_reference(run, series)
    ):
        return
    if run.log.facts.get("settings") and run.log["logps/chosen"] and not run.log["logratio_per_token/chosen"]:
        return  # Burnish logs that ratio unless the loss declares no reference
    first, expected = series.values[0], _LN_2 * (metric == "loss")
    if abs(first - expected) > (0.02 if metric == "loss" else 0.05):
        evidence = f"{metric} is {first:.3g} before any update, where plain DPO gives {expected:g}."
        advice = f"Ignore this for a loss with no reference or with an SFT term. Otherwise: {_FREEZE}"
        yield Finding("reference-mismatch", "warning", series[:1].span, metric, evidence, advice)


def _is_first_record(steps: np.ndarray) -> bool:
    """Of the run, and soon after its start. A log may begin at a resume."""
    return len(steps) > 1 and bool(1 <= steps[0] <= min(20, steps[1] - steps[0]))


def kl_blowup(run: RunLog) -> Iterator[Finding]:
    kl = run.need("kl", 2)
    limit = max(1, min(10 * min(kl.head(0.25).median, kl.values[0]), max(5, 2 * kl.values[0])))
    high = kl.values > limit
    leap = kl[(kl.steps <= 4) & (kl.values > 0.3)]
    if leap and kl.values[0] < 0.01 and kl.steps[0] <= 1 and not high[-1] and run.log.has_steps:
        evidence = f"KL leaps from 0 to {leap.values[0]:.2g} a token by step {leap.steps[0]}."
        yield Finding(
            "kl-blowup", "warning", leap.span, "kl", evidence, "The rate is far too high. Lower optimizer.lr."
        )
        return
    if not high.any():
        return
    recent, peak = kl.tail(0.05, 3).median, kl[kl.values == kl.values.max()]
    advice = "Lower optimizer.lr or raise beta, and go back to a checkpoint from before."
    if recent > limit:
        is_learning = run.direction("reward") == 1 and recent < 10
        evidence = (
            f"KL grows from {kl.values[0]:.2g} to {recent:.3g} a token: the policy is far from where it "
            "began."
        )
        span = int(kl[high].steps[0]), kl.span[1]
        yield Finding("kl-blowup", "warning" if is_learning else "critical", span, "kl", evidence, advice)
        return
    evidence = (
        f"KL spikes in {high.sum()} of {len(kl):,} records, to {peak.values[0]:.3g} at step "
        f"{peak.steps[0]:,}, and comes back."
    )
    severity: Severity = "warning" if high.sum() > 2 or peak.values[0] > 100 else "info"
    yield Finding(
        "kl-blowup",
        severity,
        kl[high].span,
        "kl",
        evidence,
        "Rare tokens do that. If it recurs, lower optimizer.lr.",
    )


def entropy_collapse(run: RunLog) -> Iterator[Finding]:
    entropy, reward = run.need("entropy", MIN_RECORDS), run.log["reward"]
    early, late = entropy.head(0.1, 2).median, entropy.tail(0.1, 3).median
    if not 0 <= late < 0.2 * early or run.direction("entropy") == 1:
        return
    later = reward.tail(0.6)
    is_rising = False
    if len(later) >= MIN_RECORDS:  # in a short log, a rise that is not yet certain counts too
        lately, overall = Trend(later).overall, run.trend("reward").overall
        is_rising = lately.direction > 0 or (
            lately.size > overall.size / 6 and overall.size > overall.margin / 3
        )
    state = " The reward is still rising." if is_rising else " The reward no longer rises." * bool(reward)
    evidence = (
        f"Entropy falls from {early:.2g} to {late:.2g} nats a token, so the model hardly explores.{state}"
    )
    advice = "If the task is not yet solved, lower optimizer.lr, or raise beta or the temperature."
    span = int(entropy[entropy.values < 0.2 * early].steps[0]), entropy.span[1]
    yield Finding("entropy-collapse", "info" if is_rising else "warning", span, "entropy", evidence, advice)


def entropy_blowup(run: RunLog) -> Iterator[Finding]:
    entropy = run.need("entropy", MIN_RECORDS)
    start, late = entropy.head(0.05, 2).median, entropy.tail(0.1, 3).median
    usual = min(start, entropy.head(0.5).median, entropy.values[0] if len(entropy) < 20 else start)
    if late > max(min(3 * usual, usual + 2), 1.5 * start, 0.3):
        calm = entropy[entropy.values < 2 * usual]
        span = calm.span[1] if calm else entropy.span[0], entropy.span[1]
        direction = run.direction("reward")
        has_fallen = direction is not None and run.trend("reward").rise_and_fall()[1].direction < 0
        severity: Severity = "critical" if has_fallen else "info" if direction == 1 else "warning"
        evidence = (
            f"Entropy climbs from {usual:.2g} to {late:.2g} nats a "
            f"token{', and the reward falls' * has_fallen}."
        )
        advice = (
            "Read some late samples. If they turn to noise, go back to an earlier checkpoint, and lower "
            "optimizer.lr."
        )
        yield Finding("entropy-blowup", severity, span, "entropy", evidence, advice)


def sampler_mismatch(run: RunLog) -> Iterator[Finding]:
    gap = run.need(metric := "sampling/sampling_logp_difference/mean")
    if (recent := gap.tail(0.25, SUSTAINED)).median > 0.05:
        evidence = f"The sampler's and the trainer's log-probabilities differ by {recent.median:.2g} a token."
        advice = (
            "Give both one temperature, top-p and precision. In Burnish, try dtype=float32 or "
            "engine.fast=false."
        )
        if gap.head(0.1).median < 0.025:
            advice = "The gap grew, so the sampler's weights may be stale. Check that they are synchronised."
        yield Finding("sampler-mismatch", "warning", gap[gap.values > 0.05].span, metric, evidence, advice)
    weights = run.log[metric := "sampling/importance_sampling_ratio/mean"]
    if weights and weights.median < 0.8:
        evidence = f"Importance weights average {weights.median:.2g}, and remove that much of the gradient."
        yield Finding(
            "sampler-mismatch",
            "warning",
            weights.span,
            metric,
            evidence,
            "Weigh per token, not per sequence.",
        )


def off_policy(run: RunLog) -> Iterator[Finding]:
    clipped = run.need(metric := "clip_ratio/region_mean")
    if len(stretch := longest_run(clipped, clipped.values > 0.2)) >= SUSTAINED:
        evidence = f"{stretch.mean:.0%} of tokens are clipped, and give no gradient."
        yield Finding(
            "off-policy",
            "warning",
            stretch.span,
            metric,
            evidence,
            "Lower updates_per_rollout or optimizer.lr.",
        )


def chosen_falling(run: RunLog) -> Iterator[Finding]:
    per_token = run.log["logratio_per_token/chosen"]
    chosen = per_token if per_token and not run.log["rewards/chosen"] else run.need("rewards/chosen")
    if len(chosen) < 3:
        raise NotChecked("rewards/chosen has fewer than 3 records")
    late = chosen.tail(0.25, 3)
    start = min(0.0, float(chosen.values[0])) if _has_no_reference(run, chosen) else 0.0
    if late.median - start < -0.25 or (per_token and per_token.tail(0.25, 3).median < -0.25):
        rejected = run.log["rewards/rejected"]
        other = f", as the rejected ones' falls to {rejected.tail(0.25, 3).median:.2f}" if rejected else ""
        evidence = (
            f"The chosen replies become less likely too: their reward falls to {late.median:.2f}{other}."
        )
        remedy = "raise desirable_weight" if run.method == "kto" else "set sft_weight=1"
        advice = f"Read some replies. If they are worse, {remedy}, lower optimizer.lr or raise beta."
        below = chosen[chosen.values - start < -0.25] or late
        yield Finding("chosen-falling", "warning", below.span, "rewards/chosen", evidence, advice)


def _has_no_reference(run: RunLog, chosen: Series) -> bool:
    """In ORPO or SimPO a reward is a multiple of a log-probability, so it starts well below 0."""
    if log_probs := run.log["logps/chosen"]:
        ratios = chosen.values / log_probs.at(chosen.steps)
        return bool(np.ptp(ratios) < 0.02 * ratios.max())
    return bool(
        chosen.steps[0] <= 1 or abs(run.log["rewards/margins"].at(chosen.steps)[0]) < -chosen.values[0] / 4
    )


def dpo_saturated(run: RunLog) -> Iterator[Finding]:
    run.need_built_in_loss()
    loss = run.need("loss", 3)
    if len(stretch := longest_run(loss, np.abs(loss.values) < 0.01)) >= min(SUSTAINED, (len(loss) + 1) // 2):
        is_repeat = run.log["epoch"].at(stretch.steps[:1])[0] > 1
        evidence = (
            f"The loss is under 0.01 for {len(stretch):,} records: every pair is told apart, and teaches no "
            "more."
        )
        if margins := run.log["rewards/margins"]:
            evidence += f" The margin ends at {margins.values[-1]:.3g}."
        advice = "Look for a shortcut, such as length or style. Use harder pairs, or lower optimizer.lr."
        yield Finding(
            "dpo-saturated",
            "warning",
            stretch.span,
            "loss",
            evidence,
            "They are known by heart. Train for fewer epochs." if is_repeat else advice,
        )
