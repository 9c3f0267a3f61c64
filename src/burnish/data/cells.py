"""The cells of one record, under the names that the settings give them, as text or as messages."""

import re
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from typing import Any

from burnish.config.schema import DataConfig
from burnish.data.arrow_rows import LabelledRecord
from burnish.data.completion_template import COLUMN, SETTING, as_json, number_as_text, parse_template
from burnish.data.csv_rows import TextRecord
from burnish.data.messages import checked_text, is_filled, read_turns
from burnish.data.row import Turns
from burnish.errors import InputError, brief, suggest

TRANSCRIPTS = "Human/Assistant transcripts"

_FIELD = re.compile(rf"\{{(\{{{COLUMN}\}})\}}|\{{({COLUMN})\}}")


def named_columns(data: DataConfig) -> set[str]:
    """The user's own columns that the settings name, in lower case."""
    fields = [field for _, field in _FIELD.findall(data.prompt_template or "") if field]
    labels = parse_template(data.completion_template).columns if data.completion_template else []
    return {_plain(name) for name in (*data.columns.values(), *fields, *labels)}


class Cells:
    """`used` gathers the columns that were read, in order, and `form` says what they held.

    `objections` gathers what the messages ask of the loss and cannot have, and `events` what the user
    should be told about the record.
    """

    def __init__(
        self, place: str, record: Mapping[str, Any], data: DataConfig, known: Collection[str]
    ) -> None:
        self.place, self._data = place, data
        self.used: list[str] = []
        self.form = "text"
        self.is_untyped = isinstance(record, TextRecord)  # so it can hold a list only as text
        self.objections: list[str] = []
        self.events: list[str] = []
        self.columns: dict[str, Any] = {}
        self._class_names = record.class_names if isinstance(record, LabelledRecord) else {}
        self._completion = parse_template(data.completion_template) if data.completion_template else None
        for name, value in record.items():
            plain = _plain(name)
            is_missing = isinstance(value, float) and value != value  # as pandas writes it
            self.columns[plain if plain in known and plain not in record else str(name)] = (
                None if is_missing else value
            )
        self._own_names = {name: self._name(own, "data.columns") for name, own in data.columns.items()}
        self.columns |= {name: self.columns[own] for name, own in self._own_names.items()}
        self._lent = {own for name, own in self._own_names.items() if own != name}  # read by another name

    def mapped(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self._own_names]

    def spare(self) -> dict[str, Any]:
        """The columns that have been neither read nor mapped to another name."""
        taken = self._lent.union(self.used)
        return {name: value for name, value in self.columns.items() if name not in taken}

    def find(self, names: Iterable[str]) -> str | None:
        """The first of these that is filled and not yet read, whatever its case."""
        filled = {_plain(name): name for name, value in self.spare().items() if is_filled(value)}
        return next((filled[name] for name in names if name in filled), None)

    def first(self, names: Collection[str]) -> str | None:
        """The first of these columns that is filled. Once the user has mapped one, no other stands in."""
        candidates = (self._own_names and self.mapped(names)) or names
        filled = [name for name in candidates if self.columns.get(name) is not None]
        return next((name for name in filled if self.columns[name] != ""), filled[0] if filled else None)

    def turns(self, column: str) -> Turns:
        value = self.columns[column]
        if value is None or isinstance(value, (int, float, Decimal)):
            return self.text(column)
        self.used.append(column)
        turns = read_turns(value, f"{self.place}: '{column}'", self._data.chat is not False, self.objections)
        if isinstance(turns, list):
            is_transcript = isinstance(value, str) and not value.lstrip().startswith("[")
            self.form = TRANSCRIPTS if is_transcript else "chat messages"
        return turns

    def text(self, column: str | None) -> str:
        if column is None:
            return ""
        self.used.append(column)
        value = self.columns[column]
        if isinstance(value, (int, float, Decimal)):
            return str(value).lower() if isinstance(value, bool) else number_as_text(value)
        if not isinstance(value, str | None):
            raise InputError(
                f"{self.place}: '{column}' is {brief(value)}. Make it a string, or rename the column."
            )
        return checked_text(value or "", f"{self.place}: '{column}'")

    def fill(self, template: str, answers: Iterable[str]) -> str:
        """`answers` are the columns that must not be given away, as `\\boxed{answer}` would by accident."""
        hidden = {name for answer in answers for name in (answer, self._own_names.get(answer))}

        def field(match: re.Match[str]) -> str:
            if match[1]:
                return match[1]
            name = self._name(match[2], "data.prompt_template")
            if name in hidden:
                raise InputError(
                    f"data.prompt_template would put each row's '{name}' in its own prompt. For the braces "
                    f"themselves, write {{{{{match[2]}}}}}."
                )
            if isinstance(value := self.columns[name], list | tuple | dict):
                self.used.append(name)
                return as_json(value, f"{self.place}: '{name}'")
            return self.text(name)

        if not any(name for _, name in _FIELD.findall(template)):
            raise InputError("data.prompt_template names no column. Write one in braces, as in {question}.")
        return _FIELD.sub(field, template)

    def label_columns(self) -> list[str]:
        """Those of the record's columns that the completion template names."""
        named = set(map(_plain, self._completion.columns)) if self._completion else set()
        return [name for name in self.columns if _plain(name) in named]

    def completion(self) -> str:
        """The completion template, filled in. A class of a data set is written by its name."""
        assert self._completion
        class_names = {_plain(name): value for name, value in self._class_names.items()}

        def cell(field: str) -> Any:
            self.used.append(name := self._name(field, SETTING))
            value = class_names.get(_plain(self._own_names.get(name, name)), self.columns[name])
            if value is None:
                self.events.append(f"have an empty '{name}', which {SETTING} writes as null")
            elif isinstance(value, str) and value != value.strip(" ") and "\n" not in value:
                self.events.append(f"have spaces around their '{name}', which stay in the reply")
            return value

        return self._completion.fill(cell, self.place, self.is_untyped)

    def _name(self, name: str, setting: str) -> str:
        """The column that a setting means, whatever its case."""
        if name in self.columns:
            return name
        for column in self.columns:
            if _plain(column) == _plain(name):
                return column
        raise InputError(
            f"{self.place} has no column '{name}' ({setting}). {suggest(name, self.columns)} Correct the "
            "setting, or add the column."
        )


def _plain(name: object) -> str:
    return str(name).strip().lower()
