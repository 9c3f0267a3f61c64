"""A diagnosis as lines for a terminal."""

from collections.abc import Iterator

from burnish.doctor.findings import Diagnosis, Finding, at
from burnish.doctor.inference import in_words
from burnish.errors import counted, method_name, shortened

Line = tuple[str, str]  # its text and its style

_LISTED = 40
_COLOURS = {"critical": "bold red", "warning": "bold yellow", "info": "bold blue"}


def heading(diagnosis: Diagnosis) -> str:
    method = "method unknown" if diagnosis.method == "unknown" else method_name(diagnosis.method)
    return f"{method}, {counted(diagnosis.rows, 'record')}"


def remarks(diagnosis: Diagnosis) -> list[str]:
    said = []
    if (share := diagnosis.no_signal_share or 0) >= 0.01:
        said.append(f"The log shows {share:.0%} of the compute giving no signal.")
    if inferred := in_words(diagnosis.inferred):
        said.append(f"The numbers fit {'; '.join(inferred)}.")
    return said + diagnosis.notes


def understood(diagnosis: Diagnosis) -> list[str]:
    """Which column was taken for which metric. Burnish's own need no word."""
    if diagnosis.trainer == "burnish":
        return []
    same = [name for name, column in diagnosis.columns.items() if name == column]
    said = [f"{name} from '{column}'" for name, column in diagnosis.columns.items() if name != column]
    for label, names in (("By their own names", same), ("Not used", diagnosis.unused_columns)):
        if names:
            more = f", and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
            said.append(f"{label}: {', '.join(shortened(name, 60) for name in names[:_LISTED])}{more}")
    return said


def finding_lines(findings: list[Finding], with_steps: bool = True) -> Iterator[Line]:
    for finding in findings:
        where = f" ({at(finding.steps)})" if with_steps else ""
        yield f"\n{finding.severity}: {finding.code}{where}", _COLOURS[finding.severity]
        yield f"  {finding.evidence}\n  {finding.advice}", ""


def lines(diagnosis: Diagnosis) -> Iterator[Line]:
    yield f"{diagnosis.name} ({heading(diagnosis)})", "dim"
    yield diagnosis.summary, "bold"
    yield from finding_lines(diagnosis.findings)
    if not diagnosis.findings:
        yield "\nNo findings among what could be checked.", ""
    for title, items, style in (
        ("Notes", remarks(diagnosis), ""),
        ("Columns", understood(diagnosis), "dim"),
        ("Not checked", diagnosis.not_checked, "dim"),
    ):
        if items:
            yield "\n".join([f"\n{title}:", *(f"  {item}" for item in items)]), style
