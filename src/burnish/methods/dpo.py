"""DPO: raise the chosen reply of each pair over the rejected one, measured against the starting policy."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.config.methods import DpoConfig
from burnish.core.metrics import Metrics, Stopwatch
from burnish.core.sequences import Replies
from burnish.data.tally import Pace
from burnish.data.targets import SupervisedExample
from burnish.learner.objective import Loss, Objective, Outputs
from burnish.losses import dpo
from burnish.methods.base import Evaluation, Measures, Parts, Samples, TrainingBatch, term
from burnish.methods.dpo_reference import ReferenceCache
from burnish.methods.intervals import Measure, found, mean_of, per_prompt, ratio_of, share_against_chance
from burnish.methods.supervised import SupervisedMethod, token_mean
from burnish.rewards.base import TrainerState

LOSSES: dict[str, Callable[..., Tensor]] = {
    "sigmoid": dpo.sigmoid,
    "robust": dpo.robust,
    "hinge": dpo.hinge,
    "ipo": dpo.ipo,
    "sigmoid_norm": dpo.sigmoid_norm,
}
_SIDES = ("chosen", "rejected")
Pairs = Sequence[SupervisedExample]


class Dpo(SupervisedMethod[DpoConfig]):
    """Under LoRA, the reference is a copy of the starting adapter, asked when a pair first comes up.

    A copy of all weights would be a second model, so then every pair is scored before training.
    """

    def __init__(self, config: DpoConfig, parts: Parts) -> None:
        super().__init__(config, parts)
        terms = [self._plugin("loss", LOSSES)]
        if config.sft_weight:
            terms.append(term(dpo.sft_term, sft_weight=config.sft_weight))
        self.loss = Loss(terms, self._loss_settings(), metrics=self._metrics, stats=True)
        self._has_reference = self.loss.declares("ref_chosen", "ref_rejected")
        self._policy = policy = self._learner.policy
        self._cache = ReferenceCache(policy.dtype, policy.is_sharded)
        if policy.weights.has_lora:
            policy.weights.freeze_reference()

    def prepare(self, held_out: Pairs, batches: Iterable[Pairs], checkpoint: Path | None) -> None:
        if checkpoint:
            self._cache.load(checkpoint)
        done, pace = 0, Pace(self.parts.reporter)
        ahead = chain([held_out], batches if self._has_reference else ())
        for batch in () if self._policy.weights.has_lora else ahead:
            if pairs := self._cache.missing(batch):
                if not done:
                    self.parts.reporter.note("Scoring the pairs with the starting model.", "dim")
                self._remember(pairs, reference=False)
                pace.note(f"Scored {(done := done + len(pairs)):,} pairs so far.")

    def save(self, checkpoint: Path) -> None:
        self._cache.save(checkpoint)

    def collect(self, rows: Pairs, state: TrainerState) -> TrainingBatch:
        clock = Stopwatch(self._policy.synchronize)
        with clock.phase("reference"):
            inputs = self._inputs(rows, self._has_reference)
        return TrainingBatch(rows, sum(pair.tokens for pair in rows), inputs, clock.seconds)

    @torch.no_grad()
    def evaluate(self, rows: Pairs, state: TrainerState) -> Evaluation:
        scores = self._learner.score(rows, self.loss.wanted)
        sums = scores.sums(scores.tokens.logprobs)
        if state.global_step == 0:  # the policy is its own reference
            self._cache.put(rows, sums)
        objective = Objective(self.loss, scores.lengths, self._inputs(rows, with_reference=True))
        columns = zip(sums.tolist(), self._cache.get(rows).tolist(), scores.lengths, strict=True)
        samples = [
            {"place": pair.row.place, "log_probs": own, "reference": start, "tokens": tokens}
            for pair, (own, start, tokens) in zip(rows, columns, strict=True)
        ]
        return Evaluation({"loss": objective.share(scores).item()} | objective.metrics(scores), samples)

    @staticmethod
    def compare(config: DpoConfig, keys: Sequence[int], *sides: Samples) -> Measures:
        # [models, pairs, 2] each: the chosen reply, then the rejected one.
        logprobs, tokens = (
            np.array([[row[key] for row in side] for side in sides]) for key in ("log_probs", "tokens")
        )
        measures: dict[str, Measure | None] = {}
        notes = []
        if len(sides) == 2:
            margins = config.beta * np.subtract(*(logprobs[1] - logprobs[0]).T)
            measures["accuracy"] = share_against_chance(per_prompt(keys, _wins(margins)))
            measures["margin"] = mean_of(keys, [0.0] * len(keys), margins.tolist())
            shorter = float(np.mean(_wins(tokens[1, :, 1] - tokens[1, :, 0])))
            notes.append(
                "Accuracy is the share of pairs whose chosen reply gained on the rejected one. "
                f"Always picking the {'shorter' if shorter >= 0.5 else 'longer'} reply would score "
                f"{max(shorter, 1 - shorter):.3f}."
            )
        likelier = (_wins(np.subtract(*model.T)) for model in logprobs / tokens)
        measures["chosen is likelier per token"] = mean_of(keys, *likelier, is_share=True)
        for reply, name in enumerate(_SIDES):
            ratios = np.stack([logprobs[..., reply], tokens[..., reply]], -1).tolist()
            measures[f"{name} log-prob per token"] = ratio_of(keys, *(list(map(tuple, r)) for r in ratios))
        if (chosen := measures["chosen log-prob per token"]) and chosen.direction < 0:
            notes.append("The chosen replies became less likely too. Read some replies with `burnish chat`.")
        return found(measures), notes

    def _inputs(self, pairs: Pairs, with_reference: bool) -> dict[str, Any]:
        inputs: dict[str, Any] = {"mean_chosen_length": statistics.fmean(pair.length(0) for pair in pairs)}
        if with_reference:
            if missing := self._cache.missing(pairs):
                self._remember(missing, reference=True)
            inputs["ref_chosen"], inputs["ref_rejected"] = self._cache.get(pairs).T.tolist()
        return inputs

    def _remember(self, pairs: Sequence[Replies], reference: bool) -> None:
        scores = self._learner.score(pairs, reference=reference)
        self._cache.put(pairs, scores.sums(scores.tokens.logprobs))

    def _metrics(self, outputs: Outputs) -> Metrics:
        """With no reference, a reply's reward is beta times its log-probability."""
        scores, given, beta = outputs.scores, outputs.arguments, self._config.beta
        logprobs, lengths = scores.sums(scores.tokens.logprobs), torch.tensor(scores.lengths)
        logits, hits = scores.sums(scores.tokens.mean_logit), scores.sums(scores.tokens.is_likeliest)
        reference = torch.stack([given.get(f"ref_{side}", torch.zeros(len(logprobs))) for side in _SIDES], 1)
        gains = logprobs - reference
        margins = beta * (gains[:, 0] - gains[:, 1])
        rounding = 1e-6 * beta * reference.abs().sum(1)  # or the micro-batches would decide a tie

        def per_token(sums: Tensor, side: int) -> float:
            return (sums[:, side].double().sum() / lengths[:, side].sum()).item()

        metrics: Metrics = {
            "rewards/accuracies": (margins > rounding).float().mean().item(),
            "rewards/margins": margins.mean().item(),
        }
        for side, name in enumerate(_SIDES):
            metrics[f"rewards/{name}"] = beta * gains[:, side].mean().item()
            metrics[f"logps/{name}"] = logprobs[:, side].mean().item()
            metrics[f"logits/{name}"] = per_token(logits, side)
            if "ref_chosen" in given:
                metrics[f"logratio_per_token/{name}"] = per_token(gains, side)
        return metrics | {
            "entropy": token_mean(scores.tokens.entropy),
            "mean_token_accuracy": per_token(hits, 0),
        }


def _wins(margins: np.ndarray) -> list[float]:
    """A tie is half a win, so a model that has not moved scores as chance does."""
    return [0.5 + 0.5 * float(np.sign(margin)) for margin in margins]
