"""A loss or an advantage: a function that is given only the arguments that it declares."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import partial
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
        self.label, options = f"The {kind} '{function_name(function)}'", dict(options or {})
        if isinstance(function, partial):  # its keywords are options, so that no setting replaces them
            options = function.keywords | options
            function = partial(function.func, *function.args) if function.args else function.func
        self.function, self.options, self.is_built_in = function, options, is_built_in
        try:  # a torch module's own signature says nothing
            declared = inspect.signature(getattr(function, "forward", function)).parameters.values()
        except (TypeError, ValueError):
            raise InputError(
                f"{self.label} is not a function. Give one, or an object with __call__."
            ) from None
        if any(parameter.kind is parameter.POSITIONAL_ONLY for parameter in declared):
            raise InputError(f"{self.label} is called with keywords. Remove the '/' from it.")
        named = [p for p in declared if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._names = [parameter.name for parameter in named]
        self.parameters = set(self._names) - options.keys()  # what it asks for
        self.defaults = {p.name: p.default for p in named if p.default is not p.empty}
        self.takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared)
        self.withheld: set[str] = set()  # what `**kwargs` is not given

    def check(self, offered: Collection[str]) -> None:
        """Raise InputError unless it can be called with these arguments and its options.

        Any other parameter keeps its default, so it is no longer asked for.
        """
        for option in sorted(self.options.keys() - self._names) if not self.takes_all else ():
            hint = suggest(option, set(self._names) - set(offered))
            raise InputError(f"{self.label} has no option '{option}'. {hint}")
        for name in sorted(self.parameters - self.defaults.keys() - set(offered)):
            raise InputError(
                f"{self.label} takes '{name}', which it is not given. It may take: {', '.join(offered)}."
            )
        self.parameters &= set(offered)

    def __call__(self, offered: Mapping[str, Any]) -> Any:
        wanted = self.parameters | (offered.keys() - self.withheld if self.takes_all else set())
        arguments = {name: value for name, value in offered.items() if name in wanted}
        try:
            return self.function(**arguments | self.options)
        except Exception as error:
            if self.is_built_in or isinstance(error, BurnishError) or is_out_of_memory(error):
                raise
            raise InputError(f"{self.label} failed: {locate(error)}. Fix it and run again.") from error
