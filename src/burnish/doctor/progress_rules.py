"""Rules for whether the run learned, and whether what it learned holds."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from burnish.doctor.falls import is_far_below, last_good_step, sharp_fall
from burnish.doctor.findings import Finding, Severity
from burnish.doctor.run_log import SUSTAINED, NotChecked, RunLog, final_run
from burnish.doctor.trend import MIN_RECORDS, Change, Trend
from burnish.logs.log import Series


def no_measure(run: RunLog) -> Iterator[Finding]:
    log = run.log
    if run.stage != "after" or "settings" in log.facts:
        return
    count, wanted = len(log.metrics.get(run.lead, ())), "reward" if run.sign > 0 else "loss or reward"
    if count < 2:
        fact = f"Only one record has a {wanted}" if count else f"No column was recognised as a {wanted}"
        evidence = f"{fact}, so nothing here says that the run went well."
        advice = "If the log has one, name it, as in --metric reward=COLUMN or --metric loss=COLUMN."
        span = int(log.steps[0]), int(log.steps[-1])
        yield Finding("no-measure", "critical", span, run.trained, evidence, advice)


def code_changed(run: RunLog) -> Iterator[Finding]:
    """A resume has said so already, and so a live run does not."""
    marked = run.log["code_changed"].steps.tolist() if run.stage == "after" else []
    changes = run.log.facts.get("settings", {}).get("run", {}).get("code_changes", [])
    for previous, logged in pairwise([0, *marked]):
        own = [change for change in changes if previous < change["step"] <= logged]
        step = own[0]["step"] if own else logged
        names = " and the ".join(dict.fromkeys(change["name"] for change in own)) or "run's plug-ins"
        yield Finding(
            "code-changed",
            "warning",
            (step, step),
            run.trained,
            f"The code of the {names} was changed before step {step:,}, and the run was resumed.",
            "Figures from before and after it may not be comparable. For a clean run, set a new output.",
        )


def no_progress(run: RunLog) -> Iterator[Finding]:
    log, metric = run.log, run.lead
    change, total = run.trend(metric).overall, log.facts.get("max_steps", 0)
    is_early = run.stage == "during" and log.steps[-1] < max(50, total / 2)
    if (
        run.sign < 0 < change.direction and metric == run.trained and not is_early
    ):  # a reward's fall is a collapse
        advice = (
            "Lower optimizer.lr. If that is a policy's loss, name the reward with --metric reward=COLUMN."
        )
        yield Finding("no-progress", "warning", change.steps, metric, f"{metric} rises {change}.", advice)
    if is_early or change.direction or run.trend(metric).rise_and_fall()[run.sign < 0].direction == run.sign:
        return
    if run.comparison and run.comparison["verdict"] == "better":
        return
    rate, kl = log["learning_rate"], log["kl"]
    severity: Severity = "warning"
    advice = "Raise optimizer.lr or the batch, or train for longer."
    if len(rate) > 2 and (np.diff(rate.values) > 0).all():
        severity, advice = "info", "The rate is still warming up, so it is too early to tell."
    elif metric != run.trained and run.direction(run.trained) == run.sign:
        advice = (
            f"The training {run.trained} improves, and that does not carry over. Use more data, or more "
            "varied."
        )
    elif change.size * run.sign > change.margin / (3 if len(log[metric]) < 25 else 2):
        severity = "info"
        advice = "It moves the right way, but the records are too few or too noisy to be sure."
    elif log.method == "dpo" and log["loss"] and np.abs(log["loss"].values - math.log(2)).max() < 0.002:
        advice = (
            "The loss never leaves 0.6931: nothing trains, the reference follows the policy, or each "
            "pair's sides are equal."
        )
    elif len(kl) >= MIN_RECORDS and kl.tail(0.25).mean < 1e-3:
        advice = (
            f"KL stays at {kl.tail(0.25).mean:.1g}, so the policy has hardly moved. Raise optimizer.lr, and "
            "keep trainable weights in fp32."
        )
    yield Finding(
        "no-progress",
        severity,
        log[metric].span,
        metric,
        f"{metric} goes {change}, which noise could explain.",
        advice,
    )


def reward_collapse(run: RunLog) -> Iterator[Finding]:
    if run.stage == "before":
        raise NotChecked("nothing has been trained")
    if finding := _flat_on_the_floor(run):
        yield finding
        return
    names = [name for name in (run.trained, run.held_out) if name and len(run.log[name]) >= MIN_RECORDS]
    if not names and (fall := sharp_fall(series := run.log[run.trained])):
        yield Finding(
            "reward-collapse", "critical", *_since(series, fall, run.trained, _stays(run.trained, fall))
        )
        return
    finding = next(filter(None, (_collapse_of(run, name) for name in names or [run.trained])), None)
    # `overfitting` speaks of a held-out score that falls while the training one rises.
    if finding and (finding.metric == run.trained or run.direction(run.trained) != 1):
        yield finding


def _collapse_of(run: RunLog, metric: str) -> Finding | None:
    """A fall from a peak, a sudden one or a steady one. It is critical if most of the gain is lost."""
    series, (rise, fall) = run.log[metric], run.trend(metric).rise_and_fall()
    is_most, sharp = True, sharp_fall(series)
    if fall.direction < 0 and -fall.size > (max(rise.size, -sharp.size) / 2 if sharp else rise.size / 4):
        gain = f"rises from {rise.before:.3g}, and then " * (rise.direction > 0)
        is_most, evidence = -fall.size > rise.size / 2, f"{metric} {gain}falls {fall}."
    elif sharp:
        fall, evidence = sharp, _stays(metric, sharp)
    elif (fall := run.trend(metric).overall).direction < 0:
        evidence = f"{metric} falls {fall}."
    else:
        return None
    severity: Severity = "critical" if is_most and -fall.size > 0.1 * abs(fall.before) else "warning"
    return Finding("reward-collapse", severity, *_since(series, fall, metric, evidence))


def _stays(metric: str, fall: Change) -> str:
    return f"{metric} falls from {fall.before:.3g} to {fall.after:.3g}, and stays there."


def _since(series: Series, fall: Change, metric: str, evidence: str) -> tuple[tuple[int, int], str, str, str]:
    """The rest of a finding about a fall. Its steps begin after the last good one."""
    good = last_good_step(series, fall)
    return (series[series.steps > good] or series[-1:]).span, metric, evidence, _go_back(good)


def _go_back(step: int) -> str:
    return f"Go back to a checkpoint from step {step:,} or before, and lower optimizer.lr."


def _flat_on_the_floor(run: RunLog) -> Finding | None:
    """A policy that has broken gets the least reward every time. That is plain from very few records."""
    reward, rate = run.log["reward"], run.log["learning_rate"]
    floor = final_run(reward, reward.values == reward.values.min(initial=np.inf))
    before = reward[: len(reward) - len(floor)][-10:]
    if len(floor) < SUSTAINED or not before or (before.values > floor.values[0]).mean() < 0.8:
        return None
    is_sudden = floor.steps[0] <= 20 and run.log.has_steps
    entropy = run.log["entropy"].values
    has_lurched = len(entropy) > 1 and not entropy[0] / 2 < entropy[-1] < 2 * entropy[0]
    if len(before) < 3 and not has_lurched:  # or it may only have begun with some luck
        return None
    evidence = f"reward falls from {before.values.max():.3g} to {floor.values[0]:.3g}, and never moves again."
    fall = Change(float(np.quantile(before.values, 0.75)), float(floor.values[0]), 0, before.span)
    span, _, _, advice = _since(reward, fall, "reward", evidence)
    if is_sudden and rate:
        advice = (
            f"That took only a few updates, so the rate of {rate.values.max():.2g} is far too high. Start "
            "again with a tenth of it, or less."
        )
    return Finding("reward-collapse", "critical", span, "reward", evidence, advice)


def loss_blowup(run: RunLog) -> Iterator[Finding]:
    loss = run.need("loss", 3)
    if run.stage == "before":
        return
    start, late = float(loss.values[0]), loss.tail(0.1, 2).median
    if late > 2 * start > 0 and late > 2 * loss.head(0.25).values.min() + 0.5 and (start > 1 or late > 2):
        evidence = f"The loss climbs from {start:.3g} to {late:.3g}."
        yield Finding(
            "loss-blowup",
            "critical",
            loss.span,
            "loss",
            evidence,
            "The rate is too high. Lower optimizer.lr.",
        )
    elif run.direction("loss") is not None:
        gain, loss_of_it = Trend(Series(loss.steps, -loss.values)).rise_and_fall()
        if loss_of_it.direction < 0 and -loss_of_it.size > gain.size / 2:
            evidence = (
                f"The loss had come to {-loss_of_it.before:.3g}, and climbs to {-loss_of_it.after:.3g}."
            )
            fall = _since(Series(loss.steps, -loss.values), loss_of_it, "loss", evidence)
            yield Finding("loss-blowup", "critical", *fall)


def overfitting(run: RunLog) -> Iterator[Finding]:
    if run.held_out is None:
        is_evaluated = run.comparison or "held_out" in run.log.facts
        raise NotChecked(
            "held-out rows were evaluated, but not along the way (set eval_every)"
            if is_evaluated
            else "the log has no held-out metric"
        )
    metric, trained = run.held_out, run.need(run.trained, 2)
    series = run.need(metric, 2)
    best = series[series.values * run.sign == (series.values * run.sign).max()][:1]
    if run.sign < 0:
        has_turned = max(series.values[-2:].min(), series.values[-1] / 1.1) > 1.05 * best.values[0] > 0
        since = trained.steps > best.steps[0]
        still_gains = (
            since.any() and not since.all() and trained[since].tail(0.5).mean < trained[~since].tail(0.5).mean
        )
    elif len(series) < MIN_RECORDS:
        has_turned, still_gains = (
            is_far_below(series.values[-1], best.values[0]),
            run.direction("reward") == 1,
        )
    else:
        rise, fall = run.trend(metric).rise_and_fall()
        has_turned, still_gains = (
            fall.direction < 0 and -fall.size > rise.size / 4,
            run.direction("reward") == 1,
        )
    if has_turned and still_gains:
        evidence = (
            f"{metric} was best at step {best.steps[0]:,}, at {best.values[0]:.3g}, and ends at "
            f"{series.values[-1]:.3g}, while the training {run.trained} goes on improving."
        )
        advice = "Take the best checkpoint. Train for fewer epochs, or on more data."
        yield Finding("overfitting", "warning", (best.span[0], series.span[1]), metric, evidence, advice)


def epoch_memorisation(run: RunLog) -> Iterator[Finding]:
    loss = run.need("loss", MIN_RECORDS)
    epochs = run.need("epoch").at(loss.steps)
    loss, epochs = loss[np.isfinite(epochs)], epochs[np.isfinite(epochs)]
    for border in range(1, min(math.ceil(epochs.max(initial=0)), 4)):
        near = np.abs(epochs - border) <= 0.5
        if min((near & (epochs <= border)).sum(), (near & (epochs > border)).sum() + 1) < 3:
            continue
        # A record is a mean since the one before, so it may lie only partly in the new epoch.
        width = np.median(np.diff(epochs))
        fresh = ((epochs[near] - border) / max(width, 1e-9)).clip(0, 1)
        design = np.stack([np.ones(near.sum()), epochs[near] - border, fresh], 1)
        fit, *_ = np.linalg.lstsq(design, loss.values[near], rcond=None)
        residuals = loss.values[near] - design @ fit
        error = math.sqrt(
            residuals @ residuals / max(near.sum() - 3, 1) * np.linalg.pinv(design.T @ design)[2, 2]
        )
        if -fit[2] > max(4 * error, 0.05 * abs(fit[0])):
            span, held_out = loss[near][fresh > 0][:1].span, run.log[run.held_out or ""]
            evidence = (
                f"The loss steps down from {fit[0]:.2f} to {fit[0] + fit[2]:.2f} just as epoch {border + 1} "
                "begins"
            )
            is_checked = held_out and held_out.span[0] <= span[0] <= held_out.span[1]
            evidence += ", because its rows come again." if is_checked else ", and nothing is held out."
            advice = (
                "That fall is memory, not learning. Judge by held-out rows (data.eval_split), or stop at "
                "one epoch."
            )
            yield Finding(
                "epoch-memorisation", "info" if is_checked else "warning", span, "loss", evidence, advice
            )
            return


def no_targets(run: RunLog) -> Iterator[Finding]:
    run.need_built_in_loss()
    loss = run.need("loss")
    zero = final_run(loss, loss.values == 0)
    # A loss that has faded to 0 at four decimals is only memorised.
    if len(zero) == len(loss) or (len(zero) >= 3 and loss.values[-len(zero) - 1] > 0.01):
        evidence = (
            f"The loss is exactly 0 in {len(zero):,} of {len(loss):,} records, so no token is being trained "
            "on."
        )
        advice = (
            "Raise max_length, or mend the mask of the assistant's turns. Trainer also logs a loss that is "
            "NaN as 0."
        )
        yield Finding("no-targets", "critical", zero.span, "loss", evidence, advice)


def loss_scale(run: RunLog) -> Iterator[Finding]:
    run.need_built_in_loss()
    held_out, loss = run.need("eval_loss", 2), run.need("loss", 2)
    ratios = (
        np.interp(held_out.steps, loss.steps, loss.values)[held_out.values > 0]
        / held_out.values[held_out.values > 0]
    )
    if len(ratios) > 1 and ratios.min() > 1.9 and ratios.max() < 1.5 * ratios.min():
        evidence = f"The training loss is a steady {np.median(ratios):.1f} times the held-out loss."
        advice = "It is summed over accumulated batches. Divide it by the tokens of the whole update."
        yield Finding("loss-scale", "warning", held_out.span, "loss", evidence, advice)


def length_baseline(run: RunLog) -> Iterator[Finding]:
    if run.stage != "after":
        return
    accuracy, baseline = run.need("eval_accuracy")[-1:], run.need("eval_length_baseline").values[-1]
    if accuracy.values[0] <= baseline:
        evidence = (
            f"The held-out accuracy is {accuracy.values[0]:.3f}, and choosing by length alone scores "
            f"{baseline:.3f}."
        )
        advice = (
            "A policy that is trained on this model may only change its length. Use more pairs, or pairs "
            "whose replies are alike in length."
        )
        yield Finding("length-baseline", "warning", accuracy.span, "eval_accuracy", evidence, advice)
