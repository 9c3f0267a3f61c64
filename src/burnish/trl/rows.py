"""Reads a script's data sets. Their columns mean what they do in TRL, and nothing else is looked for."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from itertools import islice
from typing import Any

from burnish.config.schema import is_dataset
from burnish.data.messages import MEDIA, is_filled, read_turns
from burnish.data.row import Row
from burnish.data.rows import Rows, checked_record, ready_rows
from burnish.data.tally import Pace, Reporter, Tally
from burnish.errors import InputError, brief
from burnish.plugins import locate
from burnish.trl.tokens import Record

Reader = Callable[[str, Record, Tally], Row]
Packer = Callable[[Iterable[Row], Tally], Iterable[Row]]


def read_rows(
    dataset: Any, name: str, read: Reader, pack: Packer | None, limit: int | None, reporter: Reporter
) -> Rows:
    """Of a stream, no more than `limit` rows are made."""
    tally, pace, seen = Tally(), Pace(reporter), 0

    def rows() -> Iterator[Row]:
        nonlocal seen
        for seen, (place, record) in enumerate(records(dataset, name), 1):
            pace.note(f"Read {seen:,} rows of {name}.")
            if row := tally.attempt(read, place, record, tally, place=place):
                yield row

    made = pack(rows(), tally) if pack else rows()
    result = ready_rows(made if isinstance(dataset, Sized) else islice(made, limit), not is_dataset(dataset))
    sentences = tally.sentences(seen, f"rows of {name}")
    if not result:
        raise InputError(f"{name} has no usable rows. {' '.join(sentences) or 'Give it at least one.'}")
    for sentence in sentences:
        reporter.warn(sentence)
    return result


def records(dataset: Any, name: str) -> Iterator[tuple[str, Record]]:
    if isinstance(dataset, Mapping):
        raise InputError(f"{name} has the splits {', '.join(dataset)}. Give one of them.")
    if isinstance(dataset, str) or not (isinstance(dataset, Iterable) or hasattr(dataset, "__getitem__")):
        raise InputError(f"{name} is {brief(dataset)}. Give a data set, or a list of rows.")
    given = dataset if isinstance(dataset, Iterable) else map(dataset.__getitem__, range(len(dataset)))
    for number, record in enumerate(given, 1):
        place = f"{name}, row {number}"
        for column in MEDIA & checked_record(record, place).keys():
            if is_filled(record[column]):
                raise InputError(
                    f"{place}: '{column}' holds media, and Burnish trains only on text. Remove it."
                )
        yield place, record


def prompt_row(max_length: int | None, has_environment: bool, place: str, record: Record, _: Tally) -> Row:
    """Plain text is never sent as a message, and rewards get every column."""
    prompt = record.get("prompt", [] if has_environment else None)
    if not isinstance(prompt, str | list) or not (prompt or has_environment):
        raise InputError(
            f"{place} has no 'prompt': its columns are {', '.join(record)}. Give text or messages."
        )
    return Row(
        place,
        prompt if isinstance(prompt, str) else read_turns(prompt, f"{place}: 'prompt'", False),
        record,
        chat=isinstance(prompt, list),
        situation=str(record) if has_environment else "",
        template_options=record.get("chat_template_kwargs"),
        max_prompt_length=max_length,
    )


def formatted(function: Callable[[Any], Any], sample: Record, column: str, read: Reader) -> Reader:
    """Older releases called a formatting function on batches, and got a text for each row."""
    takes_batches = False
    with suppress(Exception):
        one, two = (function({name: [value] * count for name, value in sample.items()}) for count in (1, 2))
        takes_batches = isinstance(one, list) and isinstance(one[0], str) and one[0] == two[0]

    def read_formatted(place: str, record: Record, tally: Tally) -> Row:
        try:
            text = function(
                {name: [value] for name, value in record.items()} if takes_batches else dict(record)
            )
        except Exception as error:
            raise InputError(f"The formatting_func failed on {place}: {locate(error)}.") from error
        is_wrapped = isinstance(text, list) and len(text) == 1 and isinstance(text[0], str)
        return read(place, {column: text[0] if is_wrapped else text}, tally)

    return read_formatted
