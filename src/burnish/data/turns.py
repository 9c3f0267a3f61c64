"""The tokens that come between two turns of an assistant in an episode.

Earlier turns are never rendered again. A template may rewrite them, and text tokenises differently from
how it was sampled; either would train tokens in a context that they never had.
"""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

from burnish.data.messages import Message
from burnish.data.prompts import open_tag
from burnish.data.replies import read_calls, with_calls
from burnish.data.row import Row
from burnish.data.tally import Tally
from burnish.data.template import Template
from burnish.errors import InputError

_MARK = "Burnish9"
_STUB = Row("An observation", [{"role": "user", "content": "a"}], {})
_CALL = {"name": "a", "arguments": {"a": _MARK}}


def observation_ids(template: Template, messages: list[Message], stop: int) -> tuple[tuple[int, ...], str]:
    """What follows a turn that ended with `stop`, up to the assistant's next words, and their prefill."""
    calls = sum(message["role"] == "tool" for message in messages)
    turn = with_calls("" if calls else _MARK, [_CALL] * calls)
    try:
        ids, text = _after(
            template, [turn, *(defused(template, message) for message in messages)], calls or 1
        )
    except InputError:
        if not 1 < calls == len(messages):
            raise
        # Some templates take one result a turn, however many calls the model made.
        results = "\n".join(message["content"] for message in messages)
        return observation_ids(template, [messages[0] | {"content": results}], stop)
    for index, token in enumerate(ids):
        if token in template.stops:  # the template's own end of the turn
            return ids[index + (token == stop) :], open_tag(text)
        if not calls and not template.tokenizer.decode(token).isspace():
            break
    return ids, open_tag(text)


def defused(template: Template, message: Message) -> Message:
    """Text stays text. An environment that echoes the model must not let it write the template's tokens."""
    content = message["content"]
    for token in template.control_tokens:
        content = content.replace(token, f"{token[0]} {token[1:]}")
    return message | {"content": content}


def read_turn(template: Template, context: tuple[int, ...], ids: list[int], prefill: str) -> Message:
    """A sampled turn, with its tool calls. `ids` end with the stop token, and `context` comes before them."""
    tokenizer = template.tokenizer
    message = read_calls(prefill + template.text(ids[:-1], context if prefill else ()))
    if "tool_calls" in message or not getattr(tokenizer, "response_template", None):
        return message
    with suppress(Exception):  # the parser is the tokenizer's, and what it is given is anything at all
        parsed = tokenizer.parse_response(ids, prefix=list(context))
        if calls := [_function(call) for call in parsed.get("tool_calls") or ()]:
            return with_calls(parsed.get("content") or "", calls)
    return message


def check_calls_are_read(template: Template) -> None:
    """A call as the template writes it must be one that `read_turn` finds, or no tool would ever run."""
    conversation = template.conversation(_STUB, [with_calls("", [_CALL])], Tally())
    prompt = template.render(_STUB, conversation[:-1], add_generation_prompt=True)
    context, whole = (template.ids(_STUB, t, True) for t in (prompt, template.render(_STUB, conversation)))
    ids = list(whole[len(os.path.commonprefix([context, whole])) :])  # noqa: RUF071
    end = next((index for index, token in enumerate(ids) if token in template.stops), len(ids))
    found = read_turn(template, context, [*ids, 0][: end + 1], "").get("tool_calls", ())
    if [call["function"] for call in found] != [_CALL]:
        raise InputError(
            "The model's chat template writes tool calls in a form that Burnish cannot read back. Give its "
            "tokenizer a response_template, or write the environment with a 'step' that reads them."
        )


def _after(template: Template, messages: list[Message], marks: int) -> tuple[tuple[int, ...], str]:
    """The ids that follow the last of the stub's marks, and the whole text."""
    conversation = template.conversation(replace(_STUB, system=None), messages, Tally())
    text = template.render(_STUB, conversation, add_generation_prompt=True)
    rest = text.split(_MARK, marks)[-1]
    if rest == text:
        raise InputError(
            "The model's chat template drops an assistant's earlier turns. Use another template."
        )
    head, ids = (template.ids(_STUB, part, True) for part in (text[: len(text) - len(rest)], text))
    return ids[len(os.path.commonprefix([head, ids])) :], text  # noqa: RUF071


def _function(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    return {"name": str(function["name"]), "arguments": function.get("arguments") or {}}
