"""The question and the answer of `burnish check --fit`, as data and in words."""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from burnish.doctor.words import Line
from burnish.errors import InputError, brief

_SIZE = re.compile(r"\s*(\d+(?:[.,]\d{1,2})?)\s*(?:([mgt])(?:i?b|i|o|igs?)?)?\s*", re.I)
_UNITS = {"m": 2**20, "g": 2**30, "t": 2**40}
_LARGEST = 4096  # GB. A larger number with no unit was meant as megabytes or bytes
CLOSE = 0.85  # of the memory. An estimate above this is within its error of not fitting


def read_size(size: str | float) -> float:
    """In bytes. A gigabyte is 2**30 of them however it is written, as it is on a GPU's box."""
    if match := _SIZE.fullmatch(str(size)):
        number, unit = float(match[1].replace(",", ".")), match[2]
        if number and (unit or number <= _LARGEST):
            return number * _UNITS[(unit or "g").lower()]
    raise InputError(f"'fit' is {brief(size)}. Give the device's memory, such as 16GB or 15360MiB.")


@dataclass(frozen=True)
class Fit:
    """Whether a run fits in one device's memory. Sizes are estimates, in MiB."""

    fits: bool
    memory_mb: float
    """What the device has."""
    peak_memory_mb: float
    device: str
    dtype: str
    training: dict[str, float]
    """The parts of the peak while the gradient is computed."""
    sampling: dict[str, float]
    """The same while the model writes. Empty if it never does."""
    overrides: list[str] | None
    """What would make it fit, the least harmful first. Empty if it fits, and None if nothing would do."""
    peak_with_overrides_mb: float
    """If nothing would make it fit, the least that any settings come to."""
    notes: list[str]
    """What was assumed."""

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def lines(self) -> Iterator[Line]:
        phases = {"training": self.training, **({"sampling": self.sampling} if self.sampling else {})}
        names = [n for n in self.training | self.sampling if any(parts.get(n) for parts in phases.values())]
        rows = [
            ["GB", *phases],
            *([name, *(_cell(parts.get(name)) for parts in phases.values())] for name in names),
            ["total", *(_cell(sum(parts.values())) for parts in phases.values())],
        ]
        width = max(map(len, names))
        yield f"\nEstimated memory on {self.device}, in {self.dtype}:", "bold"
        for name, *cells in rows:
            yield f"  {name:<{width}}{''.join(f'{cell:>10}' for cell in cells)}".rstrip(), ""
        for note in self.notes:
            yield note, "dim"
        needs, has, lower = map(
            _gigabytes, (self.peak_memory_mb, self.memory_mb, self.peak_with_overrides_mb)
        )
        if self.fits:
            yield f"\nIt fits: it needs about {needs} of {has}.", "bold"
        else:
            yield f"\nIt does not fit: it needs about {needs}, and there is {has}.", "bold red"
        if self.overrides is None:
            yield f"No setting brings it below {lower}. Use a smaller model, or more memory.", "bold"
            return
        if self.overrides:
            yield f"With these overrides, the least harmful first, it would need about {lower}:", "bold"
            yield f"  {' '.join(self.overrides)}", "cyan"
        if self.peak_with_overrides_mb > CLOSE * self.memory_mb:
            yield "That is within the estimate's error. Run `burnish check` without --fit on the device.", ""


def _cell(megabytes: float | None) -> str:
    return f"{megabytes / 1024:.2f}" if megabytes else ""


def _gigabytes(megabytes: float) -> str:
    return f"{megabytes / 1024:.3g} GB" if megabytes < 2**19 else f"{megabytes / 1024:,.0f} GB"
