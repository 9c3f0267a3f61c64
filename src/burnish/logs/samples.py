"""Picks groups from a run's samples.jsonl to look at, without reading all of a file that may be huge."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path
from typing import IO, Any

from burnish.errors import shortened

_WHOLE = 2 << 20  # bytes. A larger file is read in as many bytes, from places that are spread over it
_PLACES = 24
_TEXT = 6000  # characters of one message

Sample = dict[str, Any]


def some_groups(path: Path) -> list[dict[str, Any]]:
    """Whole groups, in the order of their steps."""
    if not path.is_file():
        return []
    size = path.stat().st_size
    with path.open("rb") as file:
        if size <= _WHOLE:
            return list(_groups(file))
        found = {}
        for place in range(_PLACES):
            file.seek(size * place // _PLACES)
            if place:
                file.readline()
            start = file.tell()
            for group in islice(_groups(file), bool(place), None):  # the first may have lost its start
                found[group["step"], group["group"]] = group
                if file.tell() - start > _WHOLE // _PLACES:
                    break
        return list(found.values())


def _groups(file: IO[bytes]) -> Iterator[dict[str, Any]]:
    for (step, number), members in groupby(_samples(file), lambda sample: (sample["step"], sample["group"])):
        samples = list(members)
        completions = [
            {
                key: sample.get(key)
                for key in ("reward", "rewards", "advantage", "finished", "tokens", "failure")
            }
            | {"turns": as_turns(sample.get("transcript") or sample.get("completion"), "assistant")}
            for sample in samples
        ]
        yield {
            "step": step,
            "group": number,
            "prompt": as_turns(samples[0].get("prompt"), "user"),
            "completions": completions,
        }


def _samples(lines: Iterable[bytes]) -> Iterator[Sample]:
    for line in lines:
        with suppress(ValueError, TypeError, KeyError):  # such as the line that is being written
            sample = json.loads(line)
            if isinstance(sample["step"], int) and isinstance(sample["group"], int):
                yield sample


def as_turns(said: Any, role: str) -> list[list[str]]:
    """Each one's role and text."""
    messages = said if isinstance(said, list) else [{"role": role, "content": said or ""}]
    return [
        [
            str(m.get("role")),
            shortened(f"{m.get('content')}{json.dumps(m['tool_calls']) if 'tool_calls' in m else ''}", _TEXT),
        ]
        for m in messages
        if isinstance(m, dict)
    ]
