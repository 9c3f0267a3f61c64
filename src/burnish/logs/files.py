"""Writes files and folders so that a crash leaves the old one or the new one, never half of one."""

import json
import math
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from burnish.errors import InputError

_PARTIAL = ".partial-"


def to_json(value: Any, **options: Any) -> str:
    """Strict JSON: a number that is not finite becomes null."""
    return json.dumps(_plain(value), **options)


def json_line(value: Any) -> bytes:
    """For people to read too, so only half a character is escaped."""
    return to_json(value, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read ({error}). Restore it, or choose another output.") from None


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    partial = path.with_name(_PARTIAL + path.name)
    try:
        partial.write_bytes(content)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a folder to fill. It takes the name `path` once all of it is on disk."""
    partial, old = (path.with_name(f"{_PARTIAL}{kind}{path.name}") for kind in ("", "old-"))
    for leftover in (partial, old):  # of a process that was killed
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir()
    try:
        yield partial
        # safetensors writes files that only their owner can read. The folder's mode shows the umask.
        mode = partial.stat().st_mode & 0o666
        for file in partial.rglob("*"):
            if file.is_file():
                with suppress(OSError):  # some mounted file systems have no modes
                    file.chmod(mode)
            sync(file)
        if path.exists():
            path.rename(old)
        partial.rename(path)
        sync(path.parent)
    finally:
        for leftover in (partial, old):
            shutil.rmtree(leftover, ignore_errors=True)


@contextmanager
def replacing_files(path: Path) -> Iterator[Path]:
    """Yields a folder to fill. Its files then join those in `path`, and replace any of the same name."""
    path.mkdir(parents=True, exist_ok=True)
    with new_folder(whole := path / f"{_PARTIAL}files") as partial:
        yield partial
    for file in whole.iterdir():
        if file.is_dir():
            remove_folder(path / file.name)
        file.replace(path / file.name)
    whole.rmdir()


@contextmanager
def as_os_error() -> Iterator[None]:
    """Libraries that are written in Rust report a full disk as a bare Exception."""
    try:
        yield
    except Exception as error:
        if "(os error " in str(error):
            raise OSError(str(error)) from error
        raise


def remove_folder(path: Path) -> None:
    if path.exists():
        shutil.rmtree(path.rename(path.with_name(f"{_PARTIAL}old-{path.name}")))


def remove_partials(folder: Path) -> None:
    """Clear away what a killed run was in the middle of writing."""
    for path in folder.glob(_PARTIAL + "*"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def scratch_path(folder: Path, name: str) -> Path:
    """For files that are not to outlive the process. If it is killed, `remove_partials` clears them away."""
    return folder / f"{_PARTIAL}{name}"


def is_partial(path: Path) -> bool:
    return path.name.startswith(_PARTIAL)


def sync(path: Path) -> None:
    if os.name == "posix" or path.is_file():  # Windows cannot open a folder
        flags = os.O_RDONLY
        if sys.platform == "win32":
            # Nor does it flush a file that is only read. In text mode it would cut off a last byte of 0x1A.
            flags = os.O_RDWR | os.O_BINARY
        descriptor = os.open(path, flags)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return value if isinstance(value, str | int | None) else str(value)
