"""GRPO: sample a group of completions per prompt, score them, and move towards the better ones."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor

from burnish.config.components import built_in_name, options_of
from burnish.config.methods import GrpoConfig
from burnish.core.metrics import Metrics
from burnish.core.sequences import Trajectory
from burnish.data.order import Encoder
from burnish.data.prompts import Prompt
from burnish.data.tally import Reporter
from burnish.data.template import Template
from burnish.learner.objective import Loss, Outputs
from burnish.logs.files import read_json, to_json
from burnish.losses import advantages, averages, grpo
from burnish.methods.base import Evaluation, Method, Parts, TrainingBatch, prompt_encoder, term
from burnish.methods.collector import Collector, Order
from burnish.methods.importance import Importance
from burnish.methods.look_ahead import LookAhead
from burnish.rewards.base import TrainerState

LOSSES: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("dapo", "grpo", "dr_grpo", "bnpo", "luspo"), grpo.clipped),
    "cispo": grpo.cispo,
    "sapo": grpo.sapo,
    "vespo": grpo.vespo,
}
ADVANTAGES: dict[str, Callable[..., list[float]]] = {"grpo": advantages.grpo, "rloo": advantages.rloo}
_EARNED = "environment_rewards.json"


class Grpo(Method[GrpoConfig, Prompt]):
    def __init__(self, config: GrpoConfig, parts: Parts) -> None:
        super().__init__(config, parts)
        self.batches_ahead = config.rollouts.max_staleness
        self._sampler = self._training_collector()
        lag = self.batches_ahead * config.updates_per_batch
        self._ahead = LookAhead(self._sampler, parts.rollouts, parts.learner, lag)
        self._advantage, self.loss = self._plugin("advantage", ADVANTAGES), self._make_loss()
        if self.loss.declares("ref_logprobs"):
            self._learner.policy.weights.freeze_reference()

    def _training_collector(self) -> Collector:
        return self.collector

    def _make_loss(self) -> Loss:
        config, main = self._config, self._plugin("loss", LOSSES)
        terms, of_kl = [main], {"beta", "ref_logprobs"}
        if not main.parameters & of_kl:  # or the KL is the loss's affair
            main.withheld = of_kl  # so that it cannot add the penalty a second time
            if config.beta:
                terms.append(term(grpo.kl_penalty))
        if config.entropy_bonus:
            terms.append(term(grpo.entropy_term, entropy_bonus=config.entropy_bonus))
        named: dict[str | None, averages.Average] = {
            "grpo": averages.sequence_mean,
            "sapo": averages.sequence_mean,
            "luspo": partial(averages.fixed_length_mean, 1),
            "bnpo": partial(averages.mean_of_chunks, options_of(config.loss).get("chunk")),
            "dr_grpo": partial(averages.fixed_length_mean, config.max_new_tokens),
        }
        average = named.get(built_in_name(config.loss), averages.overall_mean)
        needs_advantage = main.is_built_in and len(terms) == 1
        rollouts, self._importance = config.rollouts, None
        # A loss that asks for the sampler's log-probabilities makes its own correction.
        if (
            rollouts.is_off_policy
            and rollouts.correction != "none"
            and "sampler_logprobs" not in main.parameters
        ):
            self._importance = Importance(rollouts.correction, rollouts.max_importance)
        return Loss(
            terms,
            self._loss_settings(),
            average,
            self._metrics,
            needs_advantage=needs_advantage,
            importance=self._importance,
        )

    @staticmethod
    def encoder(
        config: GrpoConfig, template: Template, context_length: int | None, reporter: Reporter
    ) -> Encoder[Prompt]:
        return prompt_encoder(config, template, context_length)

    def begin(self, rows: Sequence[Prompt], state: TrainerState) -> None:
        if self.batches_ahead:
            self._ahead.begin(self._order(rows, state))
        elif self.parts.rollouts.is_remote:
            with self.parts.rollouts.serving():  # it writes the weights
                pass

    def settle(self, gives_up: Callable[[], bool] = lambda: False) -> None:
        self._ahead.settle(gives_up)

    def forget_scores(self) -> None:
        self._ahead.forget_scores()

    def _order(self, rows: Sequence[Prompt], state: TrainerState) -> Order:
        config, size = self._config, self._config.group_size
        number, places = state.global_step // config.updates_per_batch, range(len(rows) * size)
        # The last numbers keep these streams apart from each other, and from the one that shuffles the data.
        tasks = np.random.default_rng([config.seed, number, 0, 4]).integers(2**31, size=len(rows)).tolist()
        seeds = [(tasks[place // size], (config.seed, number, place, 1)) for place in places]
        return Order([rows[place // size] for place in places], seeds, size, state, self.collector.sampling)

    def collect(self, rows: Sequence[Prompt], state: TrainerState) -> TrainingBatch:
        config, size, order = self._config, self._config.group_size, self._order(rows, state)
        if state.global_step in self._ahead:
            rollouts = self._ahead.take(order)
        else:
            rollouts = self._sampler.collect(order.prompts, order.seeds, size, state)
        metrics = rollouts.training_metrics()

        lengths = [len(trajectory.tokens) for trajectory in rollouts.trajectories]
        settings = {"scale_rewards": config.scale_rewards}
        advantage = advantages.compute_advantages(
            self._advantage, rollouts.scores.totals, lengths, size, settings
        )
        trained = [
            own if own.finished or not config.mask_truncated else _untrained(own)
            for own in rollouts.trajectories
        ]
        samples = [
            {"group": place // size, **record, "advantage": advantage[place]}
            for place, record in enumerate(rollouts.records())
        ]
        if config.rollouts.is_off_policy:
            version = max(trajectory.version for trajectory in rollouts.trajectories)
            metrics["sampling/staleness"] = self._learner.version - version
            samples = [sample | {"version": version} for sample in samples]
            later = range(len(trained) // config.minibatches, len(trained))
            self._learner.anchor(
                [
                    trained[i]
                    for i in later
                    if trained[i].tokens and (advantage[i] or not self.loss.needs_advantage)
                ]
            )
        has_signal = any(value and own.tokens for value, own in zip(advantage, trained, strict=True))
        inputs = {"advantage": advantage}
        return TrainingBatch(trained, rollouts.tokens, inputs, metrics, samples, rollouts, has_signal)

    def updates(self, batch: TrainingBatch) -> list[TrainingBatch]:
        size = len(batch.sequences) // self._config.minibatches
        parts = [slice(start, start + size) for start in range(0, len(batch.sequences), size)]
        return [
            replace(batch, sequences=batch.sequences[p], inputs={k: v[p] for k, v in batch.inputs.items()})
            for p in parts
        ] * self._config.updates_per_rollout

    def evaluate(self, rows: Sequence[Prompt], state: TrainerState) -> Evaluation:
        self.collector.ranks.gather(self.settle)  # in there, a signal breaks the wait off
        return self.answer(rows, state)

    def prepare(
        self, held_out: Sequence[Prompt], batches: Iterable[Sequence[Prompt]], checkpoint: Path | None
    ) -> None:
        if checkpoint and (checkpoint / _EARNED).is_file():
            self.parts.rewards.expect(read_json(checkpoint / _EARNED))
        if checkpoint and self.batches_ahead:
            self._ahead.load(checkpoint)

    def save(self, checkpoint: Path) -> None:
        if self._config.environment:
            (checkpoint / _EARNED).write_text(to_json(self.parts.rewards.earned))

    def save_begun(self, checkpoint: Path) -> None:
        if self.batches_ahead:
            self._ahead.save(checkpoint)

    def close(self) -> None:
        self._ahead.close()

    def _metrics(self, outputs: Outputs) -> Metrics:
        """Shares are of all the step's tokens, including those that were skipped."""
        given, scores, tokens = outputs.arguments, outputs.scores, max(sum(outputs.lengths), 1)
        logprobs, old, advantage = given["logprobs"], given["old_logprobs"], given["advantage"]
        log_ratio = grpo.log_ratio(logprobs, old, given["sequence_ids"], given["ratio"])
        ratio, bounded = grpo.bounded_exp(log_ratio), log_ratio > grpo.MAX_LOG_RATIO
        metrics = self._importance.metrics(given) if self._importance else {}
        if (reference := given.get("ref_logprobs")) is not None:
            bounded |= reference - logprobs > grpo.MAX_LOG_RATIO
            kl = grpo.kl_penalty(logprobs, old, reference, beta=1.0)
            metrics["kl"] = kl.sum().item() / tokens if len(kl) else None
        if self.loss.terms[0].function not in (grpo.clipped, grpo.cispo):  # it has no clip that we know of
            return metrics

        is_cap = self.loss.terms[0].function is grpo.cispo
        low = (ratio < (0 if is_cap else 1 - given["clip_low"])) & (advantage < 0)
        high = (ratio > given["clip_high"] + (not is_cap)) & (advantage > 0)
        skipped = [0.0] * (sum(map(bool, outputs.lengths)) - len(scores.items))
        lows, highs = (
            [part.mean().item() for part in scores.by_item(side.float())] + skipped or [0.0]
            for side in (low, high)
        )
        return metrics | {
            "clip_ratio/low_mean": low.sum().item() / tokens,
            "clip_ratio/low_min": min(lows),
            "clip_ratio/high_mean": high.sum().item() / tokens,
            "clip_ratio/high_max": max(highs),
            "clip_ratio/region_mean": (low | high).sum().item() / tokens,
            "bounded_tokens": bounded.sum().item(),
        }


def _untrained(trajectory: Trajectory) -> Trajectory:
    return replace(trajectory, tokens=[], logprobs=[], candidates=[])
