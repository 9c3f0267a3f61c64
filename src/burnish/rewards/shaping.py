"""The built-in rewards for length and repetition. All count tokens, not characters."""

import math
from collections.abc import Iterable
from typing import Annotated

from pydantic import Field, validate_call

from burnish.config.fields import Count, Number, Positive
from burnish.data.row import Row
from burnish.errors import InputError
from burnish.rewards.base import Batch, Reward, RewardContext, Score
from burnish.rewards.math_reward import Math


class Cosine(Reward):
    """A right answer earns more the shorter it is, and a wrong one costs more the shorter it is."""

    @validate_call
    def __init__(
        self,
        max_length: Count | None = None,
        min_correct: Number = 0.5,
        max_correct: Number = 1.0,
        min_wrong: Number = -1.0,
        max_wrong: Number = -0.5,
        column: str = "answer",
        timeout: Positive = 5.0,
    ) -> None:
        self._math, self._length = Math(column, timeout), max_length
        self._shortest_and_longest = {1.0: (max_correct, min_correct), 0.0: (min_wrong, max_wrong)}
        if max(min_wrong, max_wrong) >= min(min_correct, max_correct):
            raise InputError(
                "The reward 'cosine' would pay some wrong answers as much as right ones. "
                "Put min_wrong and max_wrong below min_correct and max_correct."
            )

    def check(self, rows: Iterable[Row]) -> list[str]:
        self._math.name = self.name
        return self._math.check(rows)

    def start(self, context: RewardContext) -> list[str]:
        self._length = self._length or context.max_new_tokens
        shortest, longest = self._shortest_and_longest[0.0]
        if shortest <= longest:
            return []
        return [
            f"The reward '{self.name}' has min_wrong above max_wrong, so giving up early pays. Swap them."
        ]

    def score(self, batch: Batch) -> list[Score]:
        assert self._length, "start comes first"
        scores: list[Score] = []
        for completion, verdict in zip(batch.completions, self._math.score(batch), strict=True):
            if isinstance(verdict, float):
                batch.log_metric(f"rewards/{self.name}/accuracy", verdict)
                shortest, longest = self._shortest_and_longest[verdict]
                brevity = (1 + math.cos(math.pi * min(len(completion.ids) / self._length, 1))) / 2
                verdict = longest + brevity * (shortest - longest)
            scores.append(verdict)
        return scores

    def close(self) -> None:
        self._math.close()


class Repetition(Reward):
    """`max_penalty` times the share of a completion's n-grams that came before."""

    @validate_call
    def __init__(self, ngram_size: Count = 3, max_penalty: Annotated[Number, Field(lt=0)] = -1.0) -> None:
        self._size, self._penalty = ngram_size, max_penalty

    def score(self, batch: Batch) -> list[Score]:
        scores: list[Score] = []
        for completion in batch.completions:
            ngrams = list(zip(*(completion.ids[start:] for start in range(self._size)), strict=False))
            repeats = len(ngrams) - len(set(ngrams))
            scores.append(self._penalty * repeats / len(ngrams) if repeats else 0.0)
        return scores


class Overlong(Reward):
    """0 until the last `buffer` tokens before `max_length`, and then falling evenly to -1."""

    @validate_call
    def __init__(self, max_length: Count | None = None, buffer: Count | None = None) -> None:
        self._length, self._buffer = max_length, buffer

    def start(self, context: RewardContext) -> list[str]:
        self._length = self._length or context.max_new_tokens
        self._buffer = self._buffer or max(1, self._length // 5)
        if not 0 <= self._length - self._buffer < context.max_new_tokens:
            raise InputError(
                f"The reward '{self.name}' would begin at token {self._length - self._buffer}, outside the "
                f"{context.max_new_tokens} of max_new_tokens. Change its max_length or its buffer."
            )
        return []

    def score(self, batch: Batch) -> list[Score]:
        assert self._length and self._buffer, "start comes first"
        free = self._length - self._buffer
        return [
            max(-1.0, min(0.0, (free - len(completion.ids)) / self._buffer))
            for completion in batch.completions
        ]
