"""Whether a run ends with its groups tied, and if so, whether that is at the top."""

from dataclasses import dataclass

import numpy as np

from burnish.doctor.run_log import SUSTAINED, RunLog
from burnish.logs.log import Series


@dataclass(frozen=True)
class Plateau:
    steps: tuple[int, int]
    level: float
    top: float | None  # the best reward that the log shows to be possible
    is_solved: bool


def stalled_part(tied: Series) -> Series | None:
    """The records at the end of which nine in ten were tied, if they are a fifth of the run."""
    share_from = np.cumsum(tied.values[::-1])[::-1] / np.arange(len(tied), 0, -1)  # each record to the end
    stalled = tied[np.logical_or.accumulate((share_from >= 0.9) & (tied.values > 0.85))]
    return stalled if len(stalled) >= max(min(2 * SUSTAINED, len(tied)), SUSTAINED, len(tied) / 5) else None


def find_plateau(run: RunLog) -> Plateau | None:
    """A mean reward counts as the top if it is about 1 or more, and nothing in the log is higher."""
    log, reward = run.log, run.log[run.trained]
    if (
        run.sign < 0
        or run.stage == "before"
        or run.has_ranks
        or run.learns_from_ties
        or len(reward) < SUSTAINED
    ):
        return None
    stalled = (
        stalled_part(run.ties[1]) if run.ties else _constant_end(reward, run.direction(run.trained) == 1)
    )
    if not stalled or not (late := reward[reward.steps >= stalled.steps[0]].tail(0.5, SUSTAINED)):
        return None
    top = max(float(reward.values.max()), float(log["reward_max"].values.max(initial=-np.inf)))
    is_solved = late.mean >= 0.9 * max(top, 1.0)
    if solved := log["frac_groups_solved"]:
        is_solved = solved.tail(0.1, 3).mean >= 0.8
    if run.task and (task := log[run.task]):
        best = float(task.values.max())
        is_solved = task.tail(0.1, SUSTAINED).mean >= 0.9 * (
            100 if run.task == "accuracy" and best > 1 else max(best, 1)
        )
    elif any(
        not log[part].tail(0.25).values.any()
        for n in log.rewards
        if (part := f"rewards/{n}/mean") not in run.forms
    ):
        is_solved = False
    return Plateau(stalled.span, late.mean, top if top > late.mean + 0.05 * abs(top) else None, is_solved)


def _constant_end(reward: Series, is_rising: bool) -> Series | None:
    """Without a record of ties, a mean reward that all but never moves shows them."""
    late = reward.tail(0.5, 2 * SUSTAINED)
    is_floor = reward.values.min() == 0 and late.mean < 0.1 and not is_rising
    if is_floor and (late.values == 0).mean() >= 0.6 and len(late) >= 2 * SUSTAINED:  # with a rare success
        return late
    level = reward.tail(0.2, SUSTAINED).median
    is_level = np.abs(reward.values - level) <= (0.03 if 0.98 < level <= 1 else 0)
    return stalled_part(Series(reward.steps, is_level.astype(float)))
