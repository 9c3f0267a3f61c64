"""Fits a conversation to a chat template, so that nothing in it is left out unsaid.

What a template drops depends on the roles and their order, and not on the words. So each pattern of roles
is rendered once, with a mark in place of every text, and the marks that are missing say what to do.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from burnish.data.messages import REASONING, Message, is_trained
from burnish.data.probe import TOOL, Probe
from burnish.data.replies import Delimiters, as_json, quoted_arguments, with_calls, without_reasoning
from burnish.data.row import Row
from burnish.data.tally import Tally
from burnish.errors import InputError

INSTRUCTIONS = ("system", "developer")
_EARLIER_REASONING = "the reasoning of an earlier assistant's turn"
_JOINS = "joins_neighbour"  # such a message is rendered as one with a neighbour of the same role

Repair = Callable[[list[Message]], list[Message]]


class _Shape(NamedTuple):
    role: str
    calls: int
    has_name: bool
    # Of an assistant's turn that is only context. What a trained turn loses is seen in its own text.
    has_words: bool
    has_reasoning: bool


@dataclass(frozen=True)
class _Plan:
    repairs: tuple[Repair, ...] = ()
    events: tuple[str, ...] = ()
    lost_role: str | None = None


def fit(probe: Probe, row: Row, prompt: list[Message], reply: list[Message], tally: Tally) -> list[Message]:
    """The prompt and the reply, which keeps its number of messages. Render them through `joined`."""
    if probe.refuses_delimiters:
        prompt = [_answer_only(probe, row, message, tally) for message in prompt]
    messages = [*prompt, *reply]
    if row.tools or any("tool_calls" in message or message["role"] == "tool" for message in messages):
        messages = _fit_tools(probe, row, messages, tally)
    start = len(messages) - len(reply)
    shapes = tuple(_shape(message, index >= start) for index, message in enumerate(messages))
    plan = _plan(probe, shapes, bool(row.tools) and probe.shows_tools)
    if plan.lost_role:
        raise InputError(
            f"{row.place}: the model's chat template leaves out a '{plan.lost_role}' message of this "
            "conversation. Move its text into a turn that the template shows, or use another template."
        )
    for repair in plan.repairs:
        messages = repair(messages)
    for event in plan.events:
        tally.add(event, row.place)
    return messages


def joined(messages: list[Message]) -> list[Message]:
    """Many templates insist that roles alternate, so a message that changed its role joins its neighbour."""
    result: list[Message] = []
    for message in messages:
        if result and result[-1]["role"] == message["role"] and (_JOINS in message or _JOINS in result[-1]):
            message = message | {"content": f"{result.pop()['content']}\n\n{message['content']}"}
        result.append(message)
    return result


def in_role(message: Message, role: str) -> Message:
    return message | {"role": role, _JOINS: True}


def _answer_only(probe: Probe, row: Row, message: Message, tally: Tally) -> Message:
    """An earlier turn as it was sampled, in `burnish chat`, for a template that refuses its delimiters."""
    if message["role"] != "assistant":
        return message
    answer = without_reasoning(message["content"], Delimiters(probe.own_reasoning))
    for token in probe.delimiters:
        answer = answer.replace(token, "")
    if answer != message["content"]:
        tally.add(f"lose {_EARLIER_REASONING}, which the chat template leaves out", row.place)
    return message | {"content": answer}


def _fit_tools(probe: Probe, row: Row, messages: list[Message], tally: Tally) -> list[Message]:
    as_text = bool(row.tools) and not probe.shows_tools
    if row.tools and as_text:
        listed = "\n".join(as_json(tool) for tool in row.tools)
        system = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
        text = "\n\n".join([*system, f"You can call these tools:\n<tools>\n{listed}\n</tools>"])
        messages.insert(0, {"role": "system", "content": text})
    fitted = []
    for message in paired(messages):
        if message["role"] == "tool" and not probe.shows_results:
            as_text, text = True, f"<tool_response>\n{message['content']}\n</tool_response>"
            message = {"role": "user", "content": text}
        elif "tool_calls" in message and probe.arguments_as is None:
            calls = [
                f"<tool_call>\n{as_json(call['function'])}\n</tool_call>" for call in message["tool_calls"]
            ]
            as_text, text = True, "\n".join(filter(None, [message["content"], *calls]))
            message = {key: value for key, value in message.items() if key != "tool_calls"} | {
                "content": text
            }
        elif "tool_calls" in message and probe.arguments_as is str:
            message = quoted_arguments(message)
        fitted.append(message)
    if as_text:
        tally.add(
            "have their tools written as text, since the chat template has no place for them", row.place
        )
    return fitted


def paired(messages: list[Message]) -> Iterator[Message]:
    """Gives each result its call's id and name. Without them, templates write a stand-in or a wrong name."""
    waiting: list[dict[str, Any]] = []
    for message in messages:
        if "tool_calls" in message:
            waiting = [{"id": f"call{index:05}"} | call for index, call in enumerate(message["tool_calls"])]
            message = message | {"tool_calls": list(waiting)}
        elif message["role"] == "tool" and waiting:
            by_id = (call for call in waiting if call["id"] == message.get("tool_call_id"))
            by_name = (call for call in waiting if call["function"]["name"] == message.get("name"))
            waiting.remove(call := next(by_id, None) or next(by_name, waiting[0]))
            message = {"name": call["function"]["name"], "tool_call_id": call["id"]} | message
        yield message


def _shape(message: Message, is_reply: bool) -> _Shape:
    role = message["role"]
    is_context = role == "assistant" and not (is_reply and is_trained(message))
    return _Shape(
        role,
        len(message.get("tool_calls", ())),
        role != "tool" and bool(message.get("name")),
        is_context and bool(message["content"]),
        is_context and any(message.get(key) for key in REASONING),
    )


def _developer_as_system(messages: list[Message]) -> list[Message]:
    return [
        message | {"role": "system"} if message["role"] == "developer" else message for message in messages
    ]


def _one_system_turn(messages: list[Message]) -> list[Message]:
    leading = len(list(takewhile(lambda message: message["role"] == "system", messages)))
    return [in_role(message, "system") for message in messages[:leading]] + _no_system_turn(
        messages[leading:]
    )


def _no_system_turn(messages: list[Message]) -> list[Message]:
    return [in_role(message, "user") if message["role"] == "system" else message for message in messages]


def _one_user_turn(messages: list[Message]) -> list[Message]:
    return [in_role(message, "user") if message["role"] == "user" else message for message in messages]


# Each is tried on top of those before it, until the template shows every message.
_REPAIRS: dict[Repair, str] = {
    _developer_as_system: "have a 'developer' turn, which the chat template does not show, so it becomes a "
    "'system' turn",
    _one_system_turn: "have a 'system' turn after the first, which the chat template does not show, so its "
    "text joins the first one or the user's turn beside it",
    _no_system_turn: "have their system prompt in the user's turn, since the chat template has none",
    _one_user_turn: "have several 'user' turns in a row, which the chat template takes only as one",
}


@lru_cache(maxsize=4096)
def _plan(probe: Probe, shapes: tuple[_Shape, ...], has_tools: bool) -> _Plan:
    marked = [_marked(probe, index, shape) for index, shape in enumerate(shapes)]
    marked, tools = list(paired(marked)), [TOOL] if has_tools else None
    # The prompt of the last assistant's turn, or of the next one.
    answered = [index for index, shape in enumerate(shapes) if shape.role == "assistant"]
    end = answered[-1] if answered and shapes[-1].role == "assistant" else len(shapes)
    lost_role, repairs = None, []
    for repair in (None, *_REPAIRS):
        if repair:
            before, marked = joined(marked), repair(marked)
            if _turns(before) == _turns(joined(marked)):
                continue
            repairs.append(repair)
        prompt = probe.render(joined(marked[:end]), tools=tools, add_generation_prompt=True)
        lost = [
            s.role for i, s in enumerate(shapes[:end]) if s.role != "assistant" and _mark(i) not in prompt
        ]
        if prompt and not lost:
            shown = prompt + probe.render(joined(marked), tools=tools)
            return _Plan(tuple(repairs), (*(_REPAIRS[r] for r in repairs), *_omissions(shapes, shown)))
        if prompt:
            lost_role = lost[0]
    return _Plan(lost_role=lost_role)  # if the template refused them all, rendering the row says why


def _turns(messages: list[Message]) -> list[tuple[str, str]]:
    return [(message["role"], message["content"]) for message in messages]


def _mark(index: int, part: str = "words") -> str:
    return f"Burnish{index}{part}"


def _marked(probe: Probe, index: int, shape: _Shape) -> Message:
    calls = [{"name": "a", "arguments": {"a": _mark(index, f"call{n}x")}} for n in range(shape.calls)]
    message = with_calls(_mark(index) if shape.has_words or not calls else "", calls) | {"role": shape.role}
    if shape.has_name:
        message["name"] = _mark(index, "name")
    if shape.has_reasoning:
        message |= dict.fromkeys(REASONING, _mark(index, "thought"))
    return quoted_arguments(message) if calls and probe.arguments_as is str else message


def _omissions(shapes: tuple[_Shape, ...], shown: str) -> list[str]:
    parts = [
        (what, _mark(index, part))
        for index, shape in enumerate(shapes)
        for what, part, is_there in (
            ("a speaker's 'name'", "name", shape.has_name),
            ("the text of an earlier assistant's turn", "words", shape.has_words),
            (_EARLIER_REASONING, "thought", shape.has_reasoning),
            *(("a tool call", f"call{n}x", True) for n in range(shape.calls)),
        )
        if is_there
    ]
    lost = dict.fromkeys(what for what, mark in parts if mark not in shown)
    return [f"lose {what}, which the chat template leaves out" for what in lost]
