"""The types that settings are made of."""

from os import PathLike, fspath
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def whole_or_share(value: float) -> float:
    if value >= 1 and value != int(value):
        raise ValueError("should be a whole number, or a share below 1")
    return value


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _path_as_text(value: Any) -> Any:
    return fspath(value) if isinstance(value, PathLike) else value


def _not_a_section(value: Any) -> Any:
    if isinstance(value, dict):  # YAML reads {label} so
        raise ValueError("should be text. Put it in single quotes, as in '{label}'")
    return value


ColumnTemplate = Annotated[str, BeforeValidator(_not_a_section)]
Integer = Annotated[int, BeforeValidator(_not_a_switch)]
Number = Annotated[float, BeforeValidator(_not_a_switch), Field(allow_inf_nan=False)]
Count = Annotated[Integer, Field(ge=1)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Decay = Annotated[Number, Field(ge=0, lt=1)]
Location = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
