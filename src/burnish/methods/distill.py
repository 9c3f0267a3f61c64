"""On-policy distillation: the student samples, and moves each token's odds towards the teacher's."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, cast

from burnish.config.methods import TEACHER_ARGUMENTS, DistillConfig, GrpoConfig
from burnish.core.metrics import Metrics, Stopwatch
from burnish.core.sequences import Trajectory
from burnish.data.prompts import Prompt
from burnish.learner.objective import Loss, Outputs
from burnish.logs.files import read_json, to_json
from burnish.losses.distill import forward_kl, reverse_kl
from burnish.methods.base import Evaluation, Measures, Samples, TrainingBatch, collector, term
from burnish.methods.collector import Collector
from burnish.methods.grpo import Grpo
from burnish.methods.intervals import found, ratio_of
from burnish.methods.teachers import Mark, Teacher
from burnish.rewards.base import TrainerState
from burnish.rewards.suite import RewardSuite

_TEACHER = "teacher.json"
_OF_REWARDS = ("reward", "reward_std", "frac_reward_zero_std", "frac_unscored", "time/reward")


class Distill(Grpo):
    """GRPO's loss, times `reward_weight`, plus the KL from the teacher."""

    _config: DistillConfig

    @property
    def _teacher(self) -> Teacher:
        assert self.parts.teacher
        return self.parts.teacher()

    def _training_collector(self) -> Collector:
        return self.collector if self._config.reward_weight else self._unscored()

    def _unscored(self) -> Collector:
        parts, where = self.parts, (self.parts.rollouts, self.parts.template, self.parts.context_length)
        suite = RewardSuite([], self._config.environment)
        return collector(self._config, *where, suite, parts.reporter, parts.learner)

    def _make_loss(self) -> Loss:
        loss = super()._make_loss()
        if loss.declares("teacher_logprobs", "teacher_top_logprobs"):  # then the KL is that loss's affair
            if self._config.forward_weight:
                self.parts.reporter.warn("Your loss takes the KL's place, so 'forward_weight' has no effect.")
            return loss
        loss.terms[0].withheld = loss.terms[0].withheld | set(TEACHER_ARGUMENTS)
        forward = self._config.forward_weight
        weights: dict[Callable[..., Any], float] = {reverse_kl: 1 - forward, forward_kl: forward}
        terms = [term(function, weight) for function, weight in weights.items() if weight]
        return replace(loss, terms=[*loss.terms, *terms], needs_advantage=False)

    def collect(self, rows: Sequence[Prompt], state: TrainerState) -> TrainingBatch:
        batch, weight = super().collect(rows, state), self._config.reward_weight
        clock = Stopwatch(self._learner.policy.synchronize)
        drawn = cast(Sequence[Trajectory], batch.sequences)
        with clock.phase("teacher"):
            marks = self._marks(drawn)
        for trajectory, own in zip(drawn, marks, strict=True):
            trajectory.top_ids = [mark.top_id for mark in own]
        inputs = {
            "advantage": [weight * value for value in batch.inputs["advantage"]],
            "teacher_logprobs": [[mark.logprob for mark in own] for own in marks],
            "teacher_top_logprobs": [[mark.top_logprob for mark in own] for own in marks],
        }
        kept = {key: value for key, value in batch.metrics.items() if weight or key not in _OF_REWARDS}
        return replace(batch, inputs=inputs, metrics=kept | clock.seconds, has_signal=any(marks))

    def evaluate(self, rows: Sequence[Prompt], state: TrainerState) -> Evaluation:
        """The KL is of one sample for each row, with the same random numbers at every evaluation."""
        self.collector.ranks.gather(self.settle)
        drawn = self._unscored().sampled(rows, 1, self._config.seed, state).trajectories
        samples = [
            {
                "place": row.row.place,
                "kl": math.fsum(own.logprobs) - math.fsum(mark.logprob for mark in marks),
                "tokens": len(marks),
            }
            for row, own, marks in zip(rows, drawn, self._marks(drawn), strict=True)
        ]
        kl, tokens = (sum(cast(float, sample[key]) for sample in samples) for key in ("kl", "tokens"))
        answers = self.answer(rows, state) if self._config.scores_answers else Evaluation({}, samples)
        return replace(answers, metrics={"loss": kl / tokens if tokens else None} | answers.metrics)

    @staticmethod
    def compare(config: GrpoConfig, keys: Sequence[int], *sides: Samples) -> Measures:
        ratios = ([(row["kl"], row["tokens"]) for row in side] for side in sides)
        note = "The loss is the KL from the teacher, per sampled token. To measure the task, set 'rewards'."
        return found({"loss": ratio_of(keys, *ratios)}), [note]

    def prepare(
        self, held_out: Sequence[Prompt], batches: Iterable[Sequence[Prompt]], checkpoint: Path | None
    ) -> None:
        super().prepare(held_out, batches, checkpoint)
        if checkpoint and read_json(checkpoint / _TEACHER) != {"weights": self._teacher.fingerprint}:
            self.parts.reporter.warn(
                f"The teacher's weights in {self._config.teacher.model} have changed since this run began, "
                "so the rest of it follows another teacher. For a clean run, set a new output."
            )

    def save(self, checkpoint: Path) -> None:
        super().save(checkpoint)
        (checkpoint / _TEACHER).write_text(to_json({"weights": self._teacher.fingerprint}))

    def _marks(self, trajectories: Sequence[Trajectory]) -> list[list[Mark]]:
        """A likeliest token that the student's head has no row for gives way to the sampled one."""
        ranks, size = self.collector.ranks, math.gcd(self._config.group_size, len(trajectories))
        own = trajectories[ranks.share(len(trajectories), size)]
        found = chain(*ranks.gather(lambda: self._teacher.score(own)))
        rows = self._learner.policy.model.config.get_text_config().vocab_size
        return [
            [
                mark if mark.top_id < rows else Mark(mark.logprob, mark.logprob, token)
                for mark, token in zip(marks, trajectory.tokens, strict=True)
            ]
            for marks, trajectory in zip(found, trajectories, strict=True)
        ]

    def _metrics(self, outputs: Outputs) -> Metrics:
        given = outputs.arguments
        gaps = given["logprobs"] - given["teacher_logprobs"]
        if not self._config.reward_weight:  # then only the reverse KL can be clipped
            advantage = given["teacher_logprobs"] - given["old_logprobs"]
            outputs = replace(outputs, arguments=given | {"advantage": advantage, "ratio": "token"})
        return super()._metrics(outputs) | {"teacher_kl": gaps.mean().item() if len(gaps) else None}
