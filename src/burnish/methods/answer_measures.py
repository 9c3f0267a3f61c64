"""What `burnish eval` reports for sampled answers, and where a gain in accuracy comes from.

A reward can miss a right answer because it came after the token limit, or in another format. Learning
to avoid that is useful, but it is not getting more answers right, so the three are told apart.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from decimal import Decimal
from statistics import fmean
from typing import Any

from burnish.data.prompts import Prompt
from burnish.errors import InputError
from burnish.methods.collector import Collector
from burnish.methods.intervals import Measure, paired_mean, paired_share, per_prompt
from burnish.rewards.base import Batch, Completion, Score, TrainerState
from burnish.rewards.math_reward import Math
from burnish.rewards.references import reference_answer
from burnish.rewards.suite import RewardSuite, Scores

_LONGER = 3  # times max_new_tokens, for a second look at an answer that was cut off
_CAUSES = ("correctness", "format", "finishing")


@dataclass(frozen=True)
class Side:
    """One model's answers."""

    greedy: Scores
    completions: Sequence[Completion]
    sampled: Scores | None
    faults: dict[int, str]  # one of the causes, for each row that it got wrong and the other may have right


def answer(
    collector: Collector,
    prompts: Sequence[Prompt],
    samples: int,
    seed: int,
    state: TrainerState,
    other: Side | None,
) -> Side:
    """`other` is the other model's side, if it is known."""
    rewards, first = collector.rewards, collector.greedy(prompts, state)
    batch, greedy = first.batch, first.scores
    sampled = collector.sampled(prompts, samples, seed, state).scores if samples else None
    cap = _LONGER * collector.sampling.max_new_tokens
    if collector.context_length:
        cap = min(cap, collector.context_length - max(len(prompt.ids) for prompt in prompts))
    task = rewards.accuracy_reward(greedy) or ""
    wrong = [row for row, score in enumerate(greedy.by_reward.get(task, ())) if score == 0]
    if other and other.greedy.is_binary(task):  # a row that both missed is no gain or loss: it needs no cause
        wrong = [row for row in wrong if other.greedy.by_reward[task][row] == 1]
    cut_off = [row for row in wrong if not batch.completions[row].finished]
    faults = {}
    with closing(Math(rewards.answer_column)) as math:
        for row in set(wrong) - set(cut_off):
            faults[row] = "format" if _holds_answer(batch.completions[row], math) else "correctness"
        if cut_off:
            longer = collector.greedy([prompts[row] for row in cut_off], state, cap)
            for row, completion, score in zip(
                cut_off, longer.batch.completions, longer.scores.by_reward[task], strict=True
            ):
                is_wrong = completion.finished and score != 1 and not _holds_answer(completion, math)
                faults[row] = "correctness" if is_wrong else "finishing"
    return Side(greedy, batch.completions, sampled, faults)


def compare_answers(
    before: Side, after: Side, rewards: RewardSuite, keys: Sequence[int]
) -> tuple[dict[str, Measure], list[str]]:
    rewards.require_task()
    sides, task = (before, after), rewards.accuracy_reward(after.greedy) or ""
    is_binary = task == rewards.accuracy_reward(before.greedy)
    sampled = [side.sampled for side in sides if side.sampled]
    notes = before.greedy.failure_warnings("starting") + after.greedy.failure_warnings("trained")
    measures: dict[str, Measure] = {}

    def add(name: str, was: Sequence[Score], now: Sequence[Score], is_share: bool = True) -> None:
        """Rows that either side has no score for are left out."""
        rows = [row for row in zip(keys, was, now, strict=True) if _is_number(row[1]) and _is_number(row[2])]
        if rows:
            kept, *columns = zip(*rows, strict=True)
            first, second = (per_prompt(kept, column) for column in columns)
            measures[name] = paired_share(first, second) if is_share else paired_mean(first, second)

    def per_row(scores: Sequence[Score], combine: Callable[[list[Any]], float]) -> list[Score]:
        size = len(scores) // len(keys)
        parts = (
            list(filter(_is_number, scores[start : start + size])) for start in range(0, len(scores), size)
        )
        return [combine(part) if part else None for part in parts]

    if is_binary:
        was, now = (side.greedy.by_reward[task] for side in sides)
        add("greedy accuracy", was, now)
        for cause in _CAUSES:
            add(name := f"gain from {cause}", _thanks_to(cause, was, after), _thanks_to(cause, now, before))
            if share := measures.get(name):
                measures[name] = replace(share, before=0.0, after=share.change)
        notes.append(f"An answer is right when the reward '{task}' gives it 1.")
        if rewards.answer_column not in after.completions[0].row.columns and not rewards.environment:
            notes.append("With no 'answer' column, a gain from format is counted under correctness.")
    add("greedy reward", before.greedy.totals, after.greedy.totals, False)
    if sampled:
        count = len(sampled[0].totals) // len(keys)
        for name, combine in (("sampled accuracy", fmean), (f"pass@{count}", max)) if is_binary else ():
            add(
                name,
                per_row(sampled[0].by_reward[task], combine),
                per_row(sampled[1].by_reward[task], combine),
            )
        add("sampled reward", per_row(sampled[0].totals, fmean), per_row(sampled[1].totals, fmean), False)
    names = [name for name in before.greedy.by_reward if name in after.greedy.by_reward]
    names.sort(key=lambda name: name != task)  # accuracy is shown under the first name that has its values
    is_obvious = len(names) == 1 and (names == rewards.graders if is_binary else not rewards.task)
    for name in () if is_obvious else names:
        is_share = all(side.greedy.is_binary(name) for side in sides)
        add(f"reward '{name}'", before.greedy.by_reward[name], after.greedy.by_reward[name], is_share)
    for name, value in (("finished", lambda c: float(c.finished)), ("length", lambda c: float(len(c.ids)))):
        add(
            name,
            list(map(value, before.completions)),
            list(map(value, after.completions)),
            name == "finished",
        )

    deciding = "greedy reward"
    if is_binary and rewards.deciding == task:
        deciding = "greedy accuracy"
    elif rewards.task:
        deciding = f"reward '{rewards.task}'"
    elif len(names) > 1:
        notes.append(
            "The verdict rests on the rewards' weighted sum. To rest it on one, name it as task_reward."
        )
    if deciding not in measures:
        raise InputError(
            f"No held-out row was scored for both models, in {deciding}. {' '.join(notes)} Check the rewards."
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
