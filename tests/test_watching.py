"""The doctor where people train: on a growing log, inside Trainer, and with no torch installed."""

import json
import re
import subprocess
import sys
from importlib.metadata import packages_distributions, requires
from pathlib import Path

import transformers

import burnish
from burnish.doctor import follow
from burnish.logs.display import Display

ROOT = Path(__file__).parents[1]


def line(step):
    return f"step {step}/30 | loss {3 - step / 20} | grad_norm {int(step < 10)}\n"


def test_follow_waits_for_a_log_warns_once_and_ends_with_the_run(tmp_path, monkeypatch, capsys):
    path, steps = tmp_path / "train.log", iter(range(1, 31))

    def grow(_):
        with path.open("a") as file:
            file.write(line(next(steps)))

    monkeypatch.setattr(follow.time, "sleep", grow)
    (log,) = follow.follow([str(path)], {}, Display("plain"))
    shown = capsys.readouterr().out
    assert log.steps[-1] == 30 and shown.count("Waiting") == 1
    assert re.findall(r"Step (\d+), ([\w-]+)", shown) == [("19", "zero-gradient")]


def test_the_doctor_alone_needs_only_what_its_requirements_list(tmp_path):
    """Any other installed package is hidden."""

    def name(text):
        return re.match(r"[\w.-]+", text)[0].lower().replace("_", "-")

    allowed, todo = (
        {"burnish"},
        [name(r) for r in (ROOT / "requirements-doctor.txt").read_text().splitlines()[1:]],
    )
    installed = {name(dist) for dists in packages_distributions().values() for dist in dists}
    while todo:
        if (each := todo.pop()) in installed - allowed:
            allowed.add(each)
            todo += [name(needed) for needed in requires(each) or () if "extra" not in needed]
    hidden = [
        module for module, dists in packages_distributions().items() if not allowed & set(map(name, dists))
    ]
    script = f"import sys; sys.modules |= dict.fromkeys({hidden}); from burnish.cli.main import main; main()"

    def run(*arguments):
        text = "".join(map(line, range(1, 31)))
        return subprocess.run(
            [sys.executable, "-c", script, *arguments], input=text, capture_output=True, text=True
        )

    assert json.loads(run("doctor", "-", "--follow", "--json").stdout)["runs"][0]["rows"] == 30
    assert run("report", "-", "-o", tmp_path / "report.html").returncode == 0 and "torch" in hidden
    assert "For all of Burnish, run" in run("train", "quickstart").stderr


def test_the_callback_warns_and_reports_inside_trainer(model_folder, tmp_path, capsys):
    rows = [{"input_ids": [7, 8, 9, 10], "labels": [7, 8, 9, 10]}] * 4
    model, doctor = (
        transformers.AutoModelForCausalLM.from_pretrained(model_folder()),
        burnish.DoctorCallback(),
    )
    for weight in model.parameters():
        weight.register_hook(lambda gradient: 0 * gradient)
    settings = {
        "max_steps": 12,
        "logging_steps": 1,
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
    }
    arguments = transformers.TrainingArguments(tmp_path / "out", **settings)
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[doctor]).train()
    shown = capsys.readouterr().out
    assert shown.count("warning: Step 3, zero-gradient") == 1 and "It is stuck" in shown
    assert (
        doctor.diagnosis.outcome == "stuck" and "zero-gradient" in (tmp_path / "out/report.html").read_text()
    )
