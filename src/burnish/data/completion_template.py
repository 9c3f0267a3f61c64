"""Builds a reply from a row's cells. Where the template is JSON, so is the reply, whatever the cells hold."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from functools import lru_cache
from typing import Any, Literal

from burnish.data.messages import checked_text, parsed
from burnish.errors import InputError, brief

SETTING = "data.completion_template"
COLUMN = r"[^\W\d][\w -]*"  # a name that a template can hold

_SINGLE = re.compile(rf"\{{(?P<literal>\{{{COLUMN}\}})\}}|\{{(?P<column>{COLUMN})\}}")
_DOUBLED = re.compile(rf"(?P<literal>[{{}}])(?P=literal)|\{{(?P<column>{COLUMN})\}}")
_NOT_A_COLUMN = re.compile(r"\{[^\W\d]\w*(?:[.\[!][^{}\s]+|:[.,\d]+\w?)\}")
_BOXED = re.compile(rf"\\boxed\{{({COLUMN})\}}")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d{1,3})?", re.ASCII)
_WORDS = {"true": True, "false": False, "null": None}
# NumPy prints ['a' 'b'], which Python would read as ['ab'].
_STRING_AND_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(\s+(?=['"]))?""")


@dataclass(frozen=True)
class Field:
    column: str
    position: Literal["text", "string", "value"]  # outside JSON, in a JSON string, or as a JSON value


@dataclass(frozen=True)
class CompletionTemplate:
    parts: tuple[str | Field, ...]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(part.column for part in self.parts if isinstance(part, Field)))

    def fill(self, cell: Callable[[str], Any], place: str, is_untyped: bool) -> str:
        """`is_untyped`: the row is from a table such as a CSV file, in which every cell is text."""
        return "".join(
            part
            if isinstance(part, str)
            else _written(part, cell(part.column), f"{place}: '{part.column}'", is_untyped)
            for part in self.parts
        )


@lru_cache(maxsize=32)
def parse_template(template: str) -> CompletionTemplate:
    """Braces that are not a column's may be all doubled, as for `str.format`, or all single."""
    if match := _NOT_A_COLUMN.search(template):
        raise InputError(
            f"{SETTING} has {match[0]}, and can only insert a whole column, as it is. For a column with such "
            "a name, give it another in data.columns."
        )
    if match := _BOXED.search(template):
        raise InputError(
            f"{SETTING} would lose the braces of {match[0]}. Write \\boxed{{{{{{{match[1]}}}}}}}."
        )
    pattern = _SINGLE if re.search("[{}]", _DOUBLED.sub("", template)) else _DOUBLED
    # The outline has a 0 for each column, which is valid JSON both in a string and outside one.
    outline, columns, end = "", {}, 0
    for match in pattern.finditer(template):
        outline += template[end : match.start()]
        if match["column"]:
            columns[len(outline)] = match["column"]
        outline, end = outline + (match["literal"] or "0"), match.end()
    outline += template[end:]
    if not columns:
        raise InputError(f"{SETTING} names no column. Write one in braces, as in {{label}}.")
    spans = list(_json_spans(outline))
    opening = re.match(r'\s*(?=[{\[\s]*\{\s*")', outline)
    if opening and not (spans and spans[0].start == opening.end()):
        raise InputError(
            f"{SETTING} opens like JSON and is not valid JSON. Check its quotes, commas and braces, as in "
            """'{{"label": "{label}", "tags": {tags}}}'."""
        )
    strings = [range(*m.span()) for s in spans for m in _JSON_STRING.finditer(outline, s.start, s.stop)]
    parts: list[str | Field] = []
    end = 0
    for at, column in columns.items():
        is_quoted, is_json = (any(at in span for span in each) for each in (strings, spans))
        parts += [outline[end:at], Field(column, "string" if is_quoted else "value" if is_json else "text")]
        end = at + 1
    return CompletionTemplate((*parts, outline[end:]))


def number_as_text(value: float | Decimal) -> str:
    text = format(Decimal(str(value)), "f")  # never 1e-05
    return text.rstrip("0").rstrip(".") if "." in text else text


def as_json(value: Any, place: str) -> str:
    """A cell as JSON, with text in any script left readable."""
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool) and -1e300 < value < 1e300:
        return number_as_text(value)
    try:
        return checked_text(json.dumps(value, ensure_ascii=False, allow_nan=False, default=_plain), place)
    except (TypeError, ValueError):
        raise InputError(
            f"{place} is {brief(value)}, which cannot be written as JSON. Keep to text, finite numbers, "
            "true, false, null, lists and objects."
        ) from None


def _json_spans(outline: str) -> Iterator[range]:
    """Where the objects and lists are. Brackets with no quote between them, as in `[{label}]`, are text."""
    end = 0
    for opening in re.finditer(r"[{\[]", outline):
        if (start := opening.start()) >= end:
            with suppress(ValueError):
                stop = json.JSONDecoder().raw_decode(outline, start)[1]
                if '"' in outline[start:stop]:
                    yield range(start, end := stop)


def _written(field: Field, value: Any, place: str, is_untyped: bool) -> str:
    if hasattr(value, "tolist"):  # NumPy's
        value = value.tolist()
    if isinstance(value, date | time):
        value = value.isoformat()
    if field.position == "value":
        return as_json(_as_value(field, value, place, is_untyped) if isinstance(value, str) else value, place)
    if value is None or (isinstance(value, str) and not value.strip()):
        other_way = f" To allow that, write {{{field.column}}} without its quotes, and it becomes null."
        raise InputError(
            f"{place} is empty, and {SETTING} needs it. Fill it in or remove the row."
            + other_way * (field.position == "string")
        )
    if is_untyped and field.position == "text":
        with suppress(InputError):
            value = _structure(value, place)
    text = checked_text(value, place) if isinstance(value, str) else as_json(value, place)
    return json.dumps(text, ensure_ascii=False)[1:-1] if field.position == "string" else text


def _as_value(field: Field, text: str, place: str, is_untyped: bool) -> Any:
    """Any file may hold an object as text. Only one without types holds numbers and switches so."""
    word = text.strip().lower()
    if is_untyped and word in _WORDS:
        return _WORDS[word]
    if is_untyped and _JSON_NUMBER.fullmatch(word):
        return Decimal(word)
    try:
        return _structure(text, place)
    except InputError:
        raise InputError(
            f"{place} holds {brief(text)}, which is not valid JSON. Fix it. If the column is plain text, "
            f'write "{{{field.column}}}" with quotes in {SETTING}.'
        ) from None


def _structure(text: str, place: str) -> Any:
    """The list or object that the text holds, or the text if it does not open like one."""
    if not text.lstrip().startswith(("{", "[")):
        return text
    value = parsed(_STRING_AND_GAP.sub(lambda match: match[1] + "," * bool(match[2]), text), place)
    return value if isinstance(value, dict | list) else text


def _plain(value: Any) -> Any:
    """The types of Parquet and NumPy."""
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError
