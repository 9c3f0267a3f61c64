"""The result of `burnish eval` that a run's folder keeps, for the doctor, the report and the model card."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from burnish.logs.files import to_json, write_text

COMPARISON = "comparison.json"


def read_comparison(run: Path) -> dict[str, Any] | None:
    """Its step, rows, verdict and summary. None if there is none that can be read."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads((run / COMPARISON).read_bytes())
        kinds = {"step": int, "rows": int, "verdict": str, "summary": str}
        return {key: kind(stored[key]) for key, kind in kinds.items()}
    return None


def keep_comparison(run: Path, comparison: dict[str, Any], warn: Callable[[str], None]) -> bool:
    """Whether it was stored. One on fewer rows takes the place of another only if its weights are newer."""
    path, kept = run / COMPARISON, read_comparison(run)
    if kept and kept["rows"] > comparison["rows"] and kept["step"] >= comparison["step"]:
        warn(
            f"This comparison, on {comparison['rows']:,} rows, is not stored: the run keeps its larger one, "
            f"on {kept['rows']:,}. To replace that, delete {path} and evaluate again."
        )
        return False
    try:
        write_text(path, to_json(comparison, indent=1) + "\n")
    except OSError as error:
        warn(f"{path} could not be written ({error.strerror}).")
        return False
    return True
