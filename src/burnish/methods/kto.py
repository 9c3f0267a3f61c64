"""KTO: raise the replies that are labelled good and lower the bad ones, against the starting policy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from burnish.config.methods import KtoConfig
from burnish.core.metrics import Metrics, Stopwatch
from burnish.core.sequences import Replies, TokenSequence
from burnish.data.targets import SupervisedExample
from burnish.errors import InputError
from burnish.learner.objective import Loss, Objective, Outputs
from burnish.losses.averages import chunks
from burnish.losses.kto import apo_zero_unpaired, kto
from burnish.methods.base import Evaluation, Measures, Parts, Samples, TrainingBatch
from burnish.methods.intervals import found, mean_of, ratio_of
from burnish.methods.supervised import SupervisedMethod, token_mean
from burnish.rewards.base import TrainerState

LOSSES: dict[str, Any] = {"kto": kto, "apo_zero_unpaired": apo_zero_unpaired}
Examples = Sequence[SupervisedExample]


class Kto(SupervisedMethod[KtoConfig]):
    """The KL is estimated from the whole step before it is split, so the split changes nothing."""

    def __init__(self, config: KtoConfig, parts: Parts) -> None:
        super().__init__(config, parts)
        terms, settings = [self._plugin("loss", LOSSES)], self._loss_settings()
        self.loss = Loss(terms, settings, metrics=self._metrics, stats=True, is_per_reply=True)
        terms[0].withheld = {"kl"}  # it is estimated only for a loss that names it
        self._longest = min(config.max_length, parts.context_length or config.max_length)
        self._learner.policy.weights.freeze_reference()

    def collect(self, rows: Examples, state: TrainerState) -> TrainingBatch:
        clock = Stopwatch(self._learner.policy.synchronize)
        with clock.phase("reference"):
            inputs = self._inputs(rows)
        return TrainingBatch(rows, sum(row.tokens for row in rows), inputs, clock.seconds)

    @torch.no_grad()
    def evaluate(self, rows: Examples, state: TrainerState) -> Evaluation:
        scores = self._learner.score(rows, self.loss.wanted)
        sums = scores.sums(scores.tokens.logprobs)[:, 0].tolist()
        is_reference = state.global_step == 0 or not self._learner.policy.weights.parameters
        objective = Objective(self.loss, scores.lengths, self._inputs(rows, sums if is_reference else None))
        samples = [
            {"place": row.row.place, "log_prob": own, "tokens": row.length(0), "good": row.row.is_desirable}
            for row, own in zip(rows, sums, strict=True)
        ]
        return Evaluation({"loss": objective.share(scores).item()} | objective.metrics(scores), samples)

    @staticmethod
    def compare(config: KtoConfig, keys: Sequence[int], *sides: Samples) -> Measures:
        is_good, measures = np.array([row["good"] for row in sides[-1]], bool), {}
        if len(sides) == 2 and 0 < (share := is_good.mean()) < 1:
            before, after = (np.array([row["log_prob"] for row in side]) for side in sides)
            gains = config.beta * (after - before)
            # Each row's part in the difference of the two means. What all replies gained is no part of it.
            parts = (gains - gains.mean()) / np.where(is_good, share, share - 1)
            measures["margin"] = mean_of(keys, [0.0] * len(keys), parts.tolist())
        elif len(sides) == 2 and not is_good.any():
            raise InputError(
                "All the held-out rows are labelled bad, so nothing can be compared. Add good ones."
            )
        for name, label in (("good", True), ("bad", False)):
            ratios = (
                [(r["log_prob"], r["tokens"]) if r["good"] == label else None for r in side] for side in sides
            )
            measures[f"{name} log-prob per token"] = ratio_of(keys, *ratios)
        notes = ["The margin is how much more the good replies gained than the bad ones, times beta."]
        notes *= "margin" in measures
        if (good := measures["good log-prob per token"]) and good.direction < 0:
            notes.append("The good replies became less likely too. Read some replies with `burnish chat`.")
        return found(measures), notes

    def _inputs(self, rows: Examples, reference: list[float] | None = None) -> dict[str, Any]:
        """A `reference` that is given is the policy's own, so the KL is 0."""
        inputs: dict[str, Any] = {"desirable": [float(bool(row.row.is_desirable)) for row in rows], "kl": 0.0}
        if reference is not None:
            return inputs | {"ref_completion": reference}
        if not self.loss.declares("kl"):
            return inputs | {"ref_completion": self._sums(rows, reference=True)[:, 0].tolist()}
        batches = chunks(rows, self._config.batch_size)
        others = [self._mismatched(row, batch[i - 1]) for batch in batches for i, row in enumerate(batch)]
        both = [Replies((row.replies[0], (other,))) for row, other in zip(rows, others, strict=True)]
        starting = self._sums(both, reference=True)  # as pairs, so that each prompt is read once
        kl = (self._sums(others)[:, 0] - starting[:, 1]).mean().clamp(min=0).item()
        return inputs | {"ref_completion": starting[:, 0].tolist(), "kl": kl}

    def _sums(self, items: Sequence[Any], reference: bool = False) -> torch.Tensor:
        scores = self._learner.score(items, reference=reference)
        return scores.sums(scores.tokens.logprobs)

    def _mismatched(self, row: Replies, other: Replies) -> TokenSequence:
        """This row's prompt, with the other's reply."""
        own, theirs = row.replies[0][0], other.replies[0][0]
        ids = (own.ids[: own.trained[0]] + theirs.ids[theirs.trained[0] :])[: self._longest]
        places = (place - theirs.trained[0] + own.trained[0] for place in theirs.trained)
        return TokenSequence(ids, [place for place in places if place < len(ids)])

    def _metrics(self, outputs: Outputs) -> Metrics:
        """Under TRL's names, in which a good reply is a chosen one."""
        given, beta = outputs.arguments, self._config.beta
        gains, rewards = given["completion"] - given["ref_completion"], []
        metrics: Metrics = {"kl": given["kl"], "entropy": token_mean(outputs.scores.tokens.entropy)}
        for name, own in (("chosen", given["desirable"] > 0), ("rejected", given["desirable"] == 0)):
            values = {
                "rewards": beta * gains[own].mean(),
                "logps": given["completion"][own].mean(),
                "logratio_per_token": gains[own].sum() / given["completion_length"][own].sum(),
            }
            metrics |= {f"{key}/{name}": value.item() if own.any() else None for key, value in values.items()}
            rewards += [values["rewards"].item()] * bool(own.any())
        return metrics | {"rewards/margins": rewards[0] - rewards[1] if len(rewards) == 2 else None}
