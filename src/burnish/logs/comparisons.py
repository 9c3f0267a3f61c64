"""The result of `burnish eval` that a folder keeps, for the doctor, the report and the model card."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from burnish.logs.files import json_line, to_json, write_bytes, write_text

COMPARISON, ANSWERS = "comparison.json", "answers.jsonl"


def read_comparison(run: Path) -> dict[str, Any] | None:
    """Its step, rows, verdict and summary. None if there is none that can be read."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads((run / COMPARISON).read_bytes())
        kinds = {"step": int, "rows": int, "verdict": str, "summary": str}
        return {key: kind(stored[key]) for key, kind in kinds.items()}
    return None


def keep_comparison(
    folder: Path, comparison: dict[str, Any], answers: list[dict[str, Any]], warn: Callable[[str], None]
) -> tuple[Path | None, bool]:
    """Where the answers went, and whether the comparison was stored.

    In a run, one on fewer rows takes the place of another only if its weights are newer.
    """
    path, kept = folder / COMPARISON, (folder / "config.yaml").exists() and read_comparison(folder)
    is_lesser = kept and kept["rows"] > comparison["rows"] and kept["step"] >= comparison["step"]
    if kept and is_lesser:
        warn(
            f"This comparison, on {comparison['rows']:,} rows, is not stored: the run keeps its larger one, "
            f"on {kept['rows']:,}. To replace that, delete {path} and evaluate again."
        )
    rows = folder / (f"answers-{comparison['rows']}-rows.jsonl" if is_lesser else ANSWERS)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_bytes(rows, b"".join(map(json_line, answers)))
        if not is_lesser:
            write_text(path, to_json(comparison, indent=1) + "\n")
    except OSError as error:
        warn(f"{path} could not be written ({error.strerror}).")
        return None, False
    return rows, not is_lesser
