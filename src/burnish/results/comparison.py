"""The outcome of `burnish eval`, as data and in words."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from burnish.errors import counted
from burnish.methods.intervals import MIN_PROMPTS, Measure

_OF_A_RUN = ("start", "trained")
_LOWER_IS_BETTER = {"loss"}
_AGAINST_CHANCE = {"accuracy"}  # the share of pairs that moved the right way, which starts at one half


@dataclass(frozen=True)
class Comparison:
    """Two models on the same held-out rows, such as a run's start and its end. Or one model alone."""

    method: str
    step: int
    rows: int
    verdict: Literal["better", "worse", "unclear", "measured"]
    """Of the second model against the first. One model alone is "measured"."""
    summary: str
    """The verdict in words."""
    measures: dict[str, Measure]
    """Each has `before`, `after`, `change`, and its 95% interval, `low` to `high`. The first decides.

    For one model alone, `before` and `change` are None, and the interval is that of `after`.
    """
    notes: list[str]
    models: Sequence[str] = _OF_A_RUN
    answers: Path | None = None
    """The file that has each row with its answers."""

    def as_dict(self) -> dict[str, Any]:
        measures = {name: asdict(m) | {"change": m.change} for name, m in self.measures.items()}
        answers = self.answers and str(self.answers)
        return asdict(self) | {"measures": measures, "models": list(self.models), "answers": answers}


def conclude(
    method: str,
    step: int,
    rows: int,
    measures: dict[str, Measure],
    notes: list[str],
    models: Sequence[str] = _OF_A_RUN,
) -> Comparison:
    key, lead = next(iter(measures.items()))
    name = label_of_first(measures)
    verdict, summary = (
        _alone(name, lead, models[0]) if lead.before is None else _paired(key, name, lead, models)
    )
    return Comparison(method, step, rows, verdict, summary, measures, notes, tuple(models))


def label_of_first(measures: dict[str, Measure]) -> str:
    key = next(iter(measures))
    return _labels({key: asdict(measure) for key, measure in measures.items()}).get(key, key)


def sign_of(measure: str) -> int:
    """1 if more of it is better, and otherwise -1."""
    return -1 if measure in _LOWER_IS_BETTER else 1


def _alone(name: str, lead: Measure, model: str) -> tuple[Any, str]:
    interval = "" if lead.low is None else f"95% interval {lead.low:.3f} to {lead.high:.3f}; "
    return (
        "measured",
        f"For {model}, held-out {name} is {lead.after:.3f} ({interval}{counted(lead.prompts, 'prompt')}).",
    )


def _paired(key: str, name: str, lead: Measure, models: Sequence[str]) -> tuple[Any, str]:
    direction = sign_of(key) * lead.direction
    facts = f"held-out {name} went from {lead.before:.3f} to {lead.after:.3f}"
    if key in _AGAINST_CHANCE:
        facts = f"held-out accuracy is {lead.after:.3f}, where chance is 0.5"
    if lead.low is None or lead.high is None:
        return (
            "unclear",
            f"Too few prompts to tell: {facts}, on {lead.prompts}. An interval needs at least {MIN_PROMPTS}.",
        )
    interval = f"a change of {lead.change:+.3f}, 95% interval {lead.low:+.3f} to {lead.high:+.3f}"
    if key in _AGAINST_CHANCE:
        interval = f"95% interval {0.5 + lead.low:.3f} to {0.5 + lead.high:.3f}"
    verdict = {1: "better", -1: "worse", 0: "unclear"}[direction]
    if tuple(models) == _OF_A_RUN:
        opening = f"The trained model is {verdict}" if direction else "No clear difference"
    elif direction:
        opening = f"{models[1]} is {verdict} than {models[0]}"
    else:
        opening = f"No clear difference from {models[0]} to {models[1]}"
    return verdict, f"{opening}: {facts} ({interval}; {lead.prompts:,} prompts)."


def table(measures: dict[str, dict[str, Any]], models: Sequence[str] = _OF_A_RUN) -> list[list[str]]:
    """The cells of a table of measures, as `Comparison.as_dict` gives them, with its header."""
    is_paired, labels = len(models) == 2, _labels(measures)
    rows = [["", *models, *["change"] * is_paired, "95% interval"]]
    for name, m in {labels.get(key, key): m for key, m in measures.items()}.items():
        style = "+.3f" if is_paired else ".3f"
        interval = "-" if m["low"] is None else f"{m['low']:{style}} to {m['high']:{style}}"
        cells = (
            [f"{m['before']:.3f}", f"{m['after']:.3f}", f"{m['change']:+.3f}"]
            if is_paired
            else [f"{m['after']:.3f}"]
        )
        rows.append([name, *cells, interval])
    return rows


def _labels(measures: dict[str, dict[str, Any]]) -> dict[str, str]:
    """The words for those measures whose keys do not say which reward they are of.

    Accuracy repeats one reward's own measure, and so is shown under that reward's name.
    """
    rewards = [key for key in measures if key.startswith("reward '")]
    labels = {}
    if len(rewards) > 1:
        labels = {"greedy reward": "weighted sum of rewards", "sampled reward": "sampled weighted sum"}
    if source := next((key for key in rewards if measures[key] == measures.get("greedy accuracy")), None):
        labels |= {"greedy accuracy": source, "sampled accuracy": f"sampled {source}"}
    return labels
