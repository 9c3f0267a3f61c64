"""`rollouts.max_staleness`: batches are sampled and scored while earlier ones are trained on.

A batch is begun by whatever weights the learner has at a fixed step, so timing decides nothing. The built-in
engine samples at once, since it reads the tensors that train. Servers sample on one thread, and rewards score
on another. Neither thread talks to other ranks.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from burnish.background import Lane
from burnish.core.rollouts import RolloutEngine
from burnish.learner.token_learner import TokenLearner
from burnish.logs.files import read_json, to_json
from burnish.methods.collector import Collector, Order, Share, joined_shares
from burnish.methods.rollouts import ScoredRollouts
from burnish.methods.stored_rollouts import read_share, stored_share
from burnish.rewards.base import Batch, Failure
from burnish.rewards.judge_api import Declined

_FILE = "rollouts-{}.json"
_SECONDS_TO_SAVE = 5  # that a run which is ending waits for batches under way


@dataclass(frozen=True)
class _Begun:
    version: int
    drawn: Future[Share]
    scored: Future[Share] | None  # None beyond the run's last step


class LookAhead:
    """A batch is known by the number of steps that come before it."""

    def __init__(self, collector: Collector, engine: RolloutEngine, learner: TokenLearner, lag: int) -> None:
        """A batch is drawn at most `lag` steps before it is trained on."""
        self._collector, self._engine, self._learner, self._lag = collector, engine, learner, lag
        self._sampling, self._scoring = Lane("sampling"), Lane("scoring")
        self._begun: dict[int, _Begun] = {}
        self._stored: dict[int, list[Any]] = {}  # each rank's share, from a checkpoint

    def __contains__(self, step: int) -> bool:
        return step in self._begun

    def begin(self, order: Order) -> None:
        """Batches beyond the last step are drawn and not scored, for a run that is later made longer."""
        step, collector = order.state.global_step, self._collector
        is_spare = step >= order.state.max_steps
        if step in self._begun or (is_spare and collector.rewards.environment):
            return
        self._begun = {key: begun for key, begun in self._begun.items() if key >= self._learner.version}
        stored = self._stored.get(step, [])
        if collector.rewards.environment and any(share["scores"] is None for share in stored):
            stored = []  # rewards may want an episode's environment, which cannot be stored
        if any(share["version"] < step - self._lag for share in stored):  # max_staleness has been lowered
            stored = []
        version, drawn = self._restore(order) if stored else self._draw(order)

        def score() -> Share:
            if (device := self._learner.policy.device).type == "cuda" and device.index is not None:
                torch.cuda.set_device(device)  # each thread has its own, and a reward may say only "cuda"
            share = drawn.result()
            return collector.measure(share) if share.scores is None else share

        self._begun[step] = _Begun(version, drawn, None if is_spare else self._scoring.submit(score))
        self._stored.pop(step, None)

    def take(self, order: Order) -> ScoredRollouts:
        """The batch is kept until it has been trained on, since a step that fails must find it again."""
        begun, started = self._begun[order.state.global_step], time.perf_counter()
        assert begun.scored
        shares = self._collector.ranks.gather(begun.scored.result)
        rollouts = self._collector.join(shares, order.group_size, begun.version)
        return replace(rollouts, seconds=rollouts.seconds | {"time/wait": time.perf_counter() - started})

    def settle(self, gives_up: Callable[[], bool]) -> None:
        """Wait until no engine and no reward is at work. A batch that failed says so when it is taken."""
        futures = [begun.scored or begun.drawn for begun in self._begun.values()]
        while wait(futures, 0.1).not_done and not gives_up():
            pass

    def save(self, checkpoint: Path) -> None:
        """This rank's share of the batches that earlier weights began, as far as each has come."""
        deadline = time.monotonic() + _SECONDS_TO_SAVE
        self.settle(lambda: time.monotonic() > deadline)
        rank, version = self._collector.ranks.rank, self._learner.version
        shares = {step: [] if rank else stored for step, stored in self._stored.items()}
        for step, begun in self._begun.items():
            scored = _result(begun.scored)
            share = scored if scored and not _has_broken_reward(scored) else _result(begun.drawn)
            if share and not _has_broken_environment(share):
                shares[step] = [stored_share(share) | {"version": begun.version}]
        content = {step: stored for step, stored in shares.items() if version <= step < version + self._lag}
        (checkpoint / _FILE.format(rank)).write_text(to_json(content))

    def load(self, checkpoint: Path) -> None:
        """From however many ranks. A batch that one of them lacks is sampled afresh."""
        count = len(list(checkpoint.glob(_FILE.format("*"))))
        files = [read_json(checkpoint / _FILE.format(rank)) for rank in range(count)]
        steps = set.intersection(*map(set, files)) if files else set()
        self._stored = {int(step): [share for file in files for share in file[step]] for step in steps}

    def forget_scores(self) -> None:
        self._stored = {step: [s | {"scores": None} for s in shares] for step, shares in self._stored.items()}

    def close(self) -> None:
        for begun in self._begun.values():
            for future in filter(None, (begun.drawn, begun.scored)):
                future.cancel()
        self._sampling.close()
        self._scoring.close()

    def _draw(self, order: Order) -> tuple[int, Future[Share]]:
        collector, version = self._collector, self._learner.version
        order = replace(order, sampling=replace(order.sampling, version=version))
        with self._engine.serving():
            if self._engine.is_remote:
                return version, self._sampling.submit(lambda: collector.draw(order))
            drawn: Future[Share] = Future()
            collector.ranks.gather(lambda: drawn.set_result(collector.draw(order)))
        return version, drawn

    def _restore(self, order: Order) -> tuple[int, Future[Share]]:
        """The first rank takes a batch that has its scores. Otherwise each takes its own part to score."""
        stored, prompts = self._stored[order.state.global_step], iter(order.prompts)
        delimiters = self._collector.delimiters
        whole = joined_shares([read_share(share, prompts, delimiters) for share in stored])
        drawn: Future[Share] = Future()
        if whole.scores is not None and not self._collector.ranks.rank:
            drawn.set_result(self._collector.without_columns(whole))
        else:
            own = self._collector.own_part(order) if whole.scores is None else slice(0)
            state = replace(order.state, num_input_tokens_seen=whole.batch.state.num_input_tokens_seen)
            drawn.set_result(
                Share(whole.trajectories[own], Batch(whole.batch.completions[own], state), whole.seconds)
            )
        return stored[0]["version"], drawn


def _has_broken_reward(share: Share) -> bool:
    """Then the batch is scored again on a resume, when the reward may have been mended."""
    return any(
        sum(isinstance(score, Failure) and not isinstance(score, Declined) for score in scores)
        > len(scores) / 2
        for scores in (share.scores or {}).values()
    )


def _has_broken_environment(share: Share) -> bool:
    """Then the batch is drawn again."""
    completions = share.batch.completions
    return sum(bool(each.episode and each.episode.failure) for each in completions) > len(completions) / 2


def _result(future: Future[Share] | None) -> Share | None:
    is_sound = future and future.done() and not future.cancelled() and not future.exception()
    return future.result() if future and is_sound else None
