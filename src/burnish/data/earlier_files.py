"""The files that the first release read from a folder or a pattern, so that its runs carry on with them."""

import glob
import re
from contextlib import suppress
from pathlib import Path

from burnish.data.folders import files_of
from burnish.data.request import Request
from burnish.errors import InputError

_TABLE = re.compile(r"(?!dataset_infos?\.json$).+\.(jsonl|ndjson|json|csv|tsv|parquet)(\.gz)?", re.I)
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|eval|dev)(?![a-z])")


def earlier_files(source: str) -> list[Path]:
    """Those of `data.train`. None are listed where today's rules choose the same."""
    path = Path(source)
    if path.is_dir():
        files = _of_folder(path)
    else:
        files = sorted(filter(Path.is_file, map(Path, glob.glob(source, recursive=True))))  # noqa: PTH207
    with suppress(InputError):
        if files == files_of(source, Request("train", (), lambda _: None, lambda _: None, None)):
            return []
    return files


def _of_folder(folder: Path) -> list[Path]:
    names = {
        file: file.relative_to(folder).as_posix().lower()
        for file in sorted(folder.rglob("*"))
        if _TABLE.fullmatch(file.name) and file.is_file() and "/." not in f"/{file.relative_to(folder)}"
    }
    splits = {file: match[0] if (match := _SPLIT.search(name)) else None for file, name in names.items()}
    is_divided = "train" in splits.values() or any(
        _SPLIT.fullmatch(part) for name in names.values() for part in re.split(r"/|\.|-\d", name)
    )
    return [file for file in names if is_divided and splits[file] in ("train", None)] or list(names)
