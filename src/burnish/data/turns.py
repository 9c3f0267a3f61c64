"""The tokens that come between two turns of an assistant in an episode.

Earlier turns are never rendered again. A template may rewrite them, and text tokenises differently from
how it was sampled; either would train tokens in a context that they never had. So an observation is
rendered behind stand-ins for the turns so far, and only what follows the last of them is kept.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

from burnish.data.calls import functions, read_calls
from burnish.data.fitting import INSTRUCTIONS, in_role, paired
from burnish.data.messages import Message
from burnish.data.probe import TOOL
from burnish.data.replies import with_calls
from burnish.data.row import Row
from burnish.data.tally import Tally
from burnish.data.template import Template
from burnish.errors import InputError

_MARK = "Burnish9"
_STUB = Row("An observation", [{"role": "user", "content": "a"}], {})


def observation_ids(
    template: Template,
    messages: list[Message],
    stop: int,
    row: Row = _STUB,
    transcript: Sequence[Message] = (),
    tally: Tally | None = None,
) -> tuple[tuple[int, ...], str]:
    """What follows a turn that ended with `stop`, up to the assistant's next words, and their prefill.

    `row` holds the episode's first prompt, and `transcript` the messages from there on, with that turn last.
    """
    *earlier, turn = transcript or [with_calls("", [])]
    if any(message["role"] == "tool" and "name" not in message for message in messages):  # from a `step`
        _, *messages = paired(
            [read_calls(template.tokenizer, turn["content"], (), template.delimiters), *messages]
        )
    messages, tally = [defused(template, message) for message in messages], tally or Tally()
    skips_calls = any(message["role"] == "tool" for message in messages) and template.closes_calls
    try:
        ids, text = _after(template, row, earlier, messages, tally)
    except InputError:
        if not all(message["role"] == "tool" for message in messages):
            raise
        # Some templates take one result a turn, however many calls the model made.
        results = messages[0] | {"content": "\n".join(message["content"] for message in messages)}
        ids, text = _after(template, row, (), [results], tally)
    prefill = template.open_tag(row, text)
    for index, token in enumerate(ids):
        if token in template.stops:  # the template's own end of the turn
            return ids[index + (token == stop) :], prefill
        if not skips_calls and not template.tokenizer.decode(token).isspace():
            break
    return ids, prefill


def defused(template: Template, message: Message) -> Message:
    """Text stays text. An environment that echoes the model must not let it write the template's tokens."""
    texts = {key: message[key] for key in ("content", "name") if isinstance(message.get(key), str)}
    for token in template.control_tokens:
        texts = {key: text.replace(token, f"{token[0]} {token[1:]}") for key, text in texts.items()}
    return message | texts


def read_turn(
    template: Template, row: Row, context: tuple[int, ...], ids: list[int], prefill: str
) -> Message:
    """A sampled turn, with its tool calls. `ids` end with the stop token, and `context` comes before them."""
    tokenizer = template.tokenizer
    if getattr(tokenizer, "response_template", None):
        with suppress(Exception):  # the schema is the tokenizer's, and what it is given is anything at all
            parsed = tokenizer.parse_response(ids, prefix=list(context), tools=row.tools)
            if calls := functions(parsed.get("tool_calls") or ()):
                return with_calls(parsed.get("content") or "", calls)
    text = prefill + template.text(ids[:-1], context if prefill else ())
    return read_calls(tokenizer, text, row.tools or (), template.delimiters)


def check_calls_are_read(template: Template) -> None:
    """A call as the template writes it must be one that `read_turn` finds, or no tool would ever run."""
    row, call = replace(_STUB, tools=[TOOL]), {"name": "a", "arguments": {"a": _MARK}}
    conversation = template.conversation(row, [with_calls("", [call])], Tally())
    texts = (
        template.render(row, conversation[:-1], add_generation_prompt=True),
        template.render(row, conversation),
    )
    context, whole = (template.ids(row, text, True) for text in texts)
    ids = list(whole[len(os.path.commonprefix([context, whole])) :])  # noqa: RUF071
    end = next((index for index, token in enumerate(ids) if token in template.stops), len(ids))
    found = read_turn(template, row, context, [*ids, 0][: end + 1], "").get("tool_calls", ())
    if [each["function"] for each in found] != [call]:
        raise InputError(
            "The model's chat template writes tool calls in a form that Burnish cannot read back. Give its "
            "tokenizer a response_template, or write the environment with a 'step' that reads them."
        )


def _after(
    template: Template, row: Row, earlier: Sequence[Message], messages: list[Message], tally: Tally
) -> tuple[tuple[int, ...], str]:
    """The ids that follow the words of the last turn's stand-in, and the whole text."""
    history = [*_stand_ins([*row.messages, *earlier]), _turn_before(messages, _MARK)]
    stub = replace(row, prompt=[*history, *messages], system=row.system and "a")
    text = template.render(stub, template.conversation(stub, [], tally), add_generation_prompt=True)
    # A template may show fewer calls than were made, and an observation may hold the mark.
    marks = text.count(_MARK) - sum(message["content"].count(_MARK) for message in messages)
    if marks < 1:
        raise InputError(
            "The model's chat template drops an assistant's earlier turns. Use another template."
        )
    rest = text.split(_MARK, marks)[-1]
    if any(message["role"] in INSTRUCTIONS and not _holds(rest, message) for message in messages):
        tally.add(
            "have a later 'system' turn in the user's turn, since the template moves it to the top", row.place
        )
        moved = [in_role(m, "user") if m["role"] in INSTRUCTIONS else m for m in messages]
        return _after(template, row, earlier, moved, tally)
    if "tool_calls" in history[-1] and not template.closes_calls:
        call, plain = (_ending(template, row, turn) for turn in (history[-1], with_calls(_MARK, [])))
        rest = rest.removeprefix(call.removesuffix(plain))  # the model has written the end of its own call
    head, ids = template.ids_of_many([(row, part, True) for part in (_MARK, _MARK + rest)])
    return ids[len(os.path.commonprefix([head, ids])) :], text  # noqa: RUF071


def _ending(template: Template, row: Row, turn: Message) -> str:
    stub = replace(row, prompt=_STUB.prompt)
    return template.render(stub, template.conversation(stub, [turn], Tally())).rpartition(_MARK)[2]


def _stand_ins(messages: list[Message]) -> list[Message]:
    """The same roles with hardly any text. A template may count turns, or open only the first result."""
    starts = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    stubs = [{"role": message["role"], "content": "a"} for message in messages]
    for start, end in pairwise([*starts, len(messages)]):
        stubs[start] = _turn_before(stubs[start + 1 : end], "a")
    return stubs


def _turn_before(messages: list[Message], words: str) -> Message:
    """An assistant's turn that `messages` answer. Templates take a result's name from its call."""
    results = [message for message in messages if message["role"] == "tool"]
    calls = [{"name": result.get("name") or "tool", "arguments": {"a": words}} for result in results]
    turn = with_calls("" if calls else words, calls)
    for call, result in zip(turn.get("tool_calls", ()), results, strict=True):
        call["id"] = result.get("tool_call_id", call["id"])
    return turn


def _holds(text: str, message: Message) -> bool:
    return "".join(message["content"].split()) in "".join(text.split())
