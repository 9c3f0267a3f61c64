"""What a method is: rows to batches, a loss, and measures on held-out rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, wraps
from inspect import signature
from pathlib import Path
from typing import Any, Generic, TypeVar

from burnish.config.components import built_in_name, options_of
from burnish.config.schema import Config
from burnish.core.metrics import Metrics
from burnish.core.rollouts import RolloutEngine, Sampling
from burnish.data.order import Encoder
from burnish.data.prompts import Prompt, encode_prompt
from burnish.data.tally import Reporter
from burnish.data.template import Template
from burnish.learner.batch import Trainable
from burnish.learner.objective import Loss
from burnish.learner.token_learner import TokenLearner
from burnish.methods.collector import Collector
from burnish.methods.intervals import Measure
from burnish.methods.rollouts import ScoredRollouts
from burnish.methods.teachers import Teacher
from burnish.plugins.calls import Plugin
from burnish.rewards.base import TrainerState
from burnish.rewards.suite import RewardSuite

C = TypeVar("C", bound=Config)
T = TypeVar("T")  # a row as tokens
Samples = Sequence[Mapping[str, Any]]  # one model's `Evaluation.samples`
Measures = tuple[dict[str, Measure], list[str]]  # the first decides the verdict; and notes for the reader


@dataclass(frozen=True)
class Parts:
    """What a method works with."""

    learner: TokenLearner
    rollouts: RolloutEngine
    template: Template
    context_length: int | None
    rewards: RewardSuite
    reporter: Reporter
    plugins: Mapping[str, Plugin]  # the user's own loss and advantage, by setting
    reference: TokenLearner | None = None  # a model that stands in for the starting one, in DPO
    teacher: Callable[[], Teacher] | None = None  # it is loaded by the first call


@dataclass(frozen=True)
class TrainingBatch:
    sequences: Sequence[Trainable]
    tokens: int
    inputs: dict[str, Any] = field(default_factory=dict)  # for the loss: a value for each sequence
    metrics: Metrics = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)  # for samples.jsonl
    rollouts: ScoredRollouts | None = None
    has_signal: bool = True  # in GRPO, whether any completion has an advantage


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics
    samples: list[dict[str, Any]]  # one per row
    warnings: list[str] = field(default_factory=list)


class Method(ABC, Generic[C, T]):
    """It is made while the learner still has its starting weights."""

    loss: Loss
    batches_ahead = 0  # those that `begin` is told of, after the next

    def __init__(self, config: C, parts: Parts) -> None:
        self._config, self.parts, self._learner = config, parts, parts.learner
        self.collector = collector(
            config,
            parts.rollouts,
            parts.template,
            parts.context_length,
            parts.rewards,
            parts.reporter,
            parts.learner,
        )

    @staticmethod
    @abstractmethod
    def encoder(config: C, template: Template, context_length: int | None, reporter: Reporter) -> Encoder[T]:
        """Turns a row into tokens. It is used before any weights are loaded."""

    def begin(self, rows: Sequence[T], state: TrainerState) -> None:
        """`collect` will be asked for this. It is told so once before each batch until then."""

    def settle(self, gives_up: Callable[[], bool] = lambda: False) -> None:
        """Wait for the work that `begin` started."""

    def forget_scores(self) -> None:
        """A reward has been edited since the checkpoint that `prepare` was given."""

    @abstractmethod
    def collect(self, rows: Sequence[T], state: TrainerState) -> TrainingBatch:
        """What the steps after `state.global_step` train on."""

    def updates(self, batch: TrainingBatch) -> list[TrainingBatch]:
        """What each of the optimizer steps on a batch takes of it."""
        return [batch]

    @abstractmethod
    def evaluate(self, rows: Sequence[T], state: TrainerState) -> Evaluation:
        """The held-out metrics that a run logs."""

    def answer(self, prompts: Sequence[Prompt], state: TrainerState) -> Evaluation:
        """The policy's likeliest answer to each prompt, scored by the rewards if there are any."""
        rollouts = self.collector.greedy(prompts, state)
        metrics = self.parts.rewards.held_out_metrics(rollouts.scores) | rollouts.length_metrics()
        warnings = rollouts.scores.failure_warnings()
        answers = rollouts.answers(self.parts.rewards.answer_column)
        return Evaluation(metrics if self._config.scores_answers else {}, answers, warnings)

    @staticmethod
    def compare(config: C, keys: Sequence[int], *sides: Samples) -> Measures:
        """The method's own measures in `burnish eval`, from `evaluate` on one model or on two.

        Rows with equal `keys` have the same prompt.
        """
        return {}, []

    def prepare(self, held_out: Sequence[T], batches: Iterable[Sequence[T]], checkpoint: Path | None) -> None:
        """A last look at the starting weights, with the rows to come and the checkpoint to resume from."""

    def save(self, checkpoint: Path) -> None:
        """Store what `prepare` will want on a resume. Only the first rank calls it."""

    def save_begun(self, checkpoint: Path) -> None:
        """The same for the work that `begin` started. Each rank calls it."""

    def close(self) -> None:
        """Give that work up."""

    def _plugin(self, setting: str, built_in: Mapping[str, Callable[..., Any]]) -> Plugin:
        """The function that a setting names. Where the user's own is not wanted, the default stands in."""
        given = getattr(self._config, setting)
        function = built_in[built_in_name(given) or next(iter(built_in))]
        return self.parts.plugins.get(setting) or Plugin(
            setting, function, _own_options(function, options_of(given)), is_built_in=True
        )

    def _loss_settings(self) -> dict[str, Any]:
        return {key: self._config.resolved()[key] for key in self._config.loss_settings}


def collector(
    config: Config,
    engine: RolloutEngine,
    template: Template,
    context_length: int | None,
    rewards: RewardSuite,
    reporter: Reporter,
    learner: TokenLearner | None = None,
) -> Collector:
    sampling = Sampling(config.answer_length(context_length), template.stops, *config.sampling)
    return Collector(engine, template, rewards, sampling, context_length, reporter.warn, learner)


def prompt_encoder(config: Config, template: Template, context_length: int | None) -> Encoder[Prompt]:
    if config.environment:  # the prompt is whole only once an episode has begun
        return lambda row, tally: Prompt(row, (), "")
    longest = context_length and context_length - config.answer_length(context_length)
    return partial(encode_prompt, template, longest)


def term(function: Callable[..., Any], weight: float = 1.0, **options: Any) -> Plugin:
    """A built-in part of a loss."""

    @wraps(function)
    def weighted(**arguments: Any) -> Any:
        return weight * function(**arguments)

    return Plugin("loss", weighted, _own_options(function, options), is_built_in=True)


def _own_options(function: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """The others are for the average, or for another part of the loss."""
    return {key: value for key, value in options.items() if key in signature(function).parameters}
