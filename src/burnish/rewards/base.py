"""What a reward is given, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from burnish.data.replies import NO_DELIMITERS, Delimiters
from burnish.data.row import Row
from burnish.envs.episode import Episode


@dataclass(frozen=True)
class Completion:
    """One completion of one row."""

    row: Row
    generated: str  # without the stop token or other special tokens
    ids: Sequence[int] = ()
    finished: bool = True
    prefill: str = ""
    episode: Episode | None = None  # if there is one, the text is its last turn and the ids are of all
    delimiters: Delimiters = NO_DELIMITERS

    @property
    def text(self) -> str:
        """The assistant's whole turn."""
        return self.prefill + self.generated


@dataclass(frozen=True)
class Failure:
    """A reward could not score a completion. That is never the same as scoring it 0."""

    reason: str


Ratio = tuple[float, float]  # a sum, and what it is divided by


class Graded(float):
    """A score with the measures behind it. Over many completions, each measure is a ratio of two sums."""

    parts: Mapping[str, Ratio]

    def __new__(cls, value: float, parts: Mapping[str, Ratio] | None = None) -> Self:
        score = super().__new__(cls, value)
        score.parts = parts or {}
        return score


Score = float | Failure | None  # None: the reward does not apply


@dataclass(frozen=True)
class TrainerState:
    """How far the run is, under the names that rewards written for TRL read."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    num_input_tokens_seen: int = 0


@dataclass(frozen=True)
class Batch:
    """The completions that are scored together, and what their rewards report beside scores."""

    completions: Sequence[Completion]
    state: TrainerState = TrainerState()
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(str(name), []).append(float(value))

    def log_count(self, name: str, count: int) -> None:
        """Unlike a metric, which is a mean, this adds up over ranks."""
        self.counts[name] = self.counts.get(name, 0) + count

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        if len(values) != len(self.completions):
            raise ValueError(f"log_extra got {len(values)} values for {len(self.completions)} completions")
        self.extras[str(column)] = list(values)


def joined(parts: Sequence[Batch]) -> Batch:
    """The batches of all ranks as one."""
    whole = Batch([completion for part in parts for completion in part.completions], parts[0].state)
    columns = dict.fromkeys(column for part in parts for column in part.extras)
    for part in parts:
        for name, values in part.metrics.items():
            whole.metrics.setdefault(name, []).extend(values)
        for name, count in part.counts.items():
            whole.log_count(name, count)
        for column in columns:
            whole.extras.setdefault(column, []).extend(
                part.extras.get(column, [None] * len(part.completions))
            )
    return whole


@dataclass(frozen=True)
class RewardContext:
    """What a reward may need to know of the run."""

    folder: Path | None = None  # where it may keep files
    system_prompt: str | None = None
    is_chat: bool = False  # data.chat
    max_new_tokens: int = 512
    device: str = "auto"
    dtype: str = "auto"
    judge_odds: bool = True  # a run that began with a judge's written grades keeps to them


class Reward(ABC):
    name: str
    columns: Sequence[str] = ()  # those of a row that it reads
    gives_partial_credit = False  # if so, its 0 and 1 are never read as wrong and right

    def reads(self, column: str) -> bool:
        return column in self.columns

    def check(self, rows: Iterable[Row]) -> list[str]:
        """Raise InputError if these rows cannot be scored. Returns warnings."""
        return []

    def start(self, context: RewardContext) -> list[str]:
        """Load or connect to what scoring needs. Returns warnings."""
        return []

    def begin(self, completion: Completion) -> None:  # noqa: B027
        """A completion is ready while others are still being sampled. `score` will ask for it."""

    @abstractmethod
    def score(self, batch: Batch) -> list[Score]: ...

    def close(self) -> None:  # noqa: B027
        """Release any process."""
