"""The `math` reward's two error rates, on data sets whose solutions are known to be right.

    python benchmarks/math_reward.py FOLDER

FOLDER holds math/*.jsonl, with the columns `solution` and `answer`, and gsm8k/*.jsonl, with `answer`.
Each solution is scored as it is, and should get 1. It is scored again with its final answer changed a
little, and should get 0.
"""

import argparse
import json
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from burnish.data.row import Row
from burnish.rewards.base import Batch, Completion
from burnish.rewards.math_reward import Math


@dataclass(frozen=True)
class Problem:
    reference: str
    before: str  # the solution, up to its final answer
    answer: str
    after: str = ""


def records(folder: Path) -> Iterator[dict[str, str]]:
    for path in sorted(folder.glob("*.jsonl")):
        yield from map(json.loads, path.read_text(encoding="utf-8").splitlines())


def math_problems(folder: Path) -> Iterator[Problem]:
    """The final answer is what the last box holds."""
    for record in records(folder):
        solution = record["solution"]
        start = end = solution.rindex("\\boxed{") + len("\\boxed{")
        while solution.count("}", start, end + 1) <= solution.count("{", start, end + 1):
            end += 1
        yield Problem(record["answer"], solution[:start], solution[start:end], solution[end:])


def gsm8k_problems(folder: Path) -> Iterator[Problem]:
    for record in records(folder):
        working, mark, answer = record["answer"].rpartition("#### ")
        yield Problem(record["answer"], working + mark, answer)


def changes(answer: str) -> list[str]:
    """The answer with its first digit raised by one, and with its last. With no digit, a letter changes."""
    places = [match.start() for match in re.finditer(r"\d", answer)]
    if not places:
        letters = re.finditer(r"\\[a-zA-Z]+|([a-zA-Z])", answer)
        places = [match.start() for match in letters if match[1]]
    if not places:
        return [f"2{answer}"]
    following = {"9": "8", "z": "y", "Z": "Y"}
    return [
        answer[:place] + following.get(answer[place], chr(ord(answer[place]) + 1)) + answer[place + 1 :]
        for place in sorted({places[0], places[-1]})
    ]


def report(name: str, problems: list[Problem], reward: Math) -> None:
    unusable, rejected, accepted, changed = 0, 0, 0, 0
    for problem in problems:
        row = Row(name, "", {"answer": problem.reference})
        answers = [problem.answer, *changes(problem.answer)]
        own, *others = reward.score(
            Batch([Completion(row, problem.before + a + problem.after) for a in answers])
        )
        if own is None:
            unusable += 1
            print(f"  unusable: {problem.answer}")
            continue
        changed += len(others)
        if own != 1:
            rejected += 1
            print(f"  rejected: {problem.answer}")
        for answer, score in zip(answers[1:], others, strict=True):
            if score != 0:
                accepted += 1
                print(f"  accepted: {answer} for {problem.answer}")
    print(
        f"{name}: {unusable} of {len(problems)} references unusable, "
        f"{rejected} of {len(problems) - unusable} right solutions rejected, "
        f"{accepted} of {changed} changed ones accepted"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the math reward's two error rates.")
    parser.add_argument("folder", type=Path, help="holds math/ and gsm8k/")
    folder = parser.parse_args().folder
    with closing(Math()) as reward:
        for name, read in (("math", math_problems), ("gsm8k", gsm8k_problems)):
            report(name, list(read(folder / name)), reward)


if __name__ == "__main__":
    main()
