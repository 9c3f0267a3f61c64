"""Recognises which columns of a record hold the prompt and the replies. docs/data.md lists the shapes."""

from dataclasses import replace

from burnish.config.schema import DataConfig
from burnish.data.cells import named_columns
from burnish.data.columns import CONVERSATIONS, KNOWN, PROMPTS, REPLIES
from burnish.data.completion_template import SETTING
from burnish.data.conversations import (
    DISTINCTIVE,
    Parts,
    before_last_reply,
    first_words,
    last_words,
    split_at_first_reply,
)
from burnish.data.extras import reasoning_of, system_of, template_options_of, tools_of
from burnish.data.labels import label_names, suggested_templates
from burnish.data.messages import (
    is_empty,
    is_filled,
    is_trained,
    is_written_out,
    read_turns,
)
from burnish.data.pairs import read_pair
from burnish.data.prompt_cells import RUNNING_TEXT, PromptCells
from burnish.data.row import Row, Turns, as_messages
from burnish.data.tally import Dropped
from burnish.errors import InputError


def known_columns(data: DataConfig) -> frozenset[str]:
    """The names, in lower case, that mean something under these settings."""
    return KNOWN | named_columns(data)


class Reading(PromptCells):
    """One record, read as one kind of row."""

    def row(self) -> Row:
        """Raises Dropped if there is nothing in it to learn."""
        readers = {"prompts": self._as_prompt, "replies": self._as_reply, "pairs": self._as_pair}
        prompt, replies = readers[self.kind]()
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
        chat = False if self.form == RUNNING_TEXT else is_for_assistant or None
        if not replies and as_messages(prompt, "user")[-1]["role"] == "assistant":
            self.events.append(
                "end with an assistant message, which the model will continue. If it is the answer, put the "
                "conversation in a 'messages' column"
            )
        asked = last_words(prompt)
        if len(asked) >= DISTINCTIVE and replies and all(first_words(r).startswith(asked) for r in replies):
            self.events.append("have a reply that opens with the whole prompt, and is trained on as written")
        system, tools = system_of(self, prompt), tools_of(self)
        return Row(
            self.place,
            prompt,
            self.columns,
            replies,
            system,
            tools,
            chat,
            template_options=template_options_of(self),
            reasoning=reasoning_of(self) if self.kind == "replies" else "",
            was_continued=self.was_continued,
        )

    def episode_row(self) -> Row:
        """An environment may write the whole prompt itself."""
        if self.has_prompt():
            return replace(self.row(), chat=True)
        system, options = system_of(self, ""), template_options_of(self)
        self._add_reference()
        self.used, self.form = list(self.columns), "for the environment"
        return Row(self.place, "", self.columns, system=system, chat=True, template_options=options)

    def as_prompt(self, row: Row) -> Row:
        """A row with replies as a prompt for the last of them, with this record's columns for rewards."""
        prompt, reply = before_last_reply(row.prompt, row.replies[0])
        if not is_filled(self.columns.get("answer")):
            self.columns["answer"] = self.completion() if self._has_labels() else reply or None
        elif self._has_labels():
            self._keep_reply_around_answer()
        return replace(row, prompt=prompt, columns=self.columns, replies=(), reasoning="")

    def unlearned_labels(self) -> str:
        """A warning if the row was read as running text, and has columns that look like its labels."""
        is_meant = self.mapped(["text"]) or self._data.chat is False
        if self.form != RUNNING_TEXT or self.kind != "replies" or is_meant:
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
        pair = self.pair_columns()
        for column in [*(self.mapped(REPLIES) or REPLIES), *([pair[0]] if pair else [])]:
            if is_filled(self.columns.get(column)):
                return column
        if conversation := self.first(CONVERSATIONS):
            turns = read_turns(self.columns[conversation], f"{self.place}: '{conversation}'", True)
            if isinstance(turns, list) and turns and turns[-1]["role"] == "assistant":
                return conversation
        return None

    def _as_prompt(self) -> Parts:
        prompt = self._prompt_alone()
        self._add_reference()
        return prompt, ()

    def _prompt_alone(self) -> Turns:
        pair = self.pair_columns()
        return read_pair(self, pair)[0] if pair and not self.has_prompt() else self.prompt()

    def _as_reply(self) -> Parts:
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
            and not (self.template and own in shown)
        ):
            self.events.append(f"have a reply in '{own}', which {SETTING} replaces")
        return prompt, (reply,)

    def _as_written_reply(self) -> Parts:
        is_explicit = self.template or self.mapped(("prompt", *REPLIES)) or "completion" in self.columns
        reply, pair = self.first(REPLIES), self.pair_columns()
        if not is_explicit and (column := self.first(CONVERSATIONS)):
            messages = as_messages(self.turns(column), "user")
            if not (reply or pair) or (messages and messages[-1]["role"] == "assistant"):
                return split_at_first_reply(messages)
            self.used.clear()
        if pair and not (reply and self.has_prompt()) and not self.mapped(REPLIES):
            prompt, replies = read_pair(self, pair)
            return prompt, replies[:1]
        if "text" in self.columns and not self.columns.keys() & (*PROMPTS, *REPLIES) and not is_explicit:
            value = self.columns["text"]
            is_literal = isinstance(value, str) and is_written_out(value) and not self.is_untyped
            text = self.text("text") if is_literal else self.turns("text")
            if isinstance(text, list):
                return split_at_first_reply(text)
            self.form = RUNNING_TEXT
            return "", (text,)
        prompt = self.prompt()
        if reply:
            return prompt, (self.reply(reply),)
        if self.columns.keys() & REPLIES:
            raise Dropped("a reply is empty")
        if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
            return split_at_first_reply(prompt)
        self.lacks("reply", REPLIES, "completion")

    def _as_pair(self) -> Parts:
        pair = self.pair_columns()
        if pair is None:
            raise InputError(
                f"{self.place} has no pair of replies: its columns are {', '.join(self.columns) or 'none'}. "
                "A pair needs 'chosen' and 'rejected'. Name yours with data.columns.chosen=NAME and "
                "data.columns.rejected=NAME, or use method=sft."
            )
        prompt, replies = read_pair(self, pair)
        if replies[0] == replies[1]:
            raise Dropped("the two replies are the same")
        return prompt, replies
