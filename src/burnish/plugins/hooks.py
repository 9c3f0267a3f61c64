"""A user's callback: which hooks it has, and what each is given."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from burnish.errors import InputError, suggest
from burnish.plugins import function_name

# What each hook is offered, in this order.
HOOKS = {
    "on_start": ("run",),
    "on_step": ("run", "record"),
    "on_eval": ("run", "metrics"),
    "on_save": ("run", "path"),
    "on_end": ("run",),
}
_NAMES = {name for names in HOOKS.values() for name in names}


class Hooks:
    """A plain function stands for `on_step`."""

    def __init__(self, target: Any, options: Mapping[str, Any]) -> None:
        self.target, self.label = target, f"The callback '{function_name(target)}'"
        names = [name for name in dir(target) if name.startswith("on_") and callable(getattr(target, name))]
        for name in sorted(set(names) - HOOKS.keys()):
            raise InputError(
                f"{self.label} has '{name}', which would never be called. {suggest(name, HOOKS)}"
            )
        if not names and not callable(target):
            raise InputError(f"{self.label} has no hook. Give it one of {', '.join(HOOKS)}.")
        methods = {name: getattr(target, name) for name in names} or {"on_step": target}
        self._is_function = not names
        self._calls = {
            name: self._bound(name, partial(method, **options)) for name, method in methods.items()
        }

    def __contains__(self, hook: str) -> bool:
        return hook in self._calls

    def call(self, hook: str, *offered: Any) -> None:
        self._calls[hook](*offered)

    def _bound(self, hook: str, method: Callable[..., Any]) -> Callable[..., Any]:
        """It gets the arguments that it names. If it uses other names, it gets them in order."""
        offered, usage = HOOKS[hook], f"{self.label} cannot be called as {hook}({', '.join(HOOKS[hook])})"
        if inspect.iscoroutinefunction(method):
            raise InputError(f"{usage}, since it is async. Make it a plain function.")
        try:
            signature = inspect.signature(method)
        except ValueError:
            raise InputError(f"{usage}. Check its options.") from None
        parameters = signature.parameters.values()
        required = [
            p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        kinds = {parameter.kind for parameter in parameters}
        by_name = not kinds & {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.POSITIONAL_ONLY}
        places = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        # As in on_step(run, logs=None). Any other default is taken for a setting of the callback's own.
        takes_both = (
            min(len(offered), len(places)) > 1
            and places[1].default is None
            and offered[1] not in signature.parameters.keys() - {places[1].name}
        )
        if by_name and not takes_both and all(parameter.name in offered for parameter in required):
            wanted = offered if inspect.Parameter.VAR_KEYWORD in kinds else signature.parameters
            return lambda *values: method(
                **{n: v for n, v in zip(offered, values, strict=True) if n in wanted}
            )
        count = len(offered) if takes_both or inspect.Parameter.VAR_POSITIONAL in kinds else len(required)
        try:
            given = signature.bind(*offered[:count]).arguments
        except TypeError as error:
            raise InputError(f"{usage}: {error}. Change its arguments.") from None
        for name, value in given.items():
            if name in _NAMES and (name == "run") != (value == "run"):
                raise InputError(f"{usage}: its '{name}' would be given the {value}. Use those names.")
        if self._is_function and count == 1 and "run" not in given:  # such as records.append
            raise InputError(
                f"{usage}: its one argument could mean either. Name it 'run' or 'record', as in "
                "lambda record: records.append(record)."
            )
        return lambda *values: method(*values[:count])
