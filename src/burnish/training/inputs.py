"""All that a run takes from its user, loaded and checked before any model is. It needs no torch."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from burnish.config.components import Component, built_in_name
from burnish.config.methods import ADVANTAGE_ARGUMENTS, DistillConfig, KtoConfig
from burnish.config.schema import Config
from burnish.config.stored import stored_settings
from burnish.config.yaml_files import RUN_KEY
from burnish.data.earlier_files import earlier_files
from burnish.data.feedback import imbalance
from burnish.data.held_out import load_data, split
from burnish.data.row import Row, as_messages
from burnish.data.rows import Rows, RowUse, load_rows
from burnish.data.tally import Reporter, Silent
from burnish.errors import InputError
from burnish.plugins import check_options, function_name, is_placeholder, load_object, locate, split_reference
from burnish.plugins.calls import Plugin
from burnish.plugins.hooks import Hooks
from burnish.rewards.base import RewardContext
from burnish.rewards.suite import RewardSuite

SHOWN_ANSWERS = 3


@dataclass(frozen=True)
class UserCode:
    rewards: RewardSuite
    plugins: Mapping[str, Plugin] = field(default_factory=dict)  # the loss and the advantage, if their own
    callbacks: list[Hooks] = field(default_factory=list)

    def objects(self) -> dict[str, Any]:
        """Each plug-in, under a name that it will have again when the run resumes."""
        objects = {f"The reward '{name}'": function for name, function in self.rewards.functions.items()}
        objects |= {plugin.label: plugin.function for plugin in self.plugins.values()}
        for callback in self.callbacks:
            same = sum(label.startswith(callback.label) for label in objects)
            objects[callback.label + f" ({same + 1})" * bool(same)] = callback.target
        return objects


@dataclass(frozen=True)
class Inputs:
    rows: Rows
    eval_rows: list[Row]
    questions: list[Row]  # for a method that trains on written replies, the held-out rows to answer
    code: UserCode


@contextmanager
def checked_inputs(
    config: Config, reporter: Reporter, data: tuple[Rows, list[Row]] | None = None
) -> Iterator[Inputs]:
    rows, eval_rows = data or load_data(config.data, row_use(config), reporter)
    plugins, callbacks = _plugins(config, reporter), list(map(_callback, config.callbacks))
    if isinstance(config, KtoConfig) and (
        warning := imbalance(rows, config.desirable_weight, config.undesirable_weight)
    ):
        reporter.warn(warning)
    is_supervised = config.rows != "prompts"
    questions = questions_of(config, eval_rows) if is_supervised else []
    if isinstance(config, DistillConfig) and config.rewards and not config.reward_weight and eval_rows:
        reporter.note("The rewards only measure held-out rows. To learn from them too, set reward_weight.")
    scores_training = config.trains_on_rewards or bool(config.environment)
    if config.rewards and not scores_training and not eval_rows:
        reporter.warn(
            f"In {config.method}, 'rewards' only score answers to held-out rows, and there are none. Set "
            "data.eval, or data.eval_split=200."
            + " To learn from them, set reward_weight."
            * (not is_supervised)
        )
        config = config.model_copy(update={"rewards": [], "task_reward": None})
    tables = [rows, eval_rows] if scores_training else [questions if is_supervised else eval_rows]
    with checked_rewards(config, reporter, *tables) as rewards:
        if not scores_training:
            learn_labels(rewards, lambda: rows)
        yield Inputs(rows, eval_rows, questions, UserCode(rewards, plugins, callbacks))


def questions_of(config: Config, rows: list[Row]) -> list[Row]:
    """Held-out rows as prompts with references. Without rewards, only a few are answered, to be read."""
    if config.rows == "prompts" or not rows:
        return rows
    if not config.writes_text:
        return []
    if not config.rewards:
        asking = islice((row for row in rows if row.prompt and row.is_desirable is not False), SHOWN_ANSWERS)
        return [
            replace(row, replies=(), columns={"answer": as_messages(row.replies[0], "")[0]["content"]})
            for row in asking
        ]
    return [row.question for row in rows if row.question]


def held_out_role(config: Config) -> str:
    """Which of `data.train` and `data.eval` the held-out rows come from."""
    return "train" if config.data.eval_split else "eval"


class RowCache:
    """Reads each source once, however many models are measured on it."""

    def __init__(self) -> None:
        self._recent: deque[tuple[object, Rows]] = deque(maxlen=8)

    def load(self, config: Config, role: str, reporter: Reporter | None = None) -> Rows:
        use, train = row_use(config), config.data.train
        is_the_runs_own = role == "train" and isinstance(train, str) and earlier_files(train)
        key = role, config.data, replace(use, begun=None), use.begun if is_the_runs_own else bool(use.begun)
        rows = next((rows for known, rows in self._recent if known == key), None)
        if rows is None:
            self._recent.append((key, rows := load_rows(config.data, use, role, reporter or Silent())))
        return rows

    def trained(self, config: Config, eval_split: float | None) -> Rows:
        """The rows of `data.train` that a run with this split trains on."""
        rows = self.load(config, "train")
        return split(rows, eval_split)[0] if eval_split else rows


def start_rewards(config: Config, rewards: RewardSuite, folder: Path | None, reporter: Reporter) -> None:
    """They may keep files in `folder`."""
    data = config.data
    stored = folder and stored_settings(folder)
    odds = not stored or bool(stored[RUN_KEY].get("judge_odds"))
    context = RewardContext(
        folder, data.system_prompt, bool(data.chat), config.max_new_tokens, config.device, config.dtype, odds
    )
    for warning in rewards.start(context):
        reporter.warn(warning)


@contextmanager
def checked_rewards(config: Config, reporter: Reporter, *tables: Rows | list[Row]) -> Iterator[RewardSuite]:
    suite = RewardSuite(
        config.rewards, config.environment, config.task_reward, config.reward_timeout, reporter.warn
    )
    with closing(suite):
        for rows in tables:
            for warning in suite.check(rows):
                reporter.warn(warning)
        yield suite


def learn_labels(rewards: RewardSuite, training_rows: Callable[[], Rows]) -> None:
    """A reward that has been checked on held-out rows alone may not have met every label."""
    if rewards.learns_labels:
        with suppress(InputError):  # a model that was never trained may have no training rows
            for row in training_rows():
                rewards.learn_label(row.question or row)


def row_use(config: Config) -> RowUse:
    folder = Path(config.output)
    has_trained = any(folder.glob("checkpoint-*")) or any(folder.glob("final"))
    environment = config.environment and config.environment.use
    with_questions = config.rows != "prompts" and bool(config.rewards)
    return RowUse(
        config.rows, environment, folder if has_trained else None, with_questions, config.has_labels
    )


def _plugins(config: Config, reporter: Reporter) -> dict[str, Plugin]:
    """A setting that the function in its place would not be given is never passed over in silence."""
    plugins = {}
    for key, arguments, settings in (
        ("loss", config.loss_arguments, config.loss_settings),
        ("advantage", ADVANTAGE_ARGUMENTS, ("scale_rewards",)),
    ):
        setting = getattr(config, key, None)
        if setting is not None and built_in_name(setting) is None:
            plugin = plugins[key] = Plugin(key, *_loaded(key, setting))
            plugin.check([*arguments, *settings])
            adds_kl = "ref_logprobs" in arguments and "ref_logprobs" not in plugin.parameters
            for name in settings if not plugin.takes_all else ():
                is_set = getattr(config, name) != type(config).model_fields[name].default
                if is_set and name not in plugin.parameters and not (name == "beta" and adds_kl):
                    reporter.warn(
                        f"{plugin.label} has no argument '{name}', so that setting has no effect on it."
                    )
                value = config.resolved()[name]
                if not is_set and name in plugin.parameters and plugin.defaults.get(name, value) != value:
                    reporter.warn(
                        f"{plugin.label} is given the setting {name}={value}, and not its own default of "
                        f"{plugin.defaults[name]}. Set '{name}' in the config, or rename the argument."
                    )
    return plugins


def _callback(setting: Any) -> Hooks:
    return Hooks(*_loaded("callback", setting))


def _loaded(kind: str, setting: Any) -> tuple[Any, dict[str, Any]]:
    """The function or object, and its options. A class is given them, and its instance is used."""
    use, options = (setting.use, setting.options) if isinstance(setting, Component) else (setting, {})
    if is_placeholder(use):
        raise InputError(f"The run's {kind} {use} was not stored. Give it again, or name it as file.py:name.")
    if isinstance(use, str) and (reference := split_reference(use)):
        use = load_object(*reference)
    if not isinstance(use, type):
        return use, options
    label = f"The {kind} '{function_name(use)}'"
    check_options(use, options, label)
    try:
        return use(**options), {}
    except Exception as error:
        raise InputError(f"{label} could not be made: {locate(error)}. Fix it and run again.") from error
