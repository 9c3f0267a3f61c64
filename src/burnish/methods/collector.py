"""Samples completions or episodes and scores them, on all ranks together."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from burnish.core.metrics import Stopwatch
from burnish.core.rollouts import Request, RolloutEngine, Sampling, with_retries
from burnish.core.sequences import Trajectory
from burnish.data.prompts import Prompt
from burnish.data.rows import prompt_key
from burnish.data.template import Template
from burnish.learner.token_learner import TokenLearner
from burnish.methods.episodes import EpisodeRunner, Seeds
from burnish.methods.rollouts import Rollout, ScoredRollouts, as_completion
from burnish.ranks import ALONE
from burnish.rewards.base import Batch, Score, TrainerState, joined
from burnish.rewards.suite import RewardSuite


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
        self._episodes = rewards.environment and EpisodeRunner(
            engine, template, rewards.environment, context_length, warn
        )

    def collect(
        self,
        prompts: Sequence[Prompt],
        seeds: Sequence[Seeds],
        sizes: Sequence[int],
        state: TrainerState,
        sampling: Sampling | None = None,
    ) -> ScoredRollouts:
        """One rollout per prompt. Each rank takes some whole groups, and then all have all of them."""
        policy = self._learner and self._learner.policy
        ranks, clock = (
            (policy.ranks, Stopwatch(policy.synchronize)) if policy else (ALONE, Stopwatch(lambda: None))
        )
        groups = ranks.share(len(sizes))
        own = slice(sum(sizes[: groups.start]), sum(sizes[: groups.stop]))

        def work() -> tuple[list[Trajectory], Batch, dict[str, list[Score]]]:
            with clock.phase("sample"):
                sample = partial(self._sample, prompts[own], seeds[own], sampling or self.sampling)
                rollouts = with_retries(self._engine, len(prompts[own]), sample)
            with clock.phase("reward"):
                given = self.rewards.measure(
                    batch := Batch([completion for _, completion in rollouts], state)
                )
            if ranks.size > 1:  # the user's own objects do not travel
                batch = replace(
                    batch, completions=[replace(c, row=replace(c.row, columns={})) for c in batch.completions]
                )
            return [trajectory for trajectory, _ in rollouts], batch, given

        with self._engine.serving():
            parts, batches, given = zip(*ranks.gather(work), strict=True)
        trajectories, batch = list(chain(*parts)), joined(batches)
        versions = {trajectory.version for trajectory in trajectories if trajectory.tokens}
        assert not self._learner or versions <= {self._learner.version}, (
            "the rollout engine sampled from other weights"
        )
        if self._learner:
            self._learner.adopt(trajectories)
        scores = {name: [score for part in given for score in part[name]] for name in given[0]}
        return ScoredRollouts(
            trajectories, batch, self.rewards.combine(batch.completions, scores), sizes, clock.seconds
        )

    def greedy(
        self, prompts: Sequence[Prompt], state: TrainerState, max_new_tokens: int | None = None
    ) -> ScoredRollouts:
        cap = max_new_tokens or self.sampling.max_new_tokens
        if max_new_tokens and self.context_length:
            cap = min(cap, self.context_length - max(len(prompt.ids) for prompt in prompts))
        sampling = replace(self.sampling, max_new_tokens=cap, temperature=0, top_k=0, top_p=1)
        seeds = [(_task_seed(prompt), (0,)) for prompt in prompts]
        return self.collect(prompts, seeds, [1] * len(prompts), state, sampling)

    def sampled(
        self, prompts: Sequence[Prompt], count: int, seed: int, state: TrainerState
    ) -> ScoredRollouts:
        """`count` samples of each prompt, from streams that training never uses."""
        repeated = [prompt for prompt in prompts for _ in range(count)]
        seeds = [(_task_seed(prompt), (seed, 0, index, 2)) for index, prompt in enumerate(repeated)]
        return self.collect(repeated, seeds, [count] * len(prompts), state)

    def _sample(self, prompts: Sequence[Prompt], seeds: Sequence[Seeds], sampling: Sampling) -> list[Rollout]:
        """Rewards hear of each completion as it ends, so that a judge works while the rest are sampled."""
        if self._episodes:
            return list(self._episodes.run([p.row for p in prompts], seeds, sampling, self.rewards.begin))
        rollouts: dict[int, Rollout] = {}

        def ended(index: int, trajectory: Trajectory) -> None:
            completion = as_completion(prompts[index], trajectory, self._template)
            trajectory.text, rollouts[index] = completion.text, Rollout(trajectory, completion)
            self.rewards.begin(completion)

        requests = [Request(p.ids, seeds[i][1], on_end=partial(ended, i)) for i, p in enumerate(prompts)]
        for index, trajectory in enumerate(self._engine.submit(requests, sampling)):
            if index not in rollouts:  # an engine need not call on_end
                ended(index, trajectory)
        return [rollouts[index] for index in range(len(prompts))]


def _task_seed(prompt: Prompt) -> int:
    """A held-out row is the same task for every model."""
    return prompt_key(prompt.row) % 2**31
