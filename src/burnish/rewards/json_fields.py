"""The built-in reward `json`: an answer's fields against those of the reference."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from pydantic import validate_call

from burnish.data.replies import NOT_JSON, as_json
from burnish.data.row import Row, require_column
from burnish.errors import InputError, brief, describe
from burnish.rewards.base import Batch, Completion, Failure, Graded, Ratio, Reward, Score
from burnish.rewards.formats import read_schema, schema_validator
from burnish.rewards.reasoning import final_json

MOST_PARTS = 12  # top-level keys, or labels, that get a measure of their own

Fields = Counter[tuple[tuple[str | int, ...], str]]  # each one's path, and its value as JSON


class Json(Reward):
    """The F1 of the answer's fields or, with `score: exact`, 1 if it equals the reference.

    An answer that is not JSON, or that the `schema` refuses, scores 0 and counts as having no fields.
    """

    @validate_call
    def __init__(
        self,
        column: str = "answer",
        schema: Any = None,
        score: Literal["f1", "exact"] = "f1",
        ignore_case: bool = False,
        ordered: bool = False,
        fenced: bool = True,
    ) -> None:
        self.column, self._ignore_case, self._ordered, self._fenced = column, ignore_case, ordered, fenced
        self.gives_partial_credit = score == "f1"
        self._validator = (
            None if schema is None else schema_validator(read_schema(schema), "The reward 'json'")
        )
        self._keys: dict[str, bool] | None = None  # those of every reference, and whether each holds several

    def check(self, rows: Iterable[Row]) -> list[str]:
        faults: dict[str, list[Any]] = {}  # the first row with each, and the count
        total = 0
        for row in rows:
            require_column([row], self.column, f"the reward '{self.name}'")
            reference, total = self._reference(row), total + 1
            if reference is NOT_JSON:
                faults.setdefault("is not JSON, so the row is left unscored", [row, 0])[1] += 1
                continue
            if not self._fits(reference):
                faults.setdefault("does not fit the schema, so a right answer scores 0", [row, 0])[1] += 1
            own = reference if isinstance(reference, dict) else {}
            known = dict.fromkeys(own, False) if self._keys is None else self._keys
            self._keys = {k: many or isinstance(own[k], dict | list) for k, many in known.items() if k in own}
        warnings = []
        for fault, (row, count) in faults.items():
            warnings.append(
                f"The reward '{self.name}': in {count:,} of {total:,} rows the '{self.column}' {fault}. "
                f"The first is {row.place}: {brief(row.columns[self.column])}."
            )
            if count == total:
                raise InputError(f"{warnings[-1]} Build it with data.completion_template, or correct it.")
        return warnings

    def score(self, batch: Batch) -> list[Score]:
        return [self._score(completion) for completion in batch.completions]

    def _score(self, completion: Completion) -> Score:
        reference, answer = (
            self._reference(completion.row),
            final_json(completion.text, self._fenced, completion.delimiters),
        )
        if reference is NOT_JSON:
            return None
        parts: dict[str, Ratio] = {"parses": (answer is not NOT_JSON, 1)}
        try:
            answer = self._plain(answer) if answer is not NOT_JSON and self._fits(answer) else NOT_JSON
        except (RecursionError, OverflowError):  # the answer's doing
            answer = NOT_JSON
        except Exception as error:  # such as a $ref that leads nowhere
            return Failure(describe(error))
        if self._validator:
            parts["fits_schema"] = (answer is not NOT_JSON, 1)
        reference = self._plain(reference)
        is_exact, (hits, fields) = _same(answer, reference), self._f1(answer, reference)
        parts |= {"exact_match": (is_exact, 1), "f1": (hits, fields)}
        keys = self._keys if self._keys and len(self._keys) <= MOST_PARTS else {}
        for key, holds_several in keys.items():
            given, wanted = (v.get(key) if isinstance(v, dict) else NOT_JSON for v in (answer, reference))
            if holds_several:
                parts[f"{key}_f1"] = self._f1(given, wanted)
            else:
                parts[f"{key}_accuracy"] = (_same(given, wanted), 1)
        return Graded(hits / fields if fields and self.gives_partial_credit else float(is_exact), parts)

    def _reference(self, row: Row) -> Any:
        """An `answer` that is one bare value may be only a field of the reply."""
        reference = _parsed(row.columns[self.column])
        if self.column == "answer" and not isinstance(reference, dict | list):
            reply = row.columns.get("completion")
            if isinstance(reply, str) and isinstance(whole := _parsed(reply), dict | list):
                return whole
        return reference

    def _fits(self, value: Any) -> bool:
        return self._validator is None or bool(self._validator.is_valid(value))

    def _plain(self, value: Any) -> Any:
        """5.0 is 5, and a key that is null is as good as left out."""
        if isinstance(value, dict):
            return {key: self._plain(item) for key, item in value.items() if item is not None}
        if isinstance(value, list):
            return list(map(self._plain, value))
        if isinstance(value, str):
            return value.casefold() if self._ignore_case else value
        return int(value) if isinstance(value, float) and value.is_integer() else value

    def _f1(self, answer: Any, reference: Any) -> Ratio:
        given, wanted = (Fields(self._fields(value, ())) for value in (answer, reference))
        return 2 * (given & wanted).total(), given.total() + wanted.total()

    def _fields(self, value: Any, path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], str]]:
        """An item of a list is one field, so an entity's text is right only together with its type."""
        if isinstance(value, dict):
            for key, item in value.items():
                yield from self._fields(item, (*path, key))
        elif isinstance(value, list):
            yield from (((*path, place * self._ordered), _text(item)) for place, item in enumerate(value))
        elif value is not None and value is not NOT_JSON:
            yield path, _text(value)


def _parsed(value: Any) -> Any:
    return NOT_JSON if value is None else final_json(value if isinstance(value, str) else as_json(value))


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _same(answer: Any, reference: Any) -> bool:
    """By their text, since Python holds true equal to 1."""
    return answer is not NOT_JSON and _text(answer) == _text(reference)
