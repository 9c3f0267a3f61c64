"""SFT: make the written replies likely. Every token of a batch weighs the same, however it is cut."""

from collections.abc import Sequence

from burnish.config.methods import SftConfig
from burnish.core.metrics import Metrics
from burnish.data.targets import SupervisedExample
from burnish.learner.objective import Loss
from burnish.learner.scores import Scores
from burnish.losses.sft import cross_entropy
from burnish.methods.base import Evaluation, Measures, Parts, TrainingBatch
from burnish.methods.intervals import Measure, paired_per_token
from burnish.methods.supervised import SupervisedMethod, token_mean
from burnish.model.engines.base import Wanted
from burnish.rewards.base import TrainerState

LOSSES = {"cross_entropy": cross_entropy}


class Sft(SupervisedMethod[SftConfig]):
    def __init__(self, config: SftConfig, parts: Parts) -> None:
        super().__init__(config, parts)
        self.loss = Loss([self._plugin("loss", LOSSES)], metrics=lambda out: _metrics(out.scores), stats=True)

    def collect(self, rows: Sequence[SupervisedExample], state: TrainerState) -> TrainingBatch:
        return TrainingBatch(rows, sum(row.tokens for row in rows))

    def evaluate(self, rows: Sequence[SupervisedExample], state: TrainerState) -> Evaluation:
        """The held-out loss is the cross-entropy, whatever the loss of training."""
        scores = self._learner.score(rows, Wanted(stats=True))
        tokens = scores.tokens
        columns = (scores.sums(values)[:, 0].tolist() for values in (tokens.logprobs, tokens.is_likeliest))
        samples = [
            {"place": row.row.place, "log_prob": logprob, "hits": hits, "tokens": row.length(0)}
            for row, logprob, hits in zip(rows, *columns, strict=True)
        ]
        return Evaluation({"loss": -token_mean(tokens.logprobs), **_metrics(scores)}, samples)

    def compare(self, before: Evaluation, after: Evaluation, keys: Sequence[int]) -> Measures:
        def measure(name: str, sign: int) -> Measure:
            was, now = ([sign * row[name] for row in side.samples] for side in (before, after))
            return paired_per_token(keys, was, now, [row["tokens"] for row in after.samples])

        return {"loss": measure("log_prob", -1), "token accuracy": measure("hits", 1)}, []


def _metrics(scores: Scores) -> Metrics:
    return {
        "mean_token_accuracy": token_mean(scores.tokens.is_likeliest),
        "entropy": token_mean(scores.tokens.entropy),
        "trained_tokens": len(scores.tokens.logprobs),
    }
