"""Plain functions as tools: described for the chat template, and called with checked arguments."""

import inspect
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model, validate_call

from burnish.data.messages import Message
from burnish.data.row import Row
from burnish.errors import InputError, RunFailed, brief, describe, suggest
from burnish.plugins import function_name, load_function, split_reference

_NOT_TOOLS = ("reset", "get_reward", "close")


class Offered(Protocol):
    """A tool that a model may call: a function of this process, or one of a server."""

    name: str
    schema: dict[str, Any]

    def __call__(self, arguments: Any) -> Any: ...


class CallRefused(Exception):
    """A tool's own account of why a call failed, which the model is given as it is."""


class Tools:
    """The built-in `tools`. An episode ends with the first turn that calls none."""

    @validate_call
    def __init__(
        self,
        functions: Sequence[str | Callable[..., Any]] = (),
        factory: str | Callable[[], Any] | dict[str, str | Callable[[], Any]] | None = None,
    ) -> None:
        """`factory` makes an object for each episode, whose public methods are tools too. Of several, the
        row's column `environment` names one.
        """
        if not functions and not factory:
            raise InputError("The environment 'tools' has no tools. Give it 'functions'.")
        self.tools, self.factory = [Tool(_load(function)) for function in functions], factory
        if len({tool.name for tool in self.tools}) < len(self.tools):
            raise InputError("environment.functions has two functions of one name. Rename one.")

    def instance(self, row: Row) -> Any:
        factory, name = self.factory, row.columns.get("environment")
        if isinstance(factory, dict) and name not in factory:
            raise InputError(f"{row.place}: 'environment' is {brief(name)}. {suggest(str(name), factory)}")
        return _load(factory[str(name)] if isinstance(factory, dict) else factory)() if factory else self


class Tool:
    def __init__(self, function: Callable[..., Any], is_unbound: bool = False) -> None:
        self.name, self._function = function_name(function), function
        summary, *rest = re.split(r"^(?=Args:|Returns:|Raises:)", inspect.getdoc(function) or "", flags=re.M)
        notes = dict(re.findall(r"^\s+(\w+)(?: \(.*?\))?: +(.*)", "".join(rest), re.M))
        try:
            parameters = list(inspect.signature(function, eval_str=True).parameters.values())[is_unbound:]
            # Under aliases, since an argument may be called anything, `schema` and `json` included.
            fields: dict[str, Any] = {
                f"argument_{index}": (
                    Any if p.annotation is p.empty else p.annotation,
                    Field(
                        ... if p.default is p.empty else p.default,
                        alias=p.name,
                        description=notes.get(p.name),
                    ),
                )
                for index, p in enumerate(parameters)
                if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
            }
            config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
            self._arguments = create_model(self.name, __config__=config, **fields)
            schema = self._arguments.model_json_schema()
        except (PydanticUserError, NameError, TypeError, ValueError) as error:
            raise InputError(
                f"The tool '{self.name}' cannot be described in JSON ({describe(error)[:160]}). "
                "Give its arguments plain types, such as str, int and list[float]."
            ) from None
        del schema["title"], schema["additionalProperties"]
        for entry in schema["properties"].values():
            entry.pop("title", None)
        self.schema = tool_schema(self.name, summary.strip(), schema)

    def __call__(self, arguments: Any) -> Any:
        checked = self._arguments.model_validate(arguments)
        fields = self._arguments.model_fields
        return self._function(**{str(fields[name].alias): value for name, value in checked})


class Toolbox:
    """The tools of one episode."""

    def __init__(self, tools: Sequence[Offered], settle: Callable[[Any], Any]) -> None:
        self._tools, self._settle = {tool.name: tool for tool in tools}, settle
        self.schemas = [tool.schema for tool in self._tools.values()]
        self.calls = self.errors = 0

    def answer(self, message: Message) -> list[Message]:
        return [
            {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"]}
            | {"content": self._result(**call["function"]).encode(errors="replace").decode()}
            for call in message.get("tool_calls", ())
        ]

    def _result(self, name: str, arguments: Any) -> str:
        """A bad call is the model's to learn from, so it is told what went wrong."""
        self.calls += 1
        try:
            if name in self._tools:
                value = self._settle(self._tools[name](arguments))
                return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
            problem = "the call cannot be read."
            if name:
                problem = f"there is no tool '{name}'. {suggest(name, self._tools)}"
        except RunFailed:  # the tool's server is gone, which is no fault of the model's
            raise
        except CallRefused as error:
            problem = str(error)
        except ValidationError as error:
            problem = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        except Exception as error:
            problem = describe(error)
        self.errors += 1
        return f"Error: {problem}"


def tools_of(instance: Any) -> list[Tool]:
    """Its public methods."""
    return [Tool(getattr(instance, method.__name__)) for method in public_methods(type(instance))]


def tool_schema(name: str, description: str, parameters: dict[str, Any]) -> dict[str, Any]:
    for entry in parameters.setdefault("properties", {}).values():
        entry.setdefault("description", "")  # some templates fail without one
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def public_methods(kind: type) -> list[Callable[..., Any]]:
    members = inspect.getmembers(kind, inspect.isfunction)
    return [method for name, method in members if not name.startswith("_") and name not in _NOT_TOOLS]


def _load(function: str | Callable[..., Any]) -> Callable[..., Any]:
    if callable(function):
        return function
    if reference := split_reference(function):
        return load_function(*reference)
    raise InputError(f"environment.functions has '{function}'. Name each as file.py:function.")
