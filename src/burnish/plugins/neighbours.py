"""Runs a user's file so that its imports find the modules beside it, as they are on disk now.

Python keeps one module per name for the life of a process. But two plug-ins may each have a `utils.py`,
and a notebook's user edits one between runs. So whenever a plug-in imports, its own neighbours take their
names in `sys.modules`. They keep their real names, which pickle and child processes need. An installed
library is never displaced.
"""

import builtins
import hashlib
import importlib
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

Neighbours = dict[str, Path]  # the file or folder that each top-level name stands for


class _Finder:
    def __init__(self) -> None:
        self.sources: dict[Path, bytes] = {}  # the files that have run, as they were then
        self._active: Neighbours = {}
        self._names: set[str] = set()  # all that have been active
        self._set_aside: dict[tuple[str, Path | None], dict[str, ModuleType]] = {}
        self._lock = threading.Lock()

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        home = self._active.get(name.partition(".")[0])
        if home is None:
            return None
        if path is not None:
            spec = PathFinder.find_spec(name, path)
        elif home.is_dir() and not _is_package(home):
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [str(home)]
        else:
            spec = spec_from_file_location(name, home / "__init__.py" if home.is_dir() else home)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, self._active)
        return spec

    def activate(self, neighbours: Neighbours) -> None:
        with self._lock:
            if neighbours is self._active:
                return
            if self not in sys.meta_path:
                sys.meta_path.insert(0, self)
            for name, home in neighbours.items():
                if name in sys.modules and (other := _home(sys.modules[name])) != home:
                    self._set_aside[name, other] = {key: sys.modules.pop(key) for key in _loaded({name})}
                sys.modules.update(self._set_aside.pop((name, home), {}))
            self._active = neighbours
            self._names.update(neighbours)

    def refresh(self, neighbours: Neighbours) -> None:
        """Activate them. After any edit all run afresh, since each may hold values from the edited one."""
        importlib.invalidate_caches()
        if any(_read(path) != source for path, source in self.sources.items()):
            for name in _loaded(self._names):
                del sys.modules[name]
            self.sources.clear()
            self._set_aside.clear()
        self.activate(neighbours)
        for name in _loaded(set(neighbours)):  # the user's own program may have imported some
            if file := getattr(sys.modules[name], "__file__", None):
                self.sources.setdefault(Path(file), _read(Path(file)))


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, neighbours: Neighbours) -> None:
        super().__init__(name, path)
        self._neighbours = neighbours

    def exec_module(self, module: ModuleType) -> None:
        """Not from cached bytecode, which misses an edit of the same length within a second."""
        source = _FINDER.sources[Path(self.path)] = Path(self.path).read_bytes()
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        exec(compile(source, self.path, "exec"), vars(module))

    def _import(self, *args: Any, **kwargs: Any) -> ModuleType:
        """An import inside a function may come long after another plug-in has loaded."""
        _FINDER.activate(self._neighbours)
        return __import__(*args, **kwargs)


_FINDER = _Finder()
_ADDED_TO_PATH: list[Path] = []


def import_file(path: Path) -> ModuleType:
    """A file runs once until it or a neighbour is edited, so that its functions share state."""
    path = path.resolve()
    packages = list(takewhile(_is_package, path.parents))
    top = packages[-1] if packages else path.parent
    folders = [top.parent, path.parent] if packages else [path.parent]
    _extend_path(*reversed(folders), Path.cwd())
    neighbours = _importable([top, *(entry for folder in folders for entry in _entries(folder))])
    root = top.name if neighbours.get(top.name) == top else _private_name(top)
    name = _private_name(path)  # its own may be a library's, as with math.py
    neighbours |= {root: top, name: path}
    _FINDER.refresh(neighbours)
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__, module.__package__ = str(path), ".".join([root, *path.parent.relative_to(top).parts])
        try:
            _Loader(name, str(path), neighbours).exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def import_module(name: str) -> ModuleType:
    """One that is installed or, as with `python -m`, in the working folder."""
    _extend_path(Path.cwd())
    neighbours = _importable(list(_entries(Path.cwd())))
    if name.partition(".")[0] in neighbours:
        _FINDER.refresh(neighbours)
    return importlib.import_module(name)


def _extend_path(*folders: Path) -> None:
    """For compiled modules and child processes, which the finder does not serve."""
    for folder in folders:
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
            _ADDED_TO_PATH.append(folder)


def _entries(folder: Path) -> Iterator[Path]:
    """Its modules and its folders of modules. Of two with one name, Python would take the later."""
    with_code = sorted({file.parent for file in folder.glob("[!.]*/*.py")})
    yield from (entry for entry in with_code if not _is_package(entry))
    yield from folder.glob("*.py")
    yield from filter(_is_package, with_code)


def _importable(entries: Sequence[Path]) -> Neighbours:
    named = ((entry.name.removesuffix(".py"), entry) for entry in entries)
    return {name: entry.resolve() for name, entry in named if _is_free(name, entry)}


def _is_free(name: str, entry: Path) -> bool:
    if not name.isidentifier() or name.startswith("__") or name in {"burnish", *sys.stdlib_module_names}:
        return False
    specs = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not _FINDER)
    rival = next(filter(None, specs), None)
    places = [*(rival.submodule_search_locations or filter(None, [rival.origin]))] if rival else []
    folders = [Path(place).parent for place in places]
    if any(folder.name in ("site-packages", "dist-packages") for folder in folders):
        return False
    if entry.is_file() or _is_package(entry) or rival is None or rival.origin is None:
        return True
    # A bare folder may be a project's checkout, whose package of the same name is installed from inside it.
    return any(folder in _ADDED_TO_PATH for folder in folders)


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").is_file()


def _private_name(path: Path) -> str:
    return f"_burnish_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"


def _loaded(names: set[str]) -> list[str]:
    """Those modules, and the ones inside them."""
    return [name for name in list(sys.modules) if name.partition(".")[0] in names]


def _home(module: ModuleType) -> Path | None:
    place = next(iter(getattr(module, "__path__", ())), getattr(module, "__file__", None))
    return Path(place).resolve() if place else None


def _read(path: Path) -> bytes:
    with suppress(OSError):
        return path.read_bytes()
    return b""
