"""A run's folder: whose it is, and whether these settings may carry it on."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from burnish.config.fields import Section
from burnish.config.methods import METHODS
from burnish.config.plugin_code import code_fingerprints, edited
from burnish.config.schema import JUDGE_CACHE, TASK_KEYS, Config, DataConfig, is_adapter, is_dataset
from burnish.config.stored import CONFIG, MANIFEST, relocated
from burnish.config.yaml_files import RUN_KEY, is_stored, read_yaml, to_yaml
from burnish.errors import InputError, brief, counted
from burnish.logs.comparisons import ANSWERS, COMPARISON
from burnish.logs.files import is_partial, remove_partials, write_text
from burnish.logs.lock import locked
from burnish.logs.writer import METRICS
from burnish.plugins import split_reference
from burnish.ranks import Ranks
from burnish.version import __version__

FORMAT = 1
FINAL, LOCK = "final", ".lock"
START, START_BASE = "start", "start-base"  # the starting weights of a model that was passed in memory

# Settings that leave the steps already taken as they are. The data is compared by content.
_MAY_CHANGE = re.compile(
    r"steps|epochs|output|eval_every|log_every|save_every|keep_checkpoints|max_wasted_steps|display"
    r"|trackers|device|dtype|engine\..*|data\.(train|eval|max_eval_rows|encoding)(\..*)?"
    r"|task_reward|reward_timeout|callbacks(\..*)?"
    r"|rewards\.\d+\.(base_url|api_key_env|concurrency|timeout|retries|max_failures|cache)"
    r"|teacher\.(base_url|api_key_env)"
    r"|rollouts\.(?!correction|max_importance).*"
    r"|environment\.(url|concurrency|timeout)"
)


class RunFolder:
    def __init__(self, config: Config, data: str, is_shared: bool = False) -> None:
        """`data` is the fingerprint of the training rows. A shared folder may hold other files too."""
        self.path, self._is_shared = Path(config.output), is_shared
        self.settings, self._data = resolved_settings(config), data
        self.recorded: dict[str, Any] = {}  # the facts of the run that is being carried on, if any
        self.changes: list[str] = []  # the settings that differ from that run's, as they may
        self._is_copy = False
        self._code = code_fingerprints(dict(config))
        self.code_changes: list[dict[str, Any]] = []  # each edited plug-in, and its first step as edited

    @contextmanager
    def claim(self, ranks: Ranks) -> Iterator[None]:
        """The first rank holds the folder for all, once they are known to have the same run in mind."""

        def identify() -> str:
            if not (self.path / LOCK).exists():
                raise InputError(
                    f"This host cannot see {self.path} as the first does. Put 'output' on a shared file "
                    "system."
                )
            return repr([self._data, self.settings | {"device": None}])

        with ExitStack() as stack:
            ranks.on_main(lambda: stack.enter_context(self._locked()))
            self.recorded, self.changes = ranks.on_main(lambda: (self.recorded, self.changes))
            if len(set(ranks.gather(identify))) > 1:
                raise InputError(
                    "The ranks have different settings or training rows. Give every host the same files "
                    "and paths, and shuffle with a seed."
                )
            yield

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self.check()
        with locked(self.path / LOCK, self.path, "training in", "set another output"):
            self.check()  # another process may have had it in between
            remove_partials(self.path)
            yield

    def has_changed(self, *prefixes: str) -> bool:
        """Whether a setting whose key begins so differs from that of the run that is being carried on."""
        return any(change.startswith(prefixes) for change in self.changes)

    def has_edited(self, kind: str) -> bool:
        """Whether a plug-in of a kind, such as "callback", has been edited since the run last began."""
        return any(label.startswith(kind) for label in edited(self.recorded.get("code", {}), self._code))

    def compare_code(self, step: int, warn: Callable[[str], None]) -> bool:
        """Whether a plug-in has been edited since the steps up to `step` were taken."""
        # An edit that no checkpoint has outlived never happened, so what it replaced still counts.
        changes = self.recorded.get("code_changes", [])
        self.code_changes = [change for change in changes if change["step"] <= step]
        undone = {change["name"]: change["was"] for change in changes if change["step"] > step}
        before = self.recorded.get("code", {}) | undone if step else {}
        names = edited(before, self._code)
        for name in names:
            self.code_changes.append({"step": step + 1, "name": name, "was": before[name]})
            warn(
                f"The code of the {name} has changed since this run took its {counted(step, 'step')}, which "
                f"will not be taken again. To start afresh, set a new output, or delete {self.path}."
            )
        return bool(names)

    def forget_comparison(self) -> None:
        """For a run that starts over."""
        for name in (COMPARISON, ANSWERS):
            (self.path / name).unlink(missing_ok=True)

    def write_config(self, **facts: Any) -> None:
        versions = {"burnish": __version__} | {
            name: version(name) for name in ("torch", "transformers", "peft")
        }
        run = {"format": FORMAT, "versions": versions, "folder": str(self.path), "data": self._data, **facts}
        run |= {"code": self._code, "code_changes": self.code_changes}
        if self._is_copy:  # or it would log on into the original's W&B run
            (self.path / "wandb" / "id").unlink(missing_ok=True)
        write_text(self.path / CONFIG, to_yaml(self.settings | {RUN_KEY: run}))

    def check(self) -> None:
        """Raise InputError unless the folder is free, or holds this run."""
        try:
            entries = [
                p
                for p in self.path.iterdir()
                if p.name not in (LOCK, ".DS_Store", JUDGE_CACHE, START, START_BASE) and not is_partial(p)
            ]
        except FileNotFoundError:
            return
        except OSError as error:
            raise InputError(
                f"{self.path} cannot hold a run ({error.strerror}). Set another output."
            ) from None
        if not entries:
            return
        saved = read_yaml(self.path / CONFIG) if (self.path / CONFIG).is_file() else {}
        if not is_stored(saved):
            if self._is_shared:
                return
            require_config(self.path)
            raise InputError(
                f"{self.path} holds files that are not a Burnish run, such as {min(entries).name}. "
                "Set output to a new or empty folder."
            )
        moved, run = relocated(saved, self.path / CONFIG), saved[RUN_KEY]
        if run["format"] > FORMAT:
            raise InputError(f"{self.path} was written by a newer Burnish (format {run['format']}). Upgrade.")
        was = Path(str(run.get("folder", saved.get("output"))))
        self._is_copy = was != self.path and os.path.isfile(was / CONFIG)  # noqa: PTH113  # it never raises
        has_steps = any(
            (p.is_dir() and p.name not in ("tensorboard", "wandb"))
            or (p.name == METRICS and p.stat().st_size)
            for p in entries
        )
        if not has_steps:
            return  # a start that failed. There is nothing to lose
        # In a copied project, a path may lead to the copy's file or still to the original's.
        here, there = (_changes(settings, self.settings) for settings in (moved, saved))
        changes = {key: change for key, change in here.items() if key in there}
        measuring = (
            () if METHODS[self.settings["method"]].rows == "prompts" else TASK_KEYS
        )  # and not teaching
        refused = [
            change
            for key, change in changes.items()
            if not _MAY_CHANGE.fullmatch(key) and key.split(".")[0] not in measuring
        ]
        if run.get("data") != self._data:
            refused.append("the training rows are different")
        if refused:
            raise InputError(
                f"{self.path} holds another run: {'; '.join(refused)}. "
                "Set output to a new folder, or restore those settings to resume."
            )
        self.recorded, self.changes = run, list(changes.values())


def require_config(folder: Path) -> None:
    """For a folder with no stored settings: raise InputError if it was a run all the same."""
    if any(folder.glob(f"*/{MANIFEST}")):
        raise InputError(
            f"{folder} holds a run's weights, but its {CONFIG} is missing or damaged. Restore that file, or "
            "train in a new output folder with 'model' set to those weights."
        )


def resolved_settings(config: Config) -> dict[str, Any]:
    """The config as plain values, with defaults filled in. Python objects are named, not stored."""
    settings: dict[str, Any] = _named(config.resolved() | {"data": None})
    settings["data"] = {
        key: "<rows from Python>" if isinstance(value, list) or is_dataset(value) else _named(value)
        for key, value in config.data
    }
    settings["optimizer"]["lr"] = config.peak_lr
    if config.lora and not is_adapter(config.model):
        settings["lora"]["rank"], settings["lora"]["alpha"] = config.lora.new_shape
    first = {key: settings[key] for key in ("method", "model", "data", "output")}
    return first | {key: value for key, value in settings.items() if key not in config.unused}


def _named(value: Any) -> Any:
    """Never looks inside the user's objects, whose fields may hold secrets."""
    if isinstance(value, Mapping | Section):
        return {str(key): _named(item) for key, item in dict(value).items()}
    if isinstance(value, list | tuple):
        return [_named(item) for item in value]
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Path):
        return str(value)
    target = getattr(value, "func", value)  # a partial
    return f"<{getattr(target, '__name__', type(target).__name__).strip('<>')} from Python>"


def _changes(saved: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, str]:
    """A setting that is newer than the run had its default there."""
    before, after = dict(_flat({**saved, RUN_KEY: None})), dict(_flat(current))
    defaults = dict(
        _flat(_named(METHODS[current["method"]].model_construct(data=DataConfig.model_construct())))
    )
    before |= {
        key: value
        for key, value in after.items()
        if key not in before and defaults.get(key) == value and key != "lora"
    }
    if all(Path(str(side.get("model"))).is_absolute() for side in (before, after)):
        before["model"] = after["model"]  # it may have moved, and its weights are compared later
    return {
        key: f"{key} was {brief(before.get(key))} and is now {brief(after.get(key))}"
        for key in before | after
        if before.get(key) != after.get(key)
    }


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping) or key in ("rewards", "callbacks", "environment.functions"):
        if key == "lora":
            yield key, "on"  # or LoRA with every default would look like none
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flat(item, f"{key}.{name}".lstrip("."))
    elif isinstance(value, str) and ".py:" in value and split_reference(value):
        yield key, Path(value).name  # the project may have moved
    else:
        yield key, value
