"""A row of data, in the one shape that the rest of Burnish knows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from burnish.core.sequences import Replies
from burnish.data.messages import Message
from burnish.errors import InputError, suggest

Turns = str | list[Message]


@dataclass(frozen=True)
class Row:
    place: str  # file and line, for messages
    prompt: Turns
    columns: Mapping[str, Any]
    replies: tuple[Turns, ...] = ()  # none for GRPO, one for SFT, the chosen and the rejected for DPO
    system: str | None = None
    tools: list[dict[str, Any]] | None = None
    chat: bool | None = None  # True: it is meant for an assistant. False: it is running text
    situation: str = ""  # what an environment is given, which tells rows with one prompt apart
    template_options: Mapping[str, Any] | None = None  # its chat_template_kwargs, over those of the run
    reasoning: str = ""  # from a column, for the last turn of the reply
    was_continued: bool = False  # its replies were cut from behind the prompt, and keep the space between
    question: "Row | None" = field(default=None, compare=False)  # see RowUse
    tokens: Replies | None = None  # what is trained, if whoever made the row has tokenised it
    max_prompt_length: int | None = None  # a longer prompt loses its start
    is_desirable: bool | None = None  # its reply's label, in KTO

    @property
    def messages(self) -> list[Message]:
        return as_messages(self.prompt, "user")

    def conversation(self, system_prompt: str | None) -> list[Message]:
        """The messages, behind the row's system prompt or else this one."""
        system = self.system or system_prompt
        is_needed = system and self.messages[0]["role"] != "system"
        return [{"role": "system", "content": system}, *self.messages] if is_needed else list(self.messages)

    @property
    def text(self) -> str:
        """A plain prompt, or the last thing that the user says in a chat."""
        said = [message["content"] for message in self.messages if message["role"] == "user"]
        return str(said[-1] if said else self.messages[-1]["content"])


def as_messages(turns: Turns, role: str) -> list[Message]:
    return [{"role": role, "content": turns}] if isinstance(turns, str) else turns


def require_column(rows: Iterable[Row], column: str, reader: str) -> None:
    for row in rows:
        if column not in row.columns:
            raise InputError(
                f"{row.place} has no column '{column}', which {reader} needs. "
                f"{suggest(column, row.columns)} Add it (null where it does not apply), "
                f"or name yours with data.columns.{column}=NAME."
            )
