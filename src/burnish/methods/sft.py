"""SFT: make the written replies likely. Every token of a batch weighs the same, in any micro-batch."""

from collections.abc import Sequence

from burnish.config.methods import SftConfig
from burnish.core.metrics import Metrics
from burnish.data.targets import SupervisedExample
from burnish.learner.objective import Loss
from burnish.learner.scores import Scores
from burnish.losses.sft import cross_entropy, dft
from burnish.methods.base import Evaluation, Measures, Parts, Samples, TrainingBatch
from burnish.methods.intervals import Measure, found, ratio_of
from burnish.methods.supervised import SupervisedMethod, token_mean
from burnish.model.engines.base import Wanted
from burnish.rewards.base import TrainerState

LOSSES = {"cross_entropy": cross_entropy, "dft": dft}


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

    @staticmethod
    def compare(config: SftConfig, keys: Sequence[int], *sides: Samples) -> Measures:
        def per_token(name: str, sign: int) -> Measure | None:
            return ratio_of(keys, *([(sign * row[name], row["tokens"]) for row in side] for side in sides))

        return found({"loss": per_token("log_prob", -1), "token accuracy": per_token("hits", 1)}), []


def _metrics(scores: Scores) -> Metrics:
    return {
        "mean_token_accuracy": token_mean(scores.tokens.is_likeliest),
        "entropy": token_mean(scores.tokens.entropy),
        "trained_tokens": len(scores.tokens.logprobs),
    }
