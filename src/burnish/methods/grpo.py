"""GRPO: sample a group of completions per prompt, score them, and move towards the better ones."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from burnish.config.schema import Config
from burnish.data.prompts import Prompt
from burnish.data.rows import prompt_key
from burnish.data.template import Template
from burnish.methods.advantages import compute_advantages
from burnish.methods.base import Evaluation, Method, Outcome
from burnish.methods.episodes import Played, Player, Seeds, episode_metrics
from burnish.methods.grpo_objective import Objective
from burnish.methods.rollout import Rollout, as_attempt, length_metrics, sample_records
from burnish.model.policy import Policy
from burnish.rewards.base import Batch, TrainerState
from burnish.rewards.suite import RewardSuite, Scores
from burnish.sampling.sampler import Completion, Request, Sampling, sample

_SEEDS = 2**31


class Grpo(Method[Prompt]):
    def __init__(self, config: Config, policy: Policy, template: Template, rewards: RewardSuite) -> None:
        super().__init__(config, policy)
        self._template, self._rewards = template, rewards
        self._player = rewards.environment and Player(policy, template, rewards.environment)
        self._sampling = Sampling(
            config.max_new_tokens, template.stops, config.temperature, config.top_k, config.top_p
        )
        if config.beta:
            policy.freeze_reference()

    def backward(self, batch: Sequence[Prompt], state: TrainerState) -> Outcome:
        number, update = divmod(state.global_step, self._config.updates_per_rollout)
        rollout = None
        if update == 0:
            rollout = self._roll_out(batch, number, state)
            prompts = [prompt.ids for prompt in rollout.prompts]
            self._objective = Objective(
                self._policy, self._config, prompts, rollout.completions, rollout.advantages.values
            )
            if self._config.beta:
                with self._timed("reference"):
                    self._objective.score_reference()
        with self._timed("gradient"):
            metrics = self._objective.backward()
        if rollout:
            metrics = rollout.metrics() | metrics
        return Outcome(
            metrics | self._times(), rollout.tokens if rollout else 0, rollout, self._objective.has_signal
        )

    def evaluate(self, rows: Sequence[Prompt], state: TrainerState) -> Evaluation:
        """The policy's likeliest answer to each prompt, scored."""
        completions, batch, scores = self.greedy(rows, state)
        metrics = (
            scores.metrics() | length_metrics(completions) | episode_metrics(batch.attempts, completions)
        )
        if scores.is_binary(self._rewards.task):
            metrics["accuracy"] = metrics[f"rewards/{self._rewards.task}/mean"]
        return Evaluation(metrics, sample_records(batch, scores), scores.failure_warnings())

    def greedy(
        self, prompts: Sequence[Prompt], state: TrainerState, max_new_tokens: int | None = None
    ) -> tuple[list[Completion], Batch, Scores]:
        cap = max_new_tokens or self._config.max_new_tokens
        settings = replace(self._sampling, max_new_tokens=cap, temperature=0, top_k=0, top_p=1)
        played = self._sample(prompts, [(_fixed_seed(prompt), (0,)) for prompt in prompts], settings)
        return [completion for _, completion, _ in played], *self._score(played, state)

    def sampled(self, prompts: Sequence[Prompt], count: int, state: TrainerState) -> Scores:
        """The scores of `count` samples of each prompt, from streams that training never uses."""
        repeated = [prompt for prompt in prompts for _ in range(count)]
        seeds = [(_fixed_seed(prompt), (self._config.seed, 0, i, 2)) for i, prompt in enumerate(repeated)]
        return self._score(self._sample(repeated, seeds, self._sampling), state)[1]

    def _roll_out(self, rows: Sequence[Prompt], number: int, state: TrainerState) -> Rollout:
        config = self._config
        prompts = [prompt for prompt in rows for _ in range(config.group_size)]
        # The last numbers keep these streams apart from each other, and from the one that shuffles the data.
        tasks = np.random.default_rng([config.seed, number, 0, 4]).integers(_SEEDS, size=len(rows)).tolist()
        seeds = [(tasks[i // config.group_size], (config.seed, number, i, 1)) for i in range(len(prompts))]
        with self._timed("sample"):
            played = self._sample(prompts, seeds, self._sampling)
        with self._timed("reward"):
            batch, scores = self._score(played, state)
        advantages = compute_advantages(scores.totals, config.group_size, config.scale_rewards)
        prompts, completions = (
            [prompt for prompt, _, _ in played],
            [completion for _, completion, _ in played],
        )
        return Rollout(prompts, completions, batch, scores, advantages, config.group_size)

    def _sample(self, prompts: Sequence[Prompt], seeds: Sequence[Seeds], settings: Sampling) -> list[Played]:
        """Rewards hear of each completion as it ends, so that a judge works while the rest are sampled."""
        played: dict[int, Played] = {}

        def ended(index: int, completion: Completion) -> None:
            attempt = as_attempt(prompts[index], completion, self._template)
            played[index] = prompts[index], completion, attempt
            self._rewards.begin(attempt)

        if self._player:
            for index, episode in enumerate(self._player.play([p.row for p in prompts], seeds, settings)):
                played[index] = episode
                self._rewards.begin(episode[2])
        else:
            requests = [Request(p.ids, seeds[i][1], on_end=partial(ended, i)) for i, p in enumerate(prompts)]
            sample(self._policy, requests, settings)
        return [played[index] for index in range(len(prompts))]

    def _score(self, played: Sequence[Played], state: TrainerState) -> tuple[Batch, Scores]:
        batch = Batch([attempt for _, _, attempt in played], state)
        return batch, self._rewards.score(batch)


def _fixed_seed(prompt: Prompt) -> int:
    """A held-out row is the same task for every model."""
    return prompt_key(prompt.row) % _SEEDS
