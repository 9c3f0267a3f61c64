"""What the training loop asks of a method."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from burnish.config.schema import Config
from burnish.methods.rollout import Rollout
from burnish.model.policy import Policy
from burnish.rewards.base import TrainerState

T = TypeVar("T")  # a row as tokens
Metrics = dict[str, float | None]


@dataclass(frozen=True)
class Outcome:
    """What a step's gradient came from."""

    metrics: Metrics
    tokens: int
    rollout: Rollout | None = None  # GRPO's, on the first update that uses it
    has_signal: bool = True


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics
    samples: list[dict[str, Any]]  # one per row
    warnings: list[str] = field(default_factory=list)


class Method(ABC, Generic[T]):
    """It is made while the policy still has its starting weights."""

    def __init__(self, config: Config, policy: Policy) -> None:
        self._config, self._policy = config, policy
        self._seconds: Metrics = {}

    @abstractmethod
    def backward(self, batch: Sequence[T], state: TrainerState) -> Outcome:
        """Leave the gradient of the step after `state.global_step` on the policy's parameters."""

    @abstractmethod
    def evaluate(self, rows: Sequence[T], state: TrainerState) -> Evaluation: ...

    def prepare(
        self, batches: Iterable[Sequence[T]], checkpoint: Path | None, note: Callable[[str], None]
    ) -> None:
        """A last look at the starting weights, with the batches to come and the checkpoint to resume from."""

    def save(self, checkpoint: Path) -> None:
        """Store what `prepare` will want on a resume."""

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._policy.synchronize()
        self._seconds[f"time/{phase}"] = time.perf_counter() - start

    def _times(self) -> Metrics:
        """The phases that were timed since the last call."""
        seconds, self._seconds = self._seconds, {}
        return seconds
