"""The outcome of `burnish check`, as data and in words."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from burnish.doctor.findings import Finding, reaches
from burnish.doctor.words import Line, finding_lines
from burnish.errors import counted
from burnish.logs.progress import duration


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

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def lines(self) -> Iterator[Line]:
        yield "\nAn example, with the tokens that are trained on in [[double brackets]]:", "bold"
        yield self.example, "cyan"
        facts = {}
        if self.cut_off_share is not None and self.tied_share is not None:
            facts = {
                "cut off": f"{self.cut_off_share:.0%} of completions",
                "tied": f"{self.tied_share:.0%} of groups",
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
        yield from finding_lines(self.findings, with_steps=False)
        if reaches(self.findings, "critical"):
            yield "\nAs it stands, this run would be wasted.", "bold red"
        else:
            yield f"\nThis run can start{', but read the above' * reaches(self.findings, 'warning')}.", "bold"
