"""Finds the prompt in each record of a data source, and checks its shape."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.config.schema import DataConfig
from burnish.data.jsonl import read_jsonl
from burnish.errors import InputError, brief, suggest
from burnish.plugins import load_function, locate, split_reference

Message = dict[str, Any]

PROMPT_COLUMNS = ("prompt", "messages", "question", "problem")  # the first that a row has is its prompt


@dataclass(frozen=True)
class Row:
    place: str  # file and line, for messages
    prompt: str | list[Message]
    columns: Mapping[str, Any]

    @property
    def messages(self) -> list[Message]:
        return [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt

    @property
    def text(self) -> str:
        """A plain prompt, or the last thing that the user says in a chat."""
        said = [message["content"] for message in self.messages if message["role"] == "user"]
        return str(said[-1] if said else self.messages[-1]["content"])


def load_rows(data: DataConfig, split: str) -> list[Row]:
    """The rows of `train` or `eval`. A split that is not set has none."""
    source = getattr(data, split)
    if source is None:
        return []
    rows = [_row(place, record, data.columns) for place, record in _records(source, f"data.{split}")]
    if not rows:
        name = source if isinstance(source, str) else "The list"
        raise InputError(f"{name} has no rows. Give data.{split} at least one.")
    return rows


def fingerprint(rows: Sequence[Row]) -> str:
    """Identifies the rows by content and order, wherever they are stored."""
    digest = hashlib.sha256()
    for row in rows:
        columns = sorted(row.columns.items())
        digest.update(json.dumps(columns, default=lambda value: type(value).__name__).encode())
    return digest.hexdigest()[:16]


def _records(source: str | list[Any], key: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(source, str):
        return _numbered(source, key)
    reference = split_reference(source)
    if reference is None:
        return read_jsonl(Path(source))
    function = load_function(*reference)
    try:
        return _numbered(list(function()), source)
    except Exception as error:
        raise InputError(f"{source} failed: {locate(error)}. It must return a list of rows.") from error


def _numbered(records: Iterable[Any], name: str) -> Iterator[tuple[str, Any]]:
    return ((f"{name}, row {number}", record) for number, record in enumerate(records, 1))


def _row(place: str, record: Any, aliases: Mapping[str, str]) -> Row:
    if not isinstance(record, Mapping):
        raise InputError(
            f'{place} is a {type(record).__name__}. Give one object per row, like {{"prompt": "..."}}.'
        )
    columns = {str(name): value for name, value in record.items()}
    for name, own in aliases.items():
        if own not in record:
            raise InputError(f"{place} has no column '{own}' (data.columns). {suggest(own, columns)}")
        columns[name] = record[own]
    column = next((name for name in PROMPT_COLUMNS if columns.get(name) is not None), None)
    if column is None:
        raise InputError(
            f"{place} has no prompt: its columns are {', '.join(columns) or 'none'}. Fill in one of "
            f"{', '.join(PROMPT_COLUMNS)}, or name yours with data.columns.prompt=NAME "
            "(data.columns.messages=NAME for conversations that end with the answer)."
        )
    return Row(place, _prompt(columns[column], f"{place}: '{column}'", column == "messages"), columns)


def _prompt(value: Any, place: str, is_transcript: bool) -> str | list[Message]:
    if isinstance(value, str):
        if not value.strip():
            raise InputError(f"{place} is empty. Fill it in or remove the row.")
        return _text(value, place)
    if not isinstance(value, list):
        raise InputError(f"{place} is {brief(value)}. Make it a string or a list of chat messages.")
    messages = [_message(item, f"{place}, message {number},") for number, item in enumerate(value, 1)]
    if is_transcript and messages and messages[-1]["role"] == "assistant":
        messages.pop()  # a whole conversation ends with the answer, which the model must not see
    if not any(message["content"].strip() for message in messages):
        raise InputError(f"{place} has no message to answer. Add a user message or remove the row.")
    return messages


def _message(item: Any, place: str) -> Message:
    if not isinstance(item, Mapping) or not isinstance(item.get("role"), str):
        raise InputError(f'{place} has no role. Write it like {{"role": "user", "content": "..."}}.')
    # Table formats fill the keys that a message lacks with nulls, and templates would render them.
    message = {key: value for key, value in item.items() if value is not None}
    roles = ("system", "developer", "user", "assistant", "tool")
    if message["role"] not in roles:
        raise InputError(f"{place} has the role {brief(message['role'])}. {suggest(message['role'], roles)}")
    content = message.get("content", "" if "tool_calls" in message else None)
    if not isinstance(content, str):
        raise InputError(f"{place} has the content {brief(content)}. Make it a string.")
    return message | {"content": _text(content, place)}


def _text(text: str, place: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place} holds half a character ({text[error.start]!a}). Remove it.") from None
    return text
