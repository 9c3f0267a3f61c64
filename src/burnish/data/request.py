"""What the readers of a source need to know besides the file."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from burnish.errors import InputError
from burnish.files.splits import of_role

Records = Iterator[tuple[str, Any]]  # each with its place, for messages

_MOST_NAMED = 20


@dataclass(frozen=True)
class Request:
    role: str  # "train" or "eval"
    known: Collection[str]  # column names in lower case, by which a header is found
    note: Callable[[str], None]
    warn: Callable[[str], None]
    encoding: str | None  # of files that are not Unicode

    def count_known(self, names: Collection[str]) -> int:
        return len({name.strip().lower() for name in names}.intersection(self.known))

    def choose(self, parts: Collection[str], source: str) -> list[str]:
        """This role's own among the files, sheets or keys of a source."""
        chosen = of_role(parts, self.role)
        if not chosen:
            raise InputError(
                f"All that data.train finds in {source} is named as held out: {listed(parts)}. "
                "To train on it, rename it, or give data.train a file that holds only those rows."
            )
        return chosen

    def tell(self, chosen: Collection[str], parts: Collection[str], source: str) -> None:
        left = sorted(set(parts) - set(chosen))
        self.note(
            f"data.{self.role} reads {listed(chosen, 5)} in {source}"
            + (f", and leaves {listed(left)}." if left else ".")
        )


def listed(names: Collection[str], most: int = _MOST_NAMED) -> str:
    return ", ".join(list(names)[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
