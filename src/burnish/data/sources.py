"""Turns what `data.train` or `data.eval` names into records, each with its place for messages."""

import glob
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from burnish.config.schema import DATA_SUFFIXES, HubSource, is_dataset
from burnish.data.arrow_rows import is_saved_dataset, read_dataset, read_parquet, read_table
from burnish.data.csv_rows import read_csv
from burnish.data.json_rows import read_json
from burnish.errors import InputError, describe
from burnish.plugins import load_function, locate, split_reference

Records = Iterator[tuple[str, Any]]

_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|eval|dev)(?![a-z])")
_NOT_ROWS = {"dataset_info.json", "dataset_infos.json"}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
    b"version https://git-lfs": "a Git LFS pointer, not the data",
}


def read_source(source: Any, role: str, known: Collection[str], note: Callable[[str], None]) -> Records:
    """`role` is "train" or "eval". The `known` column names help to find a table's header."""
    if isinstance(source, HubSource):
        return read_dataset(source, role)
    if not isinstance(source, str):
        return _from_python(source, f"data.{role}")
    if reference := split_reference(source):
        function = load_function(*reference)
        try:
            rows = function()
            return _from_python(rows if is_dataset(rows) else list(rows), source)
        except Exception as error:
            raise InputError(f"{source} failed: {locate(error)}. It must return a list of rows.") from error
    if is_saved_dataset(Path(source)):
        return read_dataset(HubSource(hub=source), role)
    return (record for path in _files(source, role, note) for record in _read_file(path, known))


def _from_python(rows: Iterable[Any], name: str) -> Records:
    if is_dataset(rows):
        return read_table(rows.with_format(None), name)  # type: ignore[attr-defined]
    return ((f"{name}, row {number}", record) for number, record in enumerate(rows, 1))


def _files(source: str, role: str, note: Callable[[str], None]) -> list[Path]:
    path = Path(source)
    if path.is_dir():
        present = _data_files(path)
        files = _of_role(present, path, role)
    elif path.exists() or not re.search(r"[*?\[]", source):
        return [path]
    else:
        present = files = sorted(filter(Path.is_file, map(Path, glob.glob(source, recursive=True))))  # noqa: PTH207
    if not files:
        raise InputError(
            f"{source} holds no data files for data.{role}. Name a file, or a folder or pattern with "
            f"{', '.join(DATA_SUFFIXES)} files."
        )
    left = sorted(set(present) - set(files))
    note(
        f"data.{role} reads {_listed(files)} in {source}"
        + (f", and leaves {_listed(left)}." if left else ".")
    )
    return files


def _listed(files: list[Path]) -> str:
    return ", ".join(file.name for file in files[:5]) + (
        f" and {len(files) - 5} more" if len(files) > 5 else ""
    )


def _data_files(folder: Path) -> list[Path]:
    return [
        file
        for file in sorted(folder.rglob("*"))
        if _suffix(file) in DATA_SUFFIXES
        and file.name not in _NOT_ROWS
        and file.is_file()
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    ]


def _of_role(files: list[Path], folder: Path, role: str) -> list[Path]:
    """Where a folder is divided into splits, each role gets its own.

    It is divided if a file is named for training, or has a split's name and no more. `dev_tools.csv` has not.
    """
    names = {file: file.relative_to(folder).as_posix().lower() for file in files}
    splits = {file: match[0] if (match := _SPLIT.search(name)) else None for file, name in names.items()}
    is_named = any(_SPLIT.fullmatch(part) for name in names.values() for part in re.split(r"/|\.|-\d", name))
    if not is_named and "train" not in splits.values():
        return files
    choices = (
        [{"train", None}] if role == "train" else [{"validation", "valid", "val", "eval", "dev"}, {"test"}]
    )
    return next(filter(None, ([file for file in files if splits[file] in kinds] for kinds in choices)), files)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_file(path: Path, known: Collection[str]) -> Records:
    name, suffix, encoding = str(path), _suffix(path), "utf-8"
    try:
        with ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.open(file))
            start = file.peek(64)[:64]
            if start.startswith(b"PAR1"):
                yield from read_parquet(file, name)
                return
            for mark, kind in _OTHER_FORMATS.items():
                if start.startswith(mark):
                    raise InputError(f"{path} is {kind}. Give the rows as JSONL, JSON, CSV, TSV or Parquet.")
            encoding = json.detect_encoding(start)
            text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
            opens_as_json = re.match(r"\s*(\{|\[\s*\{)", start.decode(encoding, "ignore"))
            if suffix in (".csv", ".tsv", ".txt") and not opens_as_json:
                yield from read_csv(text, name, known)
            else:
                yield from read_json(text, name, may_be_wrapped=suffix == ".json")
    except FileNotFoundError:
        raise InputError(
            f"{path} does not exist. Paths in a config file are relative to that file."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file ({describe(error)}). Copy it again.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror or describe(error)}). Check it.") from None
    except UnicodeError:
        raise InputError(f"{path} is not valid {encoding.upper()} text. Save it as UTF-8.") from None
