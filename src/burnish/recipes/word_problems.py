"""The quickstart's task: one-step word problems that add, take away or multiply one-digit numbers.

The split is by the sum itself, so no held-out pair of numbers is trained on under another wording.
"""

import operator
import random
import re

_NAMES = ["Ana", "Ben", "Chloe", "Dev", "Elif", "Femi", "Grace", "Hugo", "Ines", "Jon", "Kira", "Leo"]
_THINGS = [
    "apples",
    "books",
    "coins",
    "pencils",
    "marbles",
    "stickers",
    "shells",
    "cards",
    "cookies",
    "stamps",
]
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_STORIES = {
    "+": [
        "{name} has {a} {things} and gets {b} more. How many {things} does {name} have now?",
        "{name} buys {a} {things} on Monday and {b} {things} on Tuesday. How many {things} is that in total?",
    ],
    "-": [
        "{name} has {a} {things} and gives away {b}. How many {things} does {name} have left?",
        "There are {a} {things} on a table. {name} takes away {b}. How many {things} are left?",
    ],
    "*": [
        "{name} has {a} boxes with {b} {things} in each box. How many {things} does {name} have in total?",
        "{name} buys {a} bags. Each bag holds {b} {things}. How many {things} is that in total?",
    ],
}
_INSTRUCTION = "End your reply with the answer as a number."
_NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?")


def train() -> list[dict[str, str]]:
    """1,000 problems to train on."""
    return _problems(1000, held_out=False)


def held_out() -> list[dict[str, str]]:
    """100 problems whose numbers never meet in `train` under the same operation."""
    return _problems(100, held_out=True)


def correct(completion: str, answer: str, finished: bool) -> bool:
    """Whether the completion ended by itself, with the answer as its last number."""
    numbers = _NUMBER.findall(completion)
    return finished and bool(numbers) and float(numbers[-1].replace(",", "")) == float(answer)


def finishes(finished: bool) -> bool:
    """Whether the completion ended by itself, before the token limit."""
    return finished


def _problems(count: int, held_out: bool) -> list[dict[str, str]]:
    rng = random.Random(int(held_out))
    pairs = {sign: _pairs(sign, held_out) for sign in _OPERATIONS}
    answers: dict[str, int] = {}
    while len(answers) < count:
        sign = rng.choice(list(_OPERATIONS))
        larger, smaller = rng.choice(pairs[sign])
        a, b = (larger, smaller) if sign == "-" or rng.random() < 0.5 else (smaller, larger)
        story = rng.choice(_STORIES[sign])
        question = story.format(name=rng.choice(_NAMES), things=rng.choice(_THINGS), a=a, b=b)
        answers[f"{question} {_INSTRUCTION}"] = _OPERATIONS[sign](a, b)
    return [{"question": question, "answer": str(answer)} for question, answer in answers.items()]


def _pairs(sign: str, held_out: bool) -> list[tuple[int, int]]:
    """One side of a fixed split of the (larger, smaller) pairs for an operation."""
    pairs = [(a, b) for a in range(2, 10) for b in range(2, a + (sign != "-"))]
    random.Random(sign).shuffle(pairs)
    cut = len(pairs) // 4
    return pairs[:cut] if held_out else pairs[cut:]
