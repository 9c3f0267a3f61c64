"""SFT: make the written replies likely. Every token of a batch weighs the same, however it is cut."""

from collections.abc import Sequence

from torch import Tensor

from burnish.data.targets import Written
from burnish.methods.base import Evaluation, Method, Metrics, Outcome
from burnish.methods.replies import (
    ENTROPY,
    HITS,
    LOG_PROB,
    TOKENS,
    per_token,
    sum_replies,
)
from burnish.rewards.base import TrainerState


class Sft(Method[Written]):
    def backward(self, batch: Sequence[Written], state: TrainerState) -> Outcome:
        tokens = sum(row.length(0) for row in batch)
        with self._timed("gradient"):
            sums = sum_replies(self._policy, batch, loss=lambda _, part: -part[..., LOG_PROB].sum() / tokens)
        return Outcome(_metrics(sums) | self._times(), sum(row.tokens for row in batch))

    def evaluate(self, rows: Sequence[Written], state: TrainerState) -> Evaluation:
        sums = sum_replies(self._policy, rows)
        samples = [
            {"place": row.row.place, "log_prob": own[LOG_PROB], "hits": own[HITS], "tokens": own[TOKENS]}
            for row, own in zip(rows, sums[:, 0].tolist(), strict=True)
        ]
        return Evaluation(_metrics(sums), samples)


def _metrics(sums: Tensor) -> Metrics:
    return {
        "loss": -per_token(sums, LOG_PROB),
        "mean_token_accuracy": per_token(sums, HITS),
        "entropy": per_token(sums, ENTROPY),
        "trained_tokens": sums[..., TOKENS].sum().item(),
    }
