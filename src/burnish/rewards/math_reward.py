"""The built-in `math` reward. math-verify does the grading, in a process that can be killed.

Its own time limit is an alarm signal, which works only on the main thread and cannot interrupt a
power tower.
"""

import json
import queue
import re
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import IO

from pydantic import PositiveFloat, validate_call

from burnish.data.row import Row
from burnish.errors import RunFailed
from burnish.rewards.base import Batch, Failure, Reward, Score
from burnish.rewards.references import check_references, reference_answer

_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,15}")
_LATEX_WORDS = re.compile(r"\\(text\w*|mathrm|mbox|operatorname)\s*\{[^}]*\}|\\[A-Za-z]+")
_PROSE = re.compile(r"[^\W\d_]{2,}\s+[^\W\d_]{2,}|[^\W\d_]{5,}\s|\s[^\W\d_]{5,}")
_START_SECONDS = 120


class Math(Reward):
    """1 if the completion's final answer equals the reference, mathematically."""

    name = "math"

    @validate_call
    def __init__(self, column: str = "answer", timeout: PositiveFloat = 5.0) -> None:
        self.column, self._timeout = column, timeout
        self._grader = Grader()
        self._usable: dict[str, bool] = {}

    def check(self, rows: Iterable[Row]) -> list[str]:
        return check_references(rows, self.column, self.name, self._is_usable)

    def score(self, batch: Batch) -> list[Score]:
        verdicts: dict[tuple[str | None, str], bool | Failure | None] = {}
        scores: list[Score] = []
        timeouts = 0
        for attempt in batch.attempts:
            answer = reference_answer(attempt.row, self.column)
            if answer is None or not self._is_usable(answer):
                scores.append(None)
                continue
            if (answer, attempt.text) not in verdicts:
                verdicts[answer, attempt.text] = self._grader.grade(answer, attempt.text, self._timeout)
            verdict = verdicts[answer, attempt.text]
            timeouts += verdict is None
            scores.append(
                verdict if isinstance(verdict, Failure) else float(bool(verdict))
            )  # stalling never pays
        batch.log_count(f"rewards/{self.name}/timeouts", timeouts)
        return scores

    def close(self) -> None:
        self._grader.close()

    def _is_usable(self, answer: str) -> bool:
        """Whether the reference is mathematics, and passes against itself."""
        if _WHOLE_NUMBER.fullmatch(answer):
            return True
        if answer not in self._usable:
            self._usable[answer] = (
                not _is_prose(answer) and self._grader.grade(answer, None, max(self._timeout, 5)) is True
            )
        return self._usable[answer]


def _is_prose(answer: str) -> bool:
    """Words with no boxed result. LaTeX would read "see above" as a product of eight variables."""
    return "\\boxed" not in answer and bool(_PROSE.search(_LATEX_WORDS.sub(" ", answer)))


class Grader:
    """The worker process. It starts on first use, and again after it was killed."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._replies: queue.SimpleQueue[str] = queue.SimpleQueue()

    def grade(self, reference: str, completion: str | None, timeout: float) -> bool | Failure | None:
        """The verdict, or None if time ran out. With no completion, the reference meets itself."""
        requests = (self._process or self._start()).stdin
        assert requests is not None
        with suppress(OSError):  # a dead worker shows as an empty reply
            print(json.dumps([reference, completion]), file=requests, flush=True)
        reply = self._reply(timeout)
        if not reply:
            self.close()
            return None if reply is None else Failure("the grading process died")
        verdict = json.loads(reply)
        return Failure(verdict) if isinstance(verdict, str) else verdict

    def close(self) -> None:
        if self._process:
            self._process.kill()
            with suppress(OSError), self._process:  # closes the pipes and waits
                self._process = None

    def _start(self) -> "subprocess.Popen[str]":
        # -P: a math.py or json.py in the user's folder must not stand in for the real one.
        command = [sys.executable, "-P", "-m", "burnish.rewards.math_worker"]
        pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
        process = self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=nowhere, text=True
        )
        self._replies = queue.SimpleQueue()
        threading.Thread(target=_forward, args=(process.stdout, self._replies), daemon=True).start()
        if not self._reply(_START_SECONDS):
            self.close()
            raise RunFailed(f"The math grader did not start. To see why, run: {' '.join(command)}")
        return process

    def _reply(self, timeout: float) -> str | None:
        try:
            return self._replies.get(timeout=timeout)
        except queue.Empty:
            return None


def _forward(lines: IO[str], replies: "queue.SimpleQueue[str]") -> None:
    with suppress(ValueError):  # closed under us
        for line in lines:
            replies.put(line)
    replies.put("")
