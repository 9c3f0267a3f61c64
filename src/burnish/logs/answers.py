"""The held-out answers in a folder, as the report shows them."""

import json
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from burnish.logs.comparisons import ANSWERS, COMPARISON
from burnish.logs.samples import as_turns

_MOST_ROWS = 2000


def held_out_answers(folder: Path) -> dict[str, Any] | None:
    """Those of `burnish eval` or, if training has gone on since, those of the run's own evaluation."""
    found = []
    with suppress(OSError, ValueError, KeyError, TypeError), (folder / ANSWERS).open("rb") as file:
        stored = json.loads((folder / COMPARISON).read_bytes())
        head = {key: stored[key] for key in ("step", "summary", "table", "models", "notes")}
        found.append(head | {"rows": _shown(map(json.loads, file))})
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads((folder / "eval.json").read_bytes())
        before, after = (stored[key].get("answers", stored[key]["samples"]) for key in ("before", "after"))
        rows = [now | {"before": was, "after": now} for was, now in zip(before, after, strict=True)]
        if shown := _shown(rows):
            found.append({"step": stored["after"]["step"], "models": ["start", "trained"], "rows": shown})
    return max(found, key=lambda each: each["step"], default=None)


def _shown(rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {
            "place": row.get("place") and Path(row["place"]).name,
            "prompt": as_turns(row["prompt"], "user"),
            "reference": _reference(row.get("reference")),
            "answers": [_answer(row[key]) for key in ("before", "after") if key in row],
        }
        for row in islice((row for row in rows if "completion" in row["after"]), _MOST_ROWS)
    ]


def _reference(value: Any) -> list[list[str]]:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return [] if value is None else as_turns(text, "reference")


def _answer(side: dict[str, Any]) -> dict[str, Any]:
    facts = {key: side.get(key) for key in ("reward", "rewards", "finished", "tokens", "failure", "fault")}
    return facts | {"turns": as_turns(side.get("transcript") or side["completion"], "assistant")}
