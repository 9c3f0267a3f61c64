"""Grades against a reference that is a choice's letter or one word, which LaTeX would read as variables."""

import re

from burnish.rewards.notation import last_boxes

_MARKUP = re.compile(r"\\(?:text\w*|math\w+|mbox)|\\[][(), ]|[{}$*`\"]")
_LETTER = re.compile(r"\(?([A-J])\)?\.?|\(([a-j])\)")
_WORD = re.compile(r"([A-Za-z][a-z]+|TRUE|FALSE|YES|NO)\.?")
_STATEMENT = re.compile(
    r"\b(?:answer|(?:correct|right|best) (?:choice|option))\b(?:[^.:\n]{0,40}?\b(?:is|be)\b\s*:?|\s*[:=])?\s*"
    r"|\bI (?:choose|pick|select) ",
    re.IGNORECASE,
)
_ANY_LETTER = re.compile(r"(?i:option |choice )?[(\[]?(?:[A-J]\b|[a-j](?:[).]|\Z))")
_OTHER_LETTER = re.compile(r"\W*(?:(?:or|and|maybe|perhaps)\W+)*[A-J]\b(?! [a-z])")


def choice_in(reference: str) -> str | None:
    """The letter or word that the reference consists of."""
    text = _MARKUP.sub("", reference).strip()
    if letter := _LETTER.fullmatch(text):
        return letter[1] or letter[2]
    word = _WORD.fullmatch(text)
    if not word:
        return None
    # Variables are multiplied in pairs, or in the alphabet's order, as in "xy" and "abc".
    is_product = len(word[1]) == 2 or word[1] in "abcdefghijklmnopqrstuvwxyz"
    return word[1] if "\\text" in reference or word[1].lower() == "no" or not is_product else None


def states_choice(choice: str, answer: str) -> bool:
    """Whether the answer gives this choice and no other: in its box, as "the answer", or first or last."""
    if boxes := last_boxes(answer):
        return all(_opens_with(choice, _MARKUP.sub("", box)) for box in boxes)
    text = _MARKUP.sub("", answer).strip()
    stated = [text[statement.end() :] for statement in _STATEMENT.finditer(text)]
    if stated := [words for words in stated if len(choice) > 1 or _ANY_LETTER.match(words)]:
        return _opens_with(choice, stated[-1])
    last_line = text.rpartition("\n")[2]
    if last_word := re.search(r"(?:^|\bis:? )((?:option )?\(?[A-Za-z]+\)?)[.!]?$", last_line):
        if _opens_with(choice, last_word[1]):
            return True
        if _ANY_LETTER.match(last_word[1]):
            return False
    is_list = len(re.findall(r"^\(?[A-J][.)]", text, re.MULTILINE)) > 1  # the options, copied out
    return not is_list and _opens_with(choice, text)


def _opens_with(choice: str, text: str) -> bool:
    ending = r"(?:[]).,:;!]|[ \t]*(?:\n|\Z)| (?:is correct|because|since)\b| \(| - [a-z]{2})"
    match = re.match(rf"\s*(?:option |choice )?[(\[]?{choice}(?={ending})", text, re.IGNORECASE)
    if not match:
        return False
    rest = text[match.end() :].partition("\n")[0]
    return not _OTHER_LETTER.match(rest) and not re.match(r"\W*or\b", rest)
