"""Thumbs up and down: whether a row's reply is labelled good or bad."""

from collections import Counter
from collections.abc import Iterable

from burnish.data.marks import LABELS, as_verdict
from burnish.data.prompt_cells import PromptCells
from burnish.data.row import Row
from burnish.errors import InputError, brief


def read_label(cells: PromptCells, row: Row) -> bool:
    if not (column := cells.find(cells.mapped(["label"]) or LABELS)):
        pairs = " For chosen and rejected replies, use method=dpo." if cells.pair_columns() else ""
        raise InputError(
            f"{cells.place} has no label. KTO needs a column 'label' with true for a good reply and false "
            f"for a bad one. Fill it in, or name yours with data.columns.label=NAME.{pairs}"
        )
    if (label := as_verdict(value := cells.columns[column])) is None:
        raise InputError(
            f"{cells.place}: '{column}' is {brief(value)}. Write true for a good reply and false for a bad "
            "one. Turn ratings into those first."
        )
    if not row.prompt:
        raise InputError(f"{cells.place} has no prompt. KTO needs the columns prompt, completion and label.")
    cells.used.append(column)
    return label


def imbalance(rows: Iterable[Row], desirable_weight: float, undesirable_weight: float) -> str | None:
    """A warning if one label outweighs the other by more than two to one."""
    counts = Counter(row.is_desirable for row in rows)
    good, bad = counts[True], counts[False]
    if not bad:
        return "Every training row is labelled good. With no bad replies, method=sft learns more from them."
    if not good:
        return "Every training row is labelled bad, so nothing shows the model what to write. Add good ones."
    if 0.5 <= good * desirable_weight / (bad * undesirable_weight) <= 2:
        return None
    setting = (
        f"desirable_weight={bad * undesirable_weight / good:.2g}"
        if good * desirable_weight < bad * undesirable_weight
        else f"undesirable_weight={good * desirable_weight / bad:.2g}"
    )
    return f"{good:,} training rows are good and {bad:,} are bad, so one label dominates. Set {setting}."
