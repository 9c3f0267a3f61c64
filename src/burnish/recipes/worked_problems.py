"""The word problems with written replies, for the small recipes that train on text."""

import random

from burnish.recipes.word_problems import OPERATIONS, Problem, problems


def pairs() -> list[dict[str, str]]:
    """The chosen reply does the sum that the story asks for. The rejected one does another, correctly."""
    return _pairs(problems(1000, held_out=False))


def held_out_pairs() -> list[dict[str, str]]:
    return _pairs(problems(200, held_out=True))


def labelled() -> list[dict[str, str | bool]]:
    """One side of each pair, as a user's thumb would mark it."""
    return _labelled(pairs())


def held_out_labelled() -> list[dict[str, str | bool]]:
    return _labelled(held_out_pairs())


def _labelled(rows: list[dict[str, str]]) -> list[dict[str, str | bool]]:
    rng = random.Random(1)
    sides = [(row, rng.choice(["chosen", "rejected"])) for row in rows]
    return [
        {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"} for row, side in sides
    ]


def thoughts() -> list[dict[str, str]]:
    """Replies that think first. All are additions, so they show the format and leave the rest to GRPO."""
    return [
        {
            "question": p.question,
            "completion": f"<think>{_working(p, '+')}</think>\nThe answer is {p.answer}.",
        }
        for p in problems(1000, held_out=False)
        if p.sign == "+"
    ]


def _pairs(chosen: list[Problem]) -> list[dict[str, str]]:
    rng, rows = random.Random(0), []
    for p in chosen:
        wrong = rng.choice([sign for sign, do in OPERATIONS.items() if do(p.a, p.b) != p.answer])
        rows.append({"prompt": p.question, "chosen": _working(p, p.sign), "rejected": _working(p, wrong)})
    return rows


def _working(problem: Problem, sign: str) -> str:
    return f"{problem.a} {sign} {problem.b} = {OPERATIONS[sign](problem.a, problem.b)}"
