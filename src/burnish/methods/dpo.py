"""DPO: raise the chosen reply of each pair over the rejected one, measured against the starting policy."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.config.components import options_of
from burnish.config.methods import DpoConfig
from burnish.core.metrics import Metrics, Stopwatch
from burnish.core.sequences import Replies
from burnish.data.tally import Pace
from burnish.data.targets import SupervisedExample
from burnish.learner.objective import Loss, Objective, Outputs
from burnish.losses import dpo
from burnish.losses.averages import chunks, mean_of_chunks, overall_mean
from burnish.methods.base import Evaluation, Measures, Parts, Samples, TrainingBatch, term
from burnish.methods.dpo_reference import ReferenceCache
from burnish.methods.intervals import (
    Measure,
    found,
    mean_of,
    per_prompt,
    ratio_of,
    share_against_chance,
    wins,
)
from burnish.methods.supervised import SupervisedMethod, token_mean
from burnish.rewards.base import TrainerState

_SIDES = ("chosen", "rejected")
Pairs = Sequence[SupervisedExample]


class Dpo(SupervisedMethod[DpoConfig]):
    """Under LoRA, the reference is a copy of the starting adapter, asked when a pair first comes up.

    A copy of all weights would be a second model, so then every pair is scored before training.
    """

    def __init__(self, config: DpoConfig, parts: Parts) -> None:
        super().__init__(config, parts)
        options = options_of(config.loss)
        terms = [term(getattr(dpo, name), weight, **options) for name, weight in config.loss_weights.items()]
        terms = terms or [parts.plugins.get("loss") or term(dpo.sigmoid)]
        terms += [term(dpo.sft, config.sft_weight)] if config.sft_weight else []
        self._chunk = options.get("chunk") if config.loss_weights else None
        average = partial(mean_of_chunks, self._chunk)
        self.loss = Loss(terms, self._loss_settings(), average, self._metrics, stats=True)
        self._has_rivals = self.loss.declares("rival_gap", "rival_chosen")
        self._has_reference = self._has_rivals or self.loss.declares("ref_chosen", "ref_rejected")
        self._policy = policy = self._learner.policy
        self._cache = ReferenceCache(policy.dtype, policy.is_sharded)
        self._scores_ahead = not policy.weights.has_lora and not parts.reference
        if policy.weights.has_lora:
            policy.weights.freeze_reference()

    def prepare(self, held_out: Pairs, batches: Iterable[Pairs], checkpoint: Path | None) -> None:
        if checkpoint:
            self._cache.load(checkpoint)
        done, pace = 0, Pace(self.parts.reporter)
        ahead = chain([held_out], batches if self._has_reference else ())
        for batch in ahead if self._scores_ahead else ():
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
            if self._has_rivals:  # they are ranked over more than a micro-batch, so that takes a pass
                scores = self._learner.score(rows)
                inputs |= self._rivals(rows, scores.sums(scores.tokens.logprobs))
        return TrainingBatch(rows, sum(pair.tokens for pair in rows), inputs, clock.seconds)

    @torch.no_grad()
    def evaluate(self, rows: Pairs, state: TrainerState) -> Evaluation:
        scores = self._learner.score(rows, self.loss.wanted)
        sums = scores.sums(scores.tokens.logprobs)
        if state.global_step == 0 and not self.parts.reference:  # the policy is its own
            self._cache.put(rows, sums)
        inputs = self._inputs(rows, with_reference=True) | self._rivals(rows, sums)
        objective = Objective(replace(self.loss, average=overall_mean), scores.lengths, inputs)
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
            measures["accuracy"] = share_against_chance(per_prompt(keys, wins(margins)))
            measures["margin"] = mean_of(keys, [0.0] * len(keys), margins.tolist())
            shorter = float(np.mean(wins(tokens[1, :, 1] - tokens[1, :, 0])))
            notes.append(
                "Accuracy is the share of pairs whose chosen reply gained on the rejected one. "
                f"Always picking the {'shorter' if shorter >= 0.5 else 'longer'} reply would score "
                f"{max(shorter, 1 - shorter):.3f}."
            )
        likelier = (wins(np.subtract(*model.T)) for model in logprobs / tokens)
        measures["chosen is likelier per token"] = mean_of(keys, *likelier, is_share=True)
        for reply, name in enumerate(_SIDES):
            ratios = np.stack([logprobs[..., reply], tokens[..., reply]], -1).tolist()
            measures[f"{name} log-prob per token"] = ratio_of(keys, *(list(map(tuple, r)) for r in ratios))
        if (chosen := measures["chosen log-prob per token"]) and chosen.direction < 0:
            notes.append("The chosen replies became less likely too. Read some replies with `burnish chat`.")
        return found(measures), notes

    def _inputs(self, pairs: Pairs, with_reference: bool) -> dict[str, Any]:
        lengths = chunks([pair.length(0) for pair in pairs], self._chunk)
        inputs = {"mean_chosen_length": [mean for own in lengths for mean in [fmean(own)] * len(own)]}
        if with_reference:
            if missing := self._cache.missing(pairs):
                self._remember(missing, reference=True)
            inputs["ref_chosen"], inputs["ref_rejected"] = self._cache.get(pairs).T.tolist()
        return inputs

    def _rivals(self, pairs: Pairs, logprobs: Tensor) -> dict[str, Any]:
        if not self._has_rivals:
            return {}
        size = self._chunk or len(pairs)
        parts = list(map(dpo.rivals, logprobs.split(size), self._cache.get(pairs).split(size)))
        return {name: torch.cat([part[name] for part in parts]).tolist() for name in parts[0]}

    def _remember(self, pairs: Sequence[Replies], reference: bool) -> None:
        other = self.parts.reference
        scores = other.score(pairs) if other else self._learner.score(pairs, reference=reference)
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
