"""What the doctor says about a run."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Severity = Literal["info", "warning", "critical"]
Outcome = Literal["learned", "solved", "stuck", "collapsed", "format-only", "worse", "unclear", "unknown"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "critical")


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    steps: tuple[int, int]
    """The first and the last step that it is about."""
    metric: str
    """The one that shows it."""
    evidence: str
    advice: str


@dataclass(frozen=True)
class Diagnosis:
    """One run, as the doctor sees it."""

    name: str
    method: str
    rows: int
    verdict: Literal["learned", "worse", "unclear", "unknown"]
    summary: str
    """The verdict in words, with its size and its interval."""
    findings: list[Finding]
    """The gravest first."""
    not_checked: list[str]
    """The codes that the log cannot speak to, each with the reason."""
    no_signal_share: float | None
    """Of the compute, where the log shows it."""
    inferred: dict[str, Any]
    """The settings that the numbers give away."""
    notes: list[str]
    outcome: Outcome = "unknown"
    """The shape of the whole curve, which says more than the verdict."""
    columns: dict[str, str] = field(default_factory=dict)
    """The log's column that each metric was read from."""
    unused_columns: list[str] = field(default_factory=list)
    trainer: str | None = None
    """The one whose words the advice uses."""

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


def reaches(findings: list[Finding], severity: str) -> bool:
    """Whether any finding is at least that grave."""
    return any(finding.severity in SEVERITIES[SEVERITIES.index(severity) :] for finding in findings)


def at(steps: tuple[int, int]) -> str:
    first, last = steps
    return f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
