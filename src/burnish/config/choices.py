"""Reads a setting that has a few choices in any letter case, as in `method: GRPO`."""

from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from burnish.config.methods import METHODS
from burnish.config.schema import Config

# Their choices are not in their types. Whatever else they may hold, such as file.py:Name, is no identifier.
_NAMES = ("method", "loss", "advantage", "rewards", "environment", "use")


def fold_case(settings: dict[str, Any], section: type[BaseModel] = Config) -> None:
    if section is Config:
        section = METHODS.get(str(settings.get("method", "grpo")).lower(), Config)
    for key in settings.keys() & section.model_fields.keys():
        kinds = list(_kinds(Config if key == "sft_first" else section.model_fields[key].annotation))
        value = settings[key]
        items = [_folded(key, item, kinds) for item in (value if isinstance(value, list) else [value])]
        settings[key] = items if isinstance(value, list) else items[0]


def _folded(key: str, value: Any, kinds: list[Any]) -> Any:
    if isinstance(value, str):
        is_listed = any(get_origin(kind) is Literal and value.lower() in get_args(kind) for kind in kinds)
        is_choice = is_listed or key == "device" or (key in _NAMES and value.isidentifier())
        return value.lower() if is_choice else value
    for kind in kinds if isinstance(value, dict) else ():
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            fold_case(value, kind)
    return value


def _kinds(annotation: Any) -> Iterator[Any]:
    yield annotation
    for inner in get_args(annotation):
        yield from _kinds(inner)
