"""Brings the ways that people write conversations to one: `role`, string `content`, and `tool_calls`."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from burnish.data.limits import check_depth
from burnish.errors import InputError, brief, suggest

Message = dict[str, Any]

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
}
_WEIGHTS = ("loss_weight", "weight", "train")
_WRITTEN_OUT = re.compile(
    rf"""\s*\[\s*\{{.*?["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']""", re.DOTALL
)
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")


def checked_text(text: str, place: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place} holds half a character ({text[error.start]!a}). Remove it.") from None
    return text


def read_turns(value: Any, place: str, transcripts: bool) -> str | list[Message]:
    """A cell as text or as messages. With `transcripts`, "Human: ... Assistant: ..." counts as messages."""
    if isinstance(value, str):
        if transcripts and value.lstrip().startswith("Human:") and "\n\nAssistant:" in value:
            return _transcript(checked_text(value, place))
        if not (_WRITTEN_OUT.match(value) and re.search(r"""["'](content|value)["']""", value)):
            return checked_text(value, place)
        value = _parsed(value, place)
    if isinstance(value, Mapping) and value.keys() & {"role", "from"}:
        value = [value]
    if not isinstance(value, list):
        raise InputError(f"{place} is {brief(value)}. Make it a string or a list of chat messages.")
    return [_message(item, f"{place}, message {number},") for number, item in enumerate(value, 1)]


def read_tools(value: Any, place: str) -> list[dict[str, Any]] | None:
    """Tool schemas, in the form that chat templates expect."""
    tools = _parsed(value, place) if isinstance(value, str) and value.strip() else value
    if not tools:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"{place} is {brief(value)}. Make it a list of JSON schemas, or rename the column.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def is_empty(message: Message) -> bool:
    return not message["content"].strip() and "tool_calls" not in message


def _message(item: Any, place: str) -> Message:
    given = (
        {key: value for key, value in item.items() if value is not None} if isinstance(item, Mapping) else {}
    )
    speaker = given.pop("role" if "role" in given else "from", None)
    if not isinstance(speaker, str):
        raise InputError(f'{place} has no role. Write it like {{"role": "user", "content": "..."}}.')
    role = _ROLES.get(speaker.strip().lower())
    if role is None:
        raise InputError(f"{place} has the role {brief(speaker)}. {suggest(speaker, set(_ROLES.values()))}")
    content = given.pop("content" if "content" in given else "value", None)
    calls = given.pop("tool_calls", None) or given.pop("function_call", None)
    if speaker.strip().lower() == "function_call":
        content, calls = "", content
    calls = _tool_calls(calls, place) if calls else []
    if isinstance(content, list):
        content = "".join(_part(part, calls, place) for part in content)
    if content is None and calls:
        content = ""
    if type(content) in (int, float):
        content = str(content)
    if not isinstance(content, str):
        raise InputError(f"{place} has the content {brief(content)}. Make it a string.")
    message = {"role": role, "content": checked_text(content, place)}
    for key in given.keys() & _WEIGHTS:
        weight = given.pop(key)
        if weight not in (0, 1):
            raise InputError(f"{place} has a {key} of {brief(weight)}. Use 1 to train on a turn, 0 not to.")
        if not weight and role == "assistant":
            given["weight"] = 0
    return message | given | ({"tool_calls": calls} if calls else {})


def _part(part: Any, calls: list[dict[str, Any]], place: str) -> str:
    """The text of one part of a message's content. A tool call joins `calls`."""
    if isinstance(part, str):
        return part
    kind, value = (
        (part.get("type", "text"), part.get("text", part.get("value")))
        if isinstance(part, dict)
        else (None, None)
    )
    if kind == "tool_call":
        calls += _tool_calls(value, place)
        return ""
    if kind not in ("text", "input_text", "output_text") or not isinstance(value, str):
        raise InputError(
            f"{place} has the part {brief(part)}. Only text can be trained on: remove the others."
        )
    return value


def _tool_calls(value: Any, place: str) -> list[dict[str, Any]]:
    value = _parsed(value, place) if isinstance(value, str) else value
    calls = []
    for call in value if isinstance(value, list) else [value]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError(f'{place} has the tool call {brief(call)}. Give it a "name" and "arguments".')
        arguments = function.get("arguments") or {}
        if isinstance(arguments, str):  # as the OpenAI API sends them. A template would quote them again
            arguments = _parsed(arguments, place)
        identity = {"id": call["id"]} if call.get("id") else {}
        calls.append(
            identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        )
    return calls


def _parsed(text: str, place: str) -> Any:
    """A list or an object that was written into a string: as JSON, or by pandas as a Python literal."""
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        check_depth([value], place)
        return value
    raise InputError(f"{place} holds {brief(text)}, which is not valid JSON. Fix it.")


def _transcript(text: str) -> list[Message]:
    _, *parts = _SPEAKER.split(text)
    messages: list[Message] = []
    for speaker, words in zip(parts[::2], parts[1::2], strict=True):
        role = _ROLES[speaker.lower()]
        if messages and messages[-1]["role"] == role:  # many templates insist that the roles alternate
            words = f"{messages.pop()['content']}\n\n{words.strip()}"
        messages.append({"role": role, "content": words.strip()})
    return messages
