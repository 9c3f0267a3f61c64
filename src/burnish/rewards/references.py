"""Reads the reference answers that built-in rewards compare with."""

from collections.abc import Sequence
from decimal import Decimal

from burnish.data.rows import Row
from burnish.errors import InputError, brief
from burnish.rewards.base import require_column


def reference_answer(row: Row, column: str) -> str | None:
    """The answer as text, or None if the row has none. In GSM8K's style it follows the last `####`."""
    value = row.columns[column]
    if value is None:
        return None
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return format(Decimal(str(value)), "f").removesuffix(".0")  # never 72.0 or 1e-05
    if not isinstance(value, str):
        raise InputError(f"{row.place}: '{column}' is {brief(value)}. Make it a string or a number.")
    return value.rpartition("####")[2].strip() or None


def reference_answers(rows: Sequence[Row], column: str, reward: str) -> list[str | None]:
    require_column(rows, column, reward)
    return [reference_answer(row, column) for row in rows]


def report_unusable(unusable: Sequence[Row], rows: Sequence[Row], column: str, reward: str) -> list[str]:
    """The warning about rows whose reference cannot be used. If that is all of them, an error."""
    if not unusable:
        return []
    message = (
        f"The reward '{reward}' cannot use the '{column}' of {len(unusable)} of {len(rows)} rows. "
        f"The first is {unusable[0].place}: {brief(unusable[0].columns[column])}."
    )
    if len(unusable) == len(rows):
        raise InputError(f"{message} Put the final answer alone in that column, or after '####'.")
    return [f"{message} It leaves those rows unscored."]
