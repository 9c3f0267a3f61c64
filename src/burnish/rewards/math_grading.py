"""Whether an answer equals a reference. math-verify parses and compares, and may take for ever."""

import math
import re
from dataclasses import replace
from functools import lru_cache
from typing import Any

from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify
from sympy import E, Equality, Expr, Float, Rational, UnevaluatedExpr

from burnish.rewards.choices import choice_in, states_choice
from burnish.rewards.hedges import alternatives
from burnish.rewards.notation import (
    all_boxes,
    ends_in_variable,
    last_boxes,
    plain_numbers,
    with_delimiters,
    without_unit,
)

_ANSWER_TAG = re.compile(r"<(answer|solution)>((?:(?!<\1>).)*?)</\1>", re.DOTALL | re.IGNORECASE)
_MARKED_ANSWER = re.compile(r"#### *(\S+)\s*\Z")  # GSM8K's last line, which no Markdown heading is
_MATH_DELIMITER = re.compile(r"(?<!\\)(?:\$|\\[][()])")
_LATEX_WORDS = re.compile(
    r"\\(text\w*|mathrm|mbox|operatorname|begin|end)\s*\{[^}]*\}|\\[A-Za-z]+"
    r"|\b(and|or|percent|sqrt|sin|cos|tan|log|exp|abc|xyz)\b"
)
# LaTeX would read words as products of variables, "(B) 12" as 12 B, and a date as a subtraction.
_NOT_MATHEMATICS = re.compile(
    r"[^\W\d_]{2,}\s+[^\W\d_]{2,}|[^\W\d_]{4,}|\s[^\W\d_]{3}|\b(?:if|to|of|is)\b"
    r"|\d [ap]\.?m\b|^\(?[A-Ja-d][.)]\s+\w|^\d+([-/:])\d+\1\d+$|^N/A$|^[\d.]+(?:-|\s+)[\d.]+$"
)
_SCALE = re.compile(r"\b(?:hundred|thousand|[mb]illion|trillion)")
_TEXT = re.compile(r"\\(?:text\w*|mbox)\s*\{([^{}]*)\}")
_TWO_QUANTITIES = re.compile(rf"{_TEXT.pattern}.*(?<![\^{{])\d.*{_TEXT.pattern}")
_BASE = re.compile(r"[\d.]+_\{?(\d+)\}?")
_SPACED_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?: \d{3})+(?:\.\d+)?")
_CLOCK = re.compile(r"(?<![\d:])([01]?\d|2[0-4]):([0-5]\d)(?!:?\d)")
_ROUNDING = 1e-3  # the most, as a share of the reference, that rounding to six decimal places may hide


def is_usable(reference: str) -> bool:
    """Whether all of the reference is understood."""
    gold = _parse_reference(reference)
    return bool(_choice(reference) or _time(reference)) or (bool(gold) and _equal(gold, gold))


def is_right(reference: str, answer: str) -> bool:
    """The reference must be usable."""
    if tagged := _ANSWER_TAG.findall(answer):
        answer = tagged[-1][1].strip()
    if (marked := _MARKED_ANSWER.search(answer)) and not last_boxes(answer):
        answer = marked[1]
    if choice := _choice(reference):
        return states_choice(choice, answer)
    if time := _time(reference):
        return all(_states_time(time, text) for text in (answer, *alternatives(answer)))
    gold = _parse_reference(reference)
    answer = plain_numbers(answer, e_is_exponent=not gold[0].has(E))
    # A hedge in the working leaves the final answer as it is, whichever of its values is kept.
    hedged = alternatives(answer) if isinstance(gold[0], Expr | Equality) else ()
    return all(_states_value(reference, text) for text in (answer, *hedged))


def _states_time(time: tuple[int, int], answer: str) -> bool:
    stated = _CLOCK.findall(" ".join(last_boxes(answer)) or answer)
    return bool(stated) and tuple(map(int, stated[-1])) == time


def _states_value(reference: str, answer: str) -> bool:
    gold = _parse_reference(reference)
    boxes = [_bare(box) for box in last_boxes(answer)]
    has_units = not ends_in_variable(_reference_latex(reference))
    if not boxes:
        targets = [_latex_config(has_units), ExprExtractionConfig()]
        return _equal(gold, parse(with_delimiters(answer), targets, parsing_timeout=None))
    if len({base[1] for part in (reference, *boxes) if (base := _BASE.fullmatch(part))}) > 1:
        return False  # math-verify drops the 8 of 52_8
    if all(_equal(gold, _parse_box(box, has_units)) for box in boxes):
        return True
    solutions = len(gold[0]) if getattr(gold[0], "is_FiniteSet", False) else 0
    if len(boxes) < solutions:  # each may have a sentence of its own
        boxes = [_bare(box) for box in all_boxes(answer)[-solutions:]]
    return len(boxes) > 1 and _equal(gold, _parse_box(", ".join(boxes), has_units))


def _choice(reference: str) -> str | None:
    return choice_in(", ".join(last_boxes(reference)) or reference)


def _time(reference: str) -> tuple[int, int] | None:
    """`3:30` is a time, and not equal to `1:10`. A ratio would be in lowest terms, with no leading zero."""
    match = _CLOCK.fullmatch(_reference_latex(reference))
    if not match or (math.gcd(int(match[1]), int(match[2])) == 1 and not match[2].startswith("0")):
        return None
    return int(match[1]), int(match[2])


def _reference_latex(reference: str) -> str:
    parts = last_boxes(reference) or [_MATH_DELIMITER.sub("", reference)]
    return ", ".join(_bare(plain_numbers(part)) for part in parts)


@lru_cache(maxsize=256)
def _parse_reference(reference: str) -> list[Any]:
    """Empty unless all of it is mathematics."""
    latex = _reference_latex(reference)
    has_stray_box = len(all_boxes(reference)) > len(last_boxes(reference))
    if has_stray_box or _SCALE.search(latex) or _NOT_MATHEMATICS.search(_LATEX_WORDS.sub("~", latex)):
        return []
    forms = _parse_box(latex, has_units=not ends_in_variable(latex))
    return forms if forms and not isinstance(forms[0], str) else []


def _parse_box(latex: str, has_units: bool) -> list[Any]:
    """The whole of it. Left to itself, math-verify would settle for any part that it can parse."""
    config = _latex_config(has_units)
    return list(parse(f"\\boxed{{{latex}}}", [config], extraction_mode="first_match", parsing_timeout=None))


def _latex_config(has_units: bool) -> Any:
    usual = LatexExtractionConfig()
    return replace(usual, normalization_config=replace(usual.normalization_config, units=has_units))


def _bare(answer: str) -> str:
    """A reference, or what a box holds, as LaTeX."""
    answer = re.sub(r"°[CF]?|^\s*(?:\\approx|≈)", "", answer)
    if _TWO_QUANTITIES.search(answer):  # math-verify would drop all from the first unit to the last
        answer = _TEXT.sub(r" \1 ", answer)
    answer = without_unit(" ".join(answer.split())).removesuffix(".")
    answer = re.sub(r"√(\d+|[a-z])", r"\\sqrt{\1}", re.sub(r"(?<![\\a-z])pi\b", r"\\pi", answer))
    return answer.replace(" ", "") if _SPACED_THOUSANDS.fullmatch(answer) else answer


def _equal(gold: list[Any], answer: list[Any]) -> bool:
    if not gold or not answer:
        return False
    if not (_is_number(gold[0]) and _is_number(answer[0])):
        return bool(verify(gold, answer, timeout_seconds=None))  # the order matters
    pairs = [(gold[0], answer[0])]
    if gold[0].has(UnevaluatedExpr) != answer[0].has(UnevaluatedExpr):  # a percent sign on one side only
        pairs.append((_without_percent(gold[0]), _without_percent(answer[0])))
    return any(_same_number(*pair) for pair in pairs)


def _is_number(form: Any) -> bool:
    return isinstance(form, Expr) and not form.is_Matrix and not form.free_symbols


def _without_percent(number: Any) -> Any:
    return number.xreplace(dict.fromkeys(number.atoms(UnevaluatedExpr), Rational(1)))


def _same_number(gold: Any, answer: Any) -> bool:
    """math-verify rounds, so it takes all tiny numbers for equal, and some huge equal ones for different."""
    wanted, given = (
        number.xreplace({decimal: Rational(str(decimal)) for decimal in number.atoms(Float)}).doit()
        for number in (gold, answer)
    )
    if wanted == given:
        return True
    if not verify(gold, answer, timeout_seconds=None):
        return False
    gap, size = abs((wanted - given).evalf()), abs(wanted.evalf())
    return not (gap.is_comparable and size.is_comparable) or bool(gap <= (_ROUNDING * size or 1e-100))
