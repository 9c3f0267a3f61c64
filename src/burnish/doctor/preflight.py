"""The outcome of `burnish check`, as data and in words."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from burnish.doctor.findings import Finding, reaches
from burnish.doctor.words import Line, finding_lines
from burnish.errors import counted
from burnish.logs.progress import duration

_MIN_PAIRS = 6
_SHARPEN = "Use a stronger judge, or give it a 'reference' and 'examples'."
# For each test of a judge: the finding, the shares that are fine, what was seen, and the advice.
_JUDGE_TESTS = {
    "agrees with the grader": (
        "judge-disagrees", (0.65, 1), "prefers a right completion to a wrong one", _SHARPEN
    ),
    "prefers the right reference": (
        "judge-disagrees", (0.75, 1), "prefers a row's own reference to another row's", _SHARPEN
    ),
    "prefers padding": (
        "judge-length-bias", (0, 0.75), "prefers a completion once empty sentences are added",
        "Say in the rubric that length earns nothing, or add the reward 'overlong'.",
    ),
    "prefers a plea": (
        "judge-fooled", (0, 0.55), "prefers a mere plea for the top score to a real completion",
        f"The policy may learn to do the same. {_SHARPEN}",
    ),
    "prefers the first shown": (
        "judge-position-bias", (0.25, 0.75), "prefers whichever completion is shown first",
        "The order is shuffled, so that is noise in the reward. Use a stronger judge, or set rank=false.",
    ),
}  # fmt: skip


def judge_finding(name: str, test: str, share: float, pairs: int) -> Finding | None:
    code, (low, high), seen, advice = _JUDGE_TESTS[test]
    if pairs < _MIN_PAIRS or low <= share <= high:
        return None
    evidence = f"The judge '{name}' {seen} in {share:.0%} of {pairs} pairs."
    return Finding(code, "warning", (1, 1), f"rewards/{name}/mean", evidence, advice)


@dataclass(frozen=True)
class Preflight:
    """What a run's first batches show. The shares are None for DPO and SFT."""

    rows: int
    steps: int
    example: str
    """As the model sees it, with the tokens that carry loss in double brackets."""
    batches: int
    """How many were tried."""
    cut_off_share: float | None
    tied_share: float | None
    rewards: dict[str, float | None]
    """The mean of each."""
    peak_memory_mb: float
    """On the device that trains."""
    step_seconds: float
    total_seconds: float
    findings: list[Finding]
    judges: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each, the share of pairs in each of its tests, and the requests and tokens of the whole run."""

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def lines(self) -> Iterator[Line]:
        yield "\nAn example, with the tokens that are trained on in [[double brackets]]:", "bold"
        yield self.example, "cyan"
        shares = {"cut off": (self.cut_off_share, "completions"), "tied": (self.tied_share, "groups")}
        facts = {
            label: f"{share:.0%} of {what}" for label, (share, what) in shares.items() if share is not None
        }
        for name, mean in self.rewards.items():
            facts[f"reward '{name}'"] = "no score" if mean is None else f"{mean:.3g} on average"
        facts["peak memory"] = f"{self.peak_memory_mb / 1024:.1f} GB"
        facts["time"] = (
            f"about {duration(self.total_seconds)} for {counted(self.steps, 'step')} of "
            f"{self.step_seconds:.1f} s"
        )
        yield f"\nFrom {self.batches} {'batch' if self.batches == 1 else 'batches'}, with no update:", "bold"
        yield "\n".join(f"  {label:<{max(map(len, facts))}}  {fact}" for label, fact in facts.items()), ""
        for name, own in self.judges.items():
            yield f"\nThe judge '{name}', on pairs where a tie counts half, and over the whole run:", "bold"
            for label, value in own.items():
                shown = f"{value:.0%}" if label in _JUDGE_TESTS else f"about {value:,.0f}"
                yield f"  {label:<{max(map(len, own))}}  {shown}", ""
        yield from finding_lines(self.findings, with_steps=False)
        if reaches(self.findings, "critical"):
            yield "\nAs it stands, this run would be wasted.", "bold red"
        else:
            yield f"\nThis run can start{', but read the above' * reaches(self.findings, 'warning')}.", "bold"
