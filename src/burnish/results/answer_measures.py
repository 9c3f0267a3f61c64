"""What `burnish eval` reports for sampled answers, and where a gain in accuracy comes from.

A reward can miss a right answer because it came after the token limit, or in another format. Learning
to avoid that is useful, but it is not getting more answers right, so the three are told apart.
"""

import random
import re
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from decimal import Decimal
from statistics import fmean
from typing import Any, Protocol

from burnish.core.rollouts import Sampling
from burnish.data.prompts import Prompt
from burnish.errors import InputError, counted
from burnish.methods.intervals import Measure, found, mean_of, ratio_of
from burnish.methods.rollouts import ScoredRollouts
from burnish.rewards.base import Batch, Completion, Graded, Score, TrainerState
from burnish.rewards.math_reward import Math
from burnish.rewards.references import reference_answer
from burnish.rewards.suite import RewardSuite, Scores

# A second look lets an answer that was cut off run to this many times max_new_tokens, in so many rows.
_LONGER, _SECOND_LOOKS = 3, 16
_CAUSES, _UNKNOWN = ("correctness", "format", "finishing"), "an unknown cause"


class Answerer(Protocol):
    rewards: RewardSuite
    sampling: Sampling

    def greedy(
        self, prompts: Sequence[Prompt], state: TrainerState, max_new_tokens: int | None = None
    ) -> ScoredRollouts: ...

    def sampled(
        self, prompts: Sequence[Prompt], count: int, seed: int, state: TrainerState
    ) -> ScoredRollouts: ...


@dataclass(frozen=True)
class Side:
    """One model's answers."""

    name: str
    prompts: Sequence[Prompt]
    first: ScoredRollouts  # greedy
    sampled: Scores | None
    faults: dict[int, str] = field(default_factory=dict)  # a cause for each row that only the other has right

    @property
    def greedy(self) -> Scores:
        return self.first.scores

    @property
    def completions(self) -> Sequence[Completion]:
        return self.first.batch.completions


def find_faults(
    side: Side, other: Side, answerer: Answerer, state: TrainerState, announce: Callable[[int], None]
) -> Side:
    """Why this model missed the rows that the other got right. `announce` is told of any further answers."""
    rewards = answerer.rewards
    task = rewards.accuracy_reward(side.greedy)
    if task is None or task != rewards.accuracy_reward(other.greedy):
        return side
    scores = zip(side.greedy.by_reward[task], other.greedy.by_reward[task], strict=True)
    wrong = [row for row, pair in enumerate(scores) if pair == (0, 1)]
    cut_off = [row for row in wrong if not side.completions[row].finished]
    faults = dict.fromkeys(cut_off, _UNKNOWN)
    with closing(Math(rewards.answer_column)) as math:

        def is_right_in_other_form(completion: Completion, score: Score) -> bool:
            """A reward for fields or labels has read the answer already: "not spam" does not hold "spam"."""
            return not isinstance(score, Graded) and _holds_answer(completion, math)

        for row in set(wrong) - set(cut_off):
            is_right = is_right_in_other_form(side.completions[row], side.greedy.by_reward[task][row])
            faults[row] = "format" if is_right else "correctness"
        if again := sorted(random.Random(0).sample(cut_off, min(len(cut_off), _SECOND_LOOKS))):
            announce(len(again))
            cap = _LONGER * answerer.sampling.max_new_tokens
            longer = answerer.greedy([side.prompts[row] for row in again], state, cap)
            for row, completion, score in zip(
                again, longer.batch.completions, longer.scores.by_reward[task], strict=True
            ):
                is_wrong = (
                    completion.finished and score != 1 and not is_right_in_other_form(completion, score)
                )
                faults[row] = "correctness" if is_wrong else "finishing"
    return replace(side, faults=faults)


def compare_answers(
    sides: Sequence[Side], rewards: RewardSuite, keys: Sequence[int]
) -> tuple[dict[str, Measure], list[str]]:
    """For one model, or for two. The measure that decides comes first."""
    rewards.require_task()
    task = rewards.accuracy_reward(sides[-1].greedy) or ""
    is_binary = task == rewards.accuracy_reward(sides[0].greedy)
    whose = {"start": "starting"}
    notes = [note for side in sides for note in side.greedy.failure_warnings(whose.get(side.name, side.name))]
    every: dict[str, Measure | None] = {}
    if is_binary:
        every["greedy accuracy"] = mean_of(
            keys, *(side.greedy.by_reward[task] for side in sides), is_share=True
        )
        notes.append(f"An answer is right when the reward '{task}' gives it 1.")
    if is_binary and len(sides) == 2:
        every |= _gains(*sides, task=task, keys=keys, notes=notes)
        if rewards.answer_column not in sides[0].completions[0].row.columns and not rewards.environment:
            notes.append("With no 'answer' column, a gain from format is counted under correctness.")
    names = [name for name in sides[0].greedy.by_reward if name in sides[-1].greedy.by_reward]
    names.sort(key=lambda name: name != task)  # accuracy is shown under the first name that has its values
    named = rewards.task or (rewards.deciding if rewards.deciding in rewards.with_partial_credit else None)
    if rewards.task or names != [named]:
        every["greedy reward"] = mean_of(keys, *(side.greedy.totals for side in sides))
    if sampled := [side.sampled for side in sides if side.sampled]:
        every |= _of_samples(sampled, task if is_binary else None, keys)
    is_obvious = len(names) == 1 and (names == rewards.graders if is_binary else not named)
    for name in names:
        if not is_obvious:
            is_share = (
                all(side.greedy.is_binary(name) for side in sides) and name not in rewards.with_partial_credit
            )
            every[f"reward '{name}'"] = mean_of(
                keys, *(side.greedy.by_reward[name] for side in sides), is_share=is_share
            )
        parts = [side.greedy.parts(name) for side in sides]
        for part in (part for part in parts[0] if part in parts[-1]):
            every[f"{name}/{part}"] = ratio_of(keys, *(each[part] for each in parts))
    every["finished"] = mean_of(
        keys, *([float(c.finished) for c in s.completions] for s in sides), is_share=True
    )
    every["length"] = mean_of(keys, *([float(len(c.ids)) for c in s.completions] for s in sides))

    measures, deciding = found(every), "greedy reward"
    if is_binary and rewards.deciding == task:
        deciding = "greedy accuracy"
    elif named:
        deciding = f"reward '{named}'"
    elif len(names) > 1:
        notes.append(
            "The verdict rests on the rewards' weighted sum. To rest it on one, name it as task_reward."
        )
    if deciding not in measures:
        raise InputError(
            f"No held-out row was scored{' for both models' * (len(sides) > 1)}, in {deciding}. "
            f"{' '.join(notes)} Check the rewards."
        )
    lead = measures[deciding]
    measures = {deciding: lead} | measures
    accuracy, correctness = measures.get("greedy accuracy"), measures.get("gain from correctness")
    if missing := len(set(keys)) - lead.prompts:
        notes.append(f"{missing} of {len(set(keys))} prompts are left out, because a side was not scored.")
    if accuracy and lead.direction > 0 >= accuracy.direction:
        notes.append(f"The reward '{task}' did not clearly rise, so the gain may be all from the others.")
    elif correctness and lead.direction > 0 >= correctness.direction:
        notes.append("The gain in correctness alone is not clear: the rest is from format or from finishing.")
    return measures, notes


def _gains(
    before: Side, after: Side, *, task: str, keys: Sequence[int], notes: list[str]
) -> dict[str, Measure]:
    """The change in accuracy, by cause."""
    unknown = sum(fault == _UNKNOWN for side in (before, after) for fault in side.faults.values())
    if unknown:
        notes.append(
            f"The cause is unknown for {counted(unknown, 'answer')} that max_new_tokens cut off, since "
            f"at most {_SECOND_LOOKS} of each model's are tried again with a higher limit."
        )
    was, now = (side.greedy.by_reward[task] for side in (before, after))
    shares = {
        f"gain from {cause}": mean_of(
            keys, _thanks_to(cause, was, after), _thanks_to(cause, now, before), is_share=True
        )
        for cause in (*_CAUSES, *[_UNKNOWN] * bool(unknown))
    }
    return {name: replace(s, before=0.0, after=s.change or 0.0) for name, s in found(shares).items()}


def _of_samples(sides: Sequence[Scores], task: str | None, keys: Sequence[int]) -> dict[str, Measure | None]:
    count = len(sides[0].totals) // len(keys)

    def per_row(scores: Sequence[Score], combine: Callable[[list[Any]], float]) -> list[Score]:
        rows = (
            list(filter(_is_number, scores[start : start + count])) for start in range(0, len(scores), count)
        )
        return [combine(row) if row else None for row in rows]

    measures = {
        name: mean_of(keys, *(per_row(side.by_reward[task], combine) for side in sides), is_share=True)
        for name, combine in (("sampled accuracy", fmean), (f"pass@{count}", max))
        if task
    }
    return measures | {"sampled reward": mean_of(keys, *(per_row(side.totals, fmean) for side in sides))}


def _thanks_to(cause: str, scores: Sequence[Score], other: Side) -> list[Score]:
    """1 for each row that this side has right and the other missed for this cause. The causes add up."""
    return [
        float(score == 1 and other.faults.get(row) == cause) if _is_number(score) else None
        for row, score in enumerate(scores)
    ]


def _holds_answer(completion: Completion, math: Math) -> bool:
    """Whether the answer is right when format is set aside: as mathematics, or as the words that
    open or close its last line."""
    if not isinstance(completion.row.columns.get(math.column), str | int | float | Decimal):
        return False
    reference = reference_answer(completion.row, math.column)
    if reference is None:
        return False
    if re.search(r"\d|\\", reference):
        return math.score(Batch([completion])) == [1.0]
    lines = re.sub(r"</?\w+>", " ", completion.text).strip().splitlines()
    ending = re.findall(r"\w+", lines[-1].casefold()) if lines else []
    words = re.findall(r"\w+", reference.casefold())
    return bool(words) and words in (ending[-len(words) :], ending[: len(words)])


def _is_number(score: Any) -> bool:
    return isinstance(score, float)
