"""What `eval` and `generate` are pointed at: a run, a config, a model, or a model that Ollama serves."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from burnish.config.load import ConfigSource, load_config
from burnish.config.prompting import prompting_of, with_rows_prompting, with_sources_template
from burnish.config.schema import ADAPTER_FILE, Config
from burnish.config.stored import earlier_run
from burnish.data.rows import checked_record, each_source
from burnish.data.shapes import Reading, known_columns
from burnish.data.sources import read_source
from burnish.data.tally import Dropped
from burnish.errors import InputError, require
from burnish.logs.run_folder import FINAL
from burnish.recipes import recipe_files
from burnish.results.saved_run import SavedRun, open_run, unsplit

OLLAMA = "ollama:"

_PROMPTING = ("system_prompt", "prompt_template", "chat")  # of `data`


@dataclass(frozen=True)
class Subject:
    name: str
    config: Config  # the task, and how this model is prompted
    run: SavedRun | None = None
    is_start: bool = False  # the model that the run began from
    has_prompting: bool = True  # a model that is only named has none, unless Burnish exported it

    @property
    def is_served(self) -> bool:
        return self.config.model.startswith(OLLAMA)

    @property
    def home(self) -> Path | None:
        """The folder of the run that made these weights."""
        if self.run and not self.is_start:
            return self.run.folder
        return Path(self.config.model).parent if earlier_run(self.config.model) else None


def kind_of(target: ConfigSource) -> Literal["run", "config", "model"]:
    """What is none of them is called a run, so that opening it says what is wrong."""
    if isinstance(target, Mapping):
        return "config"
    require(
        isinstance(target, str | os.PathLike), "run", target, "a run's folder, a config or a model's name"
    )
    path = Path(target).expanduser()
    if path.is_dir():
        is_model = (path / "config.json").is_file() or (path / ADAPTER_FILE).is_file()
        is_run = is_model and (earlier_run(str(path.resolve())) or earlier_run(str(path.resolve() / FINAL)))
        return "model" if is_model and not is_run else "run"
    if path.is_file() or path.suffix in (".yaml", ".yml") or os.fspath(target) in recipe_files():
        return "config"
    return "run" if path.is_absolute() or (len(path.parts) > 1 and path.parent.exists()) else "model"


def open_subject(
    target: ConfigSource, best: bool, overrides: Mapping[str, Any], warn: Callable[[str], None]
) -> Subject:
    """A config stands for its `model`, untrained. A model takes its task from the overrides."""
    kind = kind_of(target)
    if kind == "run":
        assert not isinstance(target, Mapping)
        run = open_run(target, best, overrides, warn)
        return Subject(os.fspath(target), run.config, run)
    if best:
        raise InputError("--best chooses a checkpoint of a run. Name the run's folder.")
    settings = unsplit(overrides) | dict(overrides)
    if kind == "config":
        config = load_config(target, settings, warn)
        return Subject(config.model, config)
    own, named = prompting_of(str(target)), {key.split(".")[0] for key in overrides}
    bare = {"model": str(target), "data": {} if "environment" in named else {"train": []}}
    config = load_config(bare | {"method": "grpo" if "environment" in named else "sft"}, own | settings, warn)
    if config.rewards and "method" not in named and not _has_only_replies(config):
        config = load_config(bare, own | settings)
    return Subject(config.model, config, has_prompting=bool(own))


def _has_only_replies(config: Config) -> bool:
    """Whether the first held-out row has a written reply, and no `answer` for rewards to compare with."""
    data = each_source(config.data, "eval")[0]
    records = (
        ()
        if data.eval is None
        else read_source(data.eval, "eval", known_columns(data), lambda _: None, None, data.encoding)
    )
    for place, record in islice(records, 1):
        with suppress(InputError, Dropped):
            reading = Reading(place, checked_record(record, place), "replies", data)
            return "answer" not in reading.columns and bool(reading.row().prompt)
    return False


def open_to_generate(
    target: ConfigSource, rows: Any, best: bool, overrides: Mapping[str, Any], warn: Callable[[str], None]
) -> Subject:
    """With `rows` as its `data.eval`."""
    subject = open_subject(target, best, {**overrides, "data.eval": rows}, warn)
    config, given = subject.config, _keys(overrides)
    if subject.is_served:
        raise InputError(
            "`burnish generate` runs the model itself. Name the run that was exported to Ollama."
        )
    if config.environment:
        raise InputError(
            "This run acts in an environment, and `burnish generate` writes single answers. `burnish eval` "
            "plays episodes and writes them to answers.jsonl."
        )
    if "data.prompt_template" not in given:
        config = with_sources_template(config, warn)
    if subject.run:
        config = with_rows_prompting(config, subject.run.recorded, given)
    if subject.run and not subject.run.recorded["chat"] and "data.chat" not in given:
        config = config.model_copy(update={"data": config.data.model_copy(update={"chat": False})})
    return replace(subject, config=config)


def _keys(overrides: Mapping[str, Any]) -> set[str]:
    sections = {name: keys for name, keys in overrides.items() if isinstance(keys, Mapping)}
    return {*overrides, *(f"{name}.{key}" for name, keys in sections.items() for key in keys)}


def open_subjects(
    target: ConfigSource,
    against: ConfigSource | None,
    best: bool,
    overrides: Mapping[str, Any],
    warn: Callable[[str], None],
) -> tuple[Subject, list[Subject]]:
    """The subject whose rows and rewards are the task, and the one or two to measure, `target` last."""
    if against is None:
        task = open_subject(target, best, overrides, warn)
        return task, start_and_end(task) if task.run else [task]
    if kind_of(target) == "model" and kind_of(against) != "model":
        task = open_subject(against, best, overrides, warn)
        return task, [task, on_task(open_subject(target, False, {}, warn), task.config, overrides)]
    task = open_subject(target, best, overrides, warn)
    other = on_task(open_subject(against, False, {}, warn), task.config, overrides)
    if other.name == task.name:  # such as two configs that prompt one model
        other = replace(other, name=f"{other.name} (--against)")
    return task, [other, task]


def start_and_end(run: Subject) -> list[Subject]:
    return [replace(run, name="start", is_start=True), replace(run, name="trained")]


def on_task(own: Subject, task: Config, overrides: Mapping[str, Any]) -> Subject:
    """A run, an export or a config keeps its own way of prompting, unless an override says how."""
    changes: dict[str, Any] = {key: getattr(own.config, key) for key in ("model", "lora", "quantize")}
    if own.has_prompting:
        given = _keys(overrides)
        data = {key: getattr(own.config.data, key) for key in _PROMPTING if f"data.{key}" not in given}
        changes["data"] = task.data.model_copy(update=data)
        if not any(key.startswith("chat_template_kwargs") for key in given):
            changes["chat_template_kwargs"] = own.config.chat_template_kwargs
    return replace(own, config=task.model_copy(update=changes))
