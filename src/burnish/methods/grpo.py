"""GRPO: sample a group of completions per prompt, score them, and move towards the better ones."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from burnish.config.schema import Config
from burnish.data.order import batch_rows
from burnish.data.prompts import Prompt
from burnish.methods.advantages import compute_advantages
from burnish.methods.grpo_objective import Objective
from burnish.methods.rollout import Rollout, as_attempts
from burnish.model.policy import Policy
from burnish.rewards.base import Batch, TrainerState
from burnish.rewards.suite import RewardSuite, Scores
from burnish.sampling.sampler import Completion, Request, Sampling, sample


@dataclass(frozen=True)
class Outcome:
    """What a step's gradient came from."""

    metrics: dict[str, float | None]
    rollout: Rollout | None  # only on the first update that uses it
    has_signal: bool


class Grpo:
    def __init__(
        self,
        config: Config,
        policy: Policy,
        tokenizer: Any,
        stop_ids: frozenset[int],
        prompts: Sequence[Prompt],
        rewards: RewardSuite,
    ) -> None:
        self._config, self._policy, self._tokenizer = config, policy, tokenizer
        self._prompts, self._rewards = prompts, rewards
        self._sampling = Sampling(
            config.max_new_tokens, stop_ids, config.temperature, config.top_k, config.top_p
        )
        self._seconds: dict[str, float | None] = {}
        if config.beta:
            policy.freeze_reference()

    def epoch(self, step: int) -> float:
        """Passes over the data after this many steps."""
        return step * self._config.prompts_per_step / (self._config.updates_per_rollout * len(self._prompts))

    def backward(self, state: TrainerState) -> Outcome:
        """Leave the gradient of the step after `state.global_step` on the policy's parameters."""
        self._seconds = {}
        number, update = divmod(state.global_step, self._config.updates_per_rollout)
        rollout = None
        if update == 0:
            rollout = self._roll_out(number, state)
            prompts = [prompt.ids for prompt in rollout.prompts]
            self._objective = Objective(
                self._policy, self._config, prompts, rollout.completions, rollout.advantages.values
            )
            if self._config.beta:
                with self._timed("reference"):
                    self._objective.score_reference()
        with self._timed("gradient"):
            metrics = self._objective.backward()
        sampled = rollout.metrics() if rollout else {}
        return Outcome(sampled | metrics | self._seconds, rollout, self._objective.has_signal)

    def greedy(
        self, prompts: Sequence[Prompt], state: TrainerState
    ) -> tuple[list[Completion], Batch, Scores]:
        """The policy's likeliest answer to each prompt, scored."""
        settings = replace(self._sampling, temperature=0, top_k=0, top_p=1)
        completions = sample(self._policy, [Request(prompt.ids) for prompt in prompts], settings)
        batch = Batch(as_attempts(prompts, completions, self._tokenizer), state)
        return completions, batch, self._rewards.score(batch)

    def _roll_out(self, number: int, state: TrainerState) -> Rollout:
        config = self._config
        rows = batch_rows(config.seed, number, config.prompts_per_step, len(self._prompts))
        prompts = [self._prompts[row] for row in rows for _ in range(config.group_size)]
        # The last number keeps these streams apart from the one that shuffles the data.
        requests = [
            Request(prompt.ids, (config.seed, number, index, 1)) for index, prompt in enumerate(prompts)
        ]
        with self._timed("sample"):
            completions = sample(self._policy, requests, self._sampling)
        with self._timed("reward"):
            batch = Batch(as_attempts(prompts, completions, self._tokenizer), state)
            scores = self._rewards.score(batch)
        advantages = compute_advantages(scores.totals, config.group_size, config.scale_rewards)
        return Rollout(prompts, completions, batch, scores, advantages, config.group_size)

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._policy.synchronize()
        self._seconds[f"time/{phase}"] = time.perf_counter() - start
