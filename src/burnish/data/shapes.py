"""Recognises which columns of a record hold the prompt and the replies. docs/data.md lists the shapes."""

import os
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any, NoReturn

from burnish.config.schema import DataConfig
from burnish.data.messages import Message, checked_text, is_empty, is_trained, read_tools, read_turns
from burnish.data.row import Row, Turns, as_messages
from burnish.data.tally import Dropped
from burnish.errors import InputError, brief, suggest

# In each of these, the first that a row fills is the one that counts.
_CONVERSATIONS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", *_CONVERSATIONS, "question", "problem", "instruction", "query", "input")
_REPLIES = ("completion", "response", "output", "solution", "answer")
_SYSTEMS = ("system", "system_prompt")
_DETAILS = ("input", "context")  # Alpaca's and Dolly's additions to an instruction
_PAIRS = (
    ("chosen", "rejected"),
    ("chosen_messages", "rejected_messages"),
    ("chosen_response", "rejected_response"),
    ("chatgpt", "llama2-13b-chat"),  # the first release of the Orca pairs
)
_KNOWN = frozenset((*_PROMPTS, *_REPLIES, *_SYSTEMS, *_DETAILS, *sum(_PAIRS, ()), "text", "tools", "history"))
_FIELD = re.compile(r"\{(\{[^\W\d][\w -]*\})\}|\{([^\W\d][\w -]*)\}")


def known_columns(data: DataConfig) -> frozenset[str]:
    """The names, in lower case, that mean something under these settings."""
    fields = [field for _, field in _FIELD.findall(data.prompt_template or "") if field]
    return _KNOWN | {name.strip().lower() for name in (*data.columns.values(), *fields)}


def number_as_text(value: float) -> str:
    return format(Decimal(str(value)), "f").removesuffix(".0")  # never 72.0 or 1e-05


class Reading:
    """One record, read for one method. `used` gathers the columns that went into the row, in order."""

    def __init__(self, place: str, record: Mapping[str, Any], method: str, data: DataConfig) -> None:
        self._place, self._method, self._data = place, method, data
        self.columns = {_plain_name(name, record): value for name, value in record.items()}
        self.used: list[str] = []
        self.form = "text"
        self.columns |= {name: self._cell(own, "data.columns") for name, own in data.columns.items()}
        grading = self.columns.get("reward_model")
        if isinstance(grading, Mapping) and "ground_truth" in grading:  # verl
            self.columns.setdefault("answer", grading["ground_truth"])

    def row(self) -> Row:
        """Raises Dropped if there is nothing in it to learn."""
        prompt, replies = {"grpo": self._for_grpo, "sft": self._for_sft, "dpo": self._for_dpo}[self._method]()
        if any(isinstance(reply, list) for reply in replies):
            prompt = as_messages(prompt, "user")
        if isinstance(prompt, list) and not any(message["content"].strip() for message in prompt):
            if replies:
                raise Dropped("nothing comes before the assistant's first turn")
            raise InputError(f"{self._place} has no message to answer. Add a user message or remove the row.")
        for reply in replies:
            trained = list(filter(is_trained, as_messages(reply, "assistant")))
            if not trained or any(map(is_empty, trained)):
                raise Dropped("a reply is empty" if trained else "there is no assistant turn to train on")
        is_for_assistant = isinstance(prompt, list) or self.used[0] != "prompt"
        chat = False if self.form == "running text" else is_for_assistant or None
        system = self._text(self._first(_SYSTEMS))
        tools = read_tools(self.columns.get("tools"), f"{self._place}: 'tools'")
        self.used += ["tools"] if tools else []
        return Row(self._place, prompt, self.columns, replies, system or None, tools, chat)

    def _for_grpo(self) -> tuple[Turns, tuple[Turns, ...]]:
        if self._pair_columns() and not self._has_prompt():
            return self._for_dpo()[0], ()
        prompt = self._prompt()
        if isinstance(prompt, list) and self.used[0] in _CONVERSATIONS:
            while prompt and prompt[-1]["role"] == "assistant":
                prompt.pop()  # a whole conversation ends with the answer, which the model must not see
        return prompt, ()

    def _for_sft(self) -> tuple[Turns, tuple[Turns, ...]]:
        is_explicit = (
            self._data.prompt_template or "prompt" in self._data.columns or self._first(["completion"])
        )
        reply, pair = self._first(_REPLIES), self._pair_columns()
        if not is_explicit and (column := self._first(_CONVERSATIONS)):
            messages = as_messages(self._turns(column), "user")
            if not (reply or pair) or (messages and messages[-1]["role"] == "assistant"):
                return _split_at_first_reply(messages)
            self.used.clear()
        if pair and not (reply and self._has_prompt()):
            prompt, (chosen, _) = self._pair(pair)
            return prompt, (chosen,)
        if "text" in self.columns and not reply and not self._has_prompt():
            text = self._turns("text")
            if isinstance(text, list):
                return _split_at_first_reply(text)
            self.form = "running text"
            return "", (text,)
        prompt = self._prompt()
        if reply:
            return prompt, (self._turns(reply),)
        if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
            return _split_at_first_reply(prompt)
        if self.columns.keys() & _REPLIES:
            raise Dropped("a reply is empty")
        self._lacks("reply", _REPLIES, "completion")

    def _for_dpo(self) -> tuple[Turns, tuple[Turns, ...]]:
        pair = self._pair_columns()
        if pair is None:
            raise InputError(
                f"{self._place} has no pair of replies: its columns are {', '.join(self.columns) or 'none'}. "
                "DPO needs 'chosen' and 'rejected'. Name yours with data.columns.chosen=NAME and "
                "data.columns.rejected=NAME, or use method=sft."
            )
        prompt, replies = self._pair(pair)
        if replies[0] == replies[1] and self._method == "dpo":
            raise Dropped("the two replies are the same")
        return prompt, replies

    def _pair(self, columns: tuple[str, str]) -> tuple[Turns, tuple[Turns, Turns]]:
        chosen, rejected = map(self._turns, columns)
        if not chosen or not rejected:
            raise Dropped("a reply is empty")
        if isinstance(chosen, list) and isinstance(rejected, list) and chosen[0]["role"] != "assistant":
            return _split_conversations(chosen, rejected)
        if self._has_prompt():
            self.used.clear()
            prompt = self._prompt()
            self.used += columns
            if (
                self.form == "Human/Assistant transcripts"
            ):  # their replies open with the space after the colon
                chosen, rejected = (r.strip() if isinstance(r, str) else r for r in (chosen, rejected))
            return prompt, (chosen, rejected)
        if isinstance(chosen, str) and isinstance(rejected, str):
            shared = os.path.commonprefix([chosen[:-1], rejected[:-1]])  # noqa: RUF071
            # A word that the two only begin alike goes to the replies, with the space before it.
            words = shared if len(shared.split()) < 2 else shared[: len(shared) - _last_word(shared)]
            if prompt := words.rstrip():
                self.form = "running text"
                return prompt, (chosen[len(prompt) :], rejected[len(prompt) :])
        self._lacks("prompt", _PROMPTS, "prompt")

    def _prompt(self) -> Turns:
        if self._data.prompt_template:
            return self._filled_template(self._data.prompt_template)
        column = self._first([*(name for name in _PROMPTS if name in self._data.columns), *_PROMPTS])
        if column is None:
            self._lacks("prompt", _PROMPTS, "prompt")
        prompt = self._turns(column)
        if isinstance(prompt, list):
            return prompt[:-1] if prompt and prompt[-1] == {"role": "assistant", "content": ""} else prompt
        if column == "instruction" and (details := self._text(self._first(_DETAILS))).strip():
            prompt = f"{prompt}\n\n{details}" if prompt.strip() else details
        if not prompt.strip():
            raise InputError(f"{self._place}: '{column}' is empty. Fill it in or remove the row.")
        if column in ("instruction", "query") and self.columns.get("history"):
            return [*self._history(), {"role": "user", "content": prompt}]
        return prompt

    def _filled_template(self, template: str) -> str:
        def field(match: re.Match[str]) -> str:
            if match[1]:
                return match[1]
            name = self._name(match[2], "data.prompt_template")
            if name == self._first(_REPLIES):
                raise InputError(
                    f"data.prompt_template would put each row's '{name}' in its own prompt. For the braces "
                    f"themselves, write {{{{{match[2]}}}}}."
                )
            return self._text(name)

        prompt = _FIELD.sub(field, template)
        if not self.used:
            raise InputError("data.prompt_template names no column. Write one in braces, as in {question}.")
        return prompt

    def _history(self) -> list[Message]:
        history = self.columns["history"]
        if not isinstance(history, list) or any(not isinstance(h, list) or len(h) != 2 for h in history):
            raise InputError(f"{self._place}: 'history' is {brief(history)}. Make it [[user, reply], ...].")
        self.used.append("history")
        roles = ("user", "assistant")
        turns = [
            {"role": r, "content": text} for pair in history for r, text in zip(roles, pair, strict=True)
        ]
        return as_messages(read_turns(turns, f"{self._place}: 'history'", False), "user")

    def _turns(self, column: str) -> Turns:
        value = self.columns[column]
        if value is None or isinstance(value, int | float):
            return self._text(column)
        self.used.append(column)
        # GRPO's rewards expect a prompt that was a string to stay one.
        transcripts = self._data.chat is not False and (self._method != "grpo" or column not in _PROMPTS)
        turns = read_turns(value, f"{self._place}: '{column}'", transcripts)
        if isinstance(turns, list):
            is_transcript = isinstance(value, str) and not value.lstrip().startswith("[")
            self.form = "Human/Assistant transcripts" if is_transcript else "chat messages"
        return turns

    def _text(self, column: str | None) -> str:
        if column is None:
            return ""
        self.used.append(column)
        value = self.columns[column]
        if value is None or value != value:  # pandas writes a missing value as NaN
            return ""
        if isinstance(value, int | float):
            return str(value).lower() if isinstance(value, bool) else number_as_text(value)
        if not isinstance(value, str):
            raise InputError(f"{self._place}: '{column}' is {brief(value)}. Make it a string.")
        return checked_text(value, f"{self._place}: '{column}'")

    def _first(self, names: Iterable[str]) -> str | None:
        for name in names:
            if self.columns.get(name) is not None:
                return name
        return None

    def _has_prompt(self) -> bool:
        return bool(self._data.prompt_template or self._first(_PROMPTS))

    def _pair_columns(self) -> tuple[str, str] | None:
        return next((pair for pair in _PAIRS if pair[0] in self.columns and pair[1] in self.columns), None)

    def _cell(self, name: str, setting: str) -> Any:
        return self.columns[self._name(name, setting)]

    def _name(self, name: str, setting: str) -> str:
        """The column that a setting means, whatever its case."""
        if name in self.columns:
            return name
        for column in self.columns:
            if column.strip().lower() == name.strip().lower():
                return column
        raise InputError(f"{self._place} has no column '{name}' ({setting}). {suggest(name, self.columns)}")

    def _lacks(self, what: str, names: Iterable[str], key: str) -> NoReturn:
        raise InputError(
            f"{self._place} has no {what}: its columns are {', '.join(self.columns) or 'none'}. Fill in "
            f"one of {', '.join(names)}, or name yours with data.columns.{key}=NAME "
            "(data.columns.messages=NAME for conversations that end with the answer)."
        )


def _plain_name(name: object, record: Mapping[str, Any]) -> str:
    plain = str(name).strip().lower()
    return plain if plain in _KNOWN and plain not in record else str(name)


def _last_word(text: str) -> int:
    """The length of what follows the last white space."""
    return 0 if text[-1].isspace() else len(text.rsplit(None, 1)[-1])


def _split_at_first_reply(messages: list[Message]) -> tuple[Turns, tuple[Turns, ...]]:
    """A greeting that comes before the user has spoken is part of the prompt."""
    roles = [message["role"] for message in messages]
    if "user" in roles and "assistant" in roles[roles.index("user") :]:
        first = roles.index("assistant", roles.index("user"))
    else:
        first = roles.index("assistant") if "assistant" in roles else len(roles)
    return messages[:first], (messages[first:],)


def _split_conversations(chosen: list[Message], rejected: list[Message]) -> tuple[Turns, tuple[Turns, Turns]]:
    """The prompt is the messages that two conversations share."""
    limit = min(len(chosen), len(rejected)) - 1
    fork = next((index for index in range(limit) if chosen[index] != rejected[index]), limit)
    if chosen[fork]["role"] != "assistant" or rejected[fork]["role"] != "assistant":
        raise Dropped("the two conversations do not part at an assistant's turn")
    return chosen[:fork], (chosen[fork:], rejected[fork:])
