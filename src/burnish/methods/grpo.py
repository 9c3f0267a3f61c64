"""GRPO: sample a group of completions per prompt, score them, and move towards the better ones."""

from collections.abc import Sequence
from dataclasses import replace

from burnish.config.schema import Config
from burnish.data.prompts import Prompt
from burnish.data.template import Template
from burnish.methods.advantages import compute_advantages
from burnish.methods.base import Evaluation, Method, Outcome
from burnish.methods.grpo_objective import Objective
from burnish.methods.rollout import Rollout, as_attempts, length_metrics, sample_records
from burnish.model.policy import Policy
from burnish.rewards.base import Batch, TrainerState
from burnish.rewards.suite import RewardSuite, Scores
from burnish.sampling.sampler import Completion, Request, Sampling, sample


class Grpo(Method[Prompt]):
    def __init__(self, config: Config, policy: Policy, template: Template, rewards: RewardSuite) -> None:
        super().__init__(config, policy)
        self._tokenizer, self._rewards = template.tokenizer, rewards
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
        metrics = scores.metrics() | length_metrics(completions)
        if scores.is_binary(self._rewards.task):
            metrics["accuracy"] = metrics[f"rewards/{self._rewards.task}/mean"]
        return Evaluation(metrics, sample_records(batch, scores), scores.failure_warnings())

    def greedy(
        self, prompts: Sequence[Prompt], state: TrainerState, max_new_tokens: int | None = None
    ) -> tuple[list[Completion], Batch, Scores]:
        cap = max_new_tokens or self._config.max_new_tokens
        settings = replace(self._sampling, max_new_tokens=cap, temperature=0, top_k=0, top_p=1)
        completions = sample(self._policy, [Request(prompt.ids) for prompt in prompts], settings)
        return completions, *self._score(prompts, completions, state)

    def sampled(self, prompts: Sequence[Prompt], count: int, state: TrainerState) -> Scores:
        """The scores of `count` samples of each prompt, from streams that training never uses."""
        repeated = [prompt for prompt in prompts for _ in range(count)]
        requests = [Request(prompt.ids, (self._config.seed, 0, i, 2)) for i, prompt in enumerate(repeated)]
        return self._score(repeated, sample(self._policy, requests, self._sampling), state)[1]

    def _roll_out(self, rows: Sequence[Prompt], number: int, state: TrainerState) -> Rollout:
        config = self._config
        prompts = [prompt for prompt in rows for _ in range(config.group_size)]
        # The last number keeps these streams apart from the one that shuffles the data.
        requests = [
            Request(prompt.ids, (config.seed, number, index, 1)) for index, prompt in enumerate(prompts)
        ]
        with self._timed("sample"):
            completions = sample(self._policy, requests, self._sampling)
        with self._timed("reward"):
            batch, scores = self._score(prompts, completions, state)
        advantages = compute_advantages(scores.totals, config.group_size, config.scale_rewards)
        return Rollout(prompts, completions, batch, scores, advantages, config.group_size)

    def _score(
        self, prompts: Sequence[Prompt], completions: Sequence[Completion], state: TrainerState
    ) -> tuple[Batch, Scores]:
        batch = Batch(as_attempts(prompts, completions, self._tokenizer), state)
        return batch, self._rewards.score(batch)
