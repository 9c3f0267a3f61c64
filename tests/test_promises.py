"""What users rely on from one release to the next: stored runs, and names.

`formats/1` was written by the release that introduced format 1, and is never written again. Nor is
`formats/1-unfinished`, whose runs the release 85f0e3d began and Ctrl-C stopped, one of them while it
evaluated. A name in `public.txt` is never changed or removed, and a new one is added.
"""

import inspect
import json
import shutil
from dataclasses import fields, is_dataclass
from pathlib import Path

import jobs
import pytest
import typer

import burnish
import burnish.trl
from burnish.cli.main import app
from burnish.config.messages import setting_keys
from burnish.doctor.rules import RULES
from burnish.envs import environment
from burnish.methods.intervals import Measure
from burnish.plugins import load_function
from burnish.recipes import recipe_files
from burnish.results.chat import Chat
from burnish.rewards import suite

HERE = Path(__file__).parent


@pytest.mark.parametrize("name", ["grpo", "dpo"])
def test_a_project_of_format_1_opens_and_resumes_in_a_new_place(tmp_path, name):
    project = shutil.copytree(HERE / "formats/1", tmp_path / "project")
    run = project / "runs" / name
    assert burnish.diagnose(run)[0].rows == 2 and burnish.evaluate(run).step == 2
    assert isinstance(burnish.chat(run, max_new_tokens=4).send("Hello"), str)
    assert (burnish.export(run, tmp_path / "export") / "model.safetensors").is_file()

    burnish.train(project / f"{name}.yaml", steps=4)
    expected = json.loads((project / f"{name}-unbroken.json").read_text())
    for found, record in zip(jobs.outcome(run)["metrics"], expected, strict=True):
        assert {key: found[key] for key in record} == pytest.approx(record, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("name", ["sft", "dpo", "episodes"])
def test_an_unfinished_run_of_format_1_opens_and_ends_as_it_would_have(tmp_path, name):
    project = shutil.copytree(HERE / "formats/1-unfinished", tmp_path / "project")
    shutil.copytree(HERE / "formats/1/model", project / "model")
    shutil.copy(HERE / "formats/1/rows.jsonl", project)
    run = project / "runs" / name
    assert burnish.evaluate(run).step == 2
    assert (burnish.export(run, tmp_path / "early") / "model.safetensors").is_file()

    assert burnish.train(project / f"{name}.yaml").steps == burnish.evaluate(run).step == 4
    expected = json.loads((project / "unbroken.json").read_text())[name]
    for found, record in zip(jobs.outcome(run)["metrics"], expected, strict=True):
        assert {key: found[key] for key in record} == pytest.approx(record, rel=1e-3, abs=1e-4)


def arguments(label, function):
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        default = "" if p.default is p.empty else f"={p.default!r}"
        yield f"{label}({p.name}{default}) {p.kind.description}" + f" {place}" * (p.kind < p.KEYWORD_ONLY)


def public_names():
    values = {name: getattr(burnish, name) for name in burnish.__all__}
    values |= {"Measure": Measure, "Chat.send": Chat.send}
    for name, method in inspect.getmembers(burnish.Learner, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            values[f"Learner.{name}"] = method
    yield from (f"python trl.{name}" for name in burnish.trl.__all__)
    for name, value in values.items():
        yield f"python {name}"
        if is_dataclass(value):
            yield from (f"python {name}.{field.name}" for field in fields(value))
        elif inspect.isfunction(value):
            yield from arguments(f"python {name}", value)
    yield from (f"setting {key}" for key in setting_keys())
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"command {name} {flag}" for parameter in command.params for flag in parameter.opts)
    for label, built_in in (("reward", suite.BUILT_IN), ("environment", environment.BUILT_IN)):
        for name, kind in built_in.items():
            options = inspect.signature(load_function(*kind) if isinstance(kind, tuple) else kind).parameters
            yield from (f"{label} {name} {option}".strip() for option in ("", *options))
    yield from (f"recipe {name}" for name in recipe_files())
    yield from (f"finding {rule.code}" for rule in RULES)


def test_the_public_names_are_those_that_were_promised():
    assert set(public_names()) == set((HERE / "public.txt").read_text().splitlines())
