"""Chooses the files of a folder or a pattern, and names those that are left out."""

import glob
import json
import re
from pathlib import Path

from burnish.config.schema import TABLE_SUFFIXES, WORKBOOK_SUFFIXES
from burnish.data.json_rows import is_description
from burnish.data.request import Request, listed
from burnish.errors import InputError
from burnish.files.opening import unpacked_name
from burnish.files.splits import is_held_out, split_of

_WILDCARD = re.compile(r"[*?\[]")
_ABOUT_THE_DATA = re.compile(
    r"(readme|license|licence|notice|requirements)(\.\w+)?|(.*[-_.])?(meta|metadata|manifest|config)\.json"
    r"|dataset_infos?\.json",
    re.I,
)
_LARGEST_DESCRIPTION = 1 << 22  # bytes


def files_of(source: str, request: Request) -> list[Path]:
    path = Path(source)
    if path.is_dir():
        present = _by_name([file for file in path.rglob("*") if not _is_hidden(file.relative_to(path))], path)
        usable = _without_descriptions(_data_files(present), request)
        is_asked_for = False
    elif path.exists() or not _WILDCARD.search(source):
        return [path]
    else:
        root = next(parent for parent in path.parents if not _WILDCARD.search(str(parent)))
        present = _by_name(list(map(Path, glob.glob(source, recursive=True))), root)  # noqa: PTH207
        usable = _without_descriptions(present, request)
        is_asked_for = request.role == "eval" or is_held_out(path.relative_to(root).as_posix())
    if not usable:
        raise InputError(
            f"{source} holds no data files for data.{request.role}"
            + (f", only {listed(present)}" if present else "")
            + f". Name a file, or a folder or pattern with {', '.join(TABLE_SUFFIXES)} or .xlsx files."
        )
    chosen = list(usable) if is_asked_for else request.choose(usable, source)
    request.tell(chosen, present, source)
    if unread := [n for n, file in present.items() if n not in usable and not _is_about_the_data(file)]:
        request.warn(f"data.{request.role} leaves out {listed(unread)} in {source}. To read one, name it.")
    # With no file for training beside it, `dev_tools.csv` may only look like a split.
    if request.role == "train" and len(chosen) < len(usable) and "train" not in map(split_of, chosen):
        request.warn(
            f"data.train leaves out what is named as held out in {source}: "
            f"{listed(list(filter(is_held_out, usable)))}. To train on such a file, rename it."
        )
    return [present[name] for name in chosen]


def suffix_of(path: Path) -> str:
    return unpacked_name(path).suffix.lower()


def _by_name(paths: list[Path], root: Path) -> dict[str, Path]:
    return {path.relative_to(root).as_posix(): path for path in sorted(paths) if path.is_file()}


def _is_hidden(path: Path) -> bool:
    return any(part.startswith((".", "~$", "__MACOSX")) for part in path.parts)  # ~$ is Excel's lock


def _is_about_the_data(path: Path) -> bool:
    return bool(_ABOUT_THE_DATA.fullmatch(path.name))


def _data_files(files: dict[str, Path]) -> dict[str, Path]:
    """Not the workbook that a table was exported from, or an archive beside its content. Text files count
    only where there is nothing else, since they are more often notes."""
    stems = {
        unpacked_name(file).with_suffix("") for file in files.values() if suffix_of(file) in TABLE_SUFFIXES
    }
    paths = set(files.values())
    tables = {
        name: file
        for name, file in files.items()
        if (
            suffix_of(file) in TABLE_SUFFIXES
            and (unpacked_name(file) == file or unpacked_name(file) not in paths)
        )
        or (suffix_of(file) in WORKBOOK_SUFFIXES and file.with_suffix("") not in stems)
    }
    return tables or {
        name: file
        for name, file in files.items()
        if suffix_of(file) == ".txt" and not _is_about_the_data(file)
    }


def _without_descriptions(files: dict[str, Path], request: Request) -> dict[str, Path]:
    """Without such files as `metadata.json`. If every file is like that, each is an environment's task."""

    def describes(file: Path) -> bool:
        try:
            is_small = file.suffix.lower() == ".json" and file.stat().st_size < _LARGEST_DESCRIPTION
            value = json.loads(file.read_bytes()) if is_small else None
        except (OSError, ValueError, RecursionError):
            return False  # its reader will say why
        return is_description(value, request, is_named_so=_is_about_the_data(file))

    rest = {name: file for name, file in files.items() if not describes(file)}
    return rest or {name: file for name, file in files.items() if not _is_about_the_data(file)}
