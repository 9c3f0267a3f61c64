"""Whether a server computes and samples as the trainer does, judged by their log-probabilities."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

import torch

from burnish.core.sequences import TokenSequence, Trajectory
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

Scored = tuple[list[float], list[float]]  # each token's log-probability, and the entropy that it was drawn at


class Agreement:
    def __init__(self, policy: Policy, tokenizer: Any, context_length: int | None) -> None:
        self.probe = tuple(tokenizer.encode(_TEXT)[: min((context_length or 256) // 2, 128)])
        self._policy, self._expected = policy, dict[int, list[float]]()
        self._first_gaps: dict[str, float] = {}
        self._tolerance = _QUANTIZED_TOLERANCE if Quantization.of(policy.model.config) else _TOLERANCE

    def expect(self, version: int) -> Mapping[int, list[float]]:
        """The probe's log-probabilities under these weights, and some earlier ones. All ranks call it."""
        ((logprobs, _),) = self.score([TokenSequence(self.probe, range(1, len(self.probe)))], 1.0)
        kept = [*self._expected][:1] + [*self._expected][-_REMEMBERED:]
        self._expected = {old: self._expected[old] for old in kept} | {version: logprobs}
        return self._expected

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

    def sampling_fault(self, trajectories: Sequence[Trajectory], scored: Sequence[Scored]) -> str | None:
        """A token that is truly drawn from the policy is, on average, as surprising as the entropy says.

        That shows a temperature, a top-p or a penalty even where the reported log-probabilities hide it.
        """
        theirs = [value for trajectory in trajectories for value in trajectory.logprobs]
        ours, entropies = ([value for each in scored for value in each[side]] for side in (0, 1))
        excess = [logprob + entropy for logprob, entropy in zip(ours, entropies, strict=True)]
        noise = 5 * stdev(excess) / math.sqrt(len(excess))
        if (gap := _gap(ours, theirs)) > self._tolerance:
            evidence = f"the log-probabilities of its samples differ from the trainer's by {gap:.2g} a token"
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
    def score(self, sequences: Sequence[TokenSequence], temperature: float) -> list[Scored]:
        """All ranks call it."""

        def work(places: MicroBatch) -> dict[int, Scored]:
            own = [sequences[place] for place in places]
            scores, sizes = self._policy.score(own, temperature, Wanted(True)), [len(s.trained) for s in own]
            assert scores.entropy is not None
            parts = zip(places, scores.logprobs.split(sizes), scores.entropy.split(sizes), strict=True)
            return {place: (logprobs.tolist(), entropy.tolist()) for place, logprobs, entropy in parts}

        parts = in_micro_batches(self._policy, [[each] for each in sequences], work, by_prompt=True)
        return [scored for _, scored in sorted(item for part in parts for item in part.items())]


def _gap(first: Sequence[float], second: Sequence[float]) -> float:
    return fmean(abs(one - other) for one, other in zip(first, second, strict=True))
