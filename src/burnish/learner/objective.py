"""Calls a loss with the arguments that it declares, checks what it returns, and averages it over the step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from burnish.core.metrics import Metrics
from burnish.errors import InputError, brief
from burnish.learner.scores import Scores
from burnish.losses.averages import Average, overall_mean
from burnish.model.engines.base import Wanted
from burnish.plugins.calls import Plugin


@dataclass(frozen=True)
class Outputs:
    """What a whole batch came to, without gradients."""

    scores: Scores  # of the items that were computed
    arguments: dict[str, Any]  # what the loss was offered for those
    lengths: list[int]  # the trained tokens of every item


@dataclass(frozen=True)
class Loss:
    terms: Sequence[Plugin]  # their values are added
    settings: Mapping[str, Any] = field(default_factory=dict)  # on offer to each term
    average: Average = overall_mean
    metrics: Callable[[Outputs], Metrics] = lambda _: {}
    stats: bool = False  # whether `metrics` reads more of the scores than their log-probabilities
    needs_advantage: bool = False  # it is 0 wherever the advantage is, so those sequences can be skipped
    importance: Callable[[Mapping[str, Any]], Tensor] | None = None  # from the arguments, each value's weight
    is_per_reply: bool = False  # it takes each reply's sum and gives a value for each, as for pairs

    def declares(self, *names: str) -> bool:
        return any(name in term.parameters for term in self.terms for name in names)

    @property
    def wanted(self) -> Wanted:
        return Wanted(self.stats, self.declares("entropy"), self.declares("top_logprobs"))


class Objective:
    """A loss on one batch."""

    def __init__(self, loss: Loss, lengths: list[list[int]], inputs: Mapping[str, Any]) -> None:
        """`lengths` has the trained tokens of each item's replies. An input is a constant, or a list with a
        number or a tensor [tokens] for each item. None there stands for the item's own log-probabilities.
        """
        self._loss, self._inputs = loss, inputs
        self._lengths, self._is_pairs = list(map(sum, lengths)), len(lengths[0]) == 2
        self._is_per_item = self._is_pairs or loss.is_per_reply
        self._weights = loss.average([1] * len(lengths) if self._is_per_item else self._lengths)

    def backward(self, scores: Scores, scale: float = 1.0) -> float:
        """Add `scale` times the gradient of these items' share of the loss, and return that share.

        The loss is given copies, so its gradient can be checked before it reaches the model.
        """
        names = self._loss.wanted.differentiable
        outputs = [getattr(scores.tokens, name) for name in names]
        leaves = [output.detach().requires_grad_() for output in outputs]
        tokens = scores.tokens._replace(**dict(zip(names, leaves, strict=True)))
        self._has_gradient = self._loss.terms[0].is_built_in
        share = self.share(replace(scores, tokens=tokens))
        gradients = torch.autograd.grad(share, leaves, allow_unused=True)
        if not self._has_gradient:
            raise _no_gradient(self._loss.terms[0])
        pairs = [(output, grad) for output, grad in zip(outputs, gradients, strict=True) if grad is not None]
        for _, gradient in pairs:
            self._check_finite(self._loss.terms[0], gradient, scores, "has a gradient that is not finite")
        torch.autograd.backward([output for output, _ in pairs], [scale * grad for _, grad in pairs])
        return share.item()

    def share(self, scores: Scores) -> Tensor:
        """These items' share of the step's loss."""
        arguments = self._arguments(scores)
        values = torch.stack([self._values(term, arguments, scores) for term in self._loss.terms]).sum(0)
        if self._loss.importance:
            values = values * self._loss.importance(arguments)
        sums = values if self._is_per_item else scores.sums(values)[:, 0]
        return sums @ sums.new_tensor([self._weights[item] for item in scores.items])

    def metrics(self, scores: Scores) -> Metrics:
        return self._loss.metrics(Outputs(scores, self._arguments(scores), self._lengths))

    def _arguments(self, scores: Scores) -> dict[str, Any]:
        logprobs = scores.tokens.logprobs
        given = {
            name: self._spread(values, scores) if isinstance(values, list) else values
            for name, values in self._inputs.items()
        }
        own: dict[str, Any]
        if self._is_pairs:
            sums, lengths = scores.sums(logprobs), logprobs.new_tensor(scores.lengths)
            own = {"chosen": sums[:, 0], "rejected": sums[:, 1]}
            own |= {"chosen_length": lengths[:, 0], "rejected_length": lengths[:, 1]}
        elif self._loss.is_per_reply:
            lengths = logprobs.new_tensor(scores.lengths)
            own = {"completion": scores.sums(logprobs)[:, 0], "completion_length": lengths[:, 0]}
        else:
            places = torch.tensor(scores.items, dtype=torch.long, device=logprobs.device)
            # An entropy that is there only for the metrics has no gradient, so it is not offered.
            own = {name: getattr(scores.tokens, name) for name in self._loss.wanted.differentiable}
            own["sequence_ids"] = scores.by_token(places)
        return {**self._loss.settings, **given, **own}

    def _spread(self, values: list[Any], scores: Scores) -> Tensor:
        """From an input's value for each item, to a value for each token or pair."""
        logprobs, own = scores.tokens.logprobs.detach(), [values[item] for item in scores.items]
        if not own:
            return logprobs
        if all(isinstance(value, float) for value in own):
            numbers = logprobs.new_tensor(own)
            return numbers if self._is_per_item else scores.by_token(numbers)
        pieces = zip(own, scores.by_item(logprobs), strict=True)
        return torch.cat(
            [now if v is None else torch.as_tensor(v).to(now).expand_as(now) for v, now in pieces]
        )

    def _values(self, term: Plugin, arguments: dict[str, Any], scores: Scores) -> Tensor:
        if term.is_built_in:
            return term(arguments)  # type: ignore[no-any-return]
        values = term({name: self._lent(value) for name, value in arguments.items()})
        count = len(scores.items if self._is_per_item else scores.tokens.logprobs)
        unit = "pair" if self._is_pairs else "row" if self._is_per_item else "token"
        if not isinstance(values, Tensor) or values.shape != (count,):
            found = f"the shape {list(values.shape)}" if isinstance(values, Tensor) else brief(values)
            raise InputError(
                f"{term.label} returned {found} for {count:,} {unit}s. Return a tensor with one value a "
                f"{unit}, and no mean or sum: Burnish takes the mean over the whole step."
            )
        if torch.is_grad_enabled() and not values.requires_grad:
            raise _no_gradient(term)
        self._check_finite(term, values, scores, "returned NaN or infinity")
        return values.float()

    def _lent(self, value: Any) -> Any:
        """A copy, which notes a gradient that passes through it. Another term could hide that none did."""
        if isinstance(value, Tensor) and (value := value.clone()).requires_grad:
            value.register_hook(lambda _: setattr(self, "_has_gradient", True))
        return value

    def _check_finite(self, term: Plugin, values: Tensor, scores: Scores, fault: str) -> None:
        """If the model's own outputs are not finite, the loss is not to blame, and the step is skipped."""
        if not term.is_built_in and not values.isfinite().all() and scores.tokens.logprobs.isfinite().all():
            raise InputError(
                f"{term.label} {fault}, from finite log-probabilities. Look for a division by 0, the log or "
                "the root of 0 or less, or an exp that overflows."
            )


def _no_gradient(term: Plugin) -> InputError:
    return InputError(
        f"{term.label} returned values with no gradient, so nothing would be learned. Compute them from the "
        "policy's log-probabilities with torch, without detach, item or no_grad."
    )
