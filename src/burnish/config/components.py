"""Settings that name a piece of code, such as a reward or a loss, and give it options."""

import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from burnish.config.fields import Count, Number, Positive, Section
from burnish.errors import brief, suggest
from burnish.plugins import is_placeholder, split_reference

REWARD_NAME = r"^[\w.-]+$"

_SECRET_NAME = re.compile(
    r"(.*_)?(api_?key|password|(access|api|auth|bearer|hf)_token)|.*_secret|authorization", re.I
)
_SECRET_URL = re.compile(r"\w+://([^/\s]*@|\S*[?&]([\w-]*(key|token|secret|password)|sig|code)=)", re.I)
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*|[a-z_]+")


def holds_secret(key: Any, value: Any) -> bool:
    if isinstance(value, Mapping) and any(holds_secret(*item) for item in value.items()):
        return True
    return bool(
        _SECRET_NAME.fullmatch(str(key).replace("-", "_"))
        or (isinstance(value, str) and _SECRET_URL.match(value))
    )


class Component(Section):
    """Any further keys are the component's own options."""

    model_config = ConfigDict(extra="allow")

    use: Any

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping) else {"use": value}

    @field_validator("use")
    @classmethod
    def _name_or_function(cls, value: Any) -> Any:
        if isinstance(value, str) or callable(value):
            return value
        raise ValueError("should be a built-in's name, 'file.py:function' or a function")

    @model_validator(mode="after")
    def _no_secrets(self) -> Self:
        for key, value in self.options.items():
            if key == "api_key_env" and not _VARIABLE.fullmatch(str(value)):
                raise ValueError("needs a variable's name as its 'api_key_env', such as OPENAI_API_KEY")
            if key not in ("schema", "examples") and holds_secret(key, value):
                raise ValueError(
                    f"has a secret in the option '{key}', and options are saved with the run. "
                    "Keep it in an environment variable, which a judge finds by its 'api_key_env'"
                )
        return self


class RewardConfig(Component):
    weight: Number = 1.0
    name: Annotated[str, Field(pattern=REWARD_NAME)] | None = None


class EnvironmentConfig(Component):
    max_turns: Count = 8
    max_tokens: Count | None = None
    timeout: Positive = 60.0
    concurrency: Count = 64
    weights: dict[str, Number] = Field(default_factory=dict)

    @property
    def may_reward(self) -> bool:
        return self.use != "tools" or "factory" in self.options


def _plugin(value: Any) -> Any:
    if isinstance(value, Mapping):
        return Component.model_validate(value)
    if isinstance(value, int | float | list | tuple | None):
        raise ValueError("should be a name, 'file.py:name', a function or an object")
    return value


# A built-in's name, 'file.py:name', a function or an object; or one of those as `use`, with options.
PluginSetting = Annotated[Any, BeforeValidator(_plugin)]


def built_in_name(setting: Any) -> str | None:
    """None if it names the user's own code."""
    use = setting.use if isinstance(setting, Component) else setting
    return use if isinstance(use, str) and not split_reference(use) and not is_placeholder(use) else None


def options_of(setting: Any) -> dict[str, Any]:
    return setting.options if isinstance(setting, Component) else {}


def check_choice(setting: Any, choices: Collection[str], fault: str, has_options: bool = False) -> None:
    name = built_in_name(setting)
    if name is not None and name not in choices:
        hint = f"{suggest(name, choices)} " if choices else ""
        raise ValueError(f"{fault} {brief(name)}. {hint}Name one of your own as file.py:name")
    if name and isinstance(setting, Component) and not has_options:
        raise ValueError(f"'{name}' is built in, and its settings are top-level keys. Write just its name")
