"""The quickstart's task: one-step word problems that add, take away or multiply one-digit numbers.

The split is by the sum itself, so no held-out pair of numbers is trained on under another wording.
"""

import operator
import random
import re
from dataclasses import dataclass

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
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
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


@dataclass(frozen=True)
class Problem:
    question: str
    a: int
    sign: str
    b: int

    @property
    def answer(self) -> int:
        return int(OPERATIONS[self.sign](self.a, self.b))


def train() -> list[dict[str, str]]:
    """1,000 problems to train on."""
    return _rows(problems(1000, held_out=False))


def held_out() -> list[dict[str, str]]:
    """100 problems whose numbers never meet in `train` under the same operation."""
    return _rows(problems(100, held_out=True))


def correct(completion: str, answer: str, finished: bool) -> bool:
    """Whether the completion ended by itself, with the answer as its last number."""
    numbers = _NUMBER.findall(completion)
    return finished and bool(numbers) and float(numbers[-1].replace(",", "")) == float(answer)


def finishes(finished: bool) -> bool:
    """Whether the completion ended by itself, before the token limit."""
    return finished


def problems(count: int, held_out: bool) -> list[Problem]:
    rng = random.Random(int(held_out))
    pairs = {sign: _pairs(sign, held_out) for sign in OPERATIONS}
    made: dict[str, Problem] = {}
    while len(made) < count:
        sign = rng.choice(list(OPERATIONS))
        larger, smaller = rng.choice(pairs[sign])
        a, b = (larger, smaller) if sign == "-" or rng.random() < 0.5 else (smaller, larger)
        story = rng.choice(_STORIES[sign])
        question = story.format(name=rng.choice(_NAMES), things=rng.choice(_THINGS), a=a, b=b)
        made[question] = Problem(f"{question} {_INSTRUCTION}", a, sign, b)
    return list(made.values())


def _rows(chosen: list[Problem]) -> list[dict[str, str]]:
    return [{"question": problem.question, "answer": str(problem.answer)} for problem in chosen]


def _pairs(sign: str, held_out: bool) -> list[tuple[int, int]]:
    """One side of a fixed split of the (larger, smaller) pairs for an operation."""
    pairs = [(a, b) for a in range(2, 10) for b in range(2, a + (sign != "-"))]
    random.Random(sign).shuffle(pairs)
    cut = len(pairs) // 4
    return pairs[:cut] if held_out else pairs[cut:]
