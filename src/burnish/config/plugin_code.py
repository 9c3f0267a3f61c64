"""Fingerprints the code of a run's plug-ins, so that a resume can tell which of them has been edited.

A fingerprint covers the plug-in and the user's own code that it refers to, but no comments, no layout and no
other function of the file. So a script can raise `steps` and still be the same run. Data files, installed
packages that the code calls, and values that change as it runs are left out.
"""

import ast
import dis
import hashlib
import inspect
import symtable
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from burnish.config.components import Component
from burnish.plugins import function_name, load_object, split_reference

# The settings that can hold plug-ins, and what a message calls each.
_KINDS = {
    "rewards": "reward",
    "environment": "environment",
    "loss": "loss",
    "advantage": "advantage",
    "callbacks": "callback",
}
_ALL = "*"
_MUTATORS = {"append", "extend", "insert", "pop", "clear", "update", "setdefault", "add", "remove"}


def code_fingerprints(settings: Mapping[str, Any]) -> dict[str, str]:
    """By label, such as "reward 'brief'". Built-in ones are left out."""
    code: dict[str, list[str]] = {}
    for key, kind in _KINDS.items():
        for entry in _listed(settings.get(key)):
            use, options = (entry.use, entry.options) if isinstance(entry, Component) else (entry, {})
            tools = _listed(options.get("functions")) if use == "tools" else []
            for plugin in (use, *tools, *filter(callable, options.values())):
                if reference := isinstance(plugin, str) and split_reference(plugin):
                    name, parts = reference[1], _of_reference(*reference)
                elif plugin is not None and not isinstance(plugin, str):
                    name, parts = function_name(plugin), _of_object(plugin, set())
                else:
                    continue
                code.setdefault(f"{kind} '{getattr(entry, 'name', None) or name}'", []).extend(parts)
    return {label: _digest(parts) for label, parts in code.items()}


def edited(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The labels whose code differs. Bytecode from two versions of Python cannot be compared."""
    return [
        label
        for label, digest in now.items()
        if before.get(label, digest) != digest and before[label].split(":")[0] == digest.split(":")[0]
    ]


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _digest(parts: list[str]) -> str:
    tag = sys.implementation.cache_tag
    return f"{tag if tag in parts else 'source'}:{hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]}"


def _of_reference(source: str, name: str) -> Iterator[str]:
    if not source.endswith(".py"):
        load_object(source, name)
        source = getattr(sys.modules.get(source), "__file__", None) or ""
    return _of_name(Path(source), name, set())


def _of_name(file: Path, name: str, seen: set[Any]) -> Iterator[str]:
    """The statements of a file that give a name its value, and those of the names that they use in turn."""
    if (file, name) in seen:
        return
    seen.add((file, name))
    with suppress(OSError, SyntaxError, ValueError):  # as in a notebook. Loading reports a faulty file
        for statement in _statements(file.read_bytes()):
            if isinstance(statement, ast.Import | ast.ImportFrom):
                yield from _of_import(file, statement, name, seen)
            elif name == _ALL or name in _assigned(statement):
                yield (text := ast.unparse(statement))
                for used in sorted(_global_names(symtable.symtable(text, file.name, "exec"))):
                    yield from _of_name(file, used, seen)
                for node in ast.walk(statement):
                    if isinstance(node, ast.Import | ast.ImportFrom):
                        yield from _of_import(file, node, _ALL, seen)


@lru_cache(maxsize=16)
def _statements(source: bytes) -> list[ast.stmt]:
    """Those that run when the file is imported."""
    body = ast.parse(source).body
    return [node for node in body if not (isinstance(node, ast.If) and "__main__" in ast.dump(node.test))]


def _of_import(
    file: Path, statement: ast.Import | ast.ImportFrom, name: str, seen: set[Any]
) -> Iterator[str]:
    """What an import gives to `name`, followed into the modules that are the user's own."""
    roots = [file.parent]
    while (roots[-1] / "__init__.py").is_file() and roots[-1] != roots[-1].parent:
        roots.append(roots[-1].parent)
    roots.append(Path.cwd())
    module = getattr(statement, "module", None) or ""
    if level := getattr(statement, "level", 0):
        roots = list(file.parents[level - 1 : level])
    for alias in statement.names:
        if _ALL not in (name, alias.name) and name != (alias.asname or alias.name.split(".")[0]):
            continue
        yield f"{module} {alias.name}"
        for dotted, wanted in ((f"{module}.{alias.name}", _ALL), (module, alias.name)):
            for place in (root.joinpath(*dotted.split(".")) for root in roots):
                for neighbour in (place.parent / f"{place.name}.py", place / "__init__.py"):
                    if neighbour.is_file() and not _is_installed(neighbour):
                        yield from _of_name(neighbour, wanted, seen)


def _assigned(node: ast.AST) -> Iterator[str]:
    """The names that a top-level statement defines, or alters as `TABLE[key] = 1` and `TABLE.update()` do."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.alias):
        yield getattr(node, "asname", None) or node.name
        return
    target = node if isinstance(getattr(node, "ctx", None), ast.Store) else None
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        target = node.value.func if isinstance(node.value.func, ast.Attribute) else None
    while isinstance(target, ast.Attribute | ast.Subscript):
        target = target.value
    if isinstance(target, ast.Name) and target.id != "burnish":  # its calls hold settings
        yield target.id
    for child in ast.iter_child_nodes(node):
        yield from _assigned(child)


def _global_names(table: symtable.SymbolTable) -> set[str]:
    own = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global()}
    return own.union(*map(_global_names, table.get_children()))


def _of_object(value: Any, seen: set[Any]) -> Iterator[str]:
    """Code that was handed over in Python may have no file, so it is known by its bytecode."""
    if isinstance(value, str | bytes | int | float | None):
        yield repr(value)
    elif isinstance(value, tuple):
        for item in value:
            yield from _of_object(item, seen)
    elif isinstance(value, frozenset):
        yield from sorted(part for item in value for part in _of_object(item, seen))
    elif isinstance(value, CodeType):
        yield sys.implementation.cache_tag
        yield from _of_object((value.co_code, value.co_names, value.co_consts), seen)
    elif isinstance(value, partial):
        yield from _of_object((value.func, value.args, *value.keywords.items()), seen)
    elif inspect.ismethod(value):
        yield from _of_object((value.__func__, value.__self__), seen)
    elif id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, FunctionType):
            yield from _of_function(value, seen)
        elif isinstance(value, list | dict):
            yield from _of_object(tuple(value.items() if isinstance(value, dict) else value), seen)
        elif _is_users(kind := value if isinstance(value, type) else type(value)):
            yield from _of_instance(value, kind, seen)
        elif callable(value):  # as a cache is
            yield from _of_object(getattr(value, "__dict__", {}).get("__wrapped__"), seen)


def _of_function(function: FunctionType, seen: set[Any]) -> Iterator[str]:
    code = function.__code__
    if _is_installed(Path(code.co_filename)):
        yield from _of_object((code.co_name, getattr(function, "__wrapped__", None)), seen)
        return
    changing = _operands(code, "STORE_GLOBAL") | _operands(code, "STORE_DEREF")
    used = sorted(_operands(code, "LOAD_GLOBAL") & function.__globals__.keys())
    values = {name: function.__globals__[name] for name in used}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            values[name] = cell.cell_contents
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    steady = [value for name, value in values.items() if name not in changing]
    yield from _of_object((code, *_without_state([*defaults, *steady], [code])), seen)
    for name in used:
        yield from _of_name(Path(code.co_filename), name, seen)


def _of_instance(value: Any, kind: type, seen: set[Any]) -> Iterator[str]:
    """A class's methods and constants, and those attributes of an instance that only `__init__` sets."""
    members = {
        name: member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        for base in filter(_is_users, reversed(kind.__mro__))
        for name, member in vars(base).items()
    }
    methods = [
        m.__code__ for name, m in members.items() if isinstance(m, FunctionType) and name != "__init__"
    ]
    changing = {name for code in methods for name in _operands(code, "STORE_ATTR")}
    steady = [
        member
        for name, member in (members | ({} if value is kind else getattr(value, "__dict__", {}))).items()
        if name not in changing and (isinstance(member, FunctionType) or not name.startswith("__"))
    ]
    yield from _of_object(_without_state(steady, methods), seen)


def _without_state(values: list[Any], users: list[CodeType]) -> tuple[Any, ...]:
    """Where code fills a list or a dict, any that it uses may be a log or a cache."""
    fills = any(_MUTATORS & {*code.co_names} or _operands(code, "STORE_SUBSCR") for code in users)
    return tuple(value for value in values if not (fills and isinstance(value, list | dict)))


def _operands(code: CodeType, operation: str) -> set[str]:
    own = {step.argval for step in dis.get_instructions(code) if step.opname == operation}
    return own.union(*(_operands(inner, operation) for inner in code.co_consts if inspect.iscode(inner)))


def _is_users(kind: type) -> bool:
    if kind.__module__.split(".")[0] in sys.stdlib_module_names:
        return False
    return not _is_installed(Path(getattr(sys.modules.get(kind.__module__), "__file__", None) or ""))


def _is_installed(file: Path) -> bool:
    """Burnish and the standard library count too."""
    libraries = (Path(__file__).parents[1], Path(inspect.__file__).parent)
    return bool({"site-packages", "dist-packages"} & {*file.parts}) or any(
        map(file.is_relative_to, libraries)
    )
