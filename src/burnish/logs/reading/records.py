"""Finds records in text: JSON of any shape, and what trainers print among their progress bars."""

import json
import re
from bisect import bisect
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from burnish.errors import counted
from burnish.logs.reading.cells import number
from burnish.logs.reading.lines import read_lines, step_in
from burnish.logs.reading.names import STEP_NAMES, is_metric, is_trained_metric, plain
from burnish.logs.reading.table import BREAKS_OFF, Table, columns_of, fullest

_JSON_START = re.compile(r'\[\s*+\{|\{\s*+"')
_INSIDE = r'[^{}"]++|"(?:[^"\\\n]++|\\.)*+"|"'
_OBJECT = re.compile(rf"\{{(?:{_INSIDE}|\{{(?:{_INSIDE}|\{{(?:{_INSIDE})*+\}})*+\}})*+\}}")
_FLAT_OBJECT = re.compile(r"\{[^{}]*+\}")
# A value may be quoted, or wrapped as in np.float64(0.5).
_ITEM = re.compile(
    r"""['"]([^'"\n]{1,200}+)['"]\s*+:\s*+(?:[\w.]++\()?(?:['"]([^'"\n]*+)['"]|([^\s,)}]++))"""
)
_SAMPLE_KEYS = {"prompt", "completion", "messages", "question"}
_BAR = re.compile(r"\| *(\d++)/(\d++) \[")


def read_records(text: str) -> Table | None:
    """A trainer that prints its steps as lines may print its settings or an evaluation as a dict."""
    return _document(text) or fullest([_scattered(text), read_lines(text)])


def _document(text: str) -> Table | None:
    """One JSON value that holds all the records, perhaps with a web page around it."""
    start = None if re.match(r"\s*+\[\s*+\[", text) else _JSON_START.search(text)
    try:
        value, end = json.JSONDecoder().raw_decode(text, start.start() if start else 0)
    except (ValueError, RecursionError):
        return None
    if not isinstance(value, dict | list) or re.compile(r"\s*+,?\s*+[\[{]").match(text, end):
        return None
    facts = {}
    if isinstance(value, dict):
        if columns := _columns(value):
            return Table(columns)
        facts = {key: item for key, item in value.items() if isinstance(item, int | float)}
        lists = {key: item for key, item in value.items() if isinstance(item, list)}
        value = lists.get("log_history") or max(lists.values(), key=len, default=[])
    if all(isinstance(row, list) and len(row) == 3 for row in value):  # TensorBoard's download
        value = [dict(zip(("Wall time", "Step", "Value"), row, strict=True)) for row in value]
    records = [record for record in value if isinstance(record, dict)]
    is_whole = start is None or start.start() == 0 or _has_metric(records)
    return Table(columns_of(records), facts=facts) if records and is_whole else None


def _columns(value: dict[str, Any]) -> dict[str, list[Any]]:
    """An object of lists or, as pandas writes it, of objects by row number."""
    columns = {
        key: list(item.values()) if isinstance(item, dict) else item
        for key, item in value.items()
        if isinstance(item, list) or (isinstance(item, dict) and all(map(str.isdigit, item)))
    }
    return columns if len(set(map(len, columns.values()))) == 1 and any(map(is_metric, columns)) else {}


def _scattered(text: str) -> Table | None:
    """JSON Lines, a JSON file that is cut short, or Python's dicts in a console."""
    found = list(_objects(text))
    objects = [(place, record) for place, record in found if record and _SAMPLE_KEYS.isdisjoint(record)]
    keys = {key for _, record in objects for key in record}
    telling = {key for key in keys if is_metric(key) or key == "train_runtime"}
    steps = {key for key in keys if plain(key) in STEP_NAMES}
    places = [(at, r) for at, r in objects if any(number(r[key]) is not None for key in r if key in telling)]
    has_steps = sum(not steps.isdisjoint(record) for _, record in places) > len(places) / 2
    if has_steps or not places:
        places = [(place, record) for place, record in objects if not (telling | steps).isdisjoint(record)]
    if not places and text.startswith('{"'):  # the user may say which of its columns are which
        places = objects
    if not places:
        return None
    table = Table(columns_of(record for _, record in places))
    if telling and not has_steps:
        _add_steps(table, text, places)
    if broken := sum(record is None for _, record in found):
        table.notes.append(f"{counted(broken, 'record')} could not be read as JSON.")
    is_open_list = re.match(r"\s*(\[\s*\{|\{\s*\n)", text) and "]" not in text[places[-1][0] :]
    if is_open_list or re.search(r"""\{\s*['"]""", text[text.rfind("}") + 1 :]):
        table.notes.append(BREAKS_OFF)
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


def _add_steps(table: Table, text: str, places: list[tuple[int, dict[str, Any]]]) -> None:
    """Trainer prints no step, but redraws its bar around each record. A run ends with its summary."""
    before = (text[max(text.rfind("\n", max(at - 200, 0), at), at - 200, 0) : at] for at, _ in places)
    labels = [found[1][1] if (found := step_in(line)) and "%|" not in line else None for line in before]
    if sum(map(bool, labels)) > len(places) / 2:  # as in "Step 5: {...}"
        table.columns["step"] = labels
        return
    bars = [(match.start(), int(match[1]), int(match[2])) for match in _BAR.finditer(text)]
    runs: list[list[tuple[int, bool]]] = [[]]  # each record's place, and whether it is of training
    has_ended = False
    for place, record in places:
        is_trained = "train_runtime" not in record and any(map(is_trained_metric, record))
        if is_trained and has_ended:
            runs.append([])
        has_ended = "train_runtime" in record or (has_ended and not is_trained)
        runs[-1].append((place, is_trained))
    table.columns["run_id"] = [number for number, run in enumerate(runs) for _ in run]
    fits = [_from_bars(run, bars) for run in runs]
    if all(steps for steps, _ in fits):
        table.columns["step"] = [step for steps, _ in fits for step in steps]
        table.columns["max_steps"] = [total for steps, total in fits for _ in steps]


def _from_bars(run: list[tuple[int, bool]], bars: list[tuple[int, int, int]]) -> tuple[list[int], int]:
    """Each record's step, and the run's total. `bars` holds each one's place, count and total."""
    trained = [place for place, is_trained in run if is_trained]
    totals = Counter(bars[index - 1][2] for place in trained if (index := bisect(bars, (place,))))
    total = max(totals, key=totals.__getitem__, default=0)  # the others are of evaluation or loading
    own = [bar for bar in bars if bar[2] == total]
    steps = {place: own[max(0, bisect(own, (place,)) - 1)][1] for place, _ in run if own}
    # If one stream was buffered, the records come in bunches, and the bars say nothing.
    return list(steps.values()) * (len(set(map(steps.get, trained))) > 0.7 * len(trained)), total


def _has_metric(records: list[dict[str, Any]]) -> bool:
    return any(is_metric(key) for record in records for key in record)
