"""Recognises which columns of a record hold the prompt and the replies. docs/data.md lists the shapes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from burnish.config.schema import DataConfig
from burnish.data.cells import TRANSCRIPTS, Cells, named_columns
from burnish.data.messages import Message, is_empty, is_trained, read_tools, read_turns
from burnish.data.row import Row, Turns, as_messages
from burnish.data.tally import Dropped
from burnish.errors import InputError, brief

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
_SIDES = sum(_PAIRS, ())
_KNOWN = frozenset((*_PROMPTS, *_REPLIES, *_SYSTEMS, *_DETAILS, *_SIDES, "text", "tools", "history"))
_RUNNING_TEXT = "running text"

_Parts = tuple[Turns, tuple[Turns, ...]]  # a prompt and its replies


def known_columns(data: DataConfig) -> frozenset[str]:
    """The names, in lower case, that mean something under these settings."""
    return _KNOWN | named_columns(data)


class Reading(Cells):
    """One record, read for one method."""

    def __init__(self, place: str, record: Mapping[str, Any], method: str, data: DataConfig) -> None:
        super().__init__(place, record, data, _KNOWN)
        self._method, self._template = method, data.prompt_template
        grading = self.columns.get("reward_model")
        if isinstance(grading, dict) and "ground_truth" in grading:  # verl
            self.columns.setdefault("answer", grading["ground_truth"])

    def row(self) -> Row:
        """Raises Dropped if there is nothing in it to learn."""
        prompt, replies = {"grpo": self._for_grpo, "sft": self._for_sft, "dpo": self._for_dpo}[self._method]()
        if any(isinstance(reply, list) for reply in replies):
            prompt = as_messages(prompt, "user")
        if isinstance(prompt, list) and not any(message["content"].strip() for message in prompt):
            if replies:
                raise Dropped("nothing comes before the assistant's first turn")
            raise InputError(f"{self.place} has no message to answer. Add a user message or remove the row.")
        for reply in replies:
            trained = list(filter(is_trained, as_messages(reply, "assistant")))
            if not trained or any(map(is_empty, trained)):
                raise Dropped("a reply is empty" if trained else "there is no assistant turn to train on")
        is_for_assistant = isinstance(prompt, list) or self.used[0] != "prompt"
        chat = False if self.form == _RUNNING_TEXT else is_for_assistant or None
        system = self.text(self.first(_SYSTEMS))
        tools = read_tools(self.columns.get("tools"), f"{self.place}: 'tools'")
        self.used += ["tools"] if tools else []
        return Row(self.place, prompt, self.columns, replies, system or None, tools, chat)

    def episode_row(self) -> Row:
        """An environment may write the whole prompt itself."""
        if self._has_prompt():
            return replace(self.row(), chat=True)
        self.used, self.form = list(self.columns), "for the environment"
        return Row(self.place, "", self.columns, system=self.text(self.first(_SYSTEMS)) or None, chat=True)

    def _for_grpo(self) -> _Parts:
        pair = self._pair_columns()
        return (self._pair(pair)[0] if pair and not self._has_prompt() else self._prompt()), ()

    def _for_sft(self) -> _Parts:
        is_explicit = self._template or self.mapped(("prompt", *_REPLIES)) or "completion" in self.columns
        reply, pair = self.first(_REPLIES), self._pair_columns()
        if not is_explicit and (column := self.first(_CONVERSATIONS)):
            messages = as_messages(self.turns(column), "user")
            if not (reply or pair) or (messages and messages[-1]["role"] == "assistant"):
                return _split_at_first_reply(messages)
            self.used.clear()
        if pair and not (reply and self._has_prompt()) and not self.mapped(_REPLIES):
            prompt, replies = self._pair(pair)
            return prompt, replies[:1]
        if "text" in self.columns and not self.columns.keys() & (*_PROMPTS, *_REPLIES) and not is_explicit:
            text = self.turns("text")
            if isinstance(text, list):
                return _split_at_first_reply(text)
            self.form = _RUNNING_TEXT
            return "", (text,)
        prompt = self._prompt()
        if reply:
            return prompt, (self.turns(reply),)
        if self.columns.keys() & _REPLIES:
            raise Dropped("a reply is empty")
        if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
            return _split_at_first_reply(prompt)
        self._lacks("reply", _REPLIES, "completion")

    def _for_dpo(self) -> _Parts:
        pair = self._pair_columns()
        if pair is None:
            raise InputError(
                f"{self.place} has no pair of replies: its columns are {', '.join(self.columns) or 'none'}. "
                "DPO needs 'chosen' and 'rejected'. Name yours with data.columns.chosen=NAME and "
                "data.columns.rejected=NAME, or use method=sft."
            )
        prompt, replies = self._pair(pair)
        if replies[0] == replies[1]:
            raise Dropped("the two replies are the same")
        return prompt, replies

    def _pair(self, columns: tuple[str, str]) -> _Parts:
        chosen, rejected = map(self.turns, columns)
        if conversations := _whole_conversations(chosen, rejected):
            if self._template:
                raise InputError(
                    f"{self.place}: '{columns[0]}' is a whole conversation, so data.prompt_template has no "
                    "prompt to build. Remove the setting, or use data.system_prompt."
                )
            return _split_conversations(*conversations)
        if self._has_prompt():
            self.used.clear()
            prompt = self._prompt()
            self.used += columns
            if self.form == TRANSCRIPTS:  # their replies open with the space after the colon
                return prompt, tuple(r.strip() if isinstance(r, str) else r for r in (chosen, rejected))
            return prompt, (chosen, rejected)
        if not chosen or not rejected:
            raise Dropped("a reply is empty")
        if isinstance(chosen, str) and isinstance(rejected, str):
            shared = os.path.commonprefix([chosen[:-1], rejected[:-1]])  # noqa: RUF071
            # A word that the two only begin alike goes to the replies, with the space before it.
            words = shared if len(shared.split()) < 2 else shared[: len(shared) - _last_word(shared)]
            if prompt := words.rstrip():
                self.form = _RUNNING_TEXT
                return prompt, (chosen[len(prompt) :], rejected[len(prompt) :])
        self._lacks("prompt", _PROMPTS, "prompt")

    def _prompt(self) -> Turns:
        if self._template:
            mapped = self.mapped(_REPLIES) if self._method == "sft" else []
            reply = self.first(_REPLIES) if self._method == "sft" else None
            return self.fill(self._template, mapped or [reply or "answer", "answer", "solution", *_SIDES])
        present = self.mapped(_PROMPTS) or [name for name in _PROMPTS if name in self.columns]
        column = self.first(present) or next(iter(present), None)
        if column is None:
            self._lacks("prompt", _PROMPTS, "prompt")
        prompt = self.turns(column)
        if isinstance(prompt, list):
            # A conversation ends with its answer, which the model must not see, and a transcript with a cue.
            is_whole = column in _CONVERSATIONS
            while prompt and prompt[-1]["role"] == "assistant" and (is_whole or is_empty(prompt[-1])):
                prompt.pop()
            return prompt
        if column == "instruction" and (details := self.text(self.first(_DETAILS))).strip():
            prompt = f"{prompt}\n\n{details}" if prompt.strip() else details
        if not prompt.strip():
            raise InputError(f"{self.place}: '{column}' is empty. Fill it in or remove the row.")
        if column in ("instruction", "query") and self.columns.get("history"):
            return [*self._history(), {"role": "user", "content": prompt}]
        return prompt

    def _history(self) -> list[Message]:
        history = self.columns["history"]
        if not isinstance(history, list) or any(not isinstance(h, list) or len(h) != 2 for h in history):
            raise InputError(f"{self.place}: 'history' is {brief(history)}. Make it [[user, reply], ...].")
        self.used.append("history")
        roles = ("user", "assistant")
        turns = [
            {"role": r, "content": text} for pair in history for r, text in zip(roles, pair, strict=True)
        ]
        return as_messages(read_turns(turns, f"{self.place}: 'history'", False), "user")

    def _has_prompt(self) -> bool:
        return bool(self._template or self.first(_PROMPTS))

    def _pair_columns(self) -> tuple[str, str] | None:
        return next((pair for pair in _PAIRS if pair[0] in self.columns and pair[1] in self.columns), None)

    def _lacks(self, what: str, names: Sequence[str], key: str) -> NoReturn:
        raise InputError(
            f"{self.place} has no {what}: its columns are {', '.join(self.columns) or 'none'}. Fill in "
            f"one of {', '.join(names)}, or name yours with data.columns.{key}=NAME "
            "(data.columns.messages=NAME for conversations that end with the answer)."
        )


def _last_word(text: str) -> int:
    """The length of what follows the last white space."""
    return 0 if text[-1].isspace() else len(text.rsplit(None, 1)[-1])


def _split_at_first_reply(messages: list[Message]) -> _Parts:
    """A greeting that comes before the user has spoken is part of the prompt."""
    roles = [message["role"] for message in messages]
    if "user" in roles and "assistant" in roles[roles.index("user") :]:
        first = roles.index("assistant", roles.index("user"))
    else:
        first = roles.index("assistant") if "assistant" in roles else len(roles)
    return messages[:first], (messages[first:],)


def _whole_conversations(chosen: Turns, rejected: Turns) -> tuple[list[Message], list[Message]] | None:
    """Both sides with their prompt, if either holds it. A reply alone opens with the assistant."""
    first, second = (as_messages(side, "assistant") if side else [] for side in (chosen, rejected))
    has_prompt = [bool(side) and side[0]["role"] != "assistant" for side in (first, second)]
    shares_greeting = first[:2] == second[:2] and [message["role"] for message in first[1:2]] == ["user"]
    if all(has_prompt) or shares_greeting:
        return first, second
    if not any(has_prompt):
        return None
    empty = [{"role": "assistant", "content": ""}]
    return (
        (first, first[:-1] + (second or empty)) if has_prompt[0] else (second[:-1] + (first or empty), second)
    )


def _split_conversations(chosen: list[Message], rejected: list[Message]) -> _Parts:
    """The prompt is the messages that two conversations share."""
    limit = min(len(chosen), len(rejected)) - 1
    fork = next((index for index in range(limit) if chosen[index] != rejected[index]), limit)
    if chosen[fork]["role"] != "assistant" or rejected[fork]["role"] != "assistant":
        raise Dropped("the two conversations do not part at an assistant's turn")
    return chosen[:fork], (chosen[fork:], rejected[fork:])
