"""Reads the sheets of an Excel or OpenDocument workbook, with their cells as text, as in a CSV."""

from typing import IO, Any

import numpy as np
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from burnish.data.csv_rows import HEADER_WITHIN, header_merit, table_records
from burnish.data.request import Records, Request
from burnish.errors import InputError, describe


def read_workbook(file: IO[bytes], name: str, request: Request) -> Records:
    """Sheets are chosen as a folder's files are. One that is hidden, or has no known column, is left out."""
    try:
        book = CalamineWorkbook.from_filelike(file)
        shown = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        cells = {title: book.get_sheet_by_name(title).to_python(skip_empty_area=False) for title in shown}
    except CalamineError as error:
        raise InputError(
            f"{name} cannot be read as a workbook ({describe(error)}). Save it again, with no password."
        ) from None
    sheets = {title: [list(map(_as_text, row)) for row in rows] for title, rows in cells.items() if rows}
    tables = [t for t, rows in sheets.items() if any(map(request.count_known, rows[:HEADER_WITHIN]))]
    chosen = request.choose(tables or sheets, name) if len(sheets) > 1 else list(sheets)
    if len(book.sheet_names) > 1:
        request.tell(chosen, book.sheet_names, name)
    for title in chosen:
        rows = [(f"{name}, sheet '{title}', row {n}", row) for n, row in enumerate(sheets[title], 1)]
        start = max(range(len(rows[:HEADER_WITHIN])), key=lambda n: header_merit(rows[n][1], n, request))
        yield from table_records(rows[start:], "Give every column a name")


def _as_text(cell: Any) -> str:
    """A workbook stores every number as a float, and shows 15 digits of it."""
    if isinstance(cell, float):
        return np.format_float_positional(cell, precision=15, fractional=False, trim="-")
    return str(cell)
