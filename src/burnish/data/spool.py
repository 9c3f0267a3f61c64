"""A list that lives in a temporary file, so that memory does not grow with the data."""

import pickle
import tempfile
import weakref
from array import array
from typing import Generic, TypeVar

from burnish.errors import RunFailed

T = TypeVar("T")

_IN_MEMORY = 16 << 20


class Spool(Generic[T]):
    """The file has no name, and only this process writes it: nothing foreign is ever unpickled."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = array("q", [0])
        self._is_at_end = True

    def __len__(self) -> int:
        return len(self._ends) - 1

    def append(self, item: T) -> None:
        try:
            if not self._is_at_end:
                self._file.seek(self._ends[-1])
                self._is_at_end = True
            self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(item)))
        except OSError as error:
            raise RunFailed(
                f"The data does not fit in {tempfile.gettempdir()} ({error.strerror}). Set TMPDIR to a "
                "folder with more room."
            ) from None

    def __getitem__(self, index: int) -> T:
        self._is_at_end = False
        self._file.seek(self._ends[index])
        item: T = pickle.loads(self._file.read(self._ends[index + 1] - self._ends[index]))
        return item
