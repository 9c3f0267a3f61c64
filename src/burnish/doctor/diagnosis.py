"""A log's verdict, with its findings and what else a reader should know."""

import numpy as np

from burnish.doctor.findings import Diagnosis
from burnish.doctor.inference import infer
from burnish.doctor.rules import apply_rules
from burnish.doctor.run_log import RunLog
from burnish.doctor.verdict import judge, quoted
from burnish.logs.log import Log


def diagnose_log(log: Log) -> Diagnosis:
    run = RunLog(log)
    findings, skipped = apply_rules(run)
    with np.errstate(all="ignore"):
        verdict, outcome, summary = judge(run, findings)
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
        outcome,
        log.columns,
        log.unused,
        log.facts.get("trainer"),
    )


def _earlier_comparison(run: RunLog) -> list[str]:
    return [quoted(run.comparison)] if run.comparison and not run.last_comparison else []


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
