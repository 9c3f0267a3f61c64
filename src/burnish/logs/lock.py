"""Keeps a second process from writing where one already does."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from burnish.errors import InputError


@contextmanager
def locked(lock: Path, output: Path, activity: str, remedy: str) -> Iterator[None]:
    """Hold the file `lock`, which stands for `output`. If nothing gets written, nothing is left behind.

    `activity` is like "training in", and `remedy` like "set another output".
    """
    held, created = FileLock(lock), [folder for folder in lock.parents if not folder.exists()]
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        held.acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another process is {activity} {output}. Stop it, or {remedy}.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {output} ({error.strerror}). {remedy.capitalize()}.") from None
    try:
        yield
    finally:
        with suppress(OSError):
            lock.unlink()
        held.release()
        with suppress(OSError):
            for folder in created:
                folder.rmdir()
