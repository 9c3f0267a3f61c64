"""Reads the lines that a training loop prints: a step in any usual form, and names with their numbers."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from burnish.logs.reading.names import is_metric, is_read, is_trained_metric, our_name
from burnish.logs.reading.table import Table, columns_of

_COUNT = r"(\d{1,3}(?:,\d{3})++(?!\d)|\d{1,12}+)(?![.:]\d)(?: ?(?:/|of) ?(\d{1,12}+))?"
# In order of trust. Each gives the step, and perhaps the run's total.
_STEPS = [
    re.compile(pattern, re.I)
    for pattern in (
        r"(?<!\w)\d{1,6}+\|(\d{1,12}+)()\|(?=loss)",  # torchtune's bar
        *(
            rf"(?<![\w/])(?<!micro )(?<!per )(?:{word})\]? ?[:=#]? {{0,9}}+[\[(]? {{0,9}}+{_COUNT}"
            for word in (
                "global[ _]?step",
                "(?:train_|opt_)?step",
                "iter|iteration|it|update",
                "batch|episode|round",
            )
        ),
    )
]
_COUNTER = re.compile(r"(?<![\w/.:])(\d{1,12}+) ?/ ?(\d{1,12}+)(?![\w/.])")
_EPOCH = re.compile(
    r"(?<![\w/])ep(?:och)? ?[:=#]? {0,9}+[\[(]? {0,9}+(\d++(?:\.\d++)?+)(?: ?(?:/|of) ?(\d++))?", re.I
)
_WORD = r"[A-Za-z][\w/@.-]{0,150}+"
_PAIR = re.compile(
    rf"(?<![\w/@.'\"-])((?:{_WORD} ){{0,3}}{_WORD})( ?[:=] {{0,9}}+| {{1,9}}+)(?:[\w.]{{1,20}}+\(\[?)?"
    r"([-+]?(?:(?:\d{1,3}(?:,\d{3})++(?!\d)|\d++)(?:\.\d++)?+|\.\d++)(?:e[-+]?\d++)?+%?|nan\b|-?inf\b)"
    r"(?![:.-]\d)(?:[a-z]{1,3}\b)?",
    re.I,
)
_TWO_CELLS = re.compile(r"\s*+[|│┃]\s*+([^|│┃]{1,150}?) *+[|│┃]\s*+([^|│┃\s]++)\s*+[|│┃]\s*+")
# What may come before a name, and is no part of it: the level of a message, or the unit of the last number.
_NOISE = re.compile(
    r"\A(?:(?:info|debug|success|warning|tokens|[gm]i?b|sec|m?s|\w++/(?:s|sec|it|sample)|and) )*+", re.I
)
_SPLIT = re.compile(r"\b(?:(train(?:ing)?)|eval(?:uat\w++)?|val(?:id(?:ation)?)?|test)\b", re.I)
_HINT = re.compile(
    r"step|it|epoch|update|batch|round|loss|rew|entropy|acc|kl|nll|score|norm|len|lr|rate|/", re.I
)
_LONGEST = 100_000  # characters of a line

Record = dict[str, Any]


def read_lines(text: str) -> Table | None:
    lines = [line for line in map(_read, text.split("\n")) if line]
    # A loop has one way to give its step. Other counts are of loading, evaluating or sampling, or are part
    # of what the model wrote, and those do not go on rising.
    numbered = [(rank, step["step"], pairs) for rank, step, pairs in lines if rank is not None]
    telling = {
        (rank, step, pairs.get("epoch"))
        for rank, step, pairs in numbered
        if any(map(is_trained_metric, pairs))
    }
    telling = telling or {(rank, step, None) for rank, step, _ in numbered if rank < len(_STEPS)}
    votes = Counter(rank for rank, *_ in telling)
    best = min((rank for rank, count in votes.items() if count >= max(votes.values()) / 10), default=None)
    records = _by_step(lines, best) if best is not None else []
    if not any(is_metric(key) for record in records for key in record):
        counted = list(_in_order([pairs for _, _, pairs in lines if any(map(is_metric, pairs))]))
        records = counted if len(counted) >= 3 else records
    seen = Counter(key for record in records for key in record)
    kept = {key for key, count in seen.items() if count >= 3 or key == "step" or is_read(our_name(key))}
    records = [{key: value for key, value in record.items() if key in kept} for record in records]
    records = [record for record in records if record.keys() - {"step", "max_steps", "epoch"}]
    return Table(columns_of(records)) if records else None


def step_in(line: str) -> tuple[int, re.Match[str]] | None:
    """How far its form is trusted, and the match."""
    found = ((rank, pattern.search(line)) for rank, pattern in enumerate([*_STEPS, _COUNTER]))
    return next(((rank, match) for rank, match in found if match), None)


def _read(line: str) -> tuple[int | None, Record, Record] | None:
    """The trust in the line's step, that step, and its other numbers."""
    if len(line) > _LONGEST or line.lstrip().startswith(("{", '"')) or not _HINT.search(line):
        return None
    if cells := _TWO_CELLS.fullmatch(line):
        line = f"{cells[1]}={cells[2]}" if " " not in cells[1] else f"{cells[1]}: {cells[2]}"
    rank, step, is_held_out = None, {}, False
    if epoch := _EPOCH.search(line):
        line = f"{line[: epoch.start()]} | {line[epoch.end() :]}"
    if found := step_in(line):
        rank, match = found
        is_total = match[2] and (not epoch or epoch[2] == "1")  # or it may be that of one epoch
        step = {"step": match[1].replace(",", "")} | ({"max_steps": match[2]} if is_total else {})
        line = f"{line[: match.start()]} | {line[match.end() :]}"
    pairs: Record = {"epoch": epoch[1]} if epoch else {}
    end = 0
    for match in _PAIR.finditer(line):
        for split in _SPLIT.finditer(line, end, match.start()):  # as in "[val] loss: 0.3"
            is_held_out = not split[1]
        name, mark, end = _NOISE.sub("", match[1]), match[2].strip(), match.end()
        if mark == "=" and not is_read(our_name(name)) and " " not in match[2]:
            name = name.rpartition(" ")[2]
        if is_held_out and is_trained_metric(name) and not _SPLIT.match(name):
            name = f"eval_{name}"
        if mark or step or is_read(our_name(name)):
            pairs.setdefault(name, match[3])
    return (rank, step, pairs) if step or pairs else None


def _by_step(lines: list[tuple[int | None, Record, Record]], best: int) -> list[Record]:
    """A line with no step adds to the last one, unless it is of a kind that is printed for each sample."""
    records: list[Record] = []
    extras: list[list[tuple[str, str]]] = []
    for rank, step, pairs in lines:
        if rank == best:
            is_again = records and all(
                records[-1].get(key) == (step | pairs).get(key) for key in ("step", "epoch")
            )
            if not is_again:
                records.append({})
                extras.append([])
            records[-1] |= step | pairs
        elif records:
            extras[-1] += pairs.items()
    own = {our_name(key) for record in records for key in record}
    times = Counter(key for extra in extras for key, _ in extra)
    steps = Counter(key for extra in extras for key in dict(extra))
    for record, extra in zip(records, extras, strict=True):
        record |= {k: v for k, v in extra if times[k] < 1.2 * steps[k] and our_name(k) not in own}
    return records


def _in_order(lines: list[Record]) -> Iterator[Record]:
    """With no steps, a record ends where one of its names comes again."""
    record: Record = {}
    for pairs in lines:
        if record.keys() & pairs.keys():
            yield record
            record = {}
        record |= pairs
    yield record
