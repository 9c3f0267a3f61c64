"""Sets a model's answer apart from its reasoning, so that only the answer is graded."""

import re
from typing import Any

from burnish.data.replies import NO_DELIMITERS, NOT_JSON, REASONING_END, REASONING_START, Delimiters, json_in

_OPENING, _CLOSING = re.compile(REASONING_START), re.compile(REASONING_END)
# gpt-oss writes each message to a channel, and only the one named "final" is for the user.
_CHANNEL = "<|channel|>"
_FINAL_MESSAGE = re.compile(r"<\|channel\|>final\b.{0,40}?<\|message\|>(.*?)(?=<\|\w+\|>|\Z)", re.DOTALL)
_ANSWER_WRAPPER = re.compile(
    r"<\|(?:(?:START|END)_(?:RESPONSE|TEXT)|(?:begin|end)_of_solution|end_message)\|>"
)
_DELIMITER_IN_PATTERN = re.compile(r"[<\[◁][^\s>\]]*(?:think|thought|reasoning|channel|working_out)", re.I)


def final_answer(text: str, own: Delimiters = NO_DELIMITERS, kept: str = "") -> str:
    """What follows the last block of reasoning. A block that is still open holds no answer.

    The template's `own` tokens are no part of it, unless they are in `kept`, a reference or a pattern.
    """
    if _CHANNEL in text:
        text = ["", *_FINAL_MESSAGE.findall(text)][-1]
    for tag, usual in zip(own.reasoning or (), ("<think>", "</think>"), strict=False):
        text = text.replace(tag, usual) if tag else text
    text = _ANSWER_WRAPPER.sub("", _OPENING.split(_CLOSING.split(text)[-1])[0])
    for token in own.others:
        text = text if _holds(kept, token) else text.replace(token, "")
    return text


def final_json(text: str, fenced: bool = True, own: Delimiters = NO_DELIMITERS) -> Any:
    """The answer's value, or NOT_JSON. A delimiter inside one of its strings is only text."""
    value = json_in(text, fenced)
    return json_in(final_answer(text, own), fenced) if value is NOT_JSON else value


def names_reasoning(pattern: str, own: Delimiters) -> bool:
    """Whether a regular expression looks for a delimiter of reasoning, and so needs the whole turn."""
    is_own = any(tag and _holds(pattern, tag) for tag in own.reasoning or ())
    return is_own or bool(_DELIMITER_IN_PATTERN.search(pattern))


def _holds(pattern: str, token: str) -> bool:
    return token in pattern.replace("\\", "")
