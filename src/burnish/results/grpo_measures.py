"""What `burnish eval` reports for GRPO, and where a gain in accuracy comes from.

A reward can miss a right answer because it came after the token limit, or in another format. Learning
to avoid that is useful, but it is not getting more answers right, so the three are told apart.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from burnish.data.prompts import Prompt
from burnish.errors import InputError
from burnish.methods.grpo import Grpo
from burnish.results.intervals import Measure, paired_mean, paired_share
from burnish.rewards.base import Attempt, Batch, Score, TrainerState
from burnish.rewards.math_reward import Math
from burnish.rewards.references import reference_answer
from burnish.rewards.suite import RewardSuite, Scores

LONGER = 3  # times max_new_tokens, for a second look at an answer that was cut off
_CAUSES = ("correctness", "format", "finishing")


@dataclass(frozen=True)
class Side:
    """One model's answers."""

    greedy: Scores
    attempts: Sequence[Attempt]
    sampled: Scores | None
    faults: dict[int, str]  # for each row that it got wrong, one of the causes


def answer(
    method: Grpo, rewards: RewardSuite, prompts: Sequence[Prompt], samples: int, cap: int, state: TrainerState
) -> Side:
    """`cap` is the token limit for the second look."""
    _, batch, greedy = method.greedy(prompts, state)
    sampled = method.sampled(prompts, samples, state) if samples else None
    scores = greedy.by_reward[rewards.task]
    wrong = [row for row, score in enumerate(scores) if score == 0] if greedy.is_binary(rewards.task) else []
    cut_off = [row for row in wrong if not batch.attempts[row].finished]
    faults = {}
    with closing(Math(rewards.answer_column)) as math:
        for row in set(wrong) - set(cut_off):
            faults[row] = "format" if _holds_answer(batch.attempts[row], math) else "correctness"
        if cut_off:
            _, longer, rescored = method.greedy([prompts[row] for row in cut_off], state, cap)
            for row, attempt, score in zip(
                cut_off, longer.attempts, rescored.by_reward[rewards.task], strict=True
            ):
                is_wrong = attempt.finished and score != 1 and not _holds_answer(attempt, math)
                faults[row] = "correctness" if is_wrong else "finishing"
    return Side(greedy, batch.attempts, sampled, faults)


def grpo_measures(before: Side, after: Side, rewards: RewardSuite) -> tuple[dict[str, Measure], list[str]]:
    task, rows = rewards.task, len(after.attempts)
    is_binary = before.greedy.is_binary(task) and after.greedy.is_binary(task)
    measures: dict[str, Measure] = {}
    notes = [warning for side in (before, after) for warning in side.greedy.failure_warnings()]

    def add(name: str, values: Callable[[Side], Sequence[Any]], is_share: bool = False) -> None:
        """Rows that either side has no score for are left out."""
        pairs = [
            pair for pair in zip(values(before), values(after), strict=True) if all(map(_is_number, pair))
        ]
        if pairs:
            measures[name] = (paired_share if is_share else paired_mean)(*zip(*pairs, strict=True))

    def groups(
        side: Side, scores: Callable[[Scores], Sequence[Score]], combine: Callable[..., float]
    ) -> list[Any]:
        assert side.sampled is not None
        flat, size = scores(side.sampled), len(side.sampled.totals) // rows
        parts = (
            [s for s in flat[start : start + size] if _is_number(s)] for start in range(0, len(flat), size)
        )
        return [combine(part) if part else None for part in parts]

    if is_binary:
        add("greedy accuracy", lambda side: side.greedy.by_reward[task], True)
        if "greedy accuracy" in measures:
            measures |= _causes(before, after, task)
            notes.append(f"An answer is right when the reward '{task}' gives it 1.")
        if rewards.answer_column not in after.attempts[0].row.columns:
            notes.append("With no 'answer' column, a gain from format is counted under correctness.")
    add("greedy reward", lambda side: side.greedy.totals)
    if not measures:
        raise InputError(f"No held-out row was scored for both models. {' '.join(notes)} Check the rewards.")
    if after.sampled and is_binary:
        add("sampled accuracy", lambda side: groups(side, lambda s: s.by_reward[task], _mean), True)
        add(
            f"pass@{len(after.sampled.totals) // rows}",
            lambda side: groups(side, lambda s: s.by_reward[task], max),
            True,
        )
    if after.sampled:
        add("sampled reward", lambda side: groups(side, lambda s: s.totals, _mean))
    for name in rewards.names if len(rewards.names) > 1 else ():
        is_share = before.greedy.is_binary(name) and after.greedy.is_binary(name)
        add(f"reward '{name}'", lambda side, name=name: side.greedy.by_reward[name], is_share)  # type: ignore[misc]
    add("finished", lambda side: [float(attempt.finished) for attempt in side.attempts], True)
    add("length", lambda side: [float(len(attempt.ids)) for attempt in side.attempts])

    lead = next(iter(measures.values()))
    if lead.rows < rows:
        notes.append(
            f"{rows - lead.rows} of {rows} rows are left out, because a side of them was not scored."
        )
    if (
        "gain from correctness" in measures
        and lead.direction > 0 >= measures["gain from correctness"].direction
    ):
        notes.append(
            "The gain in correctness alone is not clear: the rest comes from format or from finishing."
        )
    return measures, notes


def _causes(before: Side, after: Side, task: str) -> dict[str, Measure]:
    """Each row that changed goes to the fault of the side that missed it. The three add up to the change."""
    pairs = enumerate(zip(before.greedy.by_reward[task], after.greedy.by_reward[task], strict=True))
    scored = [(row, was, now) for row, (was, now) in pairs if _is_number(was) and _is_number(now)]
    measures = {}
    for cause in _CAUSES:
        lost = [float(was == 1 and after.faults.get(row) == cause) for row, was, _ in scored]
        gained = [float(now == 1 and before.faults.get(row) == cause) for row, _, now in scored]
        share = paired_share(lost, gained)
        measures[f"gain from {cause}"] = Measure(0.0, share.change, share.low, share.high, share.rows)
    return measures


def _holds_answer(attempt: Attempt, math: Math) -> bool:
    """Whether the answer is right when format is set aside: as mathematics, or as the words that
    open or close its last line."""
    if not isinstance(attempt.row.columns.get(math.column), str | int | float):
        return False
    reference = reference_answer(attempt.row, math.column)
    if reference is None:
        return False
    if re.search(r"\d|\\", reference):
        return math.score(Batch([attempt])) == [1.0]
    lines = re.sub(r"</?\w+>", " ", attempt.text).strip().splitlines()
    ending = re.findall(r"\w+", lines[-1].casefold()) if lines else []
    words = re.findall(r"\w+", reference.casefold())
    return bool(words) and words in (ending[-len(words) :], ending[: len(words)])


def _is_number(score: Any) -> bool:
    return isinstance(score, float)


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)
