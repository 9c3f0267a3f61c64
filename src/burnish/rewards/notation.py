"""Finds boxed answers, and rewrites the notation that math-verify would read wrongly or in part."""

import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_PERCENT = re.compile(r"\$?\s*\\?%")
_LIST_SEPARATOR = re.compile(
    r"(?:[\s$,;&/*]|\\[][(),; ]|\\q?quad|\\text\w*|[{}]|\band\b|\b[a-z](?:_\w)?\s*=)*+"
    r"|[^.]{0,20}\bor\b[^.]{0,30}"
)

_DELIMITED = re.compile(r"(?<!\\)\$.*(?<!\\)\$|\\\(.*\\\)|\\\[.*\\\]|\\boxed|\\fbox", re.DOTALL)
_SYMBOLS = r"(?:\\text\w*\{[^{}]*\}|\\[a-zA-Z]+|\\%|\b[a-z]\b|(?<=\d)[a-z]\b|[\d{}()^_+*/=-]|[.,](?=\d))++"
_FORMULA = re.compile(rf"{_SYMBOLS}(?: {_SYMBOLS})*")

_START = r"(?<![\w.^/])"  # of a number that is no exponent, index or denominator
_E_NOTATION = re.compile(rf"{_START}(\d+\.?\d*|\.\d+)[eE]([-+]?\d{{1,3}})(?!\w|\.\d)")
_TIMES_TEN = re.compile(
    rf"{_START}(\d+(?:\.\d+)?) ?(?:[x*\u00d7·]|\\times) ?10\^[{{(]?([-+]?\d{{1,3}})(?!\d|\.\d)[}})]?"
)
_SUPERSCRIPT = re.compile("⁻?[⁰¹²³⁴-⁹]+")
_VULGAR_FRACTION = re.compile("(?:(?<=\\d) ?)?[¼-¾⅐-⅞]")
_MIXED_NUMBER = re.compile(rf"{_START}(\d{{1,9}})(?: +|~|\\[, ])(\d{{1,4}})/(\d{{1,4}})(?![\d/^]|\.\d)")
_GROUPED_DIGITS = re.compile(
    rf"{_START}[1-9]\d{{0,2}}(?:(?:\{{,\}}|,\\!|\\[, ]|[_\u00a0\u2009\u202f]) ?\d{{3}})+(?!\d)"
)
_MINUS = re.compile(r"\u2212|(?<![^\s{(=$])\u2013(?=\d)")
_DEBT = re.compile(r"(?<![^\s*])-[$€£](?=\d)")

_QUANTITY = re.compile(
    r"(?P<number>-?(?:\\?\$|[€£])?-?[\d.,/]*\d(?: ?\\?%)?) +"
    r"(?P<unit>\([^\W\d_]{2}[^\d()]*\)|[^\W\d_]+(?:[ /-][^\W\d_]+)*(?:\^\{?[23]\}?)?)\.?"
)
_SHORT_UNIT = re.compile(
    r"[kcm]?m(?:/[sh])?(?:\^.+)?|[km]?[gsJNWVL]|ml|ft|in|lb|oz|hr?|Hz|Pa|eV|K|st|nd|rd|th"
)
_TRAILING_LETTERS = re.compile(r"(?<![\\a-zA-Z])[a-z]{1,2}$")
_NO_UNIT = re.compile(
    r"\b(?:pi|sqrt|sin|cos|tan|log|exp|alpha|beta|gamma|theta|lambda|omega|abc|xyz|squared|cubed|factorial"
    r"|hundred|thousand|[mb]illion|trillion|dozen|half|halves|third|quarter|fourth|fifth|tenth|percent"
    r"|and|or|not|than|plus|minus|over)s?\b",
    re.I,
)


@dataclass(frozen=True)
class _Box:
    content: str
    start: int
    end: int


def last_boxes(text: str) -> list[str]:
    """The last box's content, after that of the boxes which are listed with it, by commas, "and" or "or"."""
    boxes = _boxes(text)
    listed = boxes[-1:]
    for box in reversed(boxes[:-1]):
        if not _LIST_SEPARATOR.fullmatch(text[box.end : listed[0].start]):
            break
        listed.insert(0, box)
    return list(dict.fromkeys(box.content for box in listed))


def all_boxes(text: str) -> list[str]:
    """What the boxes hold, each where it last appears."""
    return list(dict.fromkeys(box.content for box in reversed(_boxes(text))))[::-1]


def _boxes(text: str) -> list[_Box]:
    """An empty box, as when the prompt's instruction is quoted, is none. One left open has no content."""
    boxes: list[_Box] = []
    end = 0
    while opening := _BOX.search(text, end):
        depth = 1
        for brace in _BRACE.finditer(text, opening.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                break
        if depth:
            return [*boxes, _Box("", opening.start(), len(text))]
        content, end = text[opening.end() : brace.start()].strip(), brace.end()
        if content:
            boxes.append(_Box(content + ("\\%" if _PERCENT.match(text, end) else ""), opening.start(), end))
    return boxes


def plain_numbers(text: str, e_is_exponent: bool = True) -> str:
    """The text with each number as a decimal or a simple fraction."""
    text = _DEBT.sub("-", _MINUS.sub("-", text))
    text = _GROUPED_DIGITS.sub(lambda match: re.sub(r"\D", "", match[0]), text)
    text = _VULGAR_FRACTION.sub(lambda match: " " + _ascii(match[0].strip()), text)
    text = _MIXED_NUMBER.sub(_improper_fraction, text)
    if not _DELIMITED.search(text):
        text = _TIMES_TEN.sub(_decimal, _SUPERSCRIPT.sub(lambda match: _power(_ascii(match[0])), text))
    return _E_NOTATION.sub(_decimal, text) if e_is_exponent else text


def with_delimiters(text: str) -> str:
    """Bare LaTeX in prose goes between dollars, or `2\\sqrt{3}` would be read as 2."""
    if _DELIMITED.search(text):
        return text
    return _FORMULA.sub(lambda match: f"${match[0]}$" if re.search(r"\\[a-z]", match[0]) else match[0], text)


def without_unit(answer: str) -> str:
    """`9 apples` and `9 (apples)` are 9. `2 xy` and `3 million` stay: their words change the value."""
    match = _QUANTITY.fullmatch(answer)
    if not match or _NO_UNIT.search(match["unit"]):
        return answer
    is_unit = re.search(r"[^\W\d_]{3}|[^\W\d_]{2}/|\(", match["unit"]) or _SHORT_UNIT.fullmatch(match["unit"])
    return match["number"] if is_unit else answer


def ends_in_variable(latex: str) -> bool:
    """math-verify would drop the end of `2ab` or `n + 3m`, which it takes for a unit."""
    letters = _TRAILING_LETTERS.search(latex)
    if not letters:
        return False
    return not (re.fullmatch(r"-?[\d.,]+ ?", latex[: letters.start()]) and _SHORT_UNIT.fullmatch(letters[0]))


def _ascii(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("\u2044", "/").replace("\u2212", "-")


def _power(exponent: str) -> str:
    return f"^{exponent}" if len(exponent) == 1 else f"^({exponent})"


def _decimal(match: re.Match[str]) -> str:
    return format(Decimal(f"{match[1]}e{match[2]}"), "f")


def _improper_fraction(match: re.Match[str]) -> str:
    whole, numerator, denominator = map(int, match.groups())
    return f"{whole * denominator + numerator}/{denominator}" if numerator < denominator else match[0]
