"""Reads trackio's SQLite database, and Parquet tables such as its export."""

import io
import json
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from burnish.errors import InputError, describe
from burnish.logs.reading.table import Table, columns_of


def read_database(path: Path) -> Table:
    try:
        try:
            rows = _metrics_rows(path, "mode=ro")
        except sqlite3.OperationalError:  # in a folder that cannot be written, no lock can be taken
            rows = _metrics_rows(path, "immutable=1")
    except sqlite3.Error as error:
        raise InputError(
            f"{path} is a SQLite database, but not a whole one of trackio's ({describe(error)}). "
            "Name the project's .db file."
        ) from None
    return _with_metrics_spread(rows)


def read_parquet(data: bytes, path: Path) -> Table:
    import pyarrow  # slow to import
    from pyarrow import parquet

    try:
        table = parquet.ParquetFile(io.BytesIO(data)).read()
        return (
            _with_metrics_spread(table.to_pylist())
            if "metrics" in table.schema.names
            else Table(table.to_pydict())
        )
    except (pyarrow.ArrowException, ValueError, OSError) as error:
        raise InputError(f"{path} is not a whole Parquet file ({describe(error)}). Copy it again.") from None


def _metrics_rows(path: Path, mode: str) -> list[dict[str, Any]]:
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?{mode}", uri=True)) as database:
        database.row_factory = sqlite3.Row
        if not database.execute(
            "SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = 'metrics'"
        ).fetchone():
            raise sqlite3.DatabaseError("it has no table 'metrics'")
        return list(map(dict, database.execute("SELECT * FROM metrics ORDER BY rowid")))


def _with_metrics_spread(rows: list[dict[str, Any]]) -> Table:
    broken = 0
    for row in rows:
        if isinstance(row.get("metrics"), str | bytes):
            broken += 1
            with suppress(ValueError, TypeError, RecursionError):
                row |= json.loads(row.pop("metrics"))
                broken -= 1
    return Table(
        columns_of(rows), notes=[f"{broken:,} of its rows could not be read as JSON."] if broken else []
    )
