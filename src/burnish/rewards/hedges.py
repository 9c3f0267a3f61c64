"""Finds where an answer offers several values, as in "3 or 4", so that each can be graded."""

import re
from functools import partial

_BOX = r"\\boxed\{(?:[^{}]|\{[^{}]*\})*+\}"
_VALUE = (
    r"-?(?=\.?\d|\\)(?:\d|[.,:/^](?=[\d{\\])|\\?%|\\(?:[dt]?frac|sqrt|pi)(?![a-z])"
    r"|(?<=[a-z^}])\{(?:[^{}]|\{[^{}]*\})*+\})++"
)
_GAP = r"(?:[\s$€£*,(]|\\[(),; $]|\\q?quad|\\text\w*\{|\})*+"
_DOUBT = r"(?:maybe|perhaps|possibly|probably)"
_OR = rf"(?:(?:[.?] )?(?:and/)?or\b(?:{_GAP}(?:{_DOUBT}|else|it (?:is|could be|might be)))?|{_DOUBT})"
_NEXT = rf"{_GAP}(?:[a-z] ?= ?)?"
_UNIT = rf"(?:[$*]|\\\))*+(?: ?(?!or\b|and\b|{_DOUBT})[a-z°]++){{0,2}}"
_HEDGES = [
    re.compile(
        rf"{lead}(?<![\w.^/{{\\])(?P<first>{first})(?:, {_VALUE})*+(?P<unit>{_UNIT})"
        rf"(?:{_GAP}{link}{_NEXT}(?P<last>{_VALUE})(?P<last_unit>{_UNIT}))+",
        re.IGNORECASE,
    )
    for lead, first, link in (
        ("", f"{_BOX}|{_VALUE}", _OR),
        (r"\b(?<!difference )between [$*]*+", _VALUE, r"and\b"),
    )
]


def alternatives(answer: str) -> set[str]:
    """The answer with every choice of values cut to its first, and to its last. It may have none."""
    variants = {hedge.sub(partial(_kept, side), answer) for hedge in _HEDGES for side in ("first", "last")}
    return variants - {answer}


def _kept(side: str, match: re.Match[str]) -> str:
    if _is_restated(match):
        return match[0]
    is_boxed = match["first"].startswith("\\boxed")
    value = f"\\boxed{{{match[side]}}}" if is_boxed and side == "last" else match[side]
    return match.string[match.start() : match.start("first")] + value + match["last_unit"]


def _is_restated(match: re.Match[str]) -> bool:
    """As in "90 minutes or 1.5 hours", and in "1/3 or 0.33"."""
    units = [re.findall(r"[a-z°]+?(?=s?\b)", match[key].lower())[:1] for key in ("unit", "last_unit")]
    forms = {_form(match[key].removeprefix("\\boxed")) for key in ("first", "last")}
    is_money = match.string[: match.start("first")].endswith(("$", "€", "£")) and "." in match["first"]
    has_other_unit = bool(units[1]) and units[0] != units[1] and (bool(units[0]) or is_money)
    return has_other_unit or (len(forms) == 2 and "whole" not in forms)


def _form(value: str) -> str:
    if "%" in value:
        return "percentage"
    return "exact" if re.search(r"[/\\]", value) else "decimal" if "." in value else "whole"
