"""How a run turned out, from the whole of its curve, in one word and in a sentence."""

from typing import Any

import numpy as np

from burnish.doctor.falls import is_far_below
from burnish.doctor.findings import Finding, Outcome
from burnish.doctor.plateau import Plateau, find_plateau
from burnish.doctor.run_log import NotChecked, RunLog
from burnish.doctor.trend import MIN_RECORDS, Change, Trend
from burnish.errors import counted

Judged = tuple[Any, Outcome, str]  # the verdict, the outcome and the summary

_FATAL = ("non-finite", "no-targets", "loss-blowup")  # when they are critical
_DOUBTS = {
    "epoch-memorisation": " Some of that is memory of rows that it saw twice.",
    "reward-hacking": " It may have learned to game a reward, and not the task.",
}


def judge(run: RunLog, findings: list[Finding]) -> Judged:
    """`burnish eval` decides where its result is clear, and is quoted where it is not."""
    compared = run.last_comparison
    if compared and compared["verdict"] in ("better", "worse"):
        verdict: Outcome = "learned" if compared["verdict"] == "better" else "worse"
        return verdict, verdict, f"{compared['summary']} That is `burnish eval` on {_rows(compared)}."
    verdict, outcome, summary = _of_log(run, findings)
    return verdict, outcome, f"{summary} {quoted(compared)}" if compared else summary


def quoted(compared: dict[str, Any]) -> str:
    return f"`burnish eval` compared step {compared['step']:,} on {_rows(compared)}. {compared['summary']}"


def _rows(compared: dict[str, Any]) -> str:
    return counted(compared["rows"], "row")


def _of_log(run: RunLog, findings: list[Finding]) -> Judged:
    grave = {finding.code: finding for finding in reversed(findings) if finding.severity != "info"}
    if "no-measure" in grave:
        return "unknown", "unknown", "No measure of progress was found, so whether it learned cannot be told."
    if broken := _broken(run, grave):
        return broken
    plateau = find_plateau(run)
    try:
        change = run.trend(run.lead).overall
    except NotChecked as reason:
        return _tied(run, plateau, None) if plateau else _of_few_records(run, str(reason))
    facts = f"{_label(run.lead)} went {change}"
    caveat = _held_out(run, change) + "".join(words for code, words in _DOUBTS.items() if code in grave)
    if "truncation" in grave and grave["truncation"].severity == "critical":
        caveat += " But nearly every completion is cut off."
    if change.direction == -run.sign:
        return "worse", "worse", f"It got worse: {facts}."
    is_confirmed = run.lead == "eval_accuracy" and change.direction > 0
    if "format-only" in grave and not is_confirmed:
        return "unclear", "format-only", f"It gained in format only: {_clause(grave['format-only'].evidence)}"
    if plateau:
        return _tied(run, plateau, change)
    if (
        grave.get("zero-gradient")
        and grave["zero-gradient"].steps[0] <= run.log.steps[len(run.log.steps) // 4]
    ):
        return "unclear", "stuck", f"It is stuck: {_clause(grave['zero-gradient'].evidence)}"
    if change.direction == 0:
        return "unclear", "unclear", f"No learning can be told from noise: {facts}.{caveat}"
    if fall := grave.get("reward-collapse"):
        caveat += f" It was last at its best at step {_last_good(run, fall):,}."
    then = ", and then lost some of it" * bool(grave.keys() & {"reward-collapse", "overfitting"})
    return "learned", "learned", f"It learned{then}: {facts}.{caveat}"


def _broken(run: RunLog, grave: dict[str, Finding]) -> Judged | None:
    fall = grave.get("reward-collapse")
    for finding in (grave.get(code) for code in _FATAL):
        if finding and finding.severity == "critical" and not (fall and fall.steps[0] < finding.steps[0]):
            return (
                "worse",
                "collapsed",
                f"It broke down: {_clause(finding.evidence)}{_way_back(run, finding)}",
            )
    if fall and fall.severity == "critical":
        series = run.log[fall.metric]
        good = series[series.steps < fall.steps[0]]
        has_learned = len(good) >= MIN_RECORDS and (
            run.trend(fall.metric).rise_and_fall()[0].direction > 0 or Trend(good).overall.direction > 0
        )
        opening = "It learned, and then collapsed" if has_learned else "It collapsed"
        return "worse", "collapsed", f"{opening}: {fall.evidence}{_way_back(run, fall)}"
    held_out = run.log[run.held_out or ""]
    first, last = held_out.values[[0, -1]] if held_out else (0, 0)
    if "overfitting" in grave and (last > 1.05 * first if run.sign < 0 else is_far_below(last, first)):
        return "worse", "worse", f"It got worse on held-out rows: {_clause(grave['overfitting'].evidence)}"
    return None


def _last_good(run: RunLog, finding: Finding) -> int:
    steps = run.log[finding.metric].steps
    return int(steps[steps < finding.steps[0]].max(initial=0))


def _way_back(run: RunLog, finding: Finding) -> str:
    step = _last_good(run, finding)
    return f" Go back to step {step:,} or before." if step > 1 else ""


def _tied(run: RunLog, plateau: Plateau, change: Change | None) -> Judged:
    """A rise counts as learning only if it went half of the way to the top."""
    where = f"{_label(run.trained)} stays at {plateau.level:.3g} from step {plateau.steps[0]:,}"
    start = float(run.log[run.trained].head(0.02).mean)
    has_risen = bool(change and change.direction > 0) or (plateau.is_solved and start < 0.9 * plateau.level)
    rise = f", up from {start:.3g}" * has_risen
    if plateau.is_solved:
        if not has_risen:
            return "unclear", "solved", f"The task was solved from the start, so it teaches nothing: {where}."
        is_sure = run.task or run.log["frac_groups_solved"]
        doubt = "" if is_sure else " Nothing in the log is higher. If the reward can be, the run is stuck."
        return "learned", "solved", f"It learned, and solved the task: {where}{rise}.{doubt}"
    below = f" The log shows that {plateau.top:.3g} is possible." if plateau.top is not None else ""
    is_half_way = plateau.level - start > (max(plateau.top or 1.0, 1.0) - start) / 2 and plateau.level > 0.5
    if has_risen and is_half_way:
        return "learned", "stuck", f"It learned, and then got stuck: {where}{rise}.{below}"
    return "unclear", "stuck", f"It is stuck: {where}{rise}, with next to no signal to learn from.{below}"


def _of_few_records(run: RunLog, reason: str) -> Judged:
    """Too few for an interval. A loss that falls well, and at every record, still says enough."""
    series = run.log[run.lead]
    if not 1 < len(series) < MIN_RECORDS or run.has_ranks:
        return "unknown", "unknown", f"Whether it learned cannot be told: {reason}."
    first, last = series.values[[0, -1]].tolist()
    facts = f"{_label(run.lead)} went from {first:.3g} to {last:.3g} over only {len(series)} records"
    is_steady = run.sign < 0 and len(series) > 2 and (np.diff(series.values) <= 0.05 * (first - last)).all()
    if is_steady and 0 <= last < first * (0.75 if len(series) == 3 else 0.9):
        return (
            "learned",
            "learned",
            f"It learned: {facts}, steadily.{_held_out(run, Change(first, last, 0, series.span))}",
        )
    return "unknown", "unknown", f"Whether it learned cannot be told: {facts}, which noise could explain."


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
