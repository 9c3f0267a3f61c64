"""Samples completions or episodes and scores them, on all ranks together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from burnish.core.metrics import Metrics, Stopwatch
from burnish.core.rollouts import Request, RolloutEngine, Sampling, with_retries
from burnish.core.sequences import Trajectory
from burnish.data.prompts import Prompt
from burnish.data.rows import prompt_key
from burnish.data.template import Template
from burnish.learner.token_learner import TokenLearner
from burnish.methods.episodes import EpisodeRunner, Seeds
from burnish.methods.rollouts import Rollout, ScoredRollouts, as_completion
from burnish.ranks import ALONE
from burnish.rewards.base import Batch, Completion, Score, TrainerState, joined
from burnish.rewards.suite import RewardSuite


@dataclass(frozen=True)
class Order:
    """What to sample: one rollout per prompt, group after group."""

    prompts: Sequence[Prompt]
    seeds: Sequence[Seeds]
    group_size: int
    state: TrainerState
    sampling: Sampling


@dataclass(frozen=True)
class Share:
    """One rank's whole groups of an order."""

    trajectories: list[Trajectory]
    batch: Batch
    seconds: Metrics
    scores: dict[str, list[Score]] | None = None


class Collector:
    def __init__(
        self,
        engine: RolloutEngine,
        template: Template,
        rewards: RewardSuite,
        sampling: Sampling,
        context_length: int | None,
        warn: Callable[[str], None],
        learner: TokenLearner | None = None,
    ) -> None:
        """`learner` is the one whose weights the engine follows, if they are being trained."""
        self.rewards, self.sampling, self.context_length = rewards, sampling, context_length
        self._learner, self._engine, self._template = learner, engine, template
        self.ranks, self.delimiters = learner.policy.ranks if learner else ALONE, template.delimiters
        self._episodes = rewards.environment and EpisodeRunner(
            engine, template, rewards.environment, context_length, warn
        )

    def collect(
        self,
        prompts: Sequence[Prompt],
        seeds: Sequence[Seeds],
        group_size: int,
        state: TrainerState,
        sampling: Sampling | None = None,
    ) -> ScoredRollouts:
        """One rollout per prompt. Each rank takes some whole groups, and then all have all of them."""
        order = Order(prompts, seeds, group_size, state, sampling or self.sampling)
        with self._engine.serving():
            shares = self.ranks.gather(lambda: self.measure(self.draw(order, self.rewards.begin)))
        return self.join(shares, group_size, self._learner.version if self._learner else None)

    def own_part(self, order: Order) -> slice:
        """The rollouts that this rank samples and scores."""
        if self._engine.is_remote:
            return slice(0, 0 if self.ranks.rank else len(order.prompts))
        return self.ranks.share(len(order.prompts), order.group_size)

    def draw(self, order: Order, on_end: Callable[[Completion], None] = lambda _: None) -> Share:
        """`on_end` hears of each completion as it ends, so that a judge works while the rest are sampled."""
        own, clock = self.own_part(order), Stopwatch(lambda: None)  # it ends with numbers on the host
        with clock.phase("sample"):
            sample = partial(self._sample, order.prompts[own], order.seeds[own], order.sampling, on_end)
            rollouts = with_retries(self._engine, len(order.prompts[own]), sample)
        batch = Batch([completion for _, completion in rollouts], order.state)
        return Share([trajectory for trajectory, _ in rollouts], batch, clock.seconds)

    def measure(self, share: Share) -> Share:
        batch, clock = Batch(share.batch.completions, share.batch.state), Stopwatch(lambda: None)
        with clock.phase("reward"):
            scores = self.rewards.measure(batch)
        return self.without_columns(Share(share.trajectories, batch, share.seconds | clock.seconds, scores))

    def without_columns(self, share: Share) -> Share:
        """The user's own objects do not travel to other ranks."""
        if self.ranks.size == 1:
            return share
        completions = [replace(c, row=replace(c.row, columns={})) for c in share.batch.completions]
        return replace(share, batch=replace(share.batch, completions=completions))

    def join(self, shares: Sequence[Share], group_size: int, version: int | None) -> ScoredRollouts:
        """`version` is that of the weights which were to draw them."""
        whole = joined_shares(shares)
        versions = {trajectory.version for trajectory in whole.trajectories if trajectory.tokens}
        assert version is None or versions <= {version}, "the rollout engine sampled from other weights"
        assert whole.scores is not None
        if self._learner:
            self._learner.adopt(whole.trajectories)
        scores = self.rewards.combine(whole.batch.completions, whole.scores)
        return ScoredRollouts(whole.trajectories, whole.batch, scores, group_size, whole.seconds)

    def greedy(
        self, prompts: Sequence[Prompt], state: TrainerState, max_new_tokens: int | None = None
    ) -> ScoredRollouts:
        cap = max_new_tokens or self.sampling.max_new_tokens
        if max_new_tokens and self.context_length:
            cap = min(cap, self.context_length - max(len(prompt.ids) for prompt in prompts))
        sampling = replace(self.sampling, max_new_tokens=cap, temperature=0, top_k=0, top_p=1)
        seeds = [(_task_seed(prompt), (0,)) for prompt in prompts]
        return self.collect(prompts, seeds, 1, state, sampling)

    def sampled(
        self, prompts: Sequence[Prompt], count: int, seed: int, state: TrainerState
    ) -> ScoredRollouts:
        """`count` samples of each prompt, from streams that training never uses."""
        repeated = [prompt for prompt in prompts for _ in range(count)]
        seeds = [(_task_seed(prompt), (seed, 0, index, 2)) for index, prompt in enumerate(repeated)]
        return self.collect(repeated, seeds, count, state)

    def _sample(
        self,
        prompts: Sequence[Prompt],
        seeds: Sequence[Seeds],
        sampling: Sampling,
        on_end: Callable[[Completion], None],
    ) -> list[Rollout]:
        if self._episodes:
            return list(self._episodes.run([p.row for p in prompts], seeds, sampling, on_end))
        rollouts: dict[int, Rollout] = {}

        def ended(index: int, trajectory: Trajectory) -> None:
            completion = as_completion(prompts[index], trajectory, self._template)
            trajectory.text, rollouts[index] = completion.text, Rollout(trajectory, completion)
            on_end(completion)

        requests = [
            Request(p.ids, seeds[i][1], on_end=partial(ended, i), group=seeds[i][0])
            for i, p in enumerate(prompts)
        ]
        for index, trajectory in enumerate(self._engine.submit(requests, sampling)):
            if index not in rollouts:  # an engine need not call on_end
                ended(index, trajectory)
        return [rollouts[index] for index in range(len(prompts))]


def joined_shares(shares: Sequence[Share]) -> Share:
    """Those of all ranks as one, with the first rank's times. It has scores if all of them have."""
    given = [share.scores for share in shares if share.scores is not None]
    is_scored = len(given) == len(shares)
    return Share(
        list(chain(*(share.trajectories for share in shares))),
        joined([share.batch for share in shares]),
        shares[0].seconds,
        {name: [s for part in given for s in part[name]] for name in given[0]} if is_scored else None,
    )


def _task_seed(prompt: Prompt) -> int:
    """A held-out row is the same task for every model."""
    return prompt_key(prompt.row) % 2**31
