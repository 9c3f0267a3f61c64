"""The command, in a real process, and what it shows."""

import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from processes import Python
from rich.console import Console

from burnish.config.methods import METHODS
from burnish.logs.display import Display

COMMAND = str(Path(sys.executable).with_name("burnish"))


@pytest.fixture
def project(model_folder, tmp_path):
    (tmp_path / "train.jsonl").write_text(json.dumps({"question": "1 + 1?", "answer": "#### 2"}) + "\n")
    (tmp_path / "rewards.py").write_text(
        "def brief(completion, limit):\n    return -len(completion) / limit\n"
    )
    (tmp_path / "job.yaml").write_text(
        f"model: {model_folder()}\ndata: {{train: train.jsonl}}\nsteps: 2\nmax_new_tokens: 6\ndevice: cpu\n"
        "rewards: [math, {use: 'rewards.py:brief', weight: 0.5, limit: 10}]\n"
    )

    def run(*arguments, command=None, typed=""):
        if command is None:
            return Python("-m", "burnish", *arguments, cwd=tmp_path, typed=typed).result()
        return subprocess.run(
            [*command, *arguments], cwd=tmp_path, input=typed, capture_output=True, text=True, timeout=300
        )

    return run


def test_training_prints_plain_lines_when_piped_and_the_saved_config_resumes_it(project):
    result = project("train", "job.yaml", "optimizer.lr=1e-3", command=[COMMAND])
    assert (result.returncode, result.stderr) == (0, "")
    steps = [line for line in result.stdout.splitlines() if line.startswith("step ")]
    assert [line.split()[1:3] for line in steps] == [["1/2", "reward"], ["2/2", "reward"]]
    assert all(word in steps[0] for word in ("length", "cut off", "time left"))
    assert "\x1b" not in result.stdout
    again = project("train", "runs/job/config.yaml", "steps=3")
    assert again.returncode == 0
    assert "Resuming after step 2" in again.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing.yaml"], "neither a file nor a built-in recipe"),
        (["job.yaml", "stepz=3"], "Did you mean 'steps'"),
        (["job.yaml", "data.train=rewards.py"], "rewards.py, line 1 is not valid JSON"),
        (["job.yaml", "rewards.0.column=\x1b[2J"], "not valid YAML"),
        (["job.yaml", "rewards.0.column=gold"], "train.jsonl, line 1 has no column 'gold'"),
        (["job.yaml", "output=."], "not a Burnish run"),
    ],
)
def test_bad_input_exits_2_before_torch_is_imported(project, tmp_path, arguments, message):
    result = project("train", *arguments, command=(sys.executable, "-X", "importtime", "-m", "burnish"))
    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert "torch" not in result.stderr
    assert not (tmp_path / "runs").exists()


def test_from_a_spreadsheet_to_a_verdict_an_export_and_a_chat(project, model_folder, tmp_path):
    (tmp_path / "sums.csv").write_text("Question;Answer\n" + "".join(f"{n} + 0?;{n}\n" for n in range(30)))
    (tmp_path / "sft.yaml").write_text(
        f"method: sft\nmodel: {model_folder()}\ndata: {{train: sums.csv, eval_split: 10}}\nsteps: 8\n"
        "optimizer: {lr: 0.02}\ndevice: cpu\neval_every: 4\nmax_new_tokens: 4\n"
    )
    trained = project("train", "sft.yaml")
    assert (trained.returncode, trained.stderr) == (0, "")
    assert all(
        text in trained.stdout for text in ("30 rows of question / answer", "<|end|>]]", "held-out loss")
    )
    assert json.loads(project("eval", "runs/sft", "--json").stdout)["verdict"] == "better"
    assert "log-probabilities match" in project("export", "runs/sft", "-o", "model", "--best").stdout
    chat = project("chat", "runs/sft", "--max-new-tokens", "3", typed="1 + 0?\n/new\n1 + 0?\n")
    assert (chat.returncode, chat.stdout[: len(chat.stdout) // 2] * 2) == (0, chat.stdout)
    assert chat.stdout.count("\n") >= 2


def test_a_run_that_fails_exits_1(project):
    result = project("train", "job.yaml", "rewards=[exact]", "max_wasted_steps=1")
    assert result.returncode == 1
    assert result.stderr.startswith("error: No completion was better")


def test_help_needs_no_torch(project):
    result = project("--help", command=(sys.executable, "-X", "importtime", "-m", "burnish"))
    assert (result.returncode, "train" in result.stdout, "torch" in result.stderr) == (0, True, False)


@pytest.mark.parametrize("terminal", [True, False])
def test_model_text_stays_text(terminal):
    screen = io.StringIO()
    display = Display(
        "auto", Console(file=screen, force_terminal=terminal, width=200, _environ={"TERM": "xterm"})
    )
    sample = {
        "prompt": "[/bold]",
        "completion": "[red]a\x1b]0;x\x07\nstep 9",
        "finished": False,
        "reward": None,
    }
    record = {"step": 1, "reward": 0.5, "completions/mean_length": 12, "completions/clipped_ratio": 0.25}
    with display.training(0, 10, METHODS["grpo"].shown):
        display.step(record, [sample], is_logged=True)
    shown = screen.getvalue()
    assert r"[red]a\x1b]0;x\x07\nstep 9" in shown
    assert all(text in shown for text in ("[/bold]", "0.500", "12.0", "25%", "time left", "step 1/10"))
    assert ("\x1b[" in shown) == terminal
