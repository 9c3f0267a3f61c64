"""Tables, as a line of text and as the objects of Python and JSON."""

import csv
from collections.abc import Mapping
from typing import Any

DELIMITERS = ",\t;|"


def header_readings(line: str, delimiters: str = DELIMITERS) -> dict[str, list[str]]:
    """The line's cells under each delimiter. The right one is the one that gives names the caller knows.

    Sniffers count characters, so a name with a comma misleads them, and so do cells of JSON or code.
    """
    return {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in delimiters}


def is_data_frame(value: Any) -> bool:
    """Of pandas or Polars, which are slow to import."""
    return hasattr(value, "columns") and hasattr(value, "to_dict")


def rows_of_frame(frame: Any) -> list[dict[str, Any]]:
    if len(set(frame.columns)) < len(frame.columns):
        raise ValueError("has two columns of one name. Rename one")
    if hasattr(frame, "to_dicts"):
        rows = frame.to_dicts()
    else:
        narrow = [name for name, kind in frame.dtypes.items() if kind == "float32"]  # 0.1 would gain digits
        frame = frame.astype(dict.fromkeys(narrow, str)).astype(dict.fromkeys(narrow, float))
        rows = (frame.reset_index() if any(frame.index.names) else frame).to_dict("records")
    return [{str(name): without_nulls(cell) for name, cell in row.items()} for row in rows]


def rows_of_columns(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each column is a list or, as pandas writes it, an object with a cell for each row's label."""
    if all(isinstance(cells, Mapping) for cells in columns.values()):
        labels = dict.fromkeys(label for cells in columns.values() for label in cells)
        return [{name: cells.get(label) for name, cells in columns.items()} for label in labels]
    lists = {name: cells.tolist() if hasattr(cells, "tolist") else cells for name, cells in columns.items()}
    for name, cells in lists.items():
        if not isinstance(cells, list | tuple | range):
            raise ValueError(
                f"has a column '{name}' that is no list. Give a list of rows, or a list for each column"
            )
    if len(set(map(len, lists.values()))) > 1:
        lengths = ", ".join(f"'{name}' has {len(cells):,}" for name, cells in lists.items())
        raise ValueError(f"has columns of different lengths ({lengths}). Give each a cell for every row")
    return [dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]


def without_nulls(value: Any) -> Any:
    """A table gives each nested object the keys of all the others, as nulls. Templates would show them."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if hasattr(value, "tolist"):  # pandas holds a Parquet file's lists as arrays
        value = value.tolist()
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
