"""A run's rewards together: built from the config, checked against the data, and summed by weight."""

import inspect
import logging
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, TypeVar

from burnish.config.components import EnvironmentConfig, RewardConfig
from burnish.data.row import Row
from burnish.data.rows import Rows
from burnish.envs.environment import Environment
from burnish.errors import InputError, suggest
from burnish.plugins import build, load_function, split_reference
from burnish.rewards.base import Batch, Completion, Failure, Graded, Ratio, Reward, RewardContext, Score
from burnish.rewards.code.reward import Code
from burnish.rewards.formats import JsonSchema, ThinkFormat
from burnish.rewards.functions import FunctionReward
from burnish.rewards.json_fields import Json
from burnish.rewards.judge import Judge
from burnish.rewards.labels import Choice
from burnish.rewards.math_reward import Math
from burnish.rewards.shaping import Cosine, Overlong, Repetition
from burnish.rewards.slow import SlowWarning
from burnish.rewards.text import Exact, Regex

T = TypeVar("T")
_LOG = logging.getLogger("burnish")

BUILT_IN: dict[str, type[Reward] | tuple[str, str]] = {
    "math": Math,
    "exact": Exact,
    "json": Json,
    "choice": Choice,
    "code": Code,
    "regex": Regex,
    "think_format": ThinkFormat,
    "json_schema": JsonSchema,
    "cosine": Cosine,
    "repetition": Repetition,
    "overlong": Overlong,
    "judge": Judge,
    "reward_model": ("burnish.methods.reward_model", "RewardModel"),  # it imports torch
}
_GRADERS = (Math, Exact, Json, Choice)  # they compare an answer with a reference
_FORM = (JsonSchema, Regex, ThinkFormat, Repetition, Overlong)  # they cannot tell whether an answer is right
_COLUMN_OPTIONS = ("column", "reference")  # the options by which built-ins name a column
# In a prompt, these columns would give the answer away.
_REFERENCES = ("answer", "solution", "ground_truth", "completion", "response", "output", "chosen", "rejected")


@dataclass(frozen=True)
class Scores:
    by_reward: dict[str, list[Score]]
    totals: list[float | None]  # None: a reward failed, or none applied
    lost: Sequence[Failure] = ()  # the episodes that failed
    unused_weights: Sequence[str] = ()  # the names in environment.weights that no episode has returned

    def values(self, name: str) -> list[float]:
        """The numbers that one reward gave."""
        return [score for score in self.by_reward[name] if isinstance(score, float)]

    def failures(self, name: str) -> list[Failure]:
        return [score for score in self.by_reward[name] if isinstance(score, Failure)]

    def parts(self, name: str) -> dict[str, list[Ratio | None]]:
        """The measures behind one reward's scores, for each completion."""
        given = [score.parts if isinstance(score, Graded) else {} for score in self.by_reward[name]]
        return {key: [parts.get(key) for parts in given] for key in dict.fromkeys(chain(*given))}

    def is_binary(self, name: str | None) -> bool:
        return name is not None and name in self.by_reward and set() < set(self.values(name)) <= {0, 1}

    def failure_warnings(self, model: str = "") -> list[str]:
        whose = f" of the {model} model" if model else ""
        return [
            f"{source} failed on {len(failures)} of {len(self.totals)} held-out completions{whose}: "
            f"{failures[0].reason}. They are left out of its mean."
            for source, failures in self.failures_by_source().items()
            if failures
        ]

    def failures_by_source(self) -> dict[str, Sequence[Failure]]:
        return {"The environment": self.lost} | {
            f"The reward '{n}'": self.failures(n) for n in self.by_reward
        }

    def metrics(self) -> dict[str, float | None]:
        totals = [total for total in self.totals if total is not None]
        metrics = {"reward": mean(totals), "frac_unscored": 1 - len(totals) / len(self.totals)}
        for name in self.by_reward:
            values = self.values(name)
            metrics[f"rewards/{name}/mean"] = mean(values)
            metrics[f"rewards/{name}/std"] = statistics.stdev(values) if len(values) > 1 else None
            metrics[f"rewards/{name}/failures"] = len(self.failures(name))
            for part, ratios in self.parts(name).items():
                above, below = map(math.fsum, zip(*filter(None, ratios), strict=True))
                metrics[f"rewards/{name}/{part}"] = above / below if below else None
        return metrics


class RewardSuite:
    """An environment's rewards are known only once an episode has returned them."""

    def __init__(
        self,
        configs: Sequence[RewardConfig],
        environment: EnvironmentConfig | None = None,
        task: str | None = None,
        timeout: float | None = None,
        warn: Callable[[str], None] = _LOG.warning,
    ) -> None:
        """`task` and `timeout` are the settings task_reward and reward_timeout."""
        self.task, self._warn = task, warn
        self.environment = Environment(environment) if environment else None
        self._rewards = [_build(config, timeout) for config in configs]
        self._weights: dict[str, float] = {}
        self._earned: dict[str, str] = {}  # the environment's names for its rewards, and those in the logs
        self._slow: dict[str, SlowWarning] = {}
        self._has_warned_of_task = False
        for reward, config in zip(self._rewards, configs, strict=True):
            reward.name = self._add(config.name or reward.name, config.weight)
            can_limit = isinstance(reward, FunctionReward) and timeout is None
            advice = " To give up on a call that takes too long, set reward_timeout=SECONDS." * can_limit
            self._slow[reward.name] = SlowWarning(reward.name, advice, warn)
        if not environment:
            self.require_task()

    @property
    def names(self) -> list[str]:
        return list(self._weights)

    @property
    def functions(self) -> dict[str, Any]:
        """The user's own, by name."""
        return {
            reward.name: reward.function for reward in self._rewards if isinstance(reward, FunctionReward)
        }

    @property
    def judges(self) -> list[Judge]:
        return [reward for reward in self._rewards if isinstance(reward, Judge)]

    @property
    def deciding(self) -> str | None:
        """The reward that the verdict rests on, or None for the weighted sum.

        To list one grader is to name the task, as much as to set task_reward.
        """
        weighted = [name for name, weight in self._weights.items() if weight]
        alone = weighted[0] if len(weighted) == 1 and self._weights[weighted[0]] > 0 else None
        return self.task or (self.graders[0] if len(self.graders) == 1 else alone)

    @property
    def graders(self) -> list[str]:
        """The rewards that are known to tell right from wrong, whatever their names."""
        names = [reward.name for reward in self._rewards if isinstance(reward, (*_GRADERS, Code))]
        names += [name for own, name in self._earned.items() if own == "success"]
        return [name for name in names if self._weights[name] >= 0]

    def accuracy_reward(self, scores: Scores) -> str | None:
        """The reward whose 0 and 1 mean wrong and right, where that is plain."""
        form = [reward.name for reward in self._rewards if isinstance(reward, _FORM)]
        named = self.task if self.task not in form and scores.is_binary(self.task) else None
        graders = (name for name in self.graders if name not in self.with_partial_credit)
        name = named or next(graders, None) or self._only_candidate(form)
        return name if scores.is_binary(name) and name not in self.with_partial_credit else None

    @property
    def learns_labels(self) -> bool:
        """Whether a reward takes its labels from the rows that it is checked on."""
        return any(isinstance(reward, Choice) and not reward.is_closed for reward in self._rewards)

    def learn_label(self, row: Row) -> None:
        for reward in self._rewards:
            if isinstance(reward, Choice) and not reward.is_closed and reward.column in row.columns:
                reward.learn_label(row)

    @property
    def with_partial_credit(self) -> list[str]:
        return [reward.name for reward in self._rewards if reward.gives_partial_credit]

    def _only_candidate(self, form: Sequence[str]) -> str | None:
        """The one reward that could tell right from wrong. It is never a guess among several."""
        names = [name for name, weight in self._weights.items() if weight >= 0 and name not in form]
        functions = [r for r in self._rewards if isinstance(r, FunctionReward) and r.name in names]
        if any(function.reads_a_column for function in functions):  # a reference, which the others lack
            blind = [function.name for function in functions if function.sees_only_the_completion]
            names = [name for name in names if name not in blind]
        return names[0] if len(names) == 1 and self._weights[names[0]] else None

    def held_out_metrics(self, scores: Scores) -> dict[str, float | None]:
        name = self.accuracy_reward(scores)
        return scores.metrics() | ({"accuracy": mean(scores.values(name))} if name else {})

    def require_task(self) -> None:
        if self.task is None:
            return
        if self.task not in self._weights:
            hint = suggest(self.task, self.names)
            raise InputError(f"task_reward is '{self.task}', and no reward has that name. {hint}")
        if self._weights[self.task] < 0:
            raise InputError(
                f"task_reward is '{self.task}', whose weight is negative. Name a reward where more is better."
            )

    @property
    def answer_column(self) -> str:
        return next((r.column for r in self._rewards if isinstance(r, _GRADERS)), "answer")

    @property
    def earned(self) -> list[str]:
        """The environment's names for the rewards that it has returned so far."""
        return list(self._earned)

    def expect(self, names: Iterable[str]) -> None:
        weights = self.environment.config.weights if self.environment else {}
        for own in (own for own in names if own not in self._earned):
            self._earned[own] = self._add(own, weights.get(own, 1.0))

    def check(self, rows: Iterable[Row]) -> list[str]:
        """Raise InputError if the rows cannot be scored. Returns warnings."""
        if self.environment:
            self.environment.check(rows)
        warnings = [warning for reward in self._rewards for warning in reward.check(rows)]
        spare = rows.unread if isinstance(rows, Rows) else ()
        readers: list[Reward | Environment] = [*self._rewards, *filter(None, [self.environment])]
        if unread := [column for column in spare if not any(reader.reads(column) for reader in readers)]:
            warnings.append(_unread_warning(unread))
        return warnings

    def start(self, context: RewardContext) -> list[str]:
        return [warning for reward in self._rewards for warning in reward.start(context)]

    def begin(self, completion: Completion) -> None:
        for reward in self._rewards:
            reward.begin(completion)

    def score(self, batch: Batch) -> Scores:
        return self.combine(batch.completions, self.measure(batch))

    def measure(self, batch: Batch) -> dict[str, list[Score]]:
        """What each reward gives. An episode that failed has no score of any kind."""
        part = replace(
            batch,
            completions=[completion for completion in batch.completions if not _failure(completion)],
            extras={},
        )
        given: dict[str, list[Score]] = {}
        for reward in self._rewards:
            with self._slow[reward.name].watching():
                given[reward.name] = reward.score(part) if part.completions else []
        batch.extras.update(
            {name: _spread(values, batch.completions) for name, values in part.extras.items()}
        )
        return {name: _spread(scores, batch.completions) for name, scores in given.items()}

    def combine(self, completions: Sequence[Completion], given: dict[str, list[Score]]) -> Scores:
        """Add the environment's rewards, and sum all by weight."""
        earned = self._environment_scores(
            [completion for completion in completions if not _failure(completion)]
        )
        given = given | {name: _spread(scores, completions) for name, scores in earned.items()}
        totals = [
            None
            if _failure(completion)
            else self._total(completion, {name: given[name][index] for name in given})
            for index, completion in enumerate(completions)
        ]
        if self.task and self.task not in given and not self._has_warned_of_task:
            self._has_warned_of_task = True
            hint = suggest(self.task, given)
            self._warn(f"task_reward is '{self.task}', which no episode has returned yet. {hint}")
        lost = [Failure(reason) for reason in map(_failure, completions) if reason]
        weights = self.environment.config.weights if self.environment else {}
        return Scores(given, totals, lost, sorted(weights.keys() - self._earned))

    def close(self) -> None:
        for reward in self._rewards:
            reward.close()

    def _add(self, stem: str, weight: float) -> str:
        name, copies = stem, 1
        while name in self._weights:  # or two rewards would be logged as one
            copies += 1
            name = f"{stem}_{copies}"
        self._weights[name] = weight
        return name

    def _environment_scores(self, completions: Sequence[Completion]) -> dict[str, list[Score]]:
        """A reward that an episode never returned is 0 there: rewards are sums over its turns."""
        if not self.environment:
            return {}
        episodes = [completion.episode for completion in completions if completion.episode]
        self.expect(own for episode in episodes for own in episode.rewards)
        return {
            name: [None if episode.is_unscored else episode.rewards.get(own, 0.0) for episode in episodes]
            for own, name in self._earned.items()
        }

    def _total(self, completion: Completion, scores: Mapping[str, Score]) -> float | None:
        """A reward of weight 0 is only watched, so it has no say in whether a completion is scored."""
        counted = [(self._weights[name], score) for name, score in scores.items() if self._weights[name]]
        if any(isinstance(score, Failure) for _, score in counted):
            return None
        parts = [weight * score for weight, score in counted if isinstance(score, float)]
        has_earned_nothing = completion.episode and not completion.episode.is_unscored and not counted
        return math.fsum(parts) if parts else 0.0 if has_earned_nothing else None


def _unread_warning(columns: Sequence[str]) -> str:
    sentences = [
        f"Not used: {', '.join(columns)}.",
        f"Neither the prompt nor a reward reads {'that column' if len(columns) == 1 else 'those columns'}.",
    ]
    if references := [column for column in columns if column in _REFERENCES]:
        sentences.append(f"To grade against {' or '.join(references)}, use a reward that reads it.")
    if others := [column for column in columns if column not in _REFERENCES]:
        shown = " or ".join(others) if references else "one"
        sentences.append(f"To show {shown} to the model, put it in data.prompt_template.")
    return " ".join(sentences)


def _failure(completion: Completion) -> str | None:
    return completion.episode.failure if completion.episode else None


def _spread(values: Sequence[T], completions: Sequence[Completion]) -> list[T | None]:
    """The values of the sound completions, with None for each of the others."""
    remaining = iter(values)
    return [None if _failure(completion) else next(remaining) for completion in completions]


def mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None


def _build(config: RewardConfig, timeout: float | None) -> Reward:
    if callable(config.use):
        return FunctionReward(config.use, config.options, timeout)
    if reference := split_reference(config.use):
        return FunctionReward(load_function(*reference), config.options, timeout)
    if config.use not in BUILT_IN:
        raise InputError(
            f"There is no built-in reward '{config.use}'. {suggest(config.use, BUILT_IN)} "
            "Name a function of your own as file.py:function."
        )
    kind = BUILT_IN[config.use]
    factory = load_function(*kind) if isinstance(kind, tuple) else kind
    reward: Reward = build(factory, config.options, f"The reward '{config.use}'")
    reward.name = config.use
    options = {p.name: p.default for p in inspect.signature(factory).parameters.values()} | config.options
    reward.columns = [options[key] for key in _COLUMN_OPTIONS if options.get(key)]
    return reward
