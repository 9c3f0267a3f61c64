"""Scores 1 if the program in a completion passes all of its row's tests."""

import os
import re
import secrets
import textwrap
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

from pydantic import Field, validate_call

from burnish.config.fields import Count, Integer, Positive
from burnish.data.row import Row, require_column
from burnish.errors import InputError, counted
from burnish.rewards.base import Batch, Completion, Failure, Reward, RewardContext, Score
from burnish.rewards.code.sandbox import NotStarted, Sandbox
from burnish.rewards.code.tests import Cases, read_tests, starter_code
from burnish.rewards.reasoning import final_answer

_FENCED = re.compile(r"^([ \t]*)```[ \t]*(\w*)[^\n]*\n(.*?)(?:^[ \t]*```|\Z)", re.DOTALL | re.MULTILINE)
_DEFINES = re.compile(r"^(async +def|def|class) +(?!test|Test)", re.MULTILINE)
_FUTURE = re.compile(r"^from __future__ import [\w ,]+\n", re.MULTILINE)  # it must come first
Job = tuple[str, str | Cases, str | None]  # the program, its tests, and the function that `check` is given


class Code(Reward):
    @validate_call
    def __init__(
        self,
        tests: str = "tests",
        timeout: Positive = 5.0,
        memory_mb: Annotated[Integer, Field(ge=64)] = 1024,
        output_kb: Count = 1024,
        concurrency: Count | None = None,
    ) -> None:
        self.column, self._concurrency = tests, concurrency or os.cpu_count() or 1
        self._limits = timeout, memory_mb << 20, output_kb << 10

    def reads(self, column: str) -> bool:
        return column in (self.column, "entry_point")

    def check(self, rows: Iterable[Row]) -> list[str]:
        require_column(rows, self.column, f"the reward '{self.name}'")
        lacking = [row.place for row in rows if read_tests(row, self.column) is None]
        if not lacking:
            return []
        count = counted(len(lacking), "row")
        return [f"The reward '{self.name}' leaves {count} without tests unscored, such as {lacking[0]}."]

    def start(self, context: RewardContext) -> list[str]:
        self._sandbox = Sandbox(*self._limits)
        score = self._score(("print(input())", (("1", "1"),), None))
        if score != 1:
            cause = score.reason if isinstance(score, Failure) else "a correct program failed in the sandbox"
            raise InputError(
                f"The reward '{self.name}' cannot run: {cause}. bubblewrap needs user namespaces. In Docker, "
                "add --security-opt seccomp=unconfined --security-opt apparmor=unconfined. On Ubuntu 24.04, "
                "give bwrap an AppArmor profile that allows userns."
            )
        return []

    def score(self, batch: Batch) -> list[Score]:
        jobs = list(map(self._job, batch.completions))
        different = list(dict.fromkeys(filter(None, jobs)))
        with ThreadPoolExecutor(self._concurrency) as pool:
            scores = dict(zip(different, pool.map(self._score, different), strict=True))
        return [scores[job] if job else None for job in jobs]

    def _job(self, completion: Completion) -> Job | None:
        row = completion.row
        if (tests := read_tests(row, self.column)) is None:
            return None
        program = program_in(final_answer(completion.text, completion.delimiters), isinstance(tests, str))
        entry_point = str(row.columns.get("entry_point") or "") or None
        starter = starter_code(row.columns.get("prompt", row.prompt)) if isinstance(tests, str) else ""
        if starter.endswith(":\n") and not program.lstrip("\n").startswith((" ", "\t")):
            starter += " " * 40 + "pass\n"  # the program has the whole function
        return "".join(_FUTURE.findall(program)) + starter + _FUTURE.sub("", program), tests, entry_point

    def _score(self, job: Job) -> Score:
        (program, tests, entry_point), token = job, secrets.token_hex()
        try:
            if not isinstance(tests, str):
                return float(all(self._prints(program, *case) for case in tests))
            given = {"program": program, "tests": tests, "entry_point": entry_point, "token": token}
            verdict = self._sandbox.run(given).verdict
        except NotStarted as error:
            return Failure(f"the sandbox did not start ({error})")
        if verdict == f"{token}:0".encode():
            return Failure(
                "the tests ran none of their assertions. For a function 'check', add a column 'entry_point'"
            )
        return float(verdict == f"{token}:1".encode())

    def _prints(self, program: str, typed: str, expected: str) -> bool:
        """The expected output never enters the sandbox."""
        outcome = self._sandbox.run({"program": program, "tests": None}, typed)
        return outcome.succeeded and _lines(outcome.output.decode(errors="replace")) == _lines(expected)


def program_in(answer: str, wants_definitions: bool) -> str:
    """The last block of Python, or the whole answer. A later block may only show a call, or its output."""
    if answer.count("```") == 1 and answer.lstrip("\n").startswith((" ", "\t")):  # a body, and its closing
        return answer.partition("```")[0]
    fenced = [
        (language.lower(), textwrap.dedent(code) if indent else code)
        for indent, language, code in _FENCED.findall(answer)
        if code.strip()
    ]
    blocks = [code for language, code in fenced if language.startswith("py")]
    blocks = blocks or [code for language, code in fenced if not language]
    defining = [code for code in blocks if wants_definitions and _DEFINES.search(code)]
    return (defining or blocks or [answer.partition("```")[0]])[-1]


def _lines(text: str) -> list[list[str]]:
    return [line.split() for line in text.strip().splitlines()]
