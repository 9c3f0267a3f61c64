"""Recognises which columns of a record hold the prompt and the replies. docs/data.md lists the shapes."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, NoReturn

from burnish.config.schema import DataConfig
from burnish.data.cells import TRANSCRIPTS, Cells, named_columns
from burnish.data.completion_template import SETTING
from burnish.data.labels import label_names, suggested_templates
from burnish.data.messages import (
    REASONING,
    Message,
    as_flag,
    is_empty,
    is_filled,
    is_trained,
    is_transcript,
    is_written_out,
    parsed,
    read_tools,
    read_turns,
)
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
_DISTINCTIVE = 10  # characters. A reply may open with a shorter prompt, such as "Hello", by chance

Kind = Literal["prompts", "replies", "pairs"]  # what a method takes from a row

_Parts = tuple[Turns, tuple[Turns, ...]]  # a prompt and its replies


def known_columns(data: DataConfig) -> frozenset[str]:
    """The names, in lower case, that mean something under these settings."""
    return _KNOWN | named_columns(data)


class Reading(Cells):
    """One record, read as one kind of row. A prompt that `is_bare` needs no reference."""

    def __init__(
        self, place: str, record: Mapping[str, Any], kind: Kind, data: DataConfig, is_bare: bool = False
    ) -> None:
        if is_bare:
            have = {str(name).strip().lower() for name in record}
            needed = {
                name: own
                for name, own in data.columns.items()
                if own.strip().lower() in have
                or name in _PROMPTS
                or f"{{{name}}}" in (data.prompt_template or "")
            }
            data = data.model_copy(update={"columns": needed})
        super().__init__(place, record, data, _KNOWN)
        self._kind, self._template, self._is_bare = kind, data.prompt_template, is_bare
        self._was_continued = False
        grading = self.columns.get("reward_model")
        if isinstance(grading, dict) and "ground_truth" in grading and "answer" not in self.columns:  # verl
            self.columns["answer"] = grading["ground_truth"]
            self._lent.add("reward_model")

    def row(self) -> Row:
        """Raises Dropped if there is nothing in it to learn."""
        readers = {"prompts": self._as_prompt, "replies": self._as_reply, "pairs": self._as_pair}
        prompt, replies = readers[self._kind]()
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
        if not replies and as_messages(prompt, "user")[-1]["role"] == "assistant":
            self.events.append(
                "end with an assistant message, which the model will continue. If it is the answer, put the "
                "conversation in a 'messages' column"
            )
        asked = _asked(prompt)
        if len(asked) >= _DISTINCTIVE and replies and all(_opening(r).startswith(asked) for r in replies):
            self.events.append("have a reply that opens with the whole prompt, and is trained on as written")
        system, tools = self._system(prompt), self._tools()
        return Row(
            self.place,
            prompt,
            self.columns,
            replies,
            system,
            tools,
            chat,
            template_options=self._template_options(),
            reasoning=self._reasoning() if self._kind == "replies" else "",
            was_continued=self._was_continued,
        )

    def episode_row(self) -> Row:
        """An environment may write the whole prompt itself."""
        if self._has_prompt():
            return replace(self.row(), chat=True)
        system, options = self._system(""), self._template_options()
        self._add_reference()
        self.used, self.form = list(self.columns), "for the environment"
        return Row(self.place, "", self.columns, system=system, chat=True, template_options=options)

    def as_prompt(self, row: Row) -> Row:
        """A row with replies as a prompt for the last of them, with this record's columns for rewards."""
        prompt, reply = _before_last_reply(row.prompt, row.replies[0])
        if not is_filled(self.columns.get("answer")):
            self.columns["answer"] = self.completion() if self._has_labels() else reply or None
        elif self._has_labels():
            self._keep_reply_around_answer()
        return replace(row, prompt=prompt, columns=self.columns, replies=(), reasoning="")

    def unlearned_labels(self) -> str:
        """A warning if the row was read as running text, and has columns that look like its labels."""
        is_meant = self.mapped(["text"]) or self._data.chat is False
        if self.form != _RUNNING_TEXT or self._kind != "replies" or is_meant:
            return ""
        if not (labels := label_names({k: v for k, v in self.spare().items() if v is not None})):
            return ""
        columns = {name: self.columns[name] for name in ("text", *labels)}
        return (
            f"{self.place}: SFT reads 'text' as running text, so the model will NOT learn "
            f"{', '.join(labels)}. If that is what you want, set data.columns.text=text. "
        ) + (suggested_templates(columns) or f"If not, name those in data.columns and use them in {SETTING}.")

    def _add_reference(self) -> None:
        if not self._completion or self._is_bare:
            return
        self._lent.update(self.label_columns())
        if not is_filled(self.columns.get("answer")):
            self.columns["answer"] = self.completion()
            self._lent.add("answer")
        else:
            self._keep_reply_around_answer()

    def _keep_reply_around_answer(self) -> None:
        """For the reward `json`, where the template is like {"total": {answer}}."""
        if "answer" in self.label_columns() and not is_filled(self.columns.get("completion")):
            self.columns["completion"] = self.completion()
            self._lent.add("completion")

    def _has_labels(self) -> bool:
        """Whether the completion template is meant for this row. A table of mixed shapes has empty cells."""
        return any(self.columns[name] is not None for name in self.label_columns())

    def _own_reply(self) -> str | None:
        """The column that would give the reply if there were no completion template."""
        pair = self._pair_columns()
        for column in [*(self.mapped(_REPLIES) or _REPLIES), *([pair[0]] if pair else [])]:
            if is_filled(self.columns.get(column)):
                return column
        if conversation := self.first(_CONVERSATIONS):
            turns = read_turns(self.columns[conversation], f"{self.place}: '{conversation}'", True)
            if isinstance(turns, list) and turns and turns[-1]["role"] == "assistant":
                return conversation
        return None

    def _system(self, prompt: Turns) -> str | None:
        column = self.first(_SYSTEMS)
        if column and self._kind == "prompts" and isinstance(self.columns[column], dict | list):
            self.events.append(f"have a '{column}' that is not text, so it stays out of the prompt")
            return None
        system, opening = self.text(column), as_messages(prompt, "user")[0]
        if system and opening["role"] == "system" and system.strip() not in opening["content"]:
            self.events.append(f"open with a system message, which is used in place of their '{column}'")
        return system or None

    def _tools(self) -> list[dict[str, Any]] | None:
        if not (column := self.find(["tools"] if self.form == "text" else ["tools", "functions"])):
            return None
        value = self.columns[column]
        if tools := read_tools(value, f"{self.place}: '{column}'"):
            self.used.append(column)
        elif column == "tools" and value and str(value).strip() not in ("", "null", "None", "{}"):
            self.events.append("have 'tools' that are not JSON schemas, so they stay out of the prompt")
        return tools

    def _template_options(self) -> dict[str, Any] | None:
        options: dict[str, Any] = {}
        if (column := self.find(["enable_thinking"])) and (flag := as_flag(self.columns[column])) is not None:
            self.used.append(column)
            options["enable_thinking"] = flag
        if column := self.find(["chat_template_kwargs"]):
            self.used.append(column)
            place, value = f"{self.place}: '{column}'", self.columns[column]
            given = parsed(value, place) if isinstance(value, str) else value
            if not isinstance(given, dict | None):
                raise InputError(
                    f'{place} is {brief(value)}. Make it an object, like {{"enable_thinking": false}}.'
                )
            # A table gives each row's object the keys of all the others, as nulls.
            options |= {str(key): item for key, item in (given or {}).items() if item is not None}
        return options or None

    def _reasoning(self) -> str:
        column = self.find(self.mapped(REASONING) or REASONING)
        is_text = column and isinstance(self.columns[column], str)
        return self.text(column).strip() if is_text else ""

    def _as_prompt(self) -> _Parts:
        prompt = self._prompt_alone()
        self._add_reference()
        return prompt, ()

    def _prompt_alone(self) -> Turns:
        pair = self._pair_columns()
        return self._pair(pair)[0] if pair and not self._has_prompt() else self._prompt()

    def _as_reply(self) -> _Parts:
        if not self._completion:
            return self._as_written_reply()
        own = self._own_reply()
        if own and not self._has_labels():
            self.events.append(
                f"have no '{self._completion.columns[0]}' for {SETTING}, so they keep the reply in '{own}'"
            )
            return self._as_written_reply()
        prompt = self._prompt_alone()
        shown, reply = set(self.used), self.completion()
        if shown.issuperset(self.label_columns()):
            self.events.append(f"show in their prompt every column of {SETTING}")
        if (
            own
            and own != "answer"
            and own not in self.label_columns()
            and not (self._template and own in shown)
        ):
            self.events.append(f"have a reply in '{own}', which {SETTING} replaces")
        return prompt, (reply,)

    def _as_written_reply(self) -> _Parts:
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
            value = self.columns["text"]
            is_literal = isinstance(value, str) and is_written_out(value) and not self.is_untyped
            text = self.text("text") if is_literal else self.turns("text")
            if isinstance(text, list):
                return _split_at_first_reply(text)
            self.form = _RUNNING_TEXT
            return "", (text,)
        prompt = self._prompt()
        if reply:
            return prompt, (self._reply(reply),)
        if self.columns.keys() & _REPLIES:
            raise Dropped("a reply is empty")
        if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
            return _split_at_first_reply(prompt)
        self._lacks("reply", _REPLIES, "completion")

    def _as_pair(self) -> _Parts:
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
        chosen, rejected = map(self._side, columns)
        if conversations := _whole_conversations(chosen, rejected):
            if self._template:
                raise InputError(
                    f"{self.place}: '{columns[0]}' is a whole conversation, so data.prompt_template has no "
                    "prompt to build. Remove the setting, or use data.system_prompt."
                )
            prompt, replies = _split_conversations(*conversations)
            return prompt, self._without_prompt(prompt, replies)
        if self._has_prompt():
            self.used.clear()
            prompt = self._prompt()
            self.used += columns
            if self.form == TRANSCRIPTS:  # their replies open with the space after the colon
                chosen, rejected = (r.strip() if isinstance(r, str) else r for r in (chosen, rejected))
            return prompt, self._without_prompt(prompt, (chosen, rejected))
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

    def _reply(self, column: str) -> Turns:
        """A string stays text, whatever it looks like, unless the row had no other way to hold messages."""
        value = self.columns[column]
        if isinstance(value, float) and value.is_integer():
            self.events.append("have a number such as 3.0 for a reply, which becomes 3. Quotes would keep it")
        if not isinstance(value, str):
            return self.turns(column)
        if is_written_out(value) and (self.is_untyped or self._is_prompt_written_out()):
            form, turns = self.form, self.turns(column)
            if column in _SIDES or as_messages(turns, "assistant")[0]["role"] == "assistant":
                return turns
            self.form = form
        if is_written_out(value):
            self.events.append("have a reply that looks like a list of messages, and is trained on as text")
        return self.text(column)

    def _side(self, column: str) -> Turns:
        """One side of a pair. Here a string may also be the whole conversation."""
        value, prompt = self.columns[column], self.columns.get(self.first(_PROMPTS) or "")
        if not isinstance(value, str) or is_transcript(value) or not (self._template or is_filled(prompt)):
            return self.turns(column)
        if is_written_out(value) and isinstance(prompt, str):
            with suppress(InputError):
                messages = as_messages(read_turns(value, self.place, False), "assistant")
                if any(m["role"] == "user" and m["content"].strip() == prompt.strip() for m in messages):
                    return self.turns(column)
        return self._reply(column)

    def _is_prompt_written_out(self) -> bool:
        prompt = self.columns.get(self.first(_PROMPTS) or "")
        return isinstance(prompt, str) and is_written_out(prompt)

    def _without_prompt(self, prompt: Turns, replies: tuple[Turns, ...]) -> tuple[Turns, ...]:
        """Pairs are often saved with the prompt in its column and again at the head of both replies."""
        asked, openings = _asked(prompt), [_opening(reply) for reply in replies]
        if not asked or not all(asked in opening for opening in openings):
            return replies
        rests = [opening[len(asked) :] for opening in openings if opening.startswith(asked)]
        splits_word = any(re.fullmatch(r"\w\w", asked[-1] + rest[:1], re.ASCII) for rest in rests)
        is_sure = len(asked) >= _DISTINCTIVE or re.search(r"[?:=\uff1f\uff1a]\Z", asked)
        if len(rests) < len(replies) or splits_word or not is_sure or not all(map(str.strip, rests)):
            if len(asked) > 2 and asked in os.path.commonprefix(openings):  # noqa: RUF071
                self.events.append("repeat the prompt in both replies, which are trained on as written")
            return replies
        self.events.append("repeat the prompt at the head of both replies, where it is left out")
        self._was_continued = True
        return tuple(
            rest if isinstance(reply, str) else [reply[0] | {"content": rest.lstrip()}, *reply[1:]]
            for reply, rest in zip(replies, rests, strict=True)
        )

    def _prompt(self) -> Turns:
        labels = self.label_columns()
        if self._template and labels:  # a task may be to label a `response`
            built = self.fill(self._template, ["answer", *(name for name in labels if name in _REPLIES)])
            if not built.strip():
                raise InputError(f"{self.place}: '{self.used[-1]}' is empty. Fill it in or remove the row.")
            return built
        if self._template:
            mapped = self.mapped(_REPLIES) if self._kind == "replies" else []
            reply = self.first(_REPLIES) if self._kind == "replies" else None
            return self.fill(self._template, mapped or [reply or "answer", "answer", "solution", *_SIDES])
        names = (*_PROMPTS, "text") if self._completion or self._is_bare else _PROMPTS
        present = self.mapped(names) or [
            name for name in names if name in self.columns and name not in labels
        ]
        column = self.first(present) or next(iter(present), None)
        if column is None:
            self._lacks("prompt", _PROMPTS, "prompt")
        prompt = self.turns(column)
        if isinstance(prompt, list):
            # A conversation ends with its answer, which the model must not see, and a transcript with a cue.
            is_whole = column in (*_CONVERSATIONS, "text")
            while prompt and prompt[-1]["role"] == "assistant" and (is_whole or is_empty(prompt[-1])):
                prompt.pop()
            return prompt
        if column == "instruction" and (details := self.text(self.first(_DETAILS))).strip():
            prompt = f"{prompt}\n\n{details}" if prompt.strip() else details
        if not prompt.strip():
            raise InputError(f"{self.place}: '{column}' is empty. Fill it in or remove the row.")
        if column in ("instruction", "query") and is_filled(self.columns.get("history")):
            return [*self._history(), {"role": "user", "content": prompt}]
        return prompt

    def _history(self) -> list[Message]:
        history = self.columns["history"]
        if isinstance(history, str) and history.lstrip().startswith("["):
            history = parsed(history, f"{self.place}: 'history'")
        if not isinstance(history, list) or any(not isinstance(h, list) or len(h) != 2 for h in history):
            raise InputError(
                f"{self.place}: 'history' is {brief(history)}. Make it [[user, reply], ...], or rename the "
                "column."
            )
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
        templates = "" if self._completion or self._pair_columns() else suggested_templates(self.columns)
        raise InputError(
            f"{self.place} has no {what}: its columns are {', '.join(self.columns) or 'none'}. Fill in "
            f"one of {', '.join(names)}, or name yours with data.columns.{key}=NAME "
            "(data.columns.messages=NAME for conversations that end with the answer)."
            + (f" {templates}" if templates and not self._template else "")
        )


def _asked(prompt: Turns) -> str:
    return (prompt if isinstance(prompt, str) else prompt[-1]["content"] if prompt else "").strip()


def _opening(reply: Turns) -> str:
    return (reply if isinstance(reply, str) else reply[0]["content"] if reply else "").lstrip()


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


def _before_last_reply(prompt: Turns, reply: Turns) -> tuple[Turns, str]:
    """Running text has no prompt, so its first half is one."""
    if isinstance(reply, list):
        last = max(index for index, message in enumerate(reply) if is_trained(message))
        return [*as_messages(prompt, "user"), *reply[:last]], reply[last]["content"]
    if prompt:
        return prompt, reply
    half = max(len(reply) // 2, 1)
    words = reply[: half + 1].rpartition(" ")[0].rstrip() or reply[:half]
    return words, reply[len(words) :]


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
