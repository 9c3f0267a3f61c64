"""What runs in the sandbox. It is sent there as text, so it can import only the standard library.

It says "started" on the verdict's pipe before any of the model's code runs. It says the job's token only once
every test has passed, so a program that exits early or prints something says nothing.
"""

import builtins
import json
import os
import random
import resource
import sys
import types
from typing import Any


def main() -> None:
    with open(int(sys.argv.pop(1)), "rb") as file:  # noqa: PTH123
        job = json.load(file)
    pipe, write, end = int(sys.argv.pop(1)), os.write, os._exit
    for name, limit in job["limits"].items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (limit, limit))
    write(pipe, b"started ")
    random.seed(0)
    vars(builtins).update(exit=sys.exit, quit=sys.exit)  # `site` would have added them
    module = types.ModuleType("__main__" if job["tests"] is None else "solution")
    own, sys.modules[module.__name__] = sys.modules[__name__], module  # noqa: F841  # which keeps ours alive
    if job["tests"] is None:
        exec(compile(job["program"], "solution.py", "exec"), vars(module))
        return
    checks = _test(job["program"], job["tests"], job["entry_point"], vars(module))
    write(pipe, f"{job['token']}:{int(checks > 0)}".encode())
    end(0)


def _test(program: str, tests: str, entry_point: str | None, names: dict[str, Any]) -> int:
    """Returns how many assertions were made. The tests have been given calls of `_checked` and `_operand`."""
    made, compiled = list[None](), compile(tests, "tests.py", "exec")
    exec(compile(program, "solution.py", "exec"), names)
    before = dict(names)
    names.update(_checked=lambda: made.append(None), _operand=_operand)
    exec(compiled, names)
    defined = {name: value for name, value in names.items() if before.get(name) is not value}
    if entry_point and "check" in defined:  # as in HumanEval
        names["check"](names[entry_point])
    unittest = sys.modules.get("unittest")
    for name, value in defined.items():
        if unittest and isinstance(value, type) and issubclass(value, unittest.TestCase):
            unittest.defaultTestLoader.loadTestsFromTestCase(value).debug()
        elif isinstance(value, type) and name.startswith("Test"):
            for method in vars(value):
                _run(method, value() if method.startswith("test") else None)
        elif isinstance(value, types.FunctionType):
            _run(name, sys.modules["solution"])
    return len(made)


def _run(name: str, owner: Any) -> None:
    """One that needs arguments is a helper, which the tests call themselves."""
    if not name.startswith("test") or not callable(test := getattr(owner, name)):
        return
    if test.__code__.co_argcount - len(test.__defaults__ or ()) == isinstance(test, types.MethodType):
        test()


def _operand(value: Any) -> Any:
    """An object that equals anything would pass every test."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _operand(item)
    if type(value).__module__ != "builtins" and value == object():
        raise AssertionError
    return value


if __name__ == "__main__":
    main()
