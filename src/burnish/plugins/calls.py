"""A loss or an advantage: a function that is given only the arguments that it declares."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from burnish.errors import BurnishError, InputError, is_out_of_memory, suggest
from burnish.plugins import function_name, locate


class Plugin:
    def __init__(
        self,
        kind: str,
        function: Callable[..., Any],
        options: Mapping[str, Any] | None = None,
        is_built_in: bool = False,
    ) -> None:
        """`kind` is what a message calls it, such as "loss"."""
        self.function, self.options, self.is_built_in = function, dict(options or {}), is_built_in
        self.label = f"The {kind} '{function_name(function)}'"
        try:  # a torch module's own signature says nothing
            declared = inspect.signature(getattr(function, "forward", function)).parameters.values()
        except (TypeError, ValueError):
            raise InputError(
                f"{self.label} is not a function. Give one, or an object with __call__."
            ) from None
        if any(parameter.kind is parameter.POSITIONAL_ONLY for parameter in declared):
            raise InputError(f"{self.label} is called with keywords. Remove the '/' from it.")
        named = [p for p in declared if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self.parameters = {parameter.name for parameter in named}
        self._required = [parameter.name for parameter in named if parameter.default is parameter.empty]
        self.takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared)

    def check(self, offered: Collection[str]) -> None:
        """Raise InputError unless it can be called with these arguments and its options."""
        for option in sorted(self.options.keys() - self.parameters) if not self.takes_all else ():
            hint = suggest(option, self.parameters - set(offered))
            raise InputError(f"{self.label} has no option '{option}'. {hint}")
        for name in self._required:
            if name not in offered and name not in self.options:
                raise InputError(
                    f"{self.label} takes '{name}', which it is not given. {suggest(name, offered)}"
                )

    def __call__(self, offered: Mapping[str, Any]) -> Any:
        arguments = {
            name: value for name, value in offered.items() if self.takes_all or name in self.parameters
        }
        try:
            return self.function(**arguments | self.options)
        except Exception as error:
            if self.is_built_in or isinstance(error, BurnishError) or is_out_of_memory(error):
                raise
            raise InputError(f"{self.label} failed: {locate(error)}. Fix it and run again.") from error
