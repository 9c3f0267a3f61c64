"""The `rollouts` section: what samples for GRPO, and how far ahead of training. See docs/servers.md."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, field_validator, model_validator

from burnish.config.components import holds_secret
from burnish.config.fields import Count, Integer, Location, NonNegative, Number, Positive, Section

_URL = re.compile(r"https?://(\[[\da-f:]+\]|[\w.-]+)(:(?P<port>\d{1,5}))?(/[^\s?#@]*)?", re.I)
_OF_OWN_SERVER = ("python", "devices", "options")
_SET_BY_BURNISH = ("host", "port", "uds", "model")


def server_root(url: str) -> str:
    match = _URL.fullmatch(url.strip())
    if not match or int(match["port"] or 0) >= 2**16:
        raise ValueError(
            "takes addresses such as http://10.0.0.5:8000, with no password or query. A key belongs in the "
            "variable that api_key_env names"
        )
    return url.strip().rstrip("/").removesuffix("/v1")


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise ValueError("should be the name of an environment variable, such as VLLM_API_KEY")
    return name


KeyVariable = Annotated[str, AfterValidator(_variable)]


class RolloutsConfig(Section):
    engine: Literal["builtin", "vllm"] = "builtin"
    max_staleness: Annotated[Integer, Field(ge=0, le=64)] = 0
    correction: Literal["token", "sequence", "none"] = "token"
    max_importance: Annotated[Number, Field(ge=1)] | None = 3.0

    base_url: list[str] = Field(default_factory=list)
    api_key_env: KeyVariable = "VLLM_API_KEY"
    concurrency: Count = 256
    timeout: Positive = 1800.0
    patience: NonNegative = 120.0

    python: Location | None = None
    devices: list[Annotated[Integer, Field(ge=0)]] = Field(default_factory=list)
    options: dict[str, JsonValue] = Field(default_factory=dict)

    @field_validator("base_url", "devices", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        if isinstance(value, str):
            return value.replace(",", " ").split()
        return [value] if isinstance(value, int) else [] if value is None else value

    @field_validator("base_url")
    @classmethod
    def _roots(cls, urls: list[str]) -> list[str]:
        return list(dict.fromkeys(map(server_root, urls)))

    @field_validator("options")
    @classmethod
    def _flags(cls, options: dict[str, JsonValue]) -> dict[str, JsonValue]:
        options = {key.lstrip("-").replace("-", "_"): value for key, value in options.items()}
        for key, value in options.items():
            if holds_secret(key, value):
                raise ValueError(f"has a secret in '{key}', and settings are saved with the run. Remove it")
            # vLLM takes any unambiguous start of a flag's name for the flag.
            if not key.isidentifier() or any(own.startswith(key) for own in _SET_BY_BURNISH):
                raise ValueError(f"cannot set '{key}'. To control that, start vLLM yourself and set base_url")
        return options

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        given = [key for key in ("base_url", *_OF_OWN_SERVER) if getattr(self, key)]
        if given and not self.has_servers:
            raise ValueError(f"has '{given[0]}', which is for vLLM. Set rollouts.engine=vllm, or remove it")
        if self.base_url and len(given) > 1:
            raise ValueError(
                f"has '{given[1]}', which is for a server that Burnish starts. Remove it, or 'base_url'"
            )
        return self

    @property
    def has_servers(self) -> bool:
        return self.engine == "vllm"

    @property
    def is_off_policy(self) -> bool:
        """Whether completions are drawn by anything but the very tensors that train on them."""
        return self.has_servers or self.max_staleness > 0
