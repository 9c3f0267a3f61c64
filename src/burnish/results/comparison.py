"""The outcome of `burnish eval`, as data and in words."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from burnish.methods.intervals import MIN_PROMPTS, Measure

_LOWER_IS_BETTER = {"loss"}
_AGAINST_CHANCE = {"accuracy"}  # the share of pairs that moved the right way, which starts at one half


@dataclass(frozen=True)
class Comparison:
    """The starting model against the trained one, on the same held-out rows."""

    method: str
    step: int
    rows: int
    verdict: Literal["better", "worse", "unclear"]
    summary: str
    """The verdict in words."""
    measures: dict[str, Measure]
    """Each has `before`, `after`, `change`, and its 95% interval, `low` to `high`. The first decides."""
    notes: list[str]

    def as_dict(self) -> dict[str, Any]:
        measures = {name: asdict(m) | {"change": m.change} for name, m in self.measures.items()}
        return asdict(self) | {"measures": measures}


def conclude(method: str, step: int, rows: int, measures: dict[str, Measure], notes: list[str]) -> Comparison:
    key, lead = next(iter(measures.items()))
    name = _labels({key: asdict(measure) for key, measure in measures.items()}).get(key, key)
    direction = -lead.direction if key in _LOWER_IS_BETTER else lead.direction
    facts = f"held-out {name} went from {lead.before:.3f} to {lead.after:.3f}"
    if key in _AGAINST_CHANCE:
        facts = f"held-out accuracy is {lead.after:.3f}, where chance is 0.5"
    if lead.low is None or lead.high is None:
        summary = (
            f"Too few prompts to tell: {facts}, on {lead.prompts}. An interval needs at least {MIN_PROMPTS}."
        )
        return Comparison(method, step, rows, "unclear", summary, measures, notes)
    interval = f"a change of {lead.change:+.3f}, 95% interval {lead.low:+.3f} to {lead.high:+.3f}"
    if key in _AGAINST_CHANCE:
        interval = f"95% interval {0.5 + lead.low:.3f} to {0.5 + lead.high:.3f}"
    opening = {1: "The trained model is better", -1: "The trained model is worse", 0: "No clear difference"}
    summary = f"{opening[direction]}: {facts} ({interval}; {lead.prompts:,} prompts)."
    verdict: Any = {1: "better", -1: "worse", 0: "unclear"}[direction]
    return Comparison(method, step, rows, verdict, summary, measures, notes)


def table(measures: dict[str, dict[str, Any]]) -> list[list[str]]:
    """The cells of a table of measures, as `Comparison.as_dict` gives them, with its header."""
    rows = [["", "start", "trained", "change", "95% interval"]]
    labels = _labels(measures)
    for name, m in {labels.get(key, key): m for key, m in measures.items()}.items():
        interval = "-" if m["low"] is None else f"{m['low']:+.3f} to {m['high']:+.3f}"
        rows.append([name, f"{m['before']:.3f}", f"{m['after']:.3f}", f"{m['change']:+.3f}", interval])
    return rows


def _labels(measures: dict[str, dict[str, Any]]) -> dict[str, str]:
    """The words for those GRPO measures whose keys do not say which reward they are of.

    Accuracy repeats one reward's own measure, and so is shown under that reward's name.
    """
    rewards = [key for key in measures if key.startswith("reward '")]
    labels = {}
    if len(rewards) > 1:
        labels = {"greedy reward": "weighted sum of rewards", "sampled reward": "sampled weighted sum"}
    if source := next((key for key in rewards if measures[key] == measures.get("greedy accuracy")), None):
        labels |= {"greedy accuracy": source, "sampled accuracy": f"sampled {source}"}
    return labels
