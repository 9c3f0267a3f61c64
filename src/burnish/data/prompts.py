"""Prompts as token ids, for the sampler, and what a run's prompts have in common."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from burnish.config.prompting import option_keys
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
    """Unless its row says so, a prompt is never cut: one of more than `max_tokens` tokens is dropped."""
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
    if (limit := row.max_prompt_length) and len(ids) > limit:
        tally.add(f"are cut at max_prompt_length={limit}, and lose their start", row.place)
        ids = ids[-limit:]
    if max_tokens is not None and len(ids) > max_tokens:
        raise Dropped(
            f"the prompt leaves no room for max_new_tokens in the model's context, "
            f"where {max(max_tokens, 0)} "
            "tokens fit"
        )
    return Prompt(row, ids, prefill or template.open_tag(row, text))


def shared_prompting(rows: Iterable[Row]) -> dict[str, Any]:
    """The system message and the template options that every row carries, under the keys of settings."""
    each = map(_prompting, rows)
    shared = next(each, {})
    while shared and (own := next(each, None)) is not None:
        shared = {key: value for key, value in shared.items() if key in own and own[key] == value}
    return dict(json.loads(json.dumps(shared, default=str)))  # a table may hold dates


def _prompting(row: Row) -> dict[str, Any]:
    opening = row.conversation(None)[0]
    system = {"data.system_prompt": opening["content"]} if opening["role"] == "system" else {}
    return system | option_keys(row.template_options)
