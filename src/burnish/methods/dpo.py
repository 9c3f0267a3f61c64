"""DPO: raise the chosen reply of each pair over the rejected one, measured against the starting policy."""

import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor

from burnish.config.schema import Config
from burnish.data.targets import Written
from burnish.methods.base import Evaluation, Method, Metrics, Outcome
from burnish.methods.dpo_reference import ReferenceCache
from burnish.methods.replies import (
    ENTROPY,
    HITS,
    LOG_PROB,
    LOGIT,
    TOKENS,
    per_token,
    sum_replies,
)
from burnish.model.policy import Policy
from burnish.rewards.base import TrainerState

_SIDES = ("chosen", "rejected")
_NOTE_EVERY = 30  # seconds


def pair_losses(gains: Tensor, lengths: Tensor, config: Config) -> Tensor:
    """`gains` is each reply's log-probability less the reference's. Both are [pairs, 2]."""
    if config.loss in ("ipo", "sigmoid_norm"):
        gains = gains / lengths
    gap = gains[:, 0] - gains[:, 1]
    if config.loss == "ipo":
        return (gap - 1 / (2 * config.beta)).square()
    if config.loss == "hinge":
        return (1 - config.beta * gap).relu()
    as_labelled, flipped = -F.logsigmoid(config.beta * gap), -F.logsigmoid(-config.beta * gap)
    noise = config.label_smoothing
    if config.loss == "robust":
        return ((1 - noise) * as_labelled - noise * flipped) / (1 - 2 * noise)
    return (1 - noise) * as_labelled + noise * flipped


class Dpo(Method[Written]):
    """Under LoRA, the reference is a copy of the starting adapter, asked when a pair first comes up.

    A copy of all weights would be a second model, so then every pair is scored before training.
    """

    def __init__(self, config: Config, policy: Policy) -> None:
        super().__init__(config, policy)
        self._cache = ReferenceCache(policy.dtype, policy.is_sharded)
        if policy.has_lora:
            policy.freeze_reference()

    def prepare(
        self, batches: Iterable[Sequence[Written]], checkpoint: Path | None, note: Callable[[str], None]
    ) -> None:
        if checkpoint:
            self._cache.load(checkpoint)
        done, noted = 0, -float("inf")
        for batch in () if self._policy.has_lora else batches:
            if pairs := self._cache.missing(batch):
                if time.monotonic() > noted + _NOTE_EVERY:
                    note(f"Scoring the pairs with the starting model: {done:,} so far.")
                    noted = time.monotonic()
                self._remember(pairs)
                done += len(pairs)

    def save(self, checkpoint: Path) -> None:
        self._cache.save(checkpoint)

    def backward(self, batch: Sequence[Written], state: TrainerState) -> Outcome:
        with self._timed("reference"):
            reference = self._reference(batch)
        chosen_tokens = sum(pair.length(0) for pair in batch)

        def loss(part: list[int], sums: Tensor) -> Tensor:
            return self._loss(sums, reference[part].to(sums.device), len(batch), chosen_tokens)

        with self._timed("gradient"):
            metrics = self._metrics(sum_replies(self._policy, batch, loss=loss), reference)
        return Outcome(metrics | self._times(), sum(pair.tokens for pair in batch))

    def evaluate(self, rows: Sequence[Written], state: TrainerState) -> Evaluation:
        sums = sum_replies(self._policy, rows)
        if state.global_step == 0:  # the policy is its own reference
            self._cache.put(rows, sums[..., LOG_PROB])
        reference = self._reference(rows)
        columns = zip(
            sums[..., LOG_PROB].tolist(), reference.tolist(), sums[..., TOKENS].tolist(), strict=True
        )
        samples = [
            {"place": pair.row.place, "log_probs": own, "reference": start, "tokens": tokens}
            for pair, (own, start, tokens) in zip(rows, columns, strict=True)
        ]
        return Evaluation(self._metrics(sums, reference), samples)

    def _reference(self, pairs: Sequence[Written]) -> Tensor:
        if missing := self._cache.missing(pairs):
            with self._policy.as_reference():
                self._remember(missing)
        return self._cache.get(pairs)

    def _remember(self, pairs: Sequence[Written]) -> None:
        self._cache.put(pairs, sum_replies(self._policy, pairs, stats=False)[..., LOG_PROB])

    def _loss(self, sums: Tensor, reference: Tensor, pairs: int, chosen_tokens: float) -> Tensor:
        """These pairs' share of the loss of a batch with so many pairs and chosen tokens."""
        log_probs = sums[..., LOG_PROB]
        preference = pair_losses(log_probs - reference, sums[..., TOKENS], self._config).sum() / pairs
        return preference - self._config.sft_weight * log_probs[:, 0].sum() / chosen_tokens

    def _metrics(self, sums: Tensor, reference: Tensor) -> Metrics:
        gains = sums[..., LOG_PROB] - reference
        margins = self._config.beta * (gains[:, 0] - gains[:, 1])
        rounding = 1e-6 * self._config.beta * reference.abs().sum(1)  # or the cut would decide a tie
        metrics: Metrics = {
            "loss": self._loss(sums, reference, len(sums), sums[:, 0, TOKENS].sum().item()).item(),
            "rewards/accuracies": (margins > rounding).float().mean().item(),
            "rewards/margins": margins.mean().item(),
        }
        for side, name in enumerate(_SIDES):
            metrics |= {
                f"rewards/{name}": self._config.beta * gains[:, side].mean().item(),
                f"logps/{name}": sums[:, side, LOG_PROB].mean().item(),
                f"logits/{name}": per_token(sums[:, side], LOGIT),
                f"logratio_per_token/{name}": (gains[:, side].sum() / sums[:, side, TOKENS].sum()).item(),
            }
        return metrics | {
            "entropy": per_token(sums, ENTROPY),
            "mean_token_accuracy": per_token(sums[:, 0], HITS),
        }
