"""A log's verdict, with its findings and what else a reader should know."""

from typing import Any

import numpy as np

from burnish.doctor.findings import Diagnosis, Finding
from burnish.doctor.inference import infer
from burnish.doctor.rules import apply_rules
from burnish.doctor.run_log import NotChecked, RunLog
from burnish.doctor.trend import Change
from burnish.errors import counted
from burnish.logs.log import Log

_FATAL = ("non-finite", "no-targets", "reward-collapse", "loss-blowup")  # when they are critical
_DOUBTS = {
    "epoch-memorisation": " Some of that is memory of rows that it saw twice.",
    "reward-hacking": " It may have learned to game a reward, and not the task.",
}


def diagnose_log(log: Log) -> Diagnosis:
    run = RunLog(log)
    findings, skipped = apply_rules(run)
    with np.errstate(all="ignore"):
        verdict, summary = _verdict(run, findings)
    if any(finding.code == "code-changed" for finding in findings):
        summary += " A plug-in's code was changed part of the way through."
    reasons: dict[str, list[str]] = {}
    for code, reason in skipped.items():
        reasons.setdefault(reason, []).append(code)
    if log.method == "unknown":
        reasons["the log has no loss or reward that is known"] = ["the rules of each method"]
    not_checked = [f"{', '.join(codes)}: {reason}" for reason, codes in reasons.items()]
    notes = [*_earlier_comparison(run), *_looks_wrong(log), *_ending(log), *log.notes]
    return Diagnosis(
        log.name,
        log.method,
        len(log.steps),
        verdict,
        summary,
        findings,
        not_checked,
        _no_signal_share(run),
        infer(log),
        notes,
    )


def _verdict(run: RunLog, findings: list[Finding]) -> tuple[Any, str]:
    """`burnish eval` decides where its result is clear, and is quoted where it is not."""
    compared = run.last_comparison
    if compared and compared["verdict"] in ("better", "worse"):
        verdict = "learned" if compared["verdict"] == "better" else "worse"
        return verdict, f"{compared['summary']} That is `burnish eval` on {_rows(compared)}."
    verdict, summary = _verdict_of_log(run, findings)
    return verdict, f"{summary} {_quoted(compared)}" if compared else summary


def _earlier_comparison(run: RunLog) -> list[str]:
    return [_quoted(run.comparison)] if run.comparison and not run.last_comparison else []


def _quoted(compared: dict[str, Any]) -> str:
    return f"`burnish eval` compared step {compared['step']:,} on {_rows(compared)}. {compared['summary']}"


def _rows(compared: dict[str, Any]) -> str:
    return counted(compared["rows"], "row")


def _verdict_of_log(run: RunLog, findings: list[Finding]) -> tuple[Any, str]:
    log = run.log
    grave = {finding.code: finding for finding in reversed(findings) if finding.severity != "info"}
    for code in _FATAL:
        if code in grave and grave[code].severity == "critical":
            return "worse", f"It broke down: {_clause(grave[code].evidence)}"
    held_out = log[run.held_out or ""]
    if "overfitting" in grave and run.sign < 0 and held_out.values[-1] > 1.05 * held_out.values[0]:
        return "worse", f"It got worse on held-out rows: {_clause(grave['overfitting'].evidence)}"
    try:
        change = run.trend(run.lead).overall
    except NotChecked as reason:
        return "unknown", f"Whether it learned cannot be told: {reason}."
    facts = f"{_label(run.lead)} went {change}"
    caveat = _held_out(run, change) + "".join(words for code, words in _DOUBTS.items() if code in grave)
    if change.direction == -run.sign:
        return "worse", f"It got worse: {facts}."
    if change.direction == 0:
        return "unclear", f"No learning can be told from noise: {facts}.{caveat}"
    then = ", and then lost some of it" * bool(grave.keys() & {"reward-collapse", "overfitting"})
    if "no-signal" in grave and grave["no-signal"].severity == "critical":
        then = ", and then stalled"
    return "learned", f"It learned{then}: {facts}.{caveat}"


def _clause(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:]


def _label(metric: str) -> str:
    return f"the held-out {metric[5:]}" if metric.startswith("eval_") else f"the training {metric}"


def _held_out(run: RunLog, change: Change) -> str:
    if run.held_out == run.lead:
        is_apart = not change.direction and run.direction(run.trained) == run.sign
        return f" Only the training {run.trained} improved." * is_apart
    if run.last_comparison:
        return ""
    step, name, before, after = run.log.facts.get("held_out", (None,) * 4)
    if step == run.log.steps[-1]:
        return (
            f" The held-out {name} went from {before:.3g} to {after:.3g}: `burnish eval` gives its interval."
        )
    series = run.log[run.held_out or ""]
    if len(series) > 1:
        return (
            f" {_label(str(run.held_out)).capitalize()} went from {series.values[0]:.3g} to "
            f"{series.values[-1]:.3g}."
        )
    return (
        ""
        if series or run.comparison or not change.direction
        else " The log has no held-out figure to confirm it."
    )


def _no_signal_share(run: RunLog) -> float | None:
    """Tied groups, and steps with no gradient, each weighed by its time where that is known."""
    log, norm = run.log, run.log["grad_norm"]
    if not run.ties and (not norm or run.method == "grpo") and not (norm.values == 0).any():
        return None
    steps = run.ties[1].steps if run.ties else norm.steps
    tied = run.ties[1].values.clip(0, 1) if run.ties and not run.learns_from_ties else 0
    idle = np.maximum(tied, norm.at(steps) == 0)
    seconds = log["step_time"].at(steps)
    return float(np.average(idle, weights=seconds if (seconds > 0).all() else None))


def _looks_wrong(log: Log) -> list[str]:
    notes = []
    loss, rate, clipped = log["loss"], log["learning_rate"], log["clip_ratio/region_mean"]
    if log.method == "grpo" and loss and (abs(loss.values[0]) < 1e-3 or loss.values.min() < 0):
        notes.append(
            "A GRPO loss near 0, below 0 or rising with KL is normal. A group's advantages cancel in the "
            "loss, and not in its gradient. Watch the reward."
        )
    if clipped and not clipped.values.any():
        notes.append(
            "A clip_ratio of 0 is normal with one update per rollout. It is not about cut-off completions."
        )
    if len(rate) > 1 and not rate.values.any():
        notes.append(
            "The learning rate shows as 0 throughout, probably because it was stored with too few digits."
        )
    return notes


def _ending(log: Log) -> list[str]:
    total, last = log.facts.get("max_steps"), int(log.steps[-1])
    if not total or not log.has_steps or total - last < max(1, np.diff(log.steps, prepend=0).max()):
        return []
    if log.facts.get("ended"):
        return [
            f"The run ended at step {last:,} of {total:,.0f}. Unless it was meant to stop early, check its "
            "resume."
        ]
    return [f"The log reaches step {last:,} of {total:,.0f}."]
