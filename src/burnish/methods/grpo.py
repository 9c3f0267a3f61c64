"""GRPO: sample a group of completions per prompt, score them, and move towards the better ones."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from burnish.config.schema import Config
from burnish.data.prompts import Prompt
from burnish.data.rows import prompt_key
from burnish.data.template import Template
from burnish.logs.files import read_json, to_json
from burnish.methods.advantages import compute_advantages
from burnish.methods.base import Evaluation, Method, Outcome
from burnish.methods.episodes import Played, Player, Seeds, episode_metrics
from burnish.methods.grpo_objective import Objective
from burnish.methods.rollout import Rollout, as_attempt, length_metrics, sample_records
from burnish.model.passes import with_room_to_sample
from burnish.model.policy import Policy
from burnish.rewards.base import Batch, Score, TrainerState, joined
from burnish.rewards.suite import RewardSuite, Scores
from burnish.sampling.sampler import Completion, Request, Sampling, sample

_SEEDS = 2**31
_EARNED = "environment_rewards.json"


class Grpo(Method[Prompt]):
    def __init__(self, config: Config, policy: Policy, template: Template, rewards: RewardSuite) -> None:
        super().__init__(config, policy)
        self._template, self._rewards = template, rewards
        self._player = rewards.environment and Player(policy, template, rewards.environment)
        self._sampling = Sampling(
            config.max_new_tokens, template.stops, config.temperature, config.top_k, config.top_p
        )
        policy.prepare_to_sample()
        if config.beta:
            policy.freeze_reference()

    def prepare(
        self, batches: Iterable[Sequence[Prompt]], checkpoint: Path | None, note: Callable[[str], None]
    ) -> None:
        if checkpoint and (checkpoint / _EARNED).is_file():
            self._rewards.expect(read_json(checkpoint / _EARNED))

    def save(self, checkpoint: Path) -> None:
        if self._player:
            (checkpoint / _EARNED).write_text(to_json(self._rewards.earned))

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
        metrics = self._rewards.held_out_metrics(scores)
        metrics |= length_metrics(completions) | episode_metrics(batch.attempts, completions)
        return Evaluation(metrics, sample_records(batch, scores), scores.failure_warnings())

    def greedy(
        self, prompts: Sequence[Prompt], state: TrainerState, max_new_tokens: int | None = None
    ) -> tuple[list[Completion], Batch, Scores]:
        cap = max_new_tokens or self._config.max_new_tokens
        settings = replace(self._sampling, max_new_tokens=cap, temperature=0, top_k=0, top_p=1)
        played, batch, scores = self._play(
            prompts, [(_fixed_seed(p), (0,)) for p in prompts], settings, 1, state
        )
        return [completion for _, completion, _ in played], batch, scores

    def sampled(self, prompts: Sequence[Prompt], count: int, state: TrainerState) -> Scores:
        """The scores of `count` samples of each prompt, from streams that training never uses."""
        repeated = [prompt for prompt in prompts for _ in range(count)]
        seeds = [(_fixed_seed(prompt), (self._config.seed, 0, i, 2)) for i, prompt in enumerate(repeated)]
        return self._play(repeated, seeds, self._sampling, count, state)[2]

    def _roll_out(self, rows: Sequence[Prompt], number: int, state: TrainerState) -> Rollout:
        config = self._config
        prompts = [prompt for prompt in rows for _ in range(config.group_size)]
        # The last numbers keep these streams apart from each other, and from the one that shuffles the data.
        tasks = np.random.default_rng([config.seed, number, 0, 4]).integers(_SEEDS, size=len(rows)).tolist()
        seeds = [(tasks[i // config.group_size], (config.seed, number, i, 1)) for i in range(len(prompts))]
        played, batch, scores = self._play(prompts, seeds, self._sampling, config.group_size, state)
        advantages = compute_advantages(scores.totals, config.group_size, config.scale_rewards)
        prompts, completions = (
            [prompt for prompt, _, _ in played],
            [completion for _, completion, _ in played],
        )
        return Rollout(prompts, completions, batch, scores, advantages, config.group_size)

    def _play(
        self,
        prompts: Sequence[Prompt],
        seeds: Sequence[Seeds],
        settings: Sampling,
        group: int,
        state: TrainerState,
    ) -> tuple[list[Played], Batch, Scores]:
        """Each rank samples and scores some whole groups, and then all have all of them."""
        ranks = self._policy.ranks
        start, end = (
            len(prompts) // group * rank // ranks.size * group for rank in (ranks.rank, ranks.rank + 1)
        )

        def work() -> tuple[list[Played], Batch, dict[str, list[Score]]]:
            with self._timed("sample"):
                played = with_room_to_sample(
                    self._policy,
                    end - start,
                    partial(self._sample, prompts[start:end], seeds[start:end], settings),
                )
            with self._timed("reward"):
                given = self._rewards.measure(batch := Batch([attempt for _, _, attempt in played], state))
            played = list(map(_portable, played)) if ranks.size > 1 else played
            return played, replace(batch, attempts=[attempt for _, _, attempt in played]), given

        with self._policy.whole():
            played, batches, given = zip(*ranks.gather(work), strict=True)
        batch = joined(batches)
        scores = {name: [score for part in given for score in part[name]] for name in given[0]}
        return list(chain(*played)), batch, self._rewards.combine(batch.attempts, scores)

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


def _portable(played: Played) -> Played:
    """For other ranks: without the user's own objects."""
    prompt, completion, attempt = played
    row = replace(prompt.row, columns={})
    return replace(prompt, row=row), completion, replace(attempt, row=row)


def _fixed_seed(prompt: Prompt) -> int:
    """A held-out row is the same task for every model."""
    return prompt_key(prompt.row) % _SEEDS
