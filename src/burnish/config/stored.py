"""The settings that a run stored, as they apply wherever its folder has since been moved or copied."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from burnish.config.yaml_files import RUN_KEY, is_stored, read_yaml
from burnish.errors import InputError

CONFIG, MANIFEST = "config.yaml", "burnish.json"

_NEVER_PATHS = ("system_prompt", "prompt_template", "completion_template", "chat_template_kwargs", RUN_KEY)


def stored_settings(folder: Path) -> dict[str, Any] | None:
    """The settings of the run in this folder, with its facts under `run`. None if it holds no run."""
    settings = read_yaml(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    return relocated(settings, folder / CONFIG) if is_stored(settings) else None


def trained_weights(model: str) -> str:
    """A run's folder stands for its trained model. Any other name stays as it is."""
    folder = Path(model)
    return str(folder / "final") if (folder / CONFIG).is_file() and (folder / "final").is_dir() else model


def earlier_run(model: str) -> dict[str, Any] | None:
    """The `stored_settings` of the run whose `final/` or checkpoint `model` is, if it is one.

    Their own `model` leads to the stage before that.
    """
    with suppress(InputError, OSError):
        if (Path(model) / MANIFEST).is_file():
            return stored_settings(Path(model).parent)
    return None


def relocated(settings: dict[str, Any], file: Path) -> dict[str, Any]:
    """A run's config.yaml speaks of the folder that it is in, and of the files that came along with it.

    A config that was copied out of its run, to start another from, is left as it is.
    """
    if not is_stored(settings) or file.name != CONFIG:
        return settings
    was, now = Path(str(settings[RUN_KEY].get("folder", settings.get("output")))), file.parent.resolve()
    is_run = now.name == was.name or (now / "metrics.jsonl").exists() or any(now.glob(f"*/{MANIFEST}"))
    return _followed(settings, was, now) if is_run and was != now else settings


def _followed(value: Any, was: Path, now: Path) -> Any:
    """Each path leads to the same place relative to the run, if there is something there."""
    if isinstance(value, dict):
        return {
            key: item if key in _NEVER_PATHS else _followed(item, was, now) for key, item in value.items()
        }
    if isinstance(value, list):
        return [_followed(item, was, now) for item in value]
    if not isinstance(value, str) or not Path(value).is_absolute():
        return value
    path, colon, name = value.rpartition(":") if ".py:" in value else (value, "", "")
    with suppress(OSError, ValueError):
        moved = Path(os.path.normpath(now / os.path.relpath(path, was)))
        is_near = Path(path).parts[:2] == was.parts[:2] or not Path(path).exists()
        if is_near and _matches_anything(moved):
            return f"{moved}{colon}{name}"
    return value


def _matches_anything(path: Path) -> bool:
    """Data may be named by a pattern."""
    return path.exists() or any(Path(path.anchor).glob(str(path.relative_to(path.anchor))))
