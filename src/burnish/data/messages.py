"""Brings the ways that people write conversations to one: `role`, string `content`, and `tool_calls`."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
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
MEDIA = frozenset(
    ("image", "images", "image_url", "image_urls", "image_path", "pixel_values", "video", "videos", "audio",
     "audios")
)  # fmt: skip
_ONLY_TEXT = "Only text can be trained on: remove the others."
REASONING = ("reasoning_content", "reasoning", "thinking")

# The value with which each of these keys takes the loss off its message.
_SWITCHES = {"masked": True} | dict.fromkeys(
    ("weight", "loss_weight", "loss_scale", "train", "training", "trainable", "learn", "loss", "loss_mask",
     "step_loss_mask", "label"),
    False,
)  # fmt: skip
_MASKS = frozenset(("mask", "train_detail", "training_detail"))
_FLAGS = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)
_SCHEMA_KEYS = frozenset(("name", "description", "type", "strict"))
_PARAMETERS = ("parameters", "input_schema", "inputSchema", "arguments")
# NumPy prints a list of objects without commas, and one inside another as array([...], dtype=object).
_NUMPY = re.compile(
    r"""(?P<string>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(?P<gap>(?<=[})])\s+(?=\{|array\())"""
    r"|array(?=\()|,\s*dtype=\w+"
)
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


def is_filled(value: Any) -> bool:
    return value is not None and not (isinstance(value, str | list | dict) and value in ("", "[]", [], {}))


def about_media(objections: list[str]) -> list[str]:
    """The objections that hold for a prompt too. The others are about the loss on a reply."""
    return [objection for objection in objections if objection.endswith(_ONLY_TEXT)]


def as_flag(value: Any) -> bool | None:
    """Yes or no, however a file spells it."""
    return None if isinstance(value, list | dict) else _FLAGS.get(str(value).strip().lower())


def is_transcript(text: str) -> bool:
    return text.lstrip().startswith("Human:") and "\n\nAssistant:" in text


def is_written_out(text: str) -> bool:
    """Whether it looks like a list of messages."""
    return bool(_WRITTEN_OUT.match(text) and re.search(r"""["'](content|value)["']""", text))


def read_turns(
    value: Any, place: str, transcripts: bool, objections: list[str] | None = None
) -> str | list[Message]:
    """A cell as text or as messages. With `transcripts`, "Human: ... Assistant: ..." counts as messages.

    What the messages ask of the loss, and cannot have, joins the `objections`.
    """
    if isinstance(value, str):
        if transcripts and is_transcript(value):
            return _transcript(checked_text(value, place))
        if not is_written_out(value):
            return checked_text(value, place)
        value = parsed(value, place)
    if isinstance(value, Mapping) and value.keys() & {"role", "from"}:
        value = [value]
    if not isinstance(value, list):
        raise InputError(f"{place} is {brief(value)}. Make it a string or a list of chat messages.")
    objections = [] if objections is None else objections
    return [_message(item, f"{place}, message {n},", objections) for n, item in enumerate(value, 1)]


def read_tools(value: Any, place: str) -> list[dict[str, Any]] | None:
    """Tool schemas, in the form that chat templates expect. None if the cell holds something else."""
    if isinstance(value, str):
        value = parsed(value, place) if re.match(r"""\s*(\[\s*)?\{\s*["']""", value) else None
    tools = value if isinstance(value, list) else [value]
    if not any(map(_is_schema, tools)):
        return None
    if not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"{place} is {brief(value)}. Make it a list of JSON schemas, or rename the column.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def parsed(text: str, place: str) -> Any:
    """A list or an object that was written into a string: as JSON, or as pandas and NumPy print one."""
    for parse in (json.loads, ast.literal_eval, _from_numpy):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(text.strip())
            break
    else:
        raise InputError(
            f"{place} holds {brief(text)}, which is not valid JSON. Fix it. If to_csv() wrote the file, save "
            "the rows with to_json() or to_parquet() instead."
        )
    check_depth([value], place)
    return value


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def is_empty(message: Message) -> bool:
    return not message["content"].strip() and "tool_calls" not in message


def _is_schema(tool: Any) -> bool:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        return False
    return function is not tool or function.keys() <= _SCHEMA_KEYS or any(k in function for k in _PARAMETERS)


def _message(item: Any, place: str, objections: list[str]) -> Message:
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
        parts, thoughts = content, [_thought(part) for part in content]
        texts = [part for part, thought in zip(parts, thoughts, strict=True) if thought is None]
        content = "".join(_part(part, calls, place) for part in texts)
        thought = checked_text("".join(filter(None, thoughts)), place)
        if thought and given.setdefault("reasoning_content", thought) != thought:
            raise InputError(f"{place} has reasoning in a part and in reasoning_content. Keep one.")
        if role == "assistant" and any(_is_masked(part) for part in parts if isinstance(part, dict)):
            objections.append(f'{place} masks a part of its text. Put "weight": 0 on whole messages.')
    if content is None and calls:
        content = ""
    if type(content) in (int, float):
        content = str(content)
    if not isinstance(content, str):
        raise InputError(f"{place} has the content {brief(content)}. Make it a string.")
    if media := [key for key in given if key in MEDIA and is_filled(given[key])]:
        objections.append(f"{place} has '{media[0]}'. {_ONLY_TEXT}")
    message = {"role": role, "content": checked_text(content, place)}
    return message | _with_weight(given, role, place, objections) | ({"tool_calls": calls} if calls else {})


def _with_weight(given: Message, role: str, place: str, objections: list[str]) -> Message:
    """A message's other keys, with one `weight` of 0 for all the ways to say that it carries no loss."""
    rest = dict(given)
    for key in filter(_SWITCHES.__contains__, given):
        flag = as_flag(given[key])
        if key == "label" and (flag is None or role != "assistant"):  # a class, such as an intent
            continue
        rest.pop(key)
        if flag is None:
            objections.append(
                f"{place} has a {key} of {brief(given[key])}. Use 1 to train on a turn, 0 not to."
            )
        elif flag != _SWITCHES[key] and role != "assistant":
            objections.append(
                f"{place} asks with '{key}' for loss on a {role}'s turn. Only the assistant's can carry it, "
                "so remove that key."
            )
    if role != "assistant":
        return rest
    if masks := [key for key in given if key in _MASKS and is_filled(given[key])]:
        objections.append(
            f"{place} has a '{masks[0]}', which Burnish cannot follow. Put \"weight\": 0 on the messages "
            "that should carry no loss."
        )
    return rest | ({"weight": 0} if _is_masked(given) else {})


def _is_masked(item: Mapping[str, Any]) -> bool:
    return any(as_flag(value) == _SWITCHES[key] for key, value in item.items() if key in _SWITCHES)


def _thought(part: Any) -> str | None:
    """The text of a part that holds reasoning."""
    if not isinstance(part, dict) or part.get("type") not in ("reasoning_text", *REASONING):
        return None
    keys = ("text", "value", "content", *REASONING)
    value = next((part[key] for key in keys if part.get(key) is not None), None)
    if isinstance(value, list) and all(isinstance(piece, dict) for piece in value):  # Mistral nests parts
        pieces = [piece.get("text") for piece in value]
        return "".join(pieces) if all(isinstance(piece, str) for piece in pieces) else None
    return value if isinstance(value, str) else None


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
    value = parsed(value, place) if isinstance(value, str) else value
    calls = []
    for call in value if isinstance(value, list) else [value]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError(f'{place} has the tool call {brief(call)}. Give it a "name" and "arguments".')
        arguments = function.get("arguments") or {}
        if isinstance(arguments, str):  # as the OpenAI API sends them. A template would quote them again
            arguments = parsed(arguments, place)
        identity = {"id": call["id"]} if call.get("id") else {}
        calls.append(
            identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        )
    return calls


def _from_numpy(text: str) -> Any:
    """Lists as `Dataset.to_csv` writes them, where each object has the keys of all the others, as None."""
    literal = _NUMPY.sub(lambda match: match["string"] or ("," if match["gap"] else ""), text)
    return json.loads(
        json.dumps(ast.literal_eval(literal)),
        object_hook=lambda item: {key: value for key, value in item.items() if value is not None},
    )


def _transcript(text: str) -> list[Message]:
    _, *parts = _SPEAKER.split(text)
    messages: list[Message] = []
    for speaker, words in zip(parts[::2], parts[1::2], strict=True):
        role = _ROLES[speaker.lower()]
        if messages and messages[-1]["role"] == role:  # many templates insist that the roles alternate
            words = f"{messages.pop()['content']}\n\n{words.strip()}"
        messages.append({"role": role, "content": words.strip()})
    return messages
