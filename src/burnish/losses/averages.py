"""How the values of a loss become one number.

Each takes the count of values in every sequence of the step, and gives what each sequence's sum is
multiplied by. That is fixed before the batch is split into micro-batches, so the split changes nothing.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
Average = Callable[[Sequence[int]], list[float]]


def overall_mean(counts: Sequence[int]) -> list[float]:
    """Every token, or every pair, weighs the same."""
    return [1 / max(sum(counts), 1)] * len(counts)


def sequence_mean(counts: Sequence[int]) -> list[float]:
    """Every sequence weighs the same, however long it is."""
    return [1 / (len(counts) * max(count, 1)) for count in counts]


def fixed_length_mean(length: int, counts: Sequence[int]) -> list[float]:
    """As if every sequence had this length."""
    return [1 / (len(counts) * length)] * len(counts)


def mean_of_chunks(size: int | None, counts: Sequence[int]) -> list[float]:
    """Every run of `size` sequences weighs the same, as when TRL averages over its micro-batches."""
    parts = chunks(counts, size)
    return [weight / len(parts) for part in parts for weight in overall_mean(part)]


def chunks(values: Sequence[T], size: int | None) -> list[Sequence[T]]:
    size = size or len(values)
    return [values[start : start + size] for start in range(0, len(values), size)]
