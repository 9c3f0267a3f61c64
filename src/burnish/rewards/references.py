"""Reads the reference answers that built-in rewards compare with."""

from collections.abc import Callable, Iterable
from decimal import Decimal

from burnish.data.completion_template import number_as_text
from burnish.data.row import Row, require_column
from burnish.errors import InputError, brief
from burnish.rewards.reasoning import final_answer


def reference_answer(row: Row, column: str) -> str | None:
    """The answer as text, or None if the row has none. It follows any reasoning, and GSM8K's `####`."""
    value = row.columns[column]
    if value is None:
        return None
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | Decimal):
        return number_as_text(value)
    if not isinstance(value, str):
        raise InputError(f"{row.place}: '{column}' is {brief(value)}. Make it a string or a number.")
    return final_answer(value).rpartition("####")[2].strip() or None


def check_references(
    rows: Iterable[Row], column: str, reward: str, is_usable: Callable[[str], bool] = bool
) -> list[str]:
    """The warning about rows whose reference cannot be used. If that is all of them, an error."""
    first, unusable, total = None, 0, 0
    for row in rows:
        require_column([row], column, f"the reward '{reward}'")
        total += 1
        answer = reference_answer(row, column)
        if answer is None or not is_usable(answer):
            first, unusable = first or row, unusable + 1
    if first is None:
        return []
    message = (
        f"The reward '{reward}' cannot use the '{column}' of {unusable} of {total} rows. "
        f"The first is {first.place}: {brief(first.columns[column])}."
    )
    if unusable == total:
        raise InputError(f"{message} Put the final answer alone in that column, or after '####'.")
    return [f"{message} It leaves those rows unscored."]
