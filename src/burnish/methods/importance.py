"""Truncated importance weights, for completions that a server or earlier weights drew."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from burnish.core.metrics import Metrics
from burnish.losses.grpo import importance_ratio


@dataclass(frozen=True)
class Importance:
    correction: str  # "token" or "sequence"
    cap: float | None

    def __call__(self, arguments: Mapping[str, Any]) -> Tensor:
        ratio = self._ratio(arguments)
        return ratio.clamp(max=self.cap) if self.cap else ratio

    def metrics(self, arguments: Mapping[str, Any]) -> Metrics:
        """Under TRL's names. They are over the tokens that were computed, so not those with no advantage."""
        raw, weights = self._ratio(arguments), self(arguments)
        if not len(raw):
            return {}
        return {
            f"sampling/{kind}importance_sampling_ratio/{name}": getattr(values, name)().item()
            for kind, values in (("", weights), ("raw_", raw))
            for name in ("min", "mean", "max")
        } | {"sampling/frac_modified_importance_sampling_ratio": (raw != weights).float().mean().item()}

    def _ratio(self, arguments: Mapping[str, Any]) -> Tensor:
        old, drawn, sequences = (
            arguments[key] for key in ("old_logprobs", "sampler_logprobs", "sequence_ids")
        )
        return importance_ratio(old, drawn, sequences, self.correction)
