"""The doctor's rules on records as they come, before a run or during it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from burnish.doctor.findings import Finding
from burnish.doctor.rules import apply_rules
from burnish.doctor.run_log import RunLog, Stage
from burnish.logs.reading.table import Table, columns_of
from burnish.logs.reading.tidy import tidy
from burnish.logs.records import Record


def findings_so_far(
    records: Sequence[Record], method: str | None, facts: dict[str, Any], stage: Stage
) -> list[Finding]:
    """Without a `method`, the records' names tell it."""
    logs = tidy(Table(columns_of(records), facts=facts), "")
    return apply_rules(RunLog(replace(logs[-1], method=method or logs[-1].method), stage))[0] if logs else []


class News:
    """Each finding is given once, and again only if it grows graver."""

    def __init__(self) -> None:
        self._given: set[tuple[str, str, str]] = set()

    def among(self, findings: Iterable[Finding]) -> list[Finding]:
        new = []
        for finding in findings:
            key = finding.code, finding.metric
            if finding.severity != "info" and (*key, finding.severity) not in self._given:
                self._given |= {(*key, finding.severity), (*key, "warning")}
                new.append(finding)
        return new


class LiveDoctor:
    def __init__(self, method: str | None, facts: dict[str, Any], history: Sequence[Record]) -> None:
        self._method, self._facts, self._records = method, facts, list(history)
        self._news, self._due = News(), 0

    def see(self, record: Record) -> list[Finding]:
        """A long run is looked at each time that it has grown by a fiftieth, so that looking stays cheap."""
        self._records.append(record)
        if len(self._records) < self._due:
            return []
        self._due = len(self._records) * 51 // 50
        return self._news.among(findings_so_far(self._records, self._method, self._facts, "during"))


def as_warning(step: int, finding: Finding) -> str:
    return f"Step {step}, {finding.code}: {finding.evidence} {finding.advice}"
