"""What a row's other columns say about training on it: verdicts, weights, scores, masks and media.

One name can mean many things. A `label` may be a verdict on the reply or a class, and a `loss` a switch or a
measurement. So a column is judged by all of its values, once every row has been read.
"""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnish.data.messages import MEDIA, as_flag, is_filled
from burnish.data.tally import Tally
from burnish.errors import brief

LABELS = ("label", "kto_tag", "desirable", "is_desirable", "is_good", "is_correct", "thumbs_up")
# The value with which each of these columns asks that its row be left out.
_SWITCHES = dict.fromkeys(("skip", "exclude", "ignore", "masked"), True) | dict.fromkeys(
    (*LABELS, "train", "training", "trainable", "learn", "loss", "loss_mask"), False
)
_WEIGHTS = frozenset(("weight", "sample_weight", "example_weight", "loss_weight", "loss_scale"))
_VERDICTS = dict.fromkeys(("true", "good", "desirable", "chosen"), True) | dict.fromkeys(
    ("false", "bad", "undesirable", "rejected"), False
)
_THUMBS = dict.fromkeys(("up", "\N{THUMBS UP SIGN}", "+1", "like", "positive"), True) | dict.fromkeys(
    ("down", "\N{THUMBS DOWN SIGN}", "dislike", "negative"), False
)
_TOKEN_LISTS = frozenset(
    ("input_ids", "labels", "mask", "loss_mask", "completion_mask", "assistant_masks", "response_mask",
     "weights", "loss_weights", "chosen_input_ids", "prompt_input_ids")
)  # fmt: skip
_SPANS = frozenset(("train_on_input", "train_on_inputs", "train_on_prompt", "roles_to_train", "mask_history"))
_SCORES = {
    pattern.format("chosen", word): pattern.format("rejected", word)
    for pattern, word in product(("{0}_{1}", "{0}-{1}", "{1}_{0}"), ("score", "rating", "reward"))
}
_HELD_OUT = ("test", "validation", "valid", "val", "dev", "eval")
_NUMBERS = re.compile(r"\s*\[\s*(-?\d|true|false)", re.IGNORECASE)  # a list, as a table's cell holds it
_RENAME = "If the column means something else, rename it"


@dataclass
class _Column:
    left_out: "array[int]" = field(default_factory=lambda: array("q"))
    reason: str = ""
    place: str = ""  # of the first row that is left out
    doubt: str = ""  # why leaving rows out would be a guess
    has_other_values: bool = False

    def leave_out(self, index: int, place: str, reason: str) -> None:
        self.left_out.append(index)
        self.place, self.reason = self.place or place, self.reason or reason


class Marks:
    """Gathers the marks of a source's rows. `taken` are the columns that turned out to be marks."""

    def __init__(self, has_replies: bool, is_training: bool) -> None:
        self._has_replies, self._is_training = has_replies, is_training
        self._columns: defaultdict[str, _Column] = defaultdict(_Column)
        self._splits: set[str] = set()
        self.taken: set[str] = set()

    def read(self, index: int, place: str, spare: Mapping[str, Any]) -> None:
        """`spare` are the row's columns that its shape did not take."""
        names = {name.strip().lower(): name for name, value in spare.items() if is_filled(value)}
        for plain, name in names.items():
            value = spare[name]
            if plain == "split" and self._is_training:
                self._splits.add(split := str(value).strip().lower())
                if split in _HELD_OUT:
                    self._columns[name].leave_out(index, place, f"'{name}' says that they are held out")
            elif not self._has_replies:
                continue
            elif plain in _SWITCHES:
                self._switch(index, place, name, value)
            elif plain in _WEIGHTS and (weight := _weight(value)) is not None:
                self.taken.add(name)
                if weight == 0:
                    self._columns[name].leave_out(index, place, f"their '{name}' is 0")
            elif other := names.get(_SCORES.get(plain, "")):
                chosen, rejected = _number(value), _number(spare[other])
                if chosen is not None and rejected is not None and chosen < rejected:
                    self.taken |= {name, other}
                    self._columns[name].leave_out(index, place, f"their '{name}' is below their '{other}'")

    def settle(self, count: int, tally: Tally) -> tuple[NDArray[np.bool_], list[str]]:
        """Which of the rows are wanted, and the objections to columns whose meaning is in doubt."""
        wanted, objections = np.ones(count, np.bool_), []
        for name, column in self._columns.items():
            is_one_side = name.strip().lower() == "split" and "train" not in self._splits
            if column.has_other_values or is_one_side:
                continue
            if column.doubt:
                objections.append(column.doubt)
                continue
            self.taken.add(name)
            indices = np.array(column.left_out, np.int64)
            if newly := int(wanted[indices].sum()):
                tally.add(f"dropped: {column.reason}. {_RENAME}", column.place, newly)
            wanted[indices] = False
        return wanted, objections

    def _switch(self, index: int, place: str, name: str, value: Any) -> None:
        column, plain = self._columns[name], name.strip().lower()
        verdict = _VERDICTS.get(str(value).strip().lower())
        if (flag := _verdict(value)) is None:
            column.has_other_values = True
        elif flag == _SWITCHES[plain]:
            column.leave_out(index, place, f"their '{name}' is {str(value).strip().lower()}")
            if plain == "label" and verdict is None and not column.doubt:
                column.doubt = (
                    f"{place}: '{name}' is {brief(value)}, which may mark a bad reply or name a class. Write "
                    f"true and false, and the rows with false are left out. {_RENAME}."
                )


def unsupported(place: str, spare: Mapping[str, Any], has_replies: bool) -> Iterator[str]:
    """Objections to columns that ask for something that Burnish does not do."""
    for name, value in spare.items():
        plain = name.strip().lower()
        if plain in MEDIA and is_filled(value):
            problem = "holds media, and Burnish gives the model only text. Remove the rows that need it"
        elif not has_replies:
            continue
        elif plain in _TOKEN_LISTS and _is_token_list(plain, value):
            problem = (
                "holds tokens or a mask, and Burnish makes its own from the text. Give the rows as text "
                'without it, with "weight": 0 on the messages that should carry no loss'
            )
        elif plain in _WEIGHTS and _weight(value) not in (None, 0, 1):
            problem = f"is {brief(value)}, and rows cannot be weighted. Use 1 to train on a row, 0 not to"
        elif plain == "mask" and as_flag(value) is not None:
            problem = "may mean to train on the row or not to. Call it 'train', with true to train on it"
        elif plain in _SPANS and is_filled(value) and _changes_the_loss(value):
            problem = (
                "asks for loss on other turns than the assistant's. Remove it, and put "
                '"weight": 0 on the messages that should carry none'
            )
        else:
            continue
        yield f"{place}: '{name}' {problem}. {_RENAME}."


def as_verdict(value: Any) -> bool | None:
    """Good or bad, in a column that is known to say so."""
    word = re.sub(r"^thumbs?[ _-]?|[\U0001f3fb-\U0001f3ff\ufe0f]", "", str(value).strip().lower())
    return _THUMBS.get(word, _verdict(value))


def _verdict(value: Any) -> bool | None:
    flag = _VERDICTS.get(str(value).strip().lower(), as_flag(value))
    return False if flag is None and _number(value) == -1 else flag


def _is_token_list(name: str, value: Any) -> bool:
    if isinstance(value, list):
        is_numbers = bool(value) and isinstance(value[0], int | float)
    else:
        is_numbers = isinstance(value, str) and bool(_NUMBERS.match(value))
    return is_numbers and (name != "labels" or "-100" in str(value))  # other labels are classes


def _changes_the_loss(value: Any) -> bool:
    return as_flag(value) is not False and value not in (["assistant"], ["gpt"])


def _weight(value: Any) -> float | None:
    flag = as_flag(value)
    return _number(value) if flag is None else float(flag)


def _number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        return float(value)
    return None
