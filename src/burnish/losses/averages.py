"""How the values of a loss become one number.

Each takes the count of values in every sequence of the step, and gives what each sequence's sum is
multiplied by. That is fixed before the batch is split into micro-batches, so the split changes nothing.
"""

from collections.abc import Callable, Sequence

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
