"""The gradient of GRPO's loss on one batch of completions, pass by pass."""

from collections.abc import Sequence
from dataclasses import fields

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from burnish.config.schema import Config
from burnish.methods.grpo_loss import Terms, completion_weights, loss_terms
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
        self._passes = policy.passes(self._examples)
        weights = completion_weights(self._lengths, config)
        self._weights = torch.tensor([weights[row] for row in self._rows], device=policy.device)
        self._advantages = torch.tensor([advantages[row] for row in self._rows], device=policy.device)
        self._sampled = [
            log_prob
            for part in self._passes
            for i in part
            for log_prob in completions[self._rows[i]].log_probs
        ]
        self._old: list[Tensor] = []  # per pass, [completions, tokens]
        self._reference: list[Tensor] = []
        self.has_signal = any(advantages[row] for row in self._rows)

    def score_reference(self) -> None:
        with self._policy.as_reference():
            self._reference = [self._score(part)[0] for part in self._passes]

    def backward(self) -> dict[str, float | None]:
        """Add the loss's gradient to the policy's parameters. Returns the step's metrics."""
        is_first = not self._old
        totals = {field.name: torch.zeros(len(self._lengths)) for field in fields(Terms)}
        recomputed = []
        for index, part in enumerate(self._passes):
            log_probs, mask = self._score(part)
            if is_first:
                self._old.append(log_probs.detach())
                recomputed.append(log_probs.detach()[mask].cpu())
            reference = self._reference[index] if self._config.beta else None
            terms = loss_terms(
                log_probs, self._old[index], reference, self._advantages[part], mask, self._config
            )
            (terms.loss @ self._weights[part]).backward()
            for name, total in totals.items():
                total[[self._rows[i] for i in part]] = getattr(terms, name).detach().cpu()
        metrics = self._metrics(Terms(**totals))
        if recomputed:
            gap = (torch.cat(recomputed) - torch.tensor(self._sampled)).abs()
            metrics["sampling/sampling_logp_difference/mean"] = gap.mean().item()
            metrics["sampling/sampling_logp_difference/max"] = gap.max().item()
        return metrics

    def _score(self, part: list[int]) -> tuple[Tensor, Tensor]:
        """Log-probs of one pass and their mask, [completions, tokens]. The padding never meets the model."""
        scores = self._policy.engine.score(
            [self._examples[index] for index in part], self._config.temperature
        )
        log_probs = pad_sequence(scores, batch_first=True)
        lengths = torch.tensor([len(score) for score in scores])
        return log_probs, (torch.arange(log_probs.shape[1]) < lengths[:, None]).to(log_probs.device)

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
