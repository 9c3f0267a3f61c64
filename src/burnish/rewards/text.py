"""The built-in rewards that compare text: `exact` and `regex`."""

import re
from collections.abc import Iterable

from pydantic import validate_call

from burnish.data.row import Row
from burnish.rewards.base import Batch, Completion, Reward, Score
from burnish.rewards.reasoning import final_answer, names_reasoning
from burnish.rewards.references import check_references, reference_answer


class Exact(Reward):
    """1 if the answer, or the last part that `extract` matches, is the reference."""

    @validate_call
    def __init__(self, column: str = "answer", extract: str | None = None, ignore_case: bool = False) -> None:
        self.column, self._ignore_case = column, ignore_case
        self._extract = re.compile(extract, re.DOTALL) if extract else None

    def check(self, rows: Iterable[Row]) -> list[str]:
        return check_references(rows, self.column, self.name)

    def score(self, batch: Batch) -> list[Score]:
        return [self._score(completion) for completion in batch.completions]

    def _score(self, completion: Completion) -> Score:
        answer = reference_answer(completion.row, self.column)
        if answer is None:
            return None
        own, pattern = completion.delimiters, self._extract.pattern if self._extract else ""
        answer, text = final_answer(answer, own, answer), completion.text
        if not names_reasoning(pattern, own):
            text = final_answer(text, own, pattern + answer)
        if self._extract:
            matches = list(self._extract.finditer(text))
            text = (matches[-1][min(1, self._extract.groups)] or "") if matches else ""
        return float(self._words(text) == self._words(answer))

    def _words(self, text: str) -> list[str]:
        return (text.casefold() if self._ignore_case else text).split()


class Regex(Reward):
    """1 if `pattern` is found in the answer or, with `full`, matches all of it."""

    @validate_call
    def __init__(
        self, pattern: str, full: bool = False, ignore_case: bool = False, reasoning: bool | None = None
    ) -> None:
        self._pattern = re.compile(pattern, re.DOTALL | (re.IGNORECASE if ignore_case else 0))
        self._full, self._reasoning = full, reasoning

    def score(self, batch: Batch) -> list[Score]:
        match = self._pattern.fullmatch if self._full else self._pattern.search
        return [float(match(self._text(completion).strip()) is not None) for completion in batch.completions]

    def _text(self, completion: Completion) -> str:
        pattern, own = self._pattern.pattern, completion.delimiters
        is_whole = names_reasoning(pattern, own) if self._reasoning is None else self._reasoning
        return completion.text if is_whole else final_answer(completion.text, own, pattern)
