"""Reads tool calls from a sampled turn, with transformers' response parsing. Nothing is run.

Most tokenizers are published without a `response_template`, so the ways of writing a call are described
here, each as the `tool_calls` field of one. A turn is read by the first whose opening it holds.
"""

import re
from collections.abc import Sequence
from typing import Any

from burnish.data.messages import Message
from burnish.data.replies import NO_DELIMITERS, Delimiters, json_in, with_calls, without_reasoning

_NAME, _ID = r"(?P<name>[\w.-]+)", r"\s*(?P<id>\w*)\s*"
_BAR, _GAP = "\uff5c", "\u2581"  # in DeepSeek's tokens


def _syntax(opening: str, closing: str, content: str = "json", **arguments: Any) -> dict[str, Any]:
    field = {"open_pattern": opening, "close_pattern": closing, "content": content, "content_args": arguments}
    call = {"function": {"name": "{name}", "arguments": "{content}"}} | (
        {"id": "{id}"} if _ID in opening else {}
    )
    return field | {"repeats": True} | ({"transform": call} if _NAME in opening else {})


def _xml(opening: str, closing: str, key: str, end: str) -> dict[str, Any]:
    pattern = key.replace("KEY", r"(?P<key>[\w.-]+)") + rf"\n?(?P<value>.*?)\n?{end}"
    return _syntax(opening, closing, "xml-inline", tag_pattern=pattern)


def _deepseek(*words: str) -> str:
    return rf"\s*<{_BAR}{_GAP.join(('tool', *words))}{_BAR}>\s*"


_SYNTAXES = (
    # Qwen3.5, Qwen3-Coder and Nemotron
    _xml(rf"<tool_call>\s*<function={_NAME}>", "</tool_call>", "<parameter=KEY>", "</parameter>"),
    # GLM
    _xml(
        rf"<tool_call>\s*{_NAME}\s*(?=<arg_key>|</tool_call>)",
        "</tool_call>",
        r"<arg_key>KEY</arg_key>\s*<arg_value>",
        "</arg_value>",
    ),
    # Hermes and Qwen, and Burnish for a template with no place for calls
    _syntax("<tool_call>", "</tool_call>"),
    # gpt-oss, which names the recipient before or after the channel
    _syntax(rf"(?:<\|channel\|>\w+)? ?to=functions\.{_NAME}[^{{]*?<\|message\|>", r"<\|(?:call|end)\|>"),
    # Gemma 4
    _syntax(
        rf"<\|tool_call>call:{_NAME}", r"<tool_call\|>", unquoted_keys=True, string_delims=[['<|"|>'] * 2]
    ),
    # LFM2, and OLMo 3 once its lines are made a list
    _syntax(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", "python-call-list"),
    _syntax(r"<function_calls>(?=\[)", "</function_calls>", "python-call-list"),
    # DeepSeek V3 and V3.1
    _syntax(
        rf"(?:{_deepseek('calls', 'begin')})?{_deepseek('call', 'begin')}(?:function{_deepseek('sep')})?"
        rf"{_NAME}(?:{_deepseek('sep')}|\s*```json)",
        rf"(?:```)?{_deepseek('call', 'end')}(?:{_deepseek('calls', 'end')})?",
    ),
    # DeepSeek V4, and others that write <invoke> in a namespace of their own
    _xml(
        rf'(?:<[^<>/]*calls?>\s*)?<[^<>/]*invoke name="{_NAME}">',
        r"</[^<>]*invoke>(?:\s*</[^<>]*calls?>)?",
        '<[^<>/]*parameter name="KEY"[^<>]*>',
        "</[^<>]*parameter>",
    ),
    # Inkling
    _syntax(r"[\w.-]*<\|content_invoke_tool_json\|>", r"<\|end_message\|>"),
    # Mistral, in its newer form and its older one
    _syntax(rf"\[TOOL_CALLS\]\s*{_NAME}\s*(?:\[CALL_ID\])?{_ID}\[ARGS\]", r"(?=\[TOOL_CALLS\])"),
    _syntax(r"\[TOOL_CALLS\]", r"(?=\[TOOL_CALLS\])"),
)
_CALLS_BY_LINE = re.compile(r"(?<=<function_calls>)\s*([\w.-]+\(.*?)\s*(?=</function_calls>|\Z)", re.DOTALL)


def read_calls(
    tokenizer: Any, text: str, tools: Sequence[dict[str, Any]] = (), own: Delimiters = NO_DELIMITERS
) -> Message:
    """An assistant's turn as a message. A call that cannot be read is one whose name is empty."""
    answer = without_reasoning(text, own)
    reasoning = text[: len(text) - len(answer)]
    answer = _CALLS_BY_LINE.sub(lambda calls: "[" + re.sub(r"\)\s*\n", "),", calls[1]) + "]", answer)
    for syntax in _SYNTAXES:
        if not re.search(syntax["open_pattern"], answer):
            continue
        content = {"repeats": True, "join": "", "content_args": {"strip": False}}
        schema = {"start_anchor_pattern": r"\A", "fields": {"tool_calls": syntax, "content": content}}
        try:
            parsed = tokenizer.parse_response(answer, schema, prefix="", tools=list(tools))
        except (ValueError, RecursionError):
            return with_calls(text, [None])
        calls = functions(parsed.get("tool_calls", ()))
        if syntax["content"] == "xml-inline":
            calls = [call and _with_structures(call, tools) for call in calls]
        return with_calls((reasoning + parsed.get("content", "")).strip(), calls or [None])
    # Llama's calls have no delimiter: the turn is JSON and nothing else, as an answer may be too.
    calls = functions([json_in(answer.strip().removeprefix("<|python_tag|>"), fenced=False)], bare=True)
    return with_calls(reasoning, calls) if calls and all(calls) else with_calls(text, [])


def functions(parsed: Sequence[Any], bare: bool = False) -> list[dict[str, Any] | None]:
    """The name and arguments of each call that a parser found, alone or in a list."""
    calls = [call for item in parsed for call in (item if isinstance(item, list) else [item])]
    return [_function(call, bare) for call in calls]


def _function(call: Any, needs_arguments: bool) -> dict[str, Any] | None:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        return None
    given = (function[key] for key in ("arguments", "parameters", "args") if key in function)
    arguments: Any = next(given, None if needs_arguments else {})
    arguments = json_in(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        return None
    # Mistral's models give a call an id, which its result repeats. Their templates take only this form.
    identity = {"id": call["id"]} if re.fullmatch("[A-Za-z0-9]{9}", str(call.get("id"))) else {}
    return {"name": function["name"], "arguments": arguments} | identity


def _with_structures(call: dict[str, Any], tools: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """In XML every value is text. The parser casts plain types, but not a $ref or an untyped value."""
    described = {tool["function"]["name"]: tool["function"] for tool in tools}.get(call["name"], {})
    arguments = dict(call["arguments"])
    for key, text in arguments.items():
        schema = described.get("parameters", {}).get("properties", {}).get(key, {})
        is_text = any("string" in choice.get("type", ()) for choice in (schema, *schema.get("anyOf", ())))
        if isinstance(text, str) and not is_text and isinstance(value := json_in(text, False), dict | list):
            arguments[key] = value
    return call | {"arguments": arguments}
