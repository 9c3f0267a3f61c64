"""A user's files, and what they import."""

import importlib
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from burnish import InputError
from burnish.plugins import load_function, load_object

AT_THE_TOP = "{}\ndef mark():\n    return SCORE\n"
IN_THE_CALL = "def mark():\n    {}\n    return SCORE\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize("body", [AT_THE_TOP, IN_THE_CALL], ids=["top", "call"])
@pytest.mark.parametrize(
    ("file", "line", "others"),
    [
        ("pkg/rewards.py", "from .scale import SCORE", ["pkg/__init__.py"]),
        ("pkg/rewards.py", "from pkg.scale import SCORE", ["pkg/__init__.py"]),
        ("pkg/rewards.py", "from scale import SCORE", ["pkg/__init__.py"]),
        ("pkg/rewards.py", "from .scale import SCORE", []),
        ("pkg/rewards.py", "from pkg.scale import SCORE", []),
        ("pkg/in/rewards.py", "from ..scale import SCORE", ["pkg/__init__.py", "pkg/in/__init__.py"]),
        ("other/rewards.py", "from pkg.scale import SCORE", ["other/__init__.py"]),
        ("my-rewards.v2.py", "from pkg.scale import SCORE", []),
    ],
)
def test_each_file_has_its_own_neighbours_as_they_are_now(tmp_path, body, file, line, others):
    for score in "12":
        files = {file: body.format(line), "pkg/scale.py": f"SCORE = {score}"}
        write(tmp_path / score, files | dict.fromkeys(others, ""))
    marks = [load_function(str(tmp_path / score / file), "mark") for score in "12"]
    assert [mark() for mark in marks * 2] == [1, 2, 1, 2]
    write(tmp_path, {"1/pkg/scale.py": "SCORE = 3"})
    assert [load_function(str(tmp_path / score / file), "mark")() for score in "12"] == [3, 2]


@pytest.mark.parametrize("package", ["json", "my-rewards", "pytest"])
def test_a_package_may_have_any_name_and_displaces_no_library(tmp_path, package):
    files = {"__init__.py": "from .math import mark", "scale.py": "SCORE = 4", "json.py": "1 / 0"}
    write(tmp_path / package, files | {"math.py": AT_THE_TOP.format("import json\nfrom .scale import SCORE")})
    assert load_function(str(tmp_path / package / "math.py"), "mark")() == 4
    assert [importlib.import_module(name) for name in ("json", "pytest")] == [json, pytest]


def test_a_neighbour_comes_before_a_module_of_the_users_program(tmp_path, monkeypatch):
    files = {"points.py": "SCORE = 1", "own/points.py": "SCORE = 2"}
    write(
        tmp_path, files | dict.fromkeys(["r.py", "own/r.py"], AT_THE_TOP.format("from points import SCORE"))
    )
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("points").SCORE = 5
    assert [load_function(str(tmp_path / file), "mark")() for file in ("own/r.py", "r.py")] == [2, 5]
    write(tmp_path, {"points.py": "SCORE = 6"})
    assert load_function(str(tmp_path / "r.py"), "mark")() == 6


def test_an_edit_reaches_a_module_that_is_named_with_dots(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"mine/__init__.py": "", "mine/r.py": AT_THE_TOP.format("from .scale import SCORE")})
    for score in (1, 2):
        write(tmp_path, {"mine/scale.py": f"SCORE = {score}"})
        assert load_function("mine.r", "mark")() == score


def test_a_neighbours_function_can_go_to_another_process(tmp_path):
    write(
        tmp_path, {"r.py": "from doubling import double", "doubling.py": "def double(x):\n    return 2 * x"}
    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(load_function(str(tmp_path / "r.py"), "double"), 4).result() == 8


def test_the_objects_of_a_file_share_its_state(tmp_path):
    write(tmp_path, {"r.py": "seen = []\ndef mark():\n    seen.append(1)\n"})
    file = str(tmp_path / "r.py")
    load_function(file, "mark")()
    assert load_object(file, "seen") == [1]
    with pytest.raises(InputError, match="is of type list"):
        load_function(file, "seen")
    with pytest.raises(InputError, match="Did you mean 'seen'"):
        load_object(file, "sen")
