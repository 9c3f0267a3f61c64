"""The settings that shape every prompt. A model that is trained on without them may no longer do its task."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from burnish.config.schema import Config, model_file
from burnish.config.stored import earlier_run
from burnish.config.yaml_files import RUN_KEY
from burnish.errors import shortened

PROMPTING = "burnish_prompting.json"  # beside weights, so that it goes wherever they go
OF_ROWS = "rows_prompting"  # among a run's facts: the settings that all its training rows carried themselves
# The lines around what an export adds to a chat template.
DEFAULTS_BEGIN = "{#- Added by Burnish, so that the model is prompted as it was trained. #}"
DEFAULTS_END = "{#- End of what Burnish added. #}"

_OPTION = "chat_template_kwargs."
_DEFAULTS = re.compile(rf"{re.escape(DEFAULTS_BEGIN)}\n.*?\n{re.escape(DEFAULTS_END)}\n", re.DOTALL)


def prompting(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are set, by dotted key. `settings` are stored ones, or `dict(config)`."""
    data = dict(settings["data"])
    texts = {f"data.{key}": data[key] for key in ("system_prompt", "prompt_template") if data.get(key)}
    texts |= {"data.chat": False} if data.get("chat") is False else {}
    of_rows: dict[str, Any] = settings.get(RUN_KEY, {}).get(OF_ROWS, {})
    return texts | option_keys(settings.get("chat_template_kwargs")) | of_rows


def option_keys(options: Mapping[str, Any] | None) -> dict[str, Any]:
    return {f"{_OPTION}{key}": value for key, value in (options or {}).items()}


def with_rows_prompting(config: Config, recorded: Mapping[str, Any], given: Collection[str] = ()) -> Config:
    """What all of a run's training rows carried, as settings. The keys that the user has `given` stay."""
    shared = {key: value for key, value in recorded.get(OF_ROWS, {}).items() if key not in given}
    system = shared.pop("data.system_prompt", config.data.system_prompt)
    options = {key.removeprefix(_OPTION): value for key, value in shared.items()}
    return config.model_copy(
        update={
            "data": config.data.model_copy(update={"system_prompt": system}),
            "chat_template_kwargs": config.chat_template_kwargs | options,
        }
    )


def save_prompting(settings: Mapping[str, Any] | None, weights: Path) -> None:
    if kept := settings and prompting(settings):
        (weights / PROMPTING).write_text(json.dumps(kept, indent=2) + "\n")


def prompting_of(model: str) -> dict[str, Any]:
    """What a model was trained with, if it is a run's weights or an export."""
    with suppress(OSError, ValueError, TypeError):
        if path := model_file(model, PROMPTING):
            return dict(json.loads(path.read_bytes()))
    settings = earlier_run(model)
    return prompting(settings) if settings else {}


def with_sources_template(config: Config, warn: Callable[[str], None]) -> Config:
    """For rows that come from none of the run's sources, each of which may have its own prompt template."""
    data = config.data
    sources = data.train if isinstance(data.train, tuple) else ()
    templates = {source.own_settings.get("prompt_template", data.prompt_template) for source in sources}
    if len(templates) == 1:
        return config.model_copy(
            update={"data": data.model_copy(update={"prompt_template": templates.pop()})}
        )
    if templates:
        warn(
            "The run's sources have different prompt templates, and none of theirs is applied here. Write "
            "each prompt in the form of the source that it is like."
        )
    return config


def without_defaults(template: Any) -> Any:
    """A chat template, or each of several, as it was before an export added its run's prompting."""
    if isinstance(template, dict):
        return {name: without_defaults(text) for name, text in template.items()}
    return template and (_DEFAULTS.sub("", template) or None)


def lost_prompting(source: str, earlier: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    """A warning for each setting of the stage before, which `source` names, that this one lacks or alters."""
    for key, value in earlier.items():
        if key not in now or now[key] != value:
            instead = f"has {_shown(now[key])}" if key in now else "does not set it"
            yield (
                f"{source} has {key} {_shown(value)}, and this run {instead}, so the model may lose what it "
                f"learned. To keep it, set {key} to the same here."
            )


def _shown(value: Any) -> str:
    return shortened(json.dumps(value, ensure_ascii=False), 600)
