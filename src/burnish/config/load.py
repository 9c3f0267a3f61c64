"""Builds a Config from a file, a recipe's name or a dict, with dotted overrides on top."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from burnish.config.choices import fold_case
from burnish.config.components import built_in_name
from burnish.config.messages import explain
from burnish.config.methods import METHODS, foreign_keys
from burnish.config.mixtures import lists_sources
from burnish.config.schema import DATA_SUFFIXES, TASK_KEYS, Config, LearnerConfig, is_adapter
from burnish.config.stored import relocated
from burnish.config.yaml_files import RUN_KEY, from_yaml, read_yaml
from burnish.errors import InputError, brief, suggest
from burnish.plugins import split_reference
from burnish.recipes import recipe_files

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

_FREE_TEXT = re.compile(
    r"(teacher\.)?model|output|task_reward|rewards\.\d+\.name"
    r"|(sft_first\.)?data\.((train|eval)\.\d+\.)?(system_prompt|(prompt|completion)_template|encoding)"
)
_REPLY_COLUMNS = ("completion", "response", "output", "solution", "answer", "reasoning_content")
_REPLACES_REWARD = re.compile(r"rewards(\.\d+(\.use|\.name)?)?")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def load_config(
    source: ConfigSource,
    overrides: Mapping[str, Any] | None = None,
    warn: Callable[[str], None] = lambda _: None,
) -> Config:
    """Paths in a file are relative to that file; all others are relative to the working folder."""
    if isinstance(source, Mapping):
        label, name, settings = "config", "run", _copy(source)
    else:
        recipe = None if Path(source).is_file() else recipe_files().get(os.fspath(source))
        path = recipe or Path(source).expanduser()
        label, name, settings = os.fspath(source), path.stem, relocated(read_yaml(path), path)
        if recipe is None:
            _anchor_paths(settings, path.parent)
        elif any(map(_REPLACES_REWARD.fullmatch, overrides or ())):
            settings.pop("task_reward", None)  # it names one of the recipe's own
    settings.pop(RUN_KEY, None)
    overrides = overrides or {}
    if "steps" in overrides or "epochs" in overrides:
        settings |= {"steps": None, "epochs": None}
    for key, value in overrides.items():
        _override(settings, key, _copy(value))
    settings.setdefault("output", f"runs/{name}")
    _anchor_paths(settings, Path.cwd())
    fold_case(settings)
    method = settings.get("method", "grpo")
    if str(method) not in METHODS:
        raise InputError(f"{label}: 'method' is {brief(method)}. {suggest(str(method), METHODS)}")
    _drop_foreign(settings, method, warn)
    try:
        return METHODS[method].model_validate(settings)
    except ValidationError as error:
        raise InputError(explain(error, label)) from None


def load_learner_config(given: Mapping[str, Any]) -> LearnerConfig:
    """The settings of a `Learner`. Without `steps` no schedule has a length, so the rate is constant."""
    settings: dict[str, Any] = {}
    for key, value in given.items():
        _override(settings, key, _copy(value))
    fold_case(settings)
    for key in sorted(settings.keys() - LearnerConfig.model_fields.keys()):
        raise InputError(f"A Learner has no setting '{key}'. {suggest(key, LearnerConfig.model_fields)}")
    if settings.get("steps") is None and isinstance(optimizer := settings.setdefault("optimizer", {}), dict):
        optimizer.setdefault("schedule", "constant")
    try:
        config = LearnerConfig.model_validate(settings)
    except ValidationError as error:
        raise InputError(explain(error, "Learner")) from None
    if config.steps is None and (config.optimizer.schedule != "constant" or 0 < config.optimizer.warmup < 1):
        raise InputError("Learner: this schedule needs to know how long the run is. Give 'steps'.")
    return config


def split_stages(config: Config) -> tuple[Config | None, Config]:
    """The SFT run that `sft_first` asks for, if any, and the main run, which starts from its weights."""
    if config.sft_first is None:
        return None, config
    for key in config.sft_first.keys() & {
        "method",
        "model",
        "lora",
        "quantize",
        "output",
        *foreign_keys("sft"),
    }:
        raise InputError(f"'sft_first.{key}' cannot be set: that stage is SFT on the run's model. Remove it.")
    lora = config.lora
    if lora and not is_adapter(config.model):
        lora = lora.model_copy(update=dict(zip(("rank", "alpha"), lora.new_shape, strict=True)))
    keys = ("model", "seed", "chat_template_kwargs", "trackers", "display", "device", "dtype", "engine")
    shared = {key: getattr(config, key) for key in keys}
    output, own = f"{config.output}-sft", config.sft_first | _inherited(config, config.sft_first)
    if isinstance(optimizer := own.get("optimizer", {}), Mapping):  # what one stage needs to fit, both do
        own["optimizer"] = {"name": config.optimizer.name, **optimizer}
    try:
        first = METHODS["sft"].model_validate(
            shared | own | {"method": "sft", "output": output, "lora": lora, "quantize": config.quantize}
        )
    except ValidationError as error:
        raise InputError(explain(error, "sft_first")) from None
    return first, config.model_copy(
        update={"model": str(Path(output) / "final"), "lora": lora, "sft_first": None}
    )


def _inherited(config: Config, stage: Mapping[str, Any]) -> dict[str, Any]:
    """What an SFT stage with no `data.train` of its own takes from the run: the rows, and their rewards."""
    own = stage.get("data") or {}
    if not isinstance(own, Mapping) or "train" in own:
        return {}
    data = dict(config.data) | dict(own)
    if isinstance(own.get("columns"), Mapping):
        data["columns"] = config.data.columns | own["columns"]
    has_tasks = config.environment and config.environment.use != "tools"
    if config.data.eval_split:
        _check_same_split(dict(config.data), data)
        data["split_as"] = config.data.split_as or ("tasks" if has_tasks else config.rows)
    elif own.get("eval_split") and "eval" not in own:
        data["eval"] = None
    # Rewards that go with an environment may need its episodes, which SFT does not play.
    keys = set() if config.environment else set(TASK_KEYS) - foreign_keys("sft") - stage.keys()
    keys -= config.unused
    if "rewards" in stage:
        keys.discard("task_reward")
    # With the run's own seed, the run would begin on the very rows that this stage has just learned.
    return {"data": data, "seed": stage.get("seed", config.seed ^ 1)} | {
        key: getattr(config, key) for key in keys
    }


def _check_same_split(run: Mapping[str, Any], stage: Mapping[str, Any]) -> None:
    """`eval_split` goes by the prompts, so a stage that builds them otherwise would hold out other rows."""
    changed = [key for key in ("eval", "eval_split", "split_as", "prompt_template") if stage[key] != run[key]]
    for name, column in stage["columns"].items() if isinstance(stage["columns"], Mapping) else ():
        if name not in _REPLY_COLUMNS and column != run["columns"].get(name):
            changed.append(f"columns.{name}")
    if changed:
        raise InputError(
            f"With 'sft_first.data.{changed[0]}', that stage could train on rows that the run holds out with "
            "data.eval_split. Remove it, or put the held-out rows in a file of their own, as data.eval."
        )


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """`key=value` arguments, with each value read as YAML."""
    overrides = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not key or not equals:
            raise InputError(f"{brief(argument)} is not an override. Write key=value, as in steps=100.")
        if _FREE_TEXT.fullmatch(key) and text != "null":
            overrides[key] = text  # free text, which YAML could take for a number or cut at a '#'
            continue
        try:
            overrides[key] = from_yaml(text)
        except (yaml.YAMLError, ValueError, RecursionError):
            raise InputError(f"The value of '{key}' is not valid YAML. Put it in quotes.") from None
    return overrides


def parse_grid(arguments: Iterable[str]) -> tuple[dict[str, list[Any]], dict[str, Any]]:
    """The `key=a,b` arguments of a sweep, and its plain overrides. In a prompt, a comma is only a comma."""
    grid: dict[str, list[Any]] = {}
    overrides: dict[str, Any] = {}
    for argument in arguments:
        key, _, text = argument.partition("=")
        if not key or "=" not in argument or (key != "model" and _FREE_TEXT.fullmatch(key)):
            overrides |= parse_overrides([argument])
            continue
        values = text.split(",") if key == "model" else parse_overrides([f"{key}=[{text}]"])[key]
        if len(values) > 1 or key == "seed":
            grid[key] = values
        else:
            overrides |= parse_overrides([argument.removesuffix(",")])
    return grid, overrides


def _drop_foreign(settings: dict[str, Any], method: str, warn: Callable[[str], None]) -> None:
    """One file can serve several methods, so another's settings are passed over. A function never is."""
    losses = METHODS[method].losses
    if method == "sft" and built_in_name(settings.get("loss")) not in (None, *losses):
        warn(f"'loss' is ignored: {method} has no built-in loss {brief(settings.pop('loss'))}.")
    for key in sorted(settings.keys() & foreign_keys(method)):
        value = settings.pop(key)
        names_code = key != "environment" and split_reference(str(value))
        if names_code or _holds_function(value):
            raise InputError(
                f"'{key}' is not a setting of {method}, so its function would never be called. Remove it, "
                "or choose another method."
            )
        hint = " Its batch is prompts_per_step x group_size." if key == "batch_size" else ""
        warn(f"'{key}' is not a setting of {method}, and is ignored.{hint}")


def _holds_function(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    return any(map(_holds_function, value)) if isinstance(value, list | tuple) else callable(value)


def _copy(value: Any, depth: int = 3) -> Any:
    """Copy the containers that loading may change. Rows of data and functions are shared."""
    if depth and isinstance(value, Mapping):
        return {key: _copy(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple):
        return [_copy(item, depth - 1) for item in value]
    return value


def _override(settings: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key. A number indexes a list, and a dict is merged into what is there."""
    *parents, last = key.split(".")
    node: Any = settings
    for part in parents:
        slot = _slot(node, part, key)
        child = node[slot] if isinstance(node, list) else node.get(slot)
        if isinstance(node, list) and parents[-3:-1] in (["data", "train"], ["data", "eval"]):
            child = dict(child) if isinstance(child, Mapping) else {"path": child}  # one of several sources
        if (
            isinstance(node, list) or (part in ("environment", "loss", "advantage") and child)
        ) and not isinstance(child, dict):
            child = {"use": child}  # a plug-in in its short form
        if parents in (["data", "train"], ["data", "eval"]) and isinstance(child, str):
            child = {"hub": child}  # a data set in its short form
        if parents == ["teacher"] and isinstance(child, str):
            child = {"model": child}
        node[slot] = {} if child is None else child
        node = node[slot]
    slot = _slot(node, last, key)
    if key == "environment" and isinstance(value, dict) and isinstance(node.get(slot), dict | str):
        old = node[slot] if isinstance(node[slot], dict) else {"use": node[slot]}
        node[slot] = old if value.get("use", old.get("use")) == old.get("use") else None
    if isinstance(value, dict) and isinstance(node, dict) and isinstance(node.get(slot), dict):
        value = node[slot] | value
    node[slot] = value


def _slot(node: Any, part: str, key: str) -> Any:
    if isinstance(node, dict):
        return part
    if not isinstance(node, list):
        raise InputError(f"Cannot set '{key}': {brief(node)} has no '{part}' inside it. Check the key.")
    if not part.isdecimal() or int(part) >= len(node):
        raise InputError(f"Cannot set '{key}': in place of '{part}', give a position below {len(node)}.")
    return int(part)


def _anchor_paths(settings: dict[str, Any], folder: Path) -> None:
    """Make paths absolute. Values of the wrong type are left for validation to report."""

    def absolute(value: Any) -> Any:
        if not isinstance(value, str | os.PathLike) or not value:
            return value
        return str((folder / Path(value).expanduser()).resolve())

    def function(value: Any) -> Any:
        reference = split_reference(value) if isinstance(value, str) else None
        return f"{absolute(reference[0])}:{reference[1]}" if reference and ".py:" in value else value

    def source(value: Any) -> Any:
        if isinstance(value, dict) and isinstance(hub := value.get("hub"), str) and (folder / hub).is_dir():
            return value | {"hub": absolute(hub)}
        if not isinstance(value, str | os.PathLike):
            return value
        is_text, value = isinstance(value, str), os.fspath(value)
        if split_reference(value):
            return function(value)
        is_file_name = value.lower().endswith((*DATA_SUFFIXES, ".gz", ".txt"))
        if (
            is_text
            and _HUB_NAME.fullmatch(value)
            and not is_file_name
            and not (folder / value).parent.exists()
        ):
            return {"hub": value}
        path = folder / Path(value).expanduser()
        # A link keeps its own name, whose suffix says what it holds.
        return str(path.parent.resolve() / path.name) if path.is_file() else absolute(value)

    def one_of_several(entry: Any) -> Any:
        if not isinstance(entry, Mapping):
            return source(entry)
        if "hub" in entry:
            return source(dict(entry))
        found = source(entry["path"])
        rest = {key: value for key, value in entry.items() if key != "path"}
        return (found if isinstance(found, dict) else {"path": found}) | rest

    def model(value: Any) -> Any:
        is_folder = isinstance(value, str | os.PathLike) and value and Path(absolute(value)).exists()
        return absolute(value) if is_folder else value  # anything else is a hub name

    def component(entry: Any) -> Any:
        if not isinstance(entry, dict):
            return function(entry)
        paths: dict[str, dict[str, Callable[[Any], Any]]] = {
            "judge": {"cache": absolute}
            | ({"model": model} if entry.get("serve") or entry.get("local") else {}),
            "reward_model": {"model": model},
            "json": {"schema": absolute},
            "json_schema": {"schema": absolute},
            "tools": {
                "functions": lambda value: list(map(function, value)) if isinstance(value, list) else value,
                "factory": function,
            },
        }
        anchors = {"use": function, **paths.get(str(entry.get("use")), {})}
        return {key: anchors[key](value) if key in anchors else value for key, value in entry.items()}

    for key, anchor in (("output", absolute), ("model", model)):
        if key in settings:
            settings[key] = anchor(settings[key])
    if isinstance(settings.get("teacher"), str | os.PathLike):
        settings["teacher"] = {"model": settings["teacher"]}
    if isinstance(teacher := settings.get("teacher"), dict) and not teacher.get("base_url"):
        teacher.update({key: model(teacher[key]) for key in teacher.keys() & {"model"}})
    if isinstance(data := settings.get("data"), dict):
        for split in data.keys() & {"train", "eval"}:
            is_several = lists_sources(settings, split, folder)
            data[split] = list(map(one_of_several, data[split])) if is_several else source(data[split])
    for key in settings.keys() & {"rewards", "callbacks"}:
        if isinstance(settings[key], list):
            settings[key] = list(map(component, settings[key]))
    for key in settings.keys() & {"environment", "loss", "advantage"}:
        settings[key] = component(settings[key])
    if isinstance(stage := settings.get("sft_first"), dict):
        _anchor_paths(stage, folder)
