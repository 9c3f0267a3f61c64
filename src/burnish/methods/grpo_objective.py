"""The gradient of GRPO's loss on one batch of completions, pass by pass."""

from collections.abc import Sequence
from dataclasses import fields

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from burnish.config.schema import Config
from burnish.methods.grpo_loss import Terms, completion_weights, loss_terms
from burnish.model.passes import Part, in_passes
from burnish.model.policy import Policy
from burnish.model.tree import Example, Ids
from burnish.sampling.sampler import Completion


class Objective:
    """Lives for all the updates on one rollout. The first must be made with the weights that sampled it."""

    def __init__(
        self,
        policy: Policy,
        config: Config,
        prompts: Sequence[Ids],
        completions: Sequence[Completion],
        advantages: Sequence[float],
    ) -> None:
        self._policy, self._config = policy, config
        self._lengths = [len(c.ids) if c.finished or not config.mask_truncated else 0 for c in completions]
        # Without KL, a completion of advantage 0 adds nothing but its share of the normaliser.
        self._rows = [
            row for row, length in enumerate(self._lengths) if length and (advantages[row] or config.beta)
        ]
        self._examples = [as_example(prompts[row], completions[row]) for row in self._rows]
        self._sampled = [completions[row].log_probs for row in self._rows]
        weights = completion_weights(self._lengths, config)
        self._weights = torch.tensor([weights[row] for row in self._rows], device=policy.device)
        self._advantages = torch.tensor([advantages[row] for row in self._rows], device=policy.device)
        # Log-probs by example. A rank holds only its own, and has the same ones in every update.
        self._old: dict[int, Tensor] = {}
        self._reference: dict[int, Tensor] = {}
        self._updates = 0
        self.has_signal = any(advantages[row] for row in self._rows)

    def score_reference(self) -> None:
        with self._policy.as_reference():
            in_passes(self._policy, self._examples, lambda part: self._reference.update(self._score(part)))

    def backward(self) -> dict[str, float | None]:
        """Add the loss's gradient to the policy's parameters. Returns the step's metrics."""
        passes = in_passes(self._policy, self._examples, self._backward)
        self._updates += 1
        totals = torch.zeros(len(fields(Terms)), len(self._lengths))
        for part, (terms, _) in passes:
            totals[:, [self._rows[index] for index in part]] = terms
        metrics = self._metrics(Terms(*totals))
        if passes and self._updates == 1:
            gap = torch.cat([gaps for _, (_, gaps) in passes])
            metrics["sampling/sampling_logp_difference/mean"] = gap.mean().item()
            metrics["sampling/sampling_logp_difference/max"] = gap.max().item()
        return metrics

    def _backward(self, part: Part) -> tuple[Tensor, Tensor]:
        """One pass. Returns its terms [terms, completions], and each token's distance from the sampler."""
        scores = self._score(part)
        if not self._updates:
            self._old |= {index: score.detach() for index, score in scores.items()}

        def padded(values: dict[int, Tensor]) -> Tensor:
            """[completions, tokens]. The padding never meets the model."""
            return pad_sequence([values[index] for index in part], batch_first=True)

        log_probs, reference = padded(scores), padded(self._reference) if self._config.beta else None
        lengths = torch.tensor([len(scores[index]) for index in part])
        mask = (torch.arange(log_probs.shape[1]) < lengths[:, None]).to(log_probs.device)
        terms = loss_terms(
            log_probs, padded(self._old), reference, self._advantages[part], mask, self._config
        )
        (terms.loss @ self._weights[part]).backward()
        sampled = torch.tensor([log_prob for index in part for log_prob in self._sampled[index]])
        totals = torch.stack([getattr(terms, field.name).detach() for field in fields(Terms)])
        return totals.cpu(), (log_probs.detach()[mask].cpu() - sampled).abs()

    def _score(self, part: Part) -> dict[int, Tensor]:
        scores = self._policy.score([self._examples[index] for index in part], self._config.temperature)
        return dict(zip(part, scores, strict=True))

    def _metrics(self, terms: Terms) -> dict[str, float | None]:
        lengths = torch.tensor(self._lengths)
        tokens, unmasked = max(sum(self._lengths), 1), lengths > 0
        low, high = (
            (count / lengths)[unmasked].tolist() or [0.0] for count in (terms.clipped_low, terms.clipped_high)
        )
        metrics: dict[str, float | None] = {"loss": (terms.loss[self._rows] @ self._weights.cpu()).item()}
        if self._config.beta:
            metrics["kl"] = terms.kl.sum().item() / tokens if unmasked.any() else None
        return metrics | {
            "clip_ratio/low_mean": terms.clipped_low.sum().item() / tokens,
            "clip_ratio/low_min": min(low),
            "clip_ratio/high_mean": terms.clipped_high.sum().item() / tokens,
            "clip_ratio/high_max": max(high),
            "clip_ratio/region_mean": (terms.clipped_low + terms.clipped_high).sum().item() / tokens,
            "bounded_tokens": terms.bounded.sum().item(),
        }


def as_example(prompt: Ids, completion: Completion) -> Example:
    """Observations are read, and never scored."""
    ids, scored = list(prompt), []
    for count, token in enumerate(completion.ids):
        ids += completion.observations.get(count, ())
        scored.append(len(ids))
        ids.append(token)
    return Example(tuple(ids), scored, completion.candidates or None)
