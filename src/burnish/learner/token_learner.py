"""The learner, in token ids. It knows nothing of text, methods, rewards or files of rows."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from burnish.core.metrics import Metrics, Stopwatch
from burnish.core.sequences import Trajectory
from burnish.errors import InputError
from burnish.learner.batch import TokenBatch, Trainable, read_batch, read_input
from burnish.learner.loss_scale import LossScale
from burnish.learner.objective import Loss, Objective
from burnish.learner.optimizer import Optimizer
from burnish.learner.scores import Scores, in_batch_order
from burnish.model.engines.base import LOGPROBS_ONLY, Wanted
from burnish.model.micro_batches import MicroBatch, in_micro_batches
from burnish.model.policy import Policy
from burnish.model.routing import Load, balance_metrics


class TokenLearner:
    """With several ranks, each makes the same calls with the whole batch, and gets the same results."""

    def __init__(self, policy: Policy, optimizer: Optimizer, schedule: Callable[[int], float]) -> None:
        """`schedule` gives the learning rate of each step, counted from 1."""
        self.policy, self.optimizer, self._schedule = policy, optimizer, schedule
        self.version = 0  # optimizer steps taken
        self._is_finite = True
        is_narrow = policy.dtype == torch.float16
        self._loss_scale = LossScale(policy.weights.parameters.values(), policy.ranks) if is_narrow else None
        self._adopted_at: WeakKeyDictionary[Trajectory, int] = WeakKeyDictionary()
        # Kept for as long as a trajectory is, since it may be trained on again.
        self._old: WeakKeyDictionary[Trajectory, Tensor] = WeakKeyDictionary()
        self._reference: WeakKeyDictionary[Trajectory, Tensor] = WeakKeyDictionary()

    def adopt(self, trajectories: Iterable[Trajectory]) -> None:
        """Its weights as they are now give these their `old_logprobs`, whichever weights drew them."""
        self._adopted_at.update(dict.fromkeys(trajectories, self.version))

    def anchor(self, trajectories: Sequence[Trajectory]) -> None:
        """Compute those at once, for trajectories that are first trained on after another step."""
        if trajectories:
            scores = self.score(trajectories)
            for item, logprobs in zip(scores.items, scores.by_item(scores.tokens.logprobs), strict=True):
                self._old[trajectories[item]] = logprobs

    @torch.no_grad()
    def score(
        self, sequences: Iterable[Trainable], wanted: Wanted = LOGPROBS_ONLY, reference: bool = False
    ) -> Scores:
        """Without gradients. With `reference`, under the weights that training started from."""
        batch = read_batch(sequences)
        return self._score(batch, range(len(batch.items)), wanted, reference)

    @torch.enable_grad()
    def forward_backward(self, sequences: Iterable[Trainable], loss: Loss, /, **inputs: Any) -> Metrics:
        """Add the gradient of the loss's mean over the batch."""
        batch, clock = read_batch(sequences), Stopwatch(self.policy.synchronize)
        inputs = {name: read_input(name, value, batch) for name, value in inputs.items()}
        # What is left out here still counts in the mean.
        live = [
            item
            for item, lengths in enumerate(batch.lengths)
            if all(lengths) and (not loss.needs_advantage or inputs["advantage"][item])
        ]
        inputs = self._of_sampling(batch) | self._of_reference(batch, live, loss, inputs, clock) | inputs
        objective = Objective(loss, batch.lengths, inputs)

        def work(scale: float, scores: Scores) -> tuple[float, Scores, Load]:
            return objective.backward(scores, scale), scores.detached(), self.policy.routing.load()

        def backward(scale: float) -> tuple[float, tuple[Scores, Sequence[Load]]]:
            results = self._run(batch, live, loss.wanted, partial(work, scale))
            shares, parts, loads = zip(*results, strict=True) if results else ((), (), ())
            return math.fsum(shares), (in_batch_order(parts), loads)

        with clock.phase("gradient"), self._adding_to_gradient():
            scaling = self._loss_scale
            value, (scores, loads) = scaling.add_gradient(backward) if scaling else backward(1.0)
        self._is_finite &= math.isfinite(value)
        if self._loss_scale and not math.isfinite(value):
            self.policy.warn(
                "The forward pass may have overflowed float16. If this recurs, set dtype=float32."
            )
        return (
            {"loss": value}
            | objective.metrics(scores)
            | self._compare_with_sampler(batch, scores)
            | balance_metrics(loads)
            | clock.seconds
        )

    def step(self, lr: float | None = None) -> Metrics:
        """Apply the gradient and clear it. If it or the loss is not finite, the weights stay as they are."""
        rate = self._schedule(self.version + 1) if lr is None else lr
        norm = self.optimizer.step(rate) if self._is_finite else self.optimizer.skip()
        self.version, self._is_finite = self.version + 1, True
        scaling = self._loss_scale.step() if self._loss_scale else {}
        skipped = int(not math.isfinite(norm))
        return {"learning_rate": rate, "grad_norm": norm, "skipped_update": skipped, **scaling}

    def save(self, folder: Path) -> None:
        self.policy.weights.write(folder)

    def save_state(self, checkpoint: Path) -> None:
        """What `restore` needs beside the weights. All ranks call it."""
        self.optimizer.save(checkpoint)
        if self._loss_scale:
            self._loss_scale.save(checkpoint)

    def restore(self, checkpoint: Path, version: int) -> None:
        """Take up the weights and the optimizer's state. The reference stays as it is."""
        self.policy.weights.load(checkpoint)
        self.optimizer.load(checkpoint, self.policy.weights.tower_prefixes)
        if self._loss_scale:
            self._loss_scale.load(checkpoint)
        self.version = version

    def _run(
        self, batch: TokenBatch, items: Sequence[int], wanted: Wanted, work: Callable[[Scores], Any]
    ) -> list[Any]:
        groups = [list(chain(*batch.items[item])) for item in items]

        def score(micro_batch: MicroBatch) -> Any:
            sequences = [sequence for index in micro_batch for sequence in groups[index]]
            own = [items[index] for index in micro_batch]
            tokens = self.policy.score(sequences, batch.temperature, wanted)
            return work(Scores(own, [batch.lengths[item] for item in own], tokens))

        return in_micro_batches(self.policy, groups, score, by_prompt=bool(batch.trajectories))

    @torch.no_grad()
    def _score(self, batch: TokenBatch, items: Sequence[int], wanted: Wanted, reference: bool) -> Scores:
        weights = self.policy.weights
        if reference and not weights.has_reference and self.version:
            raise InputError(
                "The reference is wanted, and no copy of the starting weights was kept. With all weights "
                "training that is a second model, so ask for it: Learner(..., keep_reference=True)."
            )
        if reference and not weights.has_reference:
            weights.freeze_reference()
        with weights.as_reference() if reference else nullcontext():
            live = [item for item in items if all(batch.lengths[item])]
            return in_batch_order(self._run(batch, live, wanted, Scores.detached))

    def _is_fresh(self, trajectory: Trajectory) -> bool:
        return self._adopted_at.get(trajectory) == self.version

    def _of_sampling(self, batch: TokenBatch) -> dict[str, list[Any]]:
        """`old_logprobs` are the learner's own, from when it adopted a trajectory, so that the ratio starts
        at exactly 1. If those weights never scored it, the sampler's stand in.
        """
        if not batch.trajectories:
            return {}
        drawn = [torch.tensor(trajectory.logprobs) for trajectory in batch.trajectories]
        old = [
            None if self._is_fresh(trajectory) else self._old.get(trajectory, own)
            for trajectory, own in zip(batch.trajectories, drawn, strict=True)
        ]
        return {"sampler_logprobs": drawn, "old_logprobs": old}

    def _of_reference(
        self, batch: TokenBatch, live: list[int], loss: Loss, given: dict[str, Any], clock: Stopwatch
    ) -> dict[str, list[Any]]:
        """The reference is computed only if the loss declares it, and the caller has not brought it."""
        names = ("ref_chosen", "ref_rejected") if batch.is_pairs else ("ref_logprobs",)
        if not loss.declares(*(name for name in names if name not in given)):
            return {}
        known = {i: self._reference[t] for i, t in enumerate(batch.trajectories) if t in self._reference}
        if missing := [item for item in live if item not in known]:
            with clock.phase("reference"):
                scores = self._score(batch, missing, LOGPROBS_ONLY, reference=True)
            logprobs = scores.tokens.logprobs
            values = scores.sums(logprobs) if batch.is_pairs else scores.by_item(logprobs)
            known |= dict(zip(scores.items, values, strict=True))
        self._reference.update({t: known[i] for i, t in enumerate(batch.trajectories) if i in known})
        if batch.is_pairs:
            sums = [known[item].tolist() if item in known else [0.0, 0.0] for item in range(len(batch.items))]
            return dict(zip(names, map(list, zip(*sums, strict=True)), strict=True))
        return {"ref_logprobs": [known.get(item) for item in range(len(batch.items))]}

    def _compare_with_sampler(self, batch: TokenBatch, scores: Scores) -> Metrics:
        """On the trajectories that these very weights drew. Fresh scores are kept as `old_logprobs`."""
        gaps = []
        for item, logprobs in zip(scores.items, scores.by_item(scores.tokens.logprobs), strict=False):
            if batch.trajectories and self._is_fresh(trajectory := batch.trajectories[item]):
                self._old[trajectory] = logprobs
                if trajectory.version == self.version:
                    gaps.append((logprobs - torch.tensor(trajectory.logprobs)).abs())
        if not gaps:
            return {}
        gap, key = torch.cat(gaps), "sampling/sampling_logp_difference"
        return {f"{key}/mean": gap.mean().item(), f"{key}/max": gap.max().item()}

    @contextmanager
    def _adding_to_gradient(self) -> Iterator[None]:
        """What is computed in here may be thrown away or fail, and an earlier gradient is not lost."""
        parameters = list(self.policy.weights.parameters.values())
        earlier = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        try:
            yield
            earlier = [
                p.grad if old is None else old if p.grad is None else old.add_(p.grad)
                for p, old in zip(parameters, earlier, strict=True)
            ]
        finally:
            for parameter, gradient in zip(parameters, earlier, strict=True):
                parameter.grad = gradient
