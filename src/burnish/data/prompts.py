"""Renders rows to token ids, once, and finds the tokens that end a completion."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from burnish.config.schema import DataConfig
from burnish.data.rows import Message, Row
from burnish.errors import InputError, describe

_OPEN_TAG = re.compile(r"<(think|thinking|thought|reasoning)>\s*\Z")


@dataclass(frozen=True)
class Prompt:
    row: Row
    ids: tuple[int, ...]
    prefill: str  # the start of the assistant's turn, where the prompt already holds it


def encode_prompts(rows: Sequence[Row], tokenizer: Any, data: DataConfig) -> list[Prompt]:
    markers = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    adds_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    prompts = []
    for row in rows:
        is_chat = _is_chat(row, tokenizer, data.chat, markers)
        if is_chat:
            text, prefill = _render(row, tokenizer, data.system_prompt)
        else:
            text, prefill = f"{data.system_prompt}\n\n{row.text}" if data.system_prompt else row.text, ""
        ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if not ids:
            raise InputError(
                f"{row.place}: the prompt has no tokens. Check the row and the model's tokenizer."
            )
        if adds_bos and not is_chat and ids[0] != tokenizer.bos_token_id:  # a template writes its own
            ids = [tokenizer.bos_token_id, *ids]
        tag = _OPEN_TAG.search(text)
        prompts.append(Prompt(row, tuple(ids), prefill or (tag[0] if tag else "")))
    return prompts


def drop_overlong(prompts: list[Prompt], room: int, warn: Callable[[str], None]) -> list[Prompt]:
    """Leave out prompts of more than `room` tokens, and say so. A prompt is never cut."""
    overlong = [prompt for prompt in prompts if len(prompt.ids) > room]
    if overlong:
        message = (
            f"{len(overlong)} of {len(prompts)} prompts leave no room for max_new_tokens in the model's "
            f"context. The first is {overlong[0].row.place}, with {len(overlong[0].ids)} tokens where "
            f"{max(room, 0)} fit."
        )
        if len(overlong) == len(prompts):
            raise InputError(f"{message} Lower max_new_tokens or shorten the prompts.")
        warn(f"{message} They are left out.")
    return [prompt for prompt in prompts if len(prompt.ids) <= room]


def stop_ids(tokenizer: Any, model_stops: Iterable[int]) -> frozenset[int]:
    """The one stop set: the tokenizer's EOS, the generation config's, and the template's end of turn."""
    ids = (tokenizer.eos_token_id, *model_stops, _turn_end(tokenizer))
    return frozenset(token for token in ids if token is not None)


def _is_chat(row: Row, tokenizer: Any, chat: bool | None, markers: Sequence[str]) -> bool:
    if isinstance(row.prompt, str) and not chat:
        # Text that holds the model's special tokens has been through a template already.
        return chat is None and bool(tokenizer.chat_template) and not any(m in row.prompt for m in markers)
    if not tokenizer.chat_template:
        raise InputError(
            f"{row.place} needs a chat template, and the model has none. Use an instruction-tuned model, "
            "or give prompts as plain text and leave data.chat unset."
        )
    return True


def _render(row: Row, tokenizer: Any, system_prompt: str | None) -> tuple[str, str]:
    """The text that the model sees, and the part of it that starts the assistant's turn."""
    messages: list[Message] = row.messages
    if system_prompt and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system_prompt}, *messages]
    prefilled = messages[-1]["role"] == "assistant"
    try:
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=not prefilled, continue_final_message=prefilled
        )
    except Exception as error:  # a template is a program, and can raise anything
        raise InputError(
            f"{row.place}: the model's chat template refuses these messages ({describe(error)}). "
            "Change their roles or order."
        ) from error
    return text, messages[-1]["content"] if prefilled else ""


def _turn_end(tokenizer: Any) -> int | None:
    """The added token that the template puts after an assistant's words."""
    if not tokenizer.chat_template:
        return None
    reply = "Burnish"
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": reply}]
    added = {token.content: index for index, token in tokenizer.added_tokens_decoder.items()}
    # Some templates close a turn only by opening the next one.
    for messages in (chat, [*chat, {"role": "user", "content": "b"}]):
        try:
            text = tokenizer.apply_chat_template(messages, tokenize=False)
        except Exception:  # it insists on something that real rows may have, such as a system message
            continue
        after = text.partition(reply)[2].lstrip()
        if closers := [token for token in added if after.startswith(token)]:
            return int(added[max(closers, key=len)])
    return None
