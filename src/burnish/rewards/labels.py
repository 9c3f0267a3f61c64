"""The built-in reward `choice`: an answer that must name one of a few labels."""

import re
from collections.abc import Iterable

from pydantic import validate_call

from burnish.data.completion_template import number_as_text
from burnish.data.row import Row
from burnish.errors import InputError, brief, suggest
from burnish.rewards.base import Batch, Completion, Graded, Ratio, Reward, Score
from burnish.rewards.choices import states_choice
from burnish.rewards.json_fields import MOST_PARTS
from burnish.rewards.reasoning import final_answer
from burnish.rewards.references import check_references, reference_answer

_MOST_LABELS = 2000
_WRAPPING = " .!*`\"'"
_DENIAL = re.compile(r"(\b(not|never|non|neither|nor|cannot)|n['\u2019]t)\W+(\w+ ){0,2}\W*\Z")


class Choice(Reward):
    """1 if the answer names the row's label and no other. Case, spacing and underscores are ignored.

    The labels are `choices`, or else all those that the rows have.
    """

    @validate_call
    def __init__(self, column: str = "answer", choices: list[str | bool | int | float] | None = None) -> None:
        self.column, self.is_closed = column, choices is not None
        texts = (number_as_text(c) if isinstance(c, float) else str(c) for c in choices or ())
        self._labels = {_folded(text): text for text in texts}

    def check(self, rows: Iterable[Row]) -> list[str]:
        warnings = check_references(rows, self.column, self.name)
        for row in rows:
            self.learn_label(row)
        return warnings

    def learn_label(self, row: Row) -> None:
        if (label := reference_answer(row, self.column)) is None or _folded(label) in self._labels:
            return
        if self.is_closed:
            raise InputError(
                f"{row.place}: '{self.column}' is {brief(label)}, which is not among the 'choices' of "
                f"the reward '{self.name}'. {suggest(label, self._labels.values())} Add it there."
            )
        if len(self._labels) == _MOST_LABELS:
            raise InputError(
                f"{row.place}: the '{self.column}' column has more than {_MOST_LABELS:,} different "
                f"values, too many for the reward '{self.name}'. For free text, use the reward 'exact'."
            )
        self._labels[_folded(label)] = label

    def score(self, batch: Batch) -> list[Score]:
        return [self._score(completion) for completion in batch.completions]

    def _score(self, completion: Completion) -> Score:
        if (reference := reference_answer(completion.row, self.column)) is None:
            return None
        wanted = _folded(reference)
        given = _label_in(
            final_answer(completion.text, completion.delimiters, reference), {wanted, *self._labels}
        )
        parts: dict[str, Ratio] = {"names_a_label": (given is not None, 1)}
        for label in sorted(self._labels) if len(self._labels) <= MOST_PARTS else ():
            both = (given == label) + (wanted == label)
            parts[f"{self._labels[label]}_f1"] = (2 * (both == 2), both)
        return Graded(float(given == wanted), parts)


def _folded(text: str) -> str:
    return " ".join(text.casefold().replace("_", " ").split())


def _label_in(answer: str, labels: set[str]) -> str | None:
    """The one label that the answer gives. Of "not spam" and "spam", the longer is looked for first."""
    text = _folded(answer)
    if whole := next((each for each in (text, text.strip(_WRAPPING)) if each in labels), None):
        return whole
    if all(len(label) == 1 and label.isascii() and label.isalpha() for label in labels):  # "a" is also a word
        named = {label for label in labels if states_choice(label.upper(), answer)}
    else:
        present = sorted((label for label in labels if label in text), key=len, reverse=True)
        words = rf"(?<!\w)(?<!\d[.,])(?<!-(?=\d))({'|'.join(map(re.escape, present))})(?!\w|[.,]\d)"
        found = list(re.finditer(words, text, re.ASCII)) if present else []
        is_denied = any(_DENIAL.search(text[: match.start()][-60:]) for match in found)
        named = set() if is_denied else {match[0] for match in found}
    return named.pop() if len(named) == 1 else None
