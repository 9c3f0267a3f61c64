"""Reads a record's prompt, and one reply, from whichever columns hold them."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NoReturn

from burnish.config.schema import DataConfig
from burnish.data.cells import Cells
from burnish.data.columns import CONVERSATIONS, DETAILS, KNOWN, PAIRS, PROMPTS, REPLIES, SIDES
from burnish.data.labels import suggested_templates
from burnish.data.messages import (
    Message,
    is_empty,
    is_filled,
    is_written_out,
    parsed,
    read_turns,
)
from burnish.data.row import Turns, as_messages
from burnish.errors import InputError, brief

RUNNING_TEXT = "running text"

Kind = Literal["prompts", "replies", "pairs"]  # what a method takes from a row


class PromptCells(Cells):
    """A prompt that `is_bare` needs no reference."""

    def __init__(
        self, place: str, record: Mapping[str, Any], kind: Kind, data: DataConfig, is_bare: bool = False
    ) -> None:
        if is_bare:
            have = {str(name).strip().lower() for name in record}
            needed = {
                name: own
                for name, own in data.columns.items()
                if own.strip().lower() in have
                or name in PROMPTS
                or f"{{{name}}}" in (data.prompt_template or "")
            }
            data = data.model_copy(update={"columns": needed})
        super().__init__(place, record, data, KNOWN)
        self.kind, self.template, self._is_bare = kind, data.prompt_template, is_bare
        self.was_continued = False  # see Row
        grading = self.columns.get("reward_model")
        if isinstance(grading, dict) and "ground_truth" in grading and "answer" not in self.columns:  # verl
            self.columns["answer"] = grading["ground_truth"]
            self._lent.add("reward_model")

    def prompt(self) -> Turns:
        labels = self.label_columns()
        if self.template and labels:  # a task may be to label a `response`
            built = self.fill(self.template, ["answer", *(name for name in labels if name in REPLIES)])
            if not built.strip():
                raise InputError(f"{self.place}: '{self.used[-1]}' is empty. Fill it in or remove the row.")
            return built
        if self.template:
            mapped = self.mapped(REPLIES) if self.kind == "replies" else []
            reply = self.first(REPLIES) if self.kind == "replies" else None
            return self.fill(self.template, mapped or [reply or "answer", "answer", "solution", *SIDES])
        names = (*PROMPTS, "text") if self._completion or self._is_bare else PROMPTS
        present = self.mapped(names) or [
            name for name in names if name in self.columns and name not in labels
        ]
        column = self.first(present) or next(iter(present), None)
        if column is None:
            self.lacks("prompt", PROMPTS, "prompt")
        prompt = self.turns(column)
        if isinstance(prompt, list):
            # A conversation ends with its answer, which the model must not see, and a transcript with a cue.
            is_whole = column in (*CONVERSATIONS, "text")
            while prompt and prompt[-1]["role"] == "assistant" and (is_whole or is_empty(prompt[-1])):
                prompt.pop()
            return prompt
        if column == "instruction" and (details := self.text(self.first(DETAILS))).strip():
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

    def reply(self, column: str) -> Turns:
        """A string stays text, whatever it looks like, unless the row had no other way to hold messages."""
        value = self.columns[column]
        if isinstance(value, float) and value.is_integer():
            self.events.append("have a number such as 3.0 for a reply, which becomes 3. Quotes would keep it")
        if not isinstance(value, str):
            return self.turns(column)
        if is_written_out(value) and (self.is_untyped or self._is_prompt_written_out()):
            form, turns = self.form, self.turns(column)
            if column in SIDES or as_messages(turns, "assistant")[0]["role"] == "assistant":
                return turns
            self.form = form
        if is_written_out(value):
            self.events.append("have a reply that looks like a list of messages, and is trained on as text")
        return self.text(column)

    def _is_prompt_written_out(self) -> bool:
        prompt = self.columns.get(self.first(PROMPTS) or "")
        return isinstance(prompt, str) and is_written_out(prompt)

    def has_prompt(self) -> bool:
        return bool(self.template or self.first(PROMPTS))

    def pair_columns(self) -> tuple[str, str] | None:
        return next((pair for pair in PAIRS if pair[0] in self.columns and pair[1] in self.columns), None)

    def lacks(self, what: str, names: Sequence[str], key: str) -> NoReturn:
        templates = "" if self._completion or self.pair_columns() else suggested_templates(self.columns)
        raise InputError(
            f"{self.place} has no {what}: its columns are {', '.join(self.columns) or 'none'}. Fill in "
            f"one of {', '.join(names)}, or name yours with data.columns.{key}=NAME "
            "(data.columns.messages=NAME for conversations that end with the answer)."
            + (f" {templates}" if templates and not self.template else "")
        )
