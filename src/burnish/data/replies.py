"""Reads what a model wrote: its answer apart from its reasoning, JSON, and tool calls. Nothing is run."""

import json
import re
from typing import Any, NoReturn

from burnish.data.messages import Message

NOT_JSON: Any = object()

_REASONING_END = re.compile(r"</(?:think|thinking|thought|reasoning)>")
_FENCE = re.compile(r"```(?:json)?\s*\n(.*)```", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_XML_NAME = re.compile(r"\s*(?:<function=([\w.-]+)>|([\w.-]+)\s*(?=<arg_key>|\Z))")
_XML_ARGUMENT = re.compile(
    r"<(?:parameter=|arg_key>)(\w+)(?:>|</arg_key>\s*<arg_value>)\n?(.*?)\n?</(?:parameter|arg_value)>",
    re.DOTALL,
)
_CALL_MARKER = re.compile(r"\A\s*(<\|python_tag\|>|\[TOOL_CALLS\])")


def without_reasoning(text: str) -> str:
    return _REASONING_END.split(text)[-1]


def json_in(text: str, fenced: bool = True) -> Any:
    """The value that an answer consists of, perhaps in a code fence, or else NOT_JSON."""
    text = without_reasoning(text).strip() if not text.lstrip().startswith(("{", "[", '"')) else text.strip()
    fence = _FENCE.fullmatch(text) if fenced else None
    try:
        return json.loads(fence[1] if fence else text, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return NOT_JSON


def read_calls(text: str) -> Message:
    """An assistant's turn as a message. A call that cannot be read is one whose name is empty.

    It knows calls in `<tool_call>` tags, as JSON or as XML, and a turn that is nothing but calls in JSON.
    """
    answer = without_reasoning(text)
    if bodies := _TAGGED_CALL.findall(answer):
        content = text[: len(text) - len(answer)] + _TAGGED_CALL.sub("", answer)
        return with_calls(content.strip(), [_json_call(json_in(body)) or _xml_call(body) for body in bodies])
    value = json_in(_CALL_MARKER.sub("", answer), fenced=False)
    calls = [_json_call(item) for item in (value if isinstance(value, list) else [value])]
    if calls and all(calls):
        return with_calls(text[: len(text) - len(answer)], calls)
    return with_calls(text, [])


def with_calls(content: str, calls: list[Any]) -> Message:
    listed = [
        {"id": f"call{index:05}", "type": "function", "function": call or {"name": "", "arguments": {}}}
        for index, call in enumerate(calls)
    ]
    return {"role": "assistant", "content": content} | ({"tool_calls": listed} if listed else {})


def _json_call(value: Any) -> dict[str, Any] | None:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return None
    arguments = value.get("arguments", value.get("parameters"))
    arguments = json_in(arguments) if isinstance(arguments, str) else arguments
    return {"name": value["name"], "arguments": arguments} if isinstance(arguments, dict) else None


def _xml_call(body: str) -> dict[str, Any] | None:
    if not (name := _XML_NAME.match(body)):
        return None
    arguments = {}
    for key, text in _XML_ARGUMENT.findall(body):
        value = json_in(text, fenced=False)
        arguments[key] = value if isinstance(value, dict | list) else text
    return {"name": name[1] or name[2], "arguments": arguments}


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
