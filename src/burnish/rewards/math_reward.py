"""The built-in `math` reward."""

import re
from collections.abc import Iterable

from pydantic import PositiveFloat, validate_call

from burnish.data.row import Row
from burnish.rewards.base import Batch, Failure, Reward, Score
from burnish.rewards.math_worker import Grader
from burnish.rewards.reasoning import final_answer
from burnish.rewards.references import check_references, reference_answer

_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,15}")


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
        verdicts: dict[tuple[str, str], bool | Failure | None] = {}
        scores: list[Score] = []
        timeouts = 0
        for completion in batch.completions:
            reference = reference_answer(completion.row, self.column)
            if reference is None or not self._is_usable(reference):
                scores.append(None)
                continue
            answer = final_answer(completion.text, completion.delimiters)
            if (reference, answer) not in verdicts:
                verdicts[reference, answer] = self._grader.grade(reference, answer, self._timeout)
            verdict = verdicts[reference, answer]
            timeouts += verdict is None
            scores.append(
                verdict if isinstance(verdict, Failure) else float(bool(verdict))
            )  # stalling never pays
        batch.log_count(f"rewards/{self.name}/timeouts", timeouts)
        return scores

    def close(self) -> None:
        self._grader.close()

    def _is_usable(self, reference: str) -> bool:
        if _WHOLE_NUMBER.fullmatch(reference):
            return True
        if reference not in self._usable:
            self._usable[reference] = self._grader.grade(reference, None, max(self._timeout, 5)) is True
        return self._usable[reference]
