"""Reads a chosen and a rejected reply, and their prompt, which may be a part of both."""

import os
import re
from contextlib import suppress

from burnish.data.cells import TRANSCRIPTS
from burnish.data.columns import PROMPTS
from burnish.data.conversations import (
    DISTINCTIVE,
    Parts,
    first_words,
    last_words,
    split_conversations,
    whole_conversations,
)
from burnish.data.messages import (
    is_filled,
    is_transcript,
    is_written_out,
    read_turns,
)
from burnish.data.prompt_cells import RUNNING_TEXT, PromptCells
from burnish.data.row import Turns, as_messages
from burnish.data.tally import Dropped
from burnish.errors import InputError


def read_pair(cells: PromptCells, columns: tuple[str, str]) -> Parts:
    chosen, rejected = (_side(cells, column) for column in columns)
    if conversations := whole_conversations(chosen, rejected):
        if cells.template:
            raise InputError(
                f"{cells.place}: '{columns[0]}' is a whole conversation, so data.prompt_template has no "
                "prompt to build. Remove the setting, or use data.system_prompt."
            )
        prompt, replies = split_conversations(*conversations)
        return prompt, _without_prompt(cells, prompt, replies)
    if cells.has_prompt():
        cells.used.clear()
        prompt = cells.prompt()
        cells.used += columns
        if cells.form == TRANSCRIPTS:  # their replies open with the space after the colon
            chosen, rejected = (r.strip() if isinstance(r, str) else r for r in (chosen, rejected))
        return prompt, _without_prompt(cells, prompt, (chosen, rejected))
    if not chosen or not rejected:
        raise Dropped("a reply is empty")
    if isinstance(chosen, str) and isinstance(rejected, str):
        shared = os.path.commonprefix([chosen[:-1], rejected[:-1]])  # noqa: RUF071
        # A word that the two only begin alike goes to the replies, with the space before it.
        words = shared if len(shared.split()) < 2 else shared[: len(shared) - _last_word(shared)]
        if prompt := words.rstrip():
            cells.form = RUNNING_TEXT
            return prompt, (chosen[len(prompt) :], rejected[len(prompt) :])
    cells.lacks("prompt", PROMPTS, "prompt")


def _side(cells: PromptCells, column: str) -> Turns:
    """One side of a pair. Here a string may also be the whole conversation."""
    value, prompt = cells.columns[column], cells.columns.get(cells.first(PROMPTS) or "")
    if not isinstance(value, str) or is_transcript(value) or not (cells.template or is_filled(prompt)):
        return cells.turns(column)
    if is_written_out(value) and isinstance(prompt, str):
        with suppress(InputError):
            messages = as_messages(read_turns(value, cells.place, False), "assistant")
            if any(m["role"] == "user" and m["content"].strip() == prompt.strip() for m in messages):
                return cells.turns(column)
    return cells.reply(column)


def _without_prompt(cells: PromptCells, prompt: Turns, replies: tuple[Turns, ...]) -> tuple[Turns, ...]:
    """Pairs are often saved with the prompt in its column and again at the head of both replies."""
    asked, openings = last_words(prompt), [first_words(reply) for reply in replies]
    if not asked or not all(asked in opening for opening in openings):
        return replies
    rests = [opening[len(asked) :] for opening in openings if opening.startswith(asked)]
    splits_word = any(re.fullmatch(r"\w\w", asked[-1] + rest[:1], re.ASCII) for rest in rests)
    is_sure = len(asked) >= DISTINCTIVE or re.search(r"[?:=\uff1f\uff1a]\Z", asked)
    if len(rests) < len(replies) or splits_word or not is_sure or not all(map(str.strip, rests)):
        if len(asked) > 2 and asked in os.path.commonprefix(openings):  # noqa: RUF071
            cells.events.append("repeat the prompt in both replies, which are trained on as written")
        return replies
    cells.events.append("repeat the prompt at the head of both replies, where it is left out")
    cells.was_continued = True
    return tuple(
        rest if isinstance(reply, str) else [reply[0] | {"content": rest.lstrip()}, *reply[1:]]
        for reply, rest in zip(replies, rests, strict=True)
    )


def _last_word(text: str) -> int:
    """The length of what follows the last white space."""
    return 0 if text[-1].isspace() else len(text.rsplit(None, 1)[-1])
