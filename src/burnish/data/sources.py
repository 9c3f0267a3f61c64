"""Turns what `data.train` or `data.eval` names into records, each with its place for messages."""

import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from burnish.config.schema import WORKBOOK_SUFFIXES, HubSource, is_dataset, python_rows
from burnish.data.arrow_rows import is_saved_dataset, read_dataset, read_parquet, read_table
from burnish.data.csv_rows import is_table, read_csv
from burnish.data.folders import files_of, suffix_of
from burnish.data.json_rows import read_json
from burnish.data.prose_rows import read_prose
from burnish.data.request import Records, Request
from burnish.data.workbook_rows import read_workbook
from burnish.errors import InputError
from burnish.files.opening import as_text, check_format, opened
from burnish.plugins import load_function, locate, split_reference

_OPENS_AS_JSON = re.compile(r"[\s\ufeff]*(\{|\[\s*\{)")


def read_source(
    source: Any,
    role: str,
    known: Collection[str],
    note: Callable[[str], None],
    warn: Callable[[str], None] | None = None,
    encoding: str | None = None,
) -> Records:
    """`role` is "train" or "eval". The `known` column names help to find a table's header."""
    if isinstance(source, HubSource):
        return read_dataset(source, role)
    if not isinstance(source, str):
        return _from_python(source, f"data.{role}")
    if reference := split_reference(source):
        function = load_function(*reference)
        try:
            return _from_python(python_rows(function(), role), source)
        except Exception as error:
            raise InputError(f"{source} failed: {locate(error)}. It must return a list of rows.") from error
    if is_saved_dataset(Path(source)):
        return read_dataset(HubSource(hub=source), role)
    request = Request(role, known, note, warn or note, encoding)
    return (record for path in files_of(source, request) for record in _read_file(path, request))


def _from_python(rows: Iterable[Any], name: str) -> Records:
    if is_dataset(rows):
        return read_table(rows.with_format(None), name)  # type: ignore[attr-defined]
    return ((f"{name}, row {number}", record) for number, record in enumerate(rows, 1))


def _read_file(path: Path, request: Request) -> Records:
    if not path.exists():
        raise InputError(f"{path} does not exist. Paths in a config file are relative to that file.")
    name, suffix = str(path), suffix_of(path)
    with opened(path) as file:
        start = file.peek(64)[:64]
        if start.startswith(b"PAR1"):
            yield from read_parquet(file, name)
            return
        if suffix in WORKBOOK_SUFFIXES:
            yield from read_workbook(file, name, request)
            return
        check_format(start, path, "Give the rows as JSONL, JSON, CSV, TSV, Parquet or a file named .xlsx.")
        text = as_text(file, request.encoding)
        opens_as_json = _OPENS_AS_JSON.match(start.decode(text.encoding, "ignore"))
        try:
            if opens_as_json or suffix not in (".csv", ".tsv", ".txt"):
                yield from read_json(text, name, request, may_be_wrapped=suffix not in (".jsonl", ".ndjson"))
            elif suffix == ".txt" and not is_table(text, name, request):
                yield from read_prose(text, name, request)
            else:
                yield from read_csv(text, name, request, prefers_tabs=suffix == ".tsv")
        except UnicodeError:
            raise InputError(f"{path} is not valid {text.encoding.upper()} text. Save it as UTF-8.") from None
