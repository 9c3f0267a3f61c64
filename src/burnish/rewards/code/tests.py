"""Reads a row's tests: Python that asserts, or inputs with the outputs that they should give."""

import ast
import json
import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from burnish.data.row import Row
from burnish.errors import InputError, brief

Cases = tuple[tuple[str, str], ...]


def read_tests(row: Row, column: str) -> str | Cases | None:
    """None if the row has none. Python comes back as inside.py wants it."""
    value = row.columns[column]
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):  # as a table's cell holds a list
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError):
                value = parse(value.strip()) if isinstance(value, str) else value
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        value = "\n".join(value)
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    try:
        tests = _watched(value) if isinstance(value, str) else _cases(value)
    except _CannotRun as error:
        raise InputError(f"{row.place}: '{column}' {error}.") from None
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{row.place}: '{column}' is not Python ({error}). Correct the tests.") from None
    if not tests:
        raise InputError(
            f"{row.place}: '{column}' is {brief(value)}, which tests nothing. Give Python with assert "
            'statements, or a list like [{"input": "1 2", "output": "3"}].'
        )
    return tests


def starter_code(text: Any) -> str:
    """A prompt that is the start of a program, such as a function's signature and docstring, or else ""."""
    code = text.rstrip("\n ") + "\n" if isinstance(text, str) else ""
    with suppress(SyntaxError, ValueError):
        whole = code + " " * 40 + "pass" if code.endswith(":\n") else code
        if any(isinstance(node, ast.FunctionDef) for node in ast.walk(_parsed(whole))):
            return code
    return ""


def _cases(value: Any) -> Cases:
    if isinstance(value, Mapping):  # as APPS has them. With fn_name they are arguments, and not input
        inputs, outputs = value.get("inputs"), value.get("outputs")
        is_sound = isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)
        pairs = (
            list(zip(value["inputs"], value["outputs"], strict=True))
            if is_sound and not value.get("fn_name")
            else []
        )
    else:
        cases = value if isinstance(value, list) and all(isinstance(case, Mapping) for case in value) else []
        pairs = [(case.get("input"), case.get("output")) for case in cases]
    is_text = all(type(side) in (str, int) for pair in pairs for side in pair)
    return tuple((str(typed), str(printed)) for typed, printed in pairs) if is_text else ()


class _CannotRun(Exception):
    pass


def _require_standard(module: str) -> None:
    if module.partition(".")[0] not in {*sys.stdlib_module_names, "solution"}:
        raise _CannotRun(f"imports {module}, and the sandbox has only the standard library. Do without it")


class _Watch(ast.NodeTransformer):
    """Has each assertion counted, and each side of == looked at. unittest's assertions are calls."""

    assertions = 0

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        self.generic_visit(node)
        node.test = self._counted(node.test)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if not getattr(node.func, "attr", getattr(node.func, "id", "")).startswith("assert"):
            return node
        node.args = [each if isinstance(each, ast.Starred) else _call("_operand", each) for each in node.args]
        return self._counted(node)

    def visit_Import(self, node: ast.Import) -> ast.AST:
        for alias in node.names:
            _require_standard(alias.name)
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        _require_standard(node.module or ".")
        return node

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> ast.AST:
        if node.name.startswith("test"):
            raise _CannotRun(f"has the async test {node.name}. Call it from a plain one, with asyncio.run")
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if any(isinstance(operator, ast.Eq | ast.In) for operator in node.ops):
            node.left, *node.comparators = (
                _call("_operand", side) for side in (node.left, *node.comparators)
            )
        return node

    def _counted(self, node: ast.expr) -> ast.expr:
        self.assertions += 1
        return ast.BoolOp(ast.Or(), [_call("_checked"), node])


@lru_cache(maxsize=1024)
def _watched(tests: str) -> str:
    """Nothing, if they hold no assertion. This parses the user's tests, and never the model's code."""
    watch = _Watch()
    tree = watch.visit(_parsed(tests))
    tree.body = [node for node in tree.body if not ast.unparse(node).startswith("unittest.main(")]  # it exits
    return ast.unparse(tree) if watch.assertions else ""


def _parsed(code: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # of escapes in strings
        return ast.parse(code)


def _call(name: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(name), list(arguments), [])
