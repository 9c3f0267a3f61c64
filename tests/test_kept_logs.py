"""Logs as people keep them: notebooks, exported charts, other trainers' names, and columns of their own."""

import json

import pytest
from test_logs import lines, read  # noqa: F401
from typer.testing import CliRunner

import burnish
from burnish import InputError
from burnish.cli.main import app
from burnish.logs.reading.files import read_logs
from burnish.logs.reading.names import our_name

RISING = [(step, round(0.1 + step / 50 + 0.01 * (step % 3), 3)) for step in range(1, 31)]


def notebook(*cells):
    return json.dumps({"cells": [{"source": ["1/0"], "outputs": list(own)} for own in cells], "nbformat": 4})


def shown(html):
    return {"output_type": "display_data", "data": {"text/html": [html], "text/plain": ["<HTML>"]}}


def table(header, rows):
    return (
        "<table>"
        + "".join(lines("<tr>" + "<td>{}</td>" * len(header) + "</tr>", [header, *rows]))
        + "</table>"
    )


def test_a_notebook_has_a_run_for_each_cell_that_trained(read):  # noqa: F811
    falling = [(step, round(3 - value, 3)) for step, value in RISING]
    printed = {
        "output_type": "stream",
        "text": lines("\x1b[32mstep {} reward {}\x1b[0m", RISING).splitlines(True),
    }
    sft, grpo = read(
        notebook(
            [{"output_type": "error", "traceback": ["loss: 1"]}, {"text": "{'eval_loss': 1.5}\n"}],
            [shown("<progress value='30' max='40'></progress>" + table(("Step", "Training Loss"), falling))],
            [
                shown(
                    table(
                        ("", "loss", "step"), [(n, loss, step) for n, (step, loss) in enumerate(falling[:5])]
                    )
                )
            ],
            [printed],
            [None, {"data": 5}],
        ),
        "mine.ipynb",
    )
    assert (sft.name, sft.method, sft.facts["max_steps"]) == ("mine, cell 2", "sft", 40)
    assert grpo["reward"].values.tolist() == [value for _, value in RISING]
    with pytest.raises(InputError, match="Run the notebook"):
        read(notebook([]))


@pytest.mark.parametrize("program", ["wandb", "tensorboard"])
def test_charts_that_were_exported_one_by_one_are_one_run(tmp_path, program):
    for number, (tag, rows) in enumerate(
        {"train/reward": RISING, "train/kl": RISING[::2], "x": RISING}.items()
    ):
        name, header, row = (
            f"export_{number}.csv",
            f'"Step","a-1 - {tag}","a-1 - {tag}__MIN"',
            '"{}","{}","0"',
        )
        if program == "tensorboard":
            name, header, row = f"run-a-1-tag-{tag.replace('/', '_')}.csv", "Wall time,Step,Value", "1,{},{}"
        (tmp_path / name).write_text(f"{header}\n{lines(row, rows)}")
    for (log,) in (read_logs([tmp_path]), read_logs(tmp_path.iterdir())):
        assert (log.name, len(log["reward"]), len(log["kl"]), log.unused) == ("a-1", 30, 15, ["x"])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    {
        "reward": "env/all/reward/total reward/all/mean Avg_Reward total_rewards_mean train_reward",
        "eval_reward": "test/env/all/reward/total val_reward/mean reward/val",
        "eval_accuracy": "eval/gsm8k/avg@1 val_acc test/env/all/correct",
        "loss": "train_mean_nll loss/mean Loss/train",
        "eval_loss": "test/nll Loss/val valid_loss",
        "rewards/chosen": "train/chosen_reward_mean",
        "rewards/format/mean": "env/all/format reward/format",
        "rewards/format_reward/mean": "format_reward format_reward_mean",
        "completions/clipped_ratio": "is_truncated/all/mean",
        None: "best_reward time/reward objective/kl mismatch_kl/mean reward_ema min_reward approx_kl",
    }.items(),
)
def test_names_are_known_by_their_words(ours, theirs):
    assert [our_name(name) for name in theirs.split()] == [ours or name for name in theirs.split()]


@pytest.mark.parametrize(
    "form",
    ["Step {0}: Val loss 5", "[eval] step={0} loss=5", "validation step {0} | loss: 5", "  Test loss = 5"],
)
def test_a_line_of_validation_is_held_out_however_it_is_marked(read, form):  # noqa: F811
    (log,) = read(lines("Step {0}: Train loss {1}\n" + form, RISING))
    assert log["eval_loss"].values.tolist() == [5] * 30 and log["loss"].values.max() < 1


def test_it_says_what_it_understood_and_takes_the_users_word(tmp_path):
    path, run = tmp_path / "log.csv", CliRunner().invoke
    path.write_text("step,r_main,\x1b[31mother,entropy\n" + lines("{},{},7,1", RISING))
    result = run(app, ["doctor", str(path), "--fail-on", "critical"])
    assert result.exit_code == 1 and "No measure of progress was found" in result.output
    assert "Not used: r_main, other" in result.output
    result = run(app, ["doctor", str(path), "--fail-on", "warning", "--metric", "reward=R_main"])
    assert result.exit_code == 0 and "It learned" in result.output and "reward from 'r_main'" in result.output
    for metrics, message in (({"reward": "r_mian"}, "r_main"), ({"rewrd": "r_main"}, "no metric.*reward")):
        with pytest.raises(InputError, match=message):
            burnish.diagnose(path, metrics=metrics)


@pytest.mark.parametrize(
    "text",
    [
        "t,score,mine\n" + lines("{},0,{}", RISING),
        "t,mine\n" + lines("{},{}", RISING),
        lines('{{"t": {}, "mine": {}}}', RISING),
        lines("step {0}: t={0} reward=0 mine={1}", RISING),
    ],
)
def test_a_named_column_takes_the_place_of_any_other(tmp_path, text):
    (tmp_path / "log").write_text(text)
    (found,) = burnish.diagnose(tmp_path / "log", metrics={"reward": "mine", "step": "t"})
    assert (found.verdict, found.columns) == ("learned", {"step": "t", "reward": "mine"})


def test_a_doubt_between_two_columns_is_named(read):  # noqa: F811
    (log,) = read("step,score,train_reward\n" + lines("{},0,{}", RISING))
    assert log.columns["reward"] == "train_reward" and "--metric reward=score" in log.notes[0]


@pytest.mark.parametrize(
    "piece", ["step ", "loss a b ", "<td>", "<table a", "1/", "| step ", "{'loss': 1}", "Step 1 loss "]
)
def test_no_text_takes_quadratic_time(read, piece):  # noqa: F811
    """A pattern that backtracked would not end."""
    for text in ("<table>" + piece * (90_000 // len(piece)), (piece + "\n") * 20_000):
        try:
            assert all(len(log.steps) for log in read(text))
        except InputError as error:
            assert "log.txt" in str(error)


@pytest.mark.parametrize(
    ("name", "outcomes", "codes"),
    [
        ("collapse.csv", ["collapsed"], {"reward-collapse"}),
        ("two-fifths-cut.csv", ["unclear"], {"truncation", "no-signal"}),
        ("dpo-four-records.csv", ["learned"], {"dpo-saturated"}),
        ("two-runs.ipynb", ["learned", "format-only"], {"format-only", "dead-reward"}),
        *((name, ["learned"], set()) for name in ("iter-lines.txt", "step-lines.txt", "counter-lines.txt")),
        ("wandb-charts", ["learned"], set()),
        ("../../logs/public/tinker-01.jsonl", ["solved"], {"no-signal"}),
        ("../../logs/public/dpo-07.tfevents", ["learned"], {"chosen-falling"}),
    ],
)
def test_the_logs_that_were_misread(shared, name, outcomes, codes):
    found = burnish.diagnose(shared / "faults/logs" / name)
    assert [each.outcome for each in found] == outcomes
    assert {f.code for f in found[-1].findings if f.severity != "info"} - {"no-progress"} == codes
    assert name != "collapse.csv" or "Go back to step 27 or before" in found[0].summary


def test_steps_within_epochs_and_a_record_for_each_sample(read):  # noqa: F811
    rows = [(epoch, step, 9 - epoch) for epoch in (1, 2) for step in (10, 20)]
    (log,) = read(lines("Epoch:[{}/2]({}/20) loss:{} lr:0.1", rows))
    assert log["loss"].steps.tolist() == [10, 20, 30, 40] and "max_steps" not in log.facts
    (log,) = read(lines('{{"step": {0}, "reward": 1}}\n{{"step": {0}, "reward": 0}}', RISING))
    assert log["reward"].values.tolist() == [0.5] * 30
