"""Whether a server computes and samples as the trainer does, judged by their log-probabilities."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

import torch

from burnish.core.sequences import Ids, TokenSequence
from burnish.model.engines.base import Wanted
from burnish.model.loading.quantization import Quantization
from burnish.model.micro_batches import MicroBatch, in_micro_batches
from burnish.model.policy import Policy

_TEXT = (
    "The ferry left an hour late, so Mara read the timetable twice and counted 14 stops to the coast. "
    "Question: if each stop takes 6 minutes, how long is the ride? Answer: 14 * 6 = 84 minutes.\n"
    "def total(xs):\n    return sum(xs)\nLater that evening, she told us a story about"
)
# The mean gap in nats a token that 16-bit rounding explains, and the same beside weights in 4 or 8 bits.
_TOLERANCE, _QUANTIZED_TOLERANCE = 0.15, 0.6
_ROUNDING = 1e-4  # in fp32
_DRIFT = 10  # times its first gap, that a server's may grow to
_REMEMBERED = 4  # versions, beside the first
_TRIALS = 16  # places in the probe at which a server's sampling is tried


@dataclass(frozen=True)
class Trial:
    """What the trainer knows of the token after a prompt, at the run's temperature."""

    prompt: Ids
    top_logprob: float
    entropy: float


@dataclass(frozen=True)
class Draws:
    """What a server reports of that token, when it is drawn several times."""

    top_logprob: float
    logprobs: list[float]


class Agreement:
    def __init__(self, policy: Policy, tokenizer: Any, context_length: int | None) -> None:
        self.probe = tuple(tokenizer.encode(_TEXT)[: min((context_length or 256) // 2, 128)])
        self._policy, self._expected = policy, dict[int, list[float]]()
        self._first_gaps: dict[str, float] = {}
        self._tolerance = _QUANTIZED_TOLERANCE if Quantization.of(policy.model.config) else _TOLERANCE

    def expect(self, version: int, temperature: float) -> tuple[Mapping[int, list[float]], list[Trial]]:
        """The probe's log-probabilities under these weights and some earlier ones, and the trials of these
        weights. All ranks call it.
        """
        logprobs, trials = self._score(1.0)
        kept = [*self._expected][:1] + [*self._expected][-_REMEMBERED:]
        self._expected = {old: self._expected[old] for old in kept} | {version: logprobs}
        return self._expected, trials if temperature == 1 else self._score(temperature)[1]

    def weights_fault(
        self, version: int, expected: Mapping[int, list[float]], url: str, found: list[float]
    ) -> str | None:
        gaps = {each: _gap(logprobs, found) for each, logprobs in expected.items()}
        nearest = min(gaps, key=gaps.__getitem__)
        if gaps[version] > _ROUNDING and gaps[nearest] < min(gaps[version] / 4, self._tolerance):
            return (
                f"has stale weights: it was given those of step {version}, and computes as those of step "
                f"{nearest} did. Check that it reads the run's output folder, that no other run uses it, and "
                "that vLLM supports LoRA on each of lora.targets."
            )
        if not gaps[version] <= self._tolerance:
            return (
                f"has another model than the trainer: their log-probabilities differ by {gaps[version]:.2g} "
                "a token. Start it on the run's own base model, in 16 or 32 bits."
            )
        if gaps[version] > _DRIFT * max(first := self._first_gaps.setdefault(url, gaps[version]), _ROUNDING):
            return (
                "has taken up only some of the weights: its log-probabilities differed from the trainer's "
                f"by {first:.1g} a token at first, and by {gaps[version]:.1g} at step {version}. Check that "
                "vLLM supports LoRA on each of lora.targets, and that its precision has not changed."
            )
        return None

    def sampling_fault(self, trials: Sequence[Trial], found: Sequence[Draws]) -> str | None:
        """A token that is truly drawn from the policy is, on average, as surprising as the entropy says.

        That shows a temperature, a top-k or a top-p even where the reported log-probabilities hide it.
        """
        pairs = zip(trials, found, strict=True)
        excess = [logprob + trial.entropy for trial, draws in pairs for logprob in draws.logprobs]
        noise = 5 * stdev(excess) / math.sqrt(len(excess))
        gap = _gap([trial.top_logprob for trial in trials], [draws.top_logprob for draws in found])
        if gap > self._tolerance:
            evidence = f"the log-probabilities of its likeliest tokens differ from the trainer's by {gap:.2g}"
        elif abs(shift := fmean(excess)) > max(noise, self._tolerance):
            way = "more" if shift > 0 else "less"
            evidence = f"its samples are {abs(shift):.2g} nats a token {way} likely than true ones"
        else:
            return None
        return (
            f"applies sampling settings of its own: {evidence}. Start it with --generation-config vllm and "
            "no logits processors, and have no proxy change its requests."
        )

    @torch.no_grad()
    def _score(self, temperature: float) -> tuple[list[float], list[Trial]]:
        sequence = TokenSequence(self.probe, range(1, len(self.probe)))

        def work(_: MicroBatch) -> tuple[list[float], list[Trial]]:
            scores = self._policy.score([sequence], temperature, Wanted(top=True))
            assert scores.top_logprobs is not None and scores.entropy is not None
            known = zip(sequence.trained, scores.top_logprobs.tolist(), scores.entropy.tolist(), strict=True)
            trials = [Trial(self.probe[:place], top, entropy) for place, top, entropy in known]
            return scores.logprobs.tolist(), trials[1::2][:_TRIALS]

        return in_micro_batches(self._policy, [[sequence]], work, by_prompt=True)[0]


def _gap(first: Sequence[float], second: Sequence[float]) -> float:
    return fmean(abs(one - other) for one, other in zip(first, second, strict=True))
