"""Finds records in text: JSON of any shape, and what trainers print among their progress bars."""

import json
import re
from bisect import bisect
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from burnish.errors import counted
from burnish.logs.reading.names import STEP_NAMES, is_metric, our_name, plain
from burnish.logs.reading.table import Table, columns_of

_JSON_START = re.compile(r'\[\s*+\{|\{\s*+"')
_INSIDE = r'[^{}"]++|"(?:[^"\\\n]++|\\.)*+"|"'
_OBJECT = re.compile(rf"\{{(?:{_INSIDE}|\{{(?:{_INSIDE}|\{{(?:{_INSIDE})*+\}})*+\}})*+\}}")
_FLAT_OBJECT = re.compile(r"\{[^{}]*+\}")
# A value may be quoted, or wrapped as in np.float64(0.5).
_ITEM = re.compile(
    r"""['"]([^'"\n]{1,200}+)['"]\s*+:\s*+(?:[\w.]++\()?(?:['"]([^'"\n]*+)['"]|([^\s,)}]++))"""
)
_STEP_LINE = re.compile(r"(?<![\w/])(?:global_)?step[:=] ?(\d++)([^\r\n]*+)", re.I)
_PAIR = re.compile(
    r"(?<![^\s,|])([A-Za-z][\w/@.-]*+)[:=] ?(?:[\w.]++\()?(-?(?:[\d.]++(?:e[-+]?\d++)?|nan|inf))(?![\w:/])",
    re.I,
)
_BAR = re.compile(r"\| *(\d++)/(\d++) \[")


def read_records(text: str) -> Table | None:
    return _document(text) or _scattered(text) or _step_lines(text)


def _document(text: str) -> Table | None:
    """One JSON value that holds all the records, perhaps with a web page around it."""
    start = _JSON_START.search(text)
    try:
        value, end = json.JSONDecoder().raw_decode(text, start.start() if start else 0)
    except (ValueError, RecursionError):
        return None
    if not isinstance(value, dict | list) or re.compile(r"\s*+,?\s*+[\[{]").match(text, end):
        return None
    facts = {}
    if isinstance(value, dict):
        lists = {key: item for key, item in value.items() if isinstance(item, list)}
        if len(set(map(len, lists.values()))) == 1 and any(map(is_metric, lists)):
            return Table(lists)
        facts = {key: item for key, item in value.items() if isinstance(item, int | float)}
        value = lists.get("log_history") or max(lists.values(), key=len, default=[])
    records = [record for record in value if isinstance(record, dict)]
    is_whole = start is None or start.start() == 0 or _has_metric(records)
    return Table(columns_of(records), facts=facts) if records and is_whole else None


def _scattered(text: str) -> Table | None:
    """JSON Lines, a JSON file that is cut short, or Python's dicts in a console."""
    found = list(_objects(text))
    broken = sum(record is None for _, record in found)
    keys = {key for _, record in found if record for key in record}
    telling = {key for key in keys if is_metric(key) or plain(key) in (*STEP_NAMES, "train_runtime")}
    places = [(place, record) for place, record in found if record and not telling.isdisjoint(record)]
    if not places:
        return None
    records = [record for _, record in places]
    table = Table(columns_of(records))
    if not any(plain(key) in STEP_NAMES for key in table.columns):
        _add_steps_from_bars(table, text, places)
    elif not _has_metric([table.columns]) and _STEP_LINE.search(text):
        return None  # the settings that a trainer prints before its steps
    if broken:
        table.notes.append(f"{counted(broken, 'record')} could not be read as JSON.")
    last = text[text.rfind("}") + 1 :]
    if re.search(r"""\{\s*['"]""", last) or (
        re.match(r"\s*(\[\s*\{|\{\s*\n)", text) and "]" not in text[places[-1][0] :]
    ):
        table.notes.append("The log breaks off, as one does while it is written. Its whole records are read.")
    return table


def _objects(text: str) -> Iterator[tuple[int, dict[str, Any] | None]]:
    """Each object's place and content. None is one that looks like JSON, and is not."""
    at = 0
    while (start := text.find("{", at)) >= 0:
        if text[start - 1 : start] in ("", "\n") and text[start + 1 : start + 2] == '"':  # a line of JSONL
            at = text.find("\n", start) + 1 or len(text)
            with suppress(ValueError, RecursionError):
                yield start, json.loads(text[start:at])
                continue
            if text[start:at].count("{") > text[start:at].count("}") and not text[start:at].rstrip().endswith(
                (",", "[")
            ):
                if at < len(text):
                    yield start, None
                continue
        match = _OBJECT.match(text, start) if _JSON_START.match(text, start) else None
        if match:
            with suppress(ValueError):
                yield start, json.loads(match[0])
                at = match.end()
                continue
        match = _FLAT_OBJECT.match(text, start)
        at = match.end() if match else start + 1
        if match:
            yield start, {key: quoted or bare for key, quoted, bare in _ITEM.findall(match[0])}


def _add_steps_from_bars(table: Table, text: str, places: list[tuple[int, dict[str, Any]]]) -> None:
    """Trainer prints no step, but redraws its bar around each record."""
    bars = [(match.start(), int(match[1]), int(match[2])) for match in _BAR.finditer(text)]
    trained = [
        place for place, record in places if any(is_metric(k) and our_name(k)[:5] != "eval_" for k in record)
    ]
    starts = [start for start, _, _ in bars]
    totals = Counter(bars[index - 1][2] for place in trained if (index := bisect(starts, place)))
    if not totals:
        return
    total = totals.most_common(1)[0][0]  # the others are of evaluation or loading
    starts, counts = zip(*((start, count) for start, count, own in bars if own == total), strict=True)  # type: ignore[assignment]

    def step(place: int) -> int:
        return int(counts[max(0, bisect(starts, place) - 1)])

    if len(set(map(step, trained))) > 0.7 * len(
        trained
    ):  # or one stream was buffered, and the bars say nothing
        table.columns["step"] = [step(place) for place, _ in places]
        table.facts["max_steps"] = total


def _step_lines(text: str) -> Table | None:
    """verl's `step:1 - key:value`, and the like."""
    records = [dict(_PAIR.findall(rest), step=step) for step, rest in _STEP_LINE.findall(text)]
    records = [record for record in records if len(record) > 1]
    return Table(columns_of(records)) if _has_metric(records) else None


def _has_metric(records: list[dict[str, Any]]) -> bool:
    return any(is_metric(key) for record in records for key in record)
