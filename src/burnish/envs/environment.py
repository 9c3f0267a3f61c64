"""Finds the environment that a config names, and checks it before a model is loaded."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from burnish.config.components import EnvironmentConfig
from burnish.data.row import Row, require_column
from burnish.envs.openenv import OpenEnv
from burnish.envs.sysadmin import Sysadmin
from burnish.envs.tools import Tool, Tools, public_methods
from burnish.errors import InputError, suggest
from burnish.plugins import build, check_options, function_name, load_function, split_reference

BUILT_IN: dict[str, type] = {"sysadmin": Sysadmin, "openenv": OpenEnv, "tools": Tools}


class Environment:
    """Makes one instance of the named class for each episode."""

    def __init__(self, config: EnvironmentConfig) -> None:
        self.config = config
        self._factory = _find(config.use)
        self.name = config.use if config.use in BUILT_IN else function_name(self._factory)
        self.has_tools = self._factory is Tools
        self._options = config.options
        label = f"The environment '{self.name}'"
        if config.use in BUILT_IN:
            build(self._factory, config.options, label)  # they start nothing until `reset`
            return
        named = inspect.signature(self._factory).parameters
        self._options |= {
            key: value for key, value in config if key in named and key != "use" and value is not None
        }
        check_options(self._factory, self._options, label)
        if isinstance(self._factory, type) and not hasattr(self._factory, "step"):
            self.has_tools = True
            if not [Tool(method, is_unbound=True) for method in public_methods(self._factory)]:
                raise InputError(
                    f"{label} has no 'step' and no other public method. Give it step(self, action)."
                )

    def make(self) -> Any:
        return self._factory(**self._options)

    def reads(self, column: str) -> bool:
        if self._factory is OpenEnv:
            return column in ("seed", *(self._options.get("columns") or ()))
        if not isinstance(self._factory, type) or (self.has_tools and self._options.get("factory")):
            return True  # what a function makes is known only once it is called
        reset = getattr(self._factory, "reset", None)
        return reset is not None and bool(declared(reset, {column: None}))

    def check(self, rows: Iterable[Row]) -> None:
        reset = getattr(self._factory, "reset", None)
        for parameter in list(inspect.signature(reset).parameters.values())[1:] if reset else ():
            is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if is_named and parameter.default is parameter.empty and parameter.name not in ("seed", "prompt"):
                require_column(rows, parameter.name, f"the environment '{self.name}'")


def declared(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the offered arguments that a function takes."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in offered.items() if takes_all or name in parameters}


def _find(use: Any) -> Callable[..., Any]:
    if callable(use):
        return use  # type: ignore[no-any-return]
    if reference := split_reference(use):
        return load_function(*reference)
    if use not in BUILT_IN:
        raise InputError(
            f"There is no built-in environment '{use}'. {suggest(use, BUILT_IN)} "
            "Name a class of your own as file.py:Class."
        )
    return BUILT_IN[use]
