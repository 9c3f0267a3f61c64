"""Prompts as token ids, for the sampler."""

from dataclasses import dataclass

from burnish.data.row import Row
from burnish.data.tally import Dropped, Tally
from burnish.data.template import Template
from burnish.errors import InputError


@dataclass(frozen=True)
class Prompt:
    row: Row
    ids: tuple[int, ...]
    prefill: str  # the start of the assistant's turn, where the prompt already holds it


def encode_prompt(template: Template, max_tokens: int | None, row: Row, tally: Tally) -> Prompt:
    """A prompt is never cut: one of more than `max_tokens` tokens is dropped."""
    is_chat, prefill = template.is_chat(row), ""
    if is_chat:
        messages = template.conversation(row, [], tally)
        is_open = messages[-1]["role"] == "assistant"
        text = template.render(
            row, messages, add_generation_prompt=not is_open, continue_final_message=is_open
        )
        prefill = messages[-1]["content"] if is_open else ""
    else:
        text = template.raw_prompt(row, tally)
    ids = template.ids(row, text, is_chat)
    if not ids:
        raise InputError(f"{row.place}: the prompt has no tokens. Check the row and the model's tokenizer.")
    if max_tokens is not None and len(ids) > max_tokens:
        raise Dropped(
            f"the prompt leaves no room for max_new_tokens in the model's context, "
            f"where {max(max_tokens, 0)} "
            "tokens fit"
        )
    return Prompt(row, ids, prefill or template.open_tag(row, text))
