"""Reads what a model wrote: its answer apart from its reasoning, and JSON. Nothing is run."""

import json
import re
from dataclasses import dataclass
from typing import Any, NoReturn

from burnish.data.messages import Message

NOT_JSON: Any = object()

# Tags whose name says that they hold reasoning, such as <think>, <seed:think> and [THINK].
_WORD = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
_RARER_BLOCKS = {
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<|content_thinking|>": "<|content_text|>",  # Inkling
    "to=self<|message|>": "to=user<|message|>",  # Muse
    "<start_working_out>": "<end_working_out>",  # Unsloth's notebooks
}
REASONING_START = "|".join(
    [rf"(?i:[<\[◁]{_WORD}[>\]▷]|<\|(?:start|begin_of)_{_WORD}\|>)", *map(re.escape, _RARER_BLOCKS)]
)
REASONING_END = "|".join(
    [rf"(?i:[<\[◁]/{_WORD}[>\]▷]|<\|end_(?:of_)?{_WORD}\|>)", *map(re.escape, _RARER_BLOCKS.values())]
)
# From any other tag that opens a block to the one that closes it.
_CLOSINGS = (
    (r"([<\[◁])(?=[\w:]+[>\]▷])", r"\1/"),
    (r"<\|(\w+)>\w*", r"<\1|>"),
    (r"<\|(?:start|begin)_", "<|end_"),
    (r"<\|START_", "<|END_"),
)
# gpt-oss marks where the answer starts instead.
_BEFORE_ANSWER = re.compile(rf"{REASONING_END}|<\|channel\|>final<\|message\|>")
_FENCE = re.compile(r"```(?:json)?\s*\n(.*)```", re.DOTALL)


@dataclass(frozen=True)
class Delimiters:
    """Those of one chat template that their names do not give away."""

    reasoning: tuple[str, str] | None = None  # the tags around it. The first is empty if it is not known
    others: tuple[str, ...] = ()  # special tokens within a turn, such as those around a tool call


NO_DELIMITERS = Delimiters()


def without_reasoning(text: str, own: Delimiters = NO_DELIMITERS) -> str:
    return _BEFORE_ANSWER.split(text.rpartition(own.reasoning[1])[2] if own.reasoning else text)[-1]


def closing_of(tag: str) -> str | None:
    """The tag that ends the block which this one opens, if that can be told."""
    by_rule = (re.sub(*rule, tag) for rule in _CLOSINGS if re.match(rule[0], tag))
    return _RARER_BLOCKS.get(tag) or next(by_rule, None)


def json_in(text: str, fenced: bool = True) -> Any:
    """The value that an answer consists of, perhaps in a code fence, or else NOT_JSON."""
    text = text.strip()
    if not text.startswith(("{", "[", '"')) or re.match(REASONING_START, text):
        text = without_reasoning(text).strip()
    fence = _FENCE.fullmatch(text) if fenced else None
    try:
        return json.loads(fence[1] if fence else text, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return NOT_JSON


def with_calls(content: str, calls: list[Any]) -> Message:
    """Each call is a name, arguments and perhaps an id, or None if it cannot be read."""
    listed = [
        {
            "id": call.get("id", f"call{index:05}"),
            "type": "function",
            "function": {"name": call.get("name", ""), "arguments": call.get("arguments", {})},
        }
        for index, call in enumerate(call or {} for call in calls)
    ]
    return {"role": "assistant", "content": content} | ({"tool_calls": listed} if listed else {})


def quoted_arguments(message: Message) -> Message:
    """For templates that take a call's arguments as a string of JSON."""
    calls = [
        call | {"function": call["function"] | {"arguments": as_json(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)  # a table may hold dates


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
