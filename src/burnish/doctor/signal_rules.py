"""Rules for whether GRPO has anything to learn from: whole answers, and rewards that tell them apart."""

from collections.abc import Iterator

import numpy as np

from burnish.doctor.findings import Finding, Severity
from burnish.doctor.plateau import find_plateau, stalled_part
from burnish.doctor.run_log import SUSTAINED, NotChecked, RunLog, longest_run
from burnish.doctor.trend import MIN_RECORDS
from burnish.logs.log import Series

_CUT_OFF, _LENGTH = "completions/clipped_ratio", "completions/mean_length"
_RAISE_CAP = "Raise max_new_tokens"


def truncation(run: RunLog) -> Iterator[Finding]:
    log = run.log
    if not log[_CUT_OFF] and len(log[_LENGTH]) >= SUSTAINED:
        yield from _pinned_length(log[_LENGTH])
        return
    cut = run.need(_CUT_OFF)
    stretch, recent = longest_run(cut, cut.values > 0.3), cut.tail(0.25, SUSTAINED).mean
    if len(stretch) < SUSTAINED and recent <= 0.3:
        return
    longest, advice = (
        log["completions/max_length"],
        f"{_RAISE_CAP}, unless the rewards are meant to teach brevity.",
    )
    cap = log.facts.get("settings", {}).get("max_new_tokens") or (longest and longest.values.max())
    limit = f" at {cap:,.0f} tokens" if cap else ""
    if recent <= 0.3:
        evidence = f"{stretch.mean:.0%} of completions were cut off{limit} then, and {recent:.0%} at the end."
        yield Finding("truncation", "info", stretch.span, _CUT_OFF, evidence, "None: they came to fit.")
        return
    shown = cut if cut.mean > 0.3 else cut.tail(0.25, SUSTAINED)
    if cut.mean == 1:
        advice = (
            f"No reward saw a finished answer. {_RAISE_CAP}, and check that the model's stop token is known."
        )
    is_short = longest and log[_LENGTH] and log[_LENGTH].tail(0.25).mean < recent * longest.values.max() / 2
    if is_short and recent > 0.5 and not log["episodes/mean_turns"]:
        advice, limit = (
            "They are far below the cap, so their stop token is not known. Add it to the EOS ids.",
            "",
        )
    evidence = (
        f"{'Every completion was' if shown.mean == 1 else f'{shown.mean:.0%} of completions were'} cut "
        f"off{limit}."
    )
    if run.method == "distill":
        advice = f"The student learns nothing of what comes later, such as how to end. {_RAISE_CAP}."
    yield Finding(
        "truncation",
        "critical" if recent > 0.9 and run.method != "distill" else "warning",
        shown.span,
        _CUT_OFF,
        evidence,
        advice,
    )


def _pinned_length(length: Series) -> Iterator[Finding]:
    """Older logs have no cut-off share. A mean length that sits at one whole number is a cap."""
    cap = length.values.max()
    recent = max(length, length.tail(0.5, SUSTAINED), key=lambda part: (part.values == cap).mean())
    share = float((recent.values == cap).mean())
    # A short answer, such as a label, may well have the same length every time.
    if share < 0.25 or share * len(recent) < 3 or cap != round(cap) or cap < 8:
        raise NotChecked(f"the log has no {_CUT_OFF}, and the mean length sits at no cap")
    evidence = (
        f"The mean length is exactly {cap:,.0f} in {share:.0%} of the records, so all of those were cut off."
    )
    yield Finding(
        "truncation",
        "critical" if share > 0.9 else "warning",
        recent.span,
        _LENGTH,
        evidence,
        f"{_RAISE_CAP}.",
    )


def no_signal(run: RunLog) -> Iterator[Finding]:
    if run.log.method == "ppo":
        raise NotChecked("PPO has no groups to be tied")
    if run.learns_from_ties:
        raise NotChecked(
            "a teacher, or the run's own loss or advantage, gives a gradient where rewards are tied"
        )
    plateau = find_plateau(run)
    if run.ties:
        metric, tied = run.ties
        if len(tied) < SUSTAINED and run.stage != "before":
            raise NotChecked(f"{metric} has {len(tied)} of the {SUSTAINED} records that this needs")
        stalled = stalled_part(tied)
        if tied.mean < (0.4 if run.stage == "after" else 0.6) and not stalled:
            return
        shown = stalled if stalled and tied.mean < 0.9 else tied
        span, is_all = shown.span, shown.mean >= 0.9
        what = "of groups" if metric == "frac_reward_zero_std" else "of records had only groups that"
        since = f"From step {span[0]:,}, " * (len(shown) < len(tied))
        evidence = (
            f"{since}{shown.mean:.0%} {what} were tied: all their completions got one reward, and gave "
            "no gradient."
        )
    elif plateau:
        metric, span, is_all = run.trained, plateau.steps, True
        evidence = f"{metric} stays at {plateau.level:.3g}, so most groups are tied, and give no gradient."
    else:
        raise NotChecked("the log has no frac_reward_zero_std or reward_std")
    advice = (
        "If the tied answers are wrong, check the reward, use easier data or run SFT first. If they are "
        "right, use harder data. A finer reward or a larger group_size ties less often."
    )
    severity: Severity = "critical" if is_all else "warning"
    has_risen = run.direction(run.trained) == 1
    if plateau and plateau.is_solved:
        severity, advice = "warning", "These prompts are solved. Stop here, or use harder ones."
    elif plateau and has_risen:
        advice = (
            "The model has settled for one safe answer. Reward partial progress, or penalise trying less."
        )
    else:
        advice += " Burnish's docs/methods.md says which method suits a model that is seldom right."
    yield Finding("no-signal", severity, span, metric, evidence, advice)


def format_only(run: RunLog) -> Iterator[Finding]:
    """The task's own gain must be small even at the top of its interval, or it may only be hard to see."""
    task = run.task or ("eval_accuracy" if run.log["eval_accuracy"] else None)
    if not task or not run.forms:
        raise NotChecked("it needs a reward that is named for correctness, and one for format")
    own, rising = run.trend(task).overall, [name for name in run.forms if run.direction(name) == 1]
    gain = sum(run.trend(name).overall.size for name in rising)
    is_flat = own.direction < 1 and own.size < 0.1 * gain and own.size + own.margin < 0.6 * gain
    if rising and is_flat and gain > 0.1 and own.after < 0.9 * max(run.log[task].values.max(), 1.0):
        metric = max(rising, key=lambda name: run.trend(name).overall.size)
        form = run.trend(metric).overall
        evidence = f"{metric} rises from {form.before:.3g} to {form.after:.3g}, while {task} goes {own}."
        advice = (
            "Try the reward for correctness on an answer that you know is right. If it works, the model may "
            "need more steps, easier data or SFT first."
        )
        yield Finding("format-only", "warning", form.steps, task, evidence, advice)


def dead_reward(run: RunLog) -> Iterator[Finding]:
    log = run.log
    if not log.rewards:
        raise NotChecked("the log has no column for each reward")
    if len(log.steps) < 2 * SUSTAINED and run.stage != "before":
        raise NotChecked(f"it has {len(log.steps)} of the {2 * SUSTAINED} records that this needs")
    dead = {name: why for name in log.rewards if (why := _why_dead(run, name))}
    for name, why in dead.items():
        advice = (
            "Try it on an answer that you know is good. Look at tags that the template prefills, and at "
            "the cap."
        )
        if (mean := log[f"rewards/{name}/mean"]) and mean.values.min() > 0:
            advice = "It pays every answer alike. Make it stricter, or remove it."
        is_all = len(dead) == len(log.rewards) and (run.ties is None or run.ties[1].mean > 0.9)
        is_all &= not run.learns_from_ties
        span = int(log.steps[0]), int(log.steps[-1])
        evidence = f"The reward '{name}' {why}, so it teaches next to nothing."
        yield Finding(
            "dead-reward", "critical" if is_all else "warning", span, f"rewards/{name}/mean", evidence, advice
        )


def _why_dead(run: RunLog, name: str) -> str | None:
    mean, spread = run.log[f"rewards/{name}/mean"], run.log[f"rewards/{name}/std"]
    if not mean:
        return "never gave a score"
    if len(mean) < min(len(run.log.steps) / 4, SUSTAINED):  # a figure from a summary
        return None
    is_constant = mean.values.min() == mean.values.max()
    if tied := run.log[f"rewards/{name}/frac_zero_std"]:
        varies = tied.values < 1
    else:
        varies = spread.values > 1e-8 if spread else mean.values != np.median(mean.values)
    # One that was mastered has done its work.
    was_learned = mean.tail(0.25).values.min() > mean.head(0.05, 2).mean
    if varies.mean() > 0.05 or was_learned:
        return None
    if varies.any():
        return f"varies in only {varies.sum()} of {len(varies):,} records"
    return f"is {mean.values[0]:.3g} for every completion" if is_constant else "never varies within a group"


def reward_outage(run: RunLog) -> Iterator[Finding]:
    log = run.log
    if not log.rewards:
        raise NotChecked("the log has no column for each reward")
    steps = log["reward"].steps
    for metric in (f"rewards/{name}/mean" for name in log.rewards):
        values = Series(steps, np.nan_to_num(log[metric].at(steps)))
        gone = longest_run(values, values.values == 0)
        before = values[values.steps < gone.steps[0]][-20:] if len(gone) >= SUSTAINED else values[:0]
        # Only a fall from steadily high: a reward that fades, or is often 0, is no outage.
        if len(before) >= SUSTAINED and before.values.min() > before.mean / 3 > 0:
            evidence = f"{metric} falls from {before.mean:.3g} to nothing within one record, and stays there."
            advice = (
                "If its judge or verifier was down, retry failures and leave them unscored. If not, read "
                "samples."
            )
            yield Finding("reward-outage", "warning", gone.span, metric, evidence, advice)


def reward_hacking(run: RunLog) -> Iterator[Finding]:
    log = run.log
    names = [name for name in log.rewards if len(log[f"rewards/{name}/mean"]) >= MIN_RECORDS]
    tasks = [name for name in names if f"rewards/{name}/mean" == run.task]
    if len(names) < 2 or not tasks:
        raise NotChecked("it needs two rewards with some records, one of them named for correctness")
    task = run.trend(f"rewards/{tasks[0]}/mean").overall
    length = run.trend(_LENGTH).overall if run.direction(_LENGTH) else None
    has_drifted = length is not None and not length.before / 2 < length.after < 2 * length.before
    rising = [name for name in names if name not in tasks and run.direction(f"rewards/{name}/mean") == 1]
    if rising and (task.direction < 0 or (task.size <= 0.1 * abs(task.before) and has_drifted)):
        metric = f"rewards/{rising[0]}/mean"
        other = run.trend(metric).overall
        evidence = (
            f"'{rising[0]}' rises from {other.before:.3g} to {other.after:.3g}, while '{tasks[0]}' goes "
            f"{task}."
        )
        if length and has_drifted:
            evidence += f" The mean length goes from {length.before:,.0f} to {length.after:,.0f}."
        advice = (
            f"Read some late samples. Lower the weight of '{rising[0]}', or pay it only for right answers."
        )
        yield Finding("reward-hacking", "warning", other.steps, metric, evidence, advice)


def length_blowup(run: RunLog) -> Iterator[Finding]:
    length = run.need(_LENGTH, MIN_RECORDS)
    early, late = length.head(0.2, 3).median, length.tail(0.1, 3).median
    if late > 2 * early and run.trend(_LENGTH).rise_and_fall()[0].direction > 0:
        reward = run.log["reward"]
        pays = run.direction("reward") == 1 and reward.tail(0.1, 3).mean >= reward.tail(0.5).mean
        evidence = (
            f"The mean length grows from {early:,.0f} to {late:,.0f} tokens{', as the reward rises' * pays}."
        )
        advice = (
            "Read some long samples. If they pad or loop, add the reward 'overlong', or use the loss dr_grpo."
        )
        yield Finding("length-blowup", "info" if pays else "warning", length.span, _LENGTH, evidence, advice)
