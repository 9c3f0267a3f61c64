"""Reading the logs of any trainer, and writing them in other layouts."""

import csv
import gzip
import json
import lzma
import random
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary import Writer
from torch.utils.tensorboard import SummaryWriter

import burnish
from burnish import InputError
from burnish.logs.reading.files import read_logs

STEPS, LOSS, NORM = [10, 20, 1000], [2.5, 1.25, 0.5], [1500.5, 0.75, 0.125]
ROWS = list(zip(STEPS, LOSS, NORM, strict=True))
RECORDS = [{"step": step, "loss": loss, "grad_norm": norm} for step, loss, norm in ROWS]
SUMMARY = {"step": 1000, "train_loss": 9.0, "train_runtime": 60.0}
STATE = json.dumps({"log_history": [*RECORDS, SUMMARY], "max_steps": 1000}, indent=2)


def lines(form, rows=ROWS):
    return "".join(form.format(*row) + "\n" for row in rows)


def bars(record):
    """As Trainer prints it: no step, and the bar drawn before and after."""
    bar = " 1%|#   | {0}/1000 [00:01<00:09, 1it/s]"
    return lines(f"\r{bar}\r   \r\x1b[A{record}\n\r{bar}\r 50%|## | 4/8 [00:00<00:00]")


CSV = "step,loss,grad_norm\n" + lines("{},{},{}")
FORMS = {
    "state": STATE,
    "state cut short": STATE[: STATE.index("train_loss")],
    "state in a viewer": "".join(f"| {line.strip()} |\n" for line in STATE.split("\n")) + "|\n|\n",
    "state with line numbers": "".join(f"{n}\t{line}\n" for n, line in enumerate(STATE.split("\n"), 1)),
    "list in a page": f"Spaces:\nFile size: 3,946 Bytes\n20a47b1 | 1 2 3 | {json.dumps(RECORDS, indent=0)} |",
    "columns": json.dumps({"step": STEPS, "loss": LOSS, "grad_norm": NORM}),
    "jsonl being written": "".join(json.dumps(r) + "\n" for r in RECORDS) + '{"step": 1010, "loss": 0.',
    "llama-factory": lines('{{"current_steps": {}, "total_steps": 1000, "loss": {}, "grad_norm": {}}}'),
    "ms-swift": lines(
        '{{"loss": {1}, "grad_norm": {2}, "global_step/max_steps": "{0}/1000", "eta": "1m 2s"}}'
    ),
    "verl jsonl": lines('{{"step": {}, "data": {{"actor/pg_loss": {}, "actor/grad_norm": {}}}}}'),
    "verl console": "{'actor': {'lr': 1e-06}, 'total_steps': 5}\n"
    + lines("\x1b[36m(Task pid=7)\x1b[0m step:{} - actor/pg_loss:{} - actor/grad_norm:np.float64({})"),
    "verl with validation": "Initial: {'val-core/a/acc/mean@1': 0.4}\n{'data': {'response_length': 9}}\n"
    + lines("step:{} - actor/pg_loss:{} - actor/grad_norm:{}"),
    "ms-swift, finished": lines('{{"loss": {1}, "grad_norm": {2}, "global_step/max_steps": "{0}/1000"}}')
    + '{"global_step": 1000, "last_model_checkpoint": "a", "log_history": [{"loss": 1}]}\n',
    "console with settings and samples": "{'steps': 100, 'max_length': 9}\n{'prompt': 'a', 'reward': 1}\n"
    + bars("{{'loss': {1}, 'grad_norm': {2}}}"),
    "pandas": "step,loss,grad_norm,eval_loss\n" + lines("{0},{1},{2},NaN\n{0},NaN,NaN,7"),
    "pandas columns": json.dumps(
        {k: dict(enumerate(v)) for k, v in (("step", STEPS), ("loss", LOSS), ("grad_norm", NORM))}
    ),
    "a column for the split": "step,split,loss,grad_norm\n" + lines("{0},train,{1},{2}\n{0},eval,7,"),
    "notebook with spaces": "Chatter\n" * 300 + "Step  Training Loss grad_norm\n" + lines("{}   {} {}"),
    "console": "Loading, {not a record}\n" + bars("{{'loss': {1}, 'grad_norm': {2}, 'epoch': 0.1}}"),
    "console, quoted": bars("{{'loss': '{1}', 'grad_norm': '{2}', 'epoch': '0.1'}}"),
    "csv": CSV,
    "csv with a title": f"My run\nstep_metrics.csv,,\n\n{CSV}\n\nDownloads last month\n",
    "csv being written": CSV + "1010,0.",
    "csv with a summary": "step,loss,grad_norm,epoch\n" + lines("{},{},{},1") + "1000,,,1",
    "csv, newest first": "step,loss,grad_norm\n" + lines("{},{},{}", ROWS[::-1]),
    "csv, resumed": "step,loss,grad_norm\n10,2.5,1500.5\n20,7,7\n30,7,7\n" + lines("{},{},{}", ROWS[1:]),
    "semicolons": "sep=;\nStep;Loss;Grad Norm\n10;2,5;1.500,5\n20;1,25;0,75\n1.000;0,5;1,25E-01\n",
    "notebook": "[1000/1000 01:02, Epoch 1/1]\nStep\tTraining Loss\tgrad_norm\n" + lines("{:,}\t{}\t{:,}"),
    "markdown": "Here:\n| step | loss | grad_norm |\n|---|---:|---|\n" + lines("| {} | {} | {} |"),
    "wandb": '"Step","a - train/loss","a - train/loss__MIN","a - train/grad_norm"\n'
    + lines('"{}","{}","0","{}"'),
    "trackio": "id,run_name,step,train/loss,train/grad_norm,train/global_step\n" + lines("1,a,0,{1},{2},{0}"),
    "mlx-lm": "Trainable parameters: 0.1% (1.7M/1543M)\nStarting training..., iters: 1000\n"
    + lines("Iter {0}: Train loss {1}, Grad. Norm {2}, It/sec 0.9, Peak mem 3.1 GB\nIter {0}: Saved to a/b"),
    "torchtune's file": lines("Step {} | loss:{} grad_norm:{} tokens_per_second_per_gpu:800.0"),
    "torchtune's bar": lines("\r1|{0}|Loss: 9.0:  1%|#| 1/9 [00:01<00:09]\r1|{0}|Loss: {1}: grad_norm={2}"),
    "a counter": lines("2026/01/02 10:00:00,123 - INFO - [run] {}/1000 | loss={} | grad_norm={:,} | 3.2s"),
    "a bar's postfix": lines("\rEpoch 1/1:  1%|#  | {}/1000 [00:01<00:09, 1it/s, loss={}, grad_norm={}]"),
    "tensors": lines("[Step {:,}] Avg Loss: tensor({}, device='cuda:0') GradNorm: {}"),
    "blocks among samples": lines(
        "=== Step {}/1000 ===\n  sample loss: 7\n  sample loss: 8\n  Loss: {}\n  Grad norm: {}"
    ),
    "a table for each step": lines("   Step {}\n│ train_mean_nll │ {} │\n│ optim/grad_norm │ {} │"),
    "dicts behind steps": lines("Global step {}: {{'loss': {}, 'grad_norm': {}}}"),
    "html": "<html><table><tr><th>Step</th><th>Training&#32;Loss</th><th><b>grad_norm</b></th></tr>"
    + lines("<tr><td>{}<td>{}</td><td> {} </td>")
    + "</table>",
    "a row for each value": "key,value,step\n" + lines("loss,{1},{0}") + lines("grad_norm,{2},{0}"),
}


@pytest.fixture
def read(tmp_path):
    def read(content, name="log.txt"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_logs([tmp_path / name])

    return read


def values(log):
    return log.steps.tolist(), log["loss"].values.tolist(), log["grad_norm"].values.tolist()


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_log_however_it_is_saved(read, form):
    text = FORMS[form]
    windows = text.replace("\n", "\r\n")
    for content in (
        text,
        windows.encode("utf-8-sig"),
        windows.encode("utf-16"),
        gzip.compress(text.encode()),
        lzma.compress(text.encode()),
    ):
        (log,) = read(content)
        assert values(log) == (STEPS, LOSS, NORM)
    assert any("breaks off" in note for note in log.notes) == any(w in form for w in ("cut", "being"))


@pytest.mark.parametrize(
    "cells",
    [
        ("1 222,1", "2 000,5"),
        ("1\u202f222,1", "2\u00a0000,50"),
        ("1.222,1", "2.000,5"),
        ("1,222.1", "2,000.50"),
        ("1'222.1", "2\u2019000.5"),
        ("1 222.1", "2000.5"),
        ("1222,1", "2,0005E+03"),
    ],
)
def test_numbers_as_each_country_writes_them(read, cells):
    for form in ("step;loss\n1;{}\n2;{}\n", 'step,loss\n1,"{}"\n2,"{}"\n'):
        assert read(form.format(*cells))[0]["loss"].values.tolist() == [1222.1, 2000.5]


def test_a_number_is_never_guessed(read):
    with pytest.raises(InputError, match=r"log\.txt: the loss 1,234 may have a decimal mark"):
        read("step;loss\n1;1,234\n2;1,125\n")
    with pytest.raises(InputError, match=r"the loss 1\.234 may have"):
        read("step;loss\n1;1.234\n2;0.5\n3;0,5\n")
    (log,) = read("step;gpus;loss\n1,000;0,1;1.234\n1,000,000;0,1;0.5\n")
    assert (log.steps.tolist(), log["loss"].values.tolist()) == ([1000, 1_000_000], [1.234, 0.5])
    late = "step;loss\n" + "".join(f"{step};1,234\n" for step in range(600)) + "600;0,5\n"
    assert read(late)[0]["loss"].values[[0, -1]].tolist() == [1.234, 0.5]
    for content in ("step,reward,loss\n1,1,1.2.3\n", '{"step": 1, "reward": 1, "loss": "1,5"}\n'):
        assert "1 value of loss could not be read as a number, such as '1" in read(content)[0].notes[-1]


@pytest.mark.parametrize("name", ["metrics.jsonl", "train.log", "events.out.tfevents.1"])
def test_a_log_that_is_too_large_is_refused_unread(tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        file.truncate(2_200_000_000)  # a hole, which takes no room on the disk
    tracemalloc.start()
    try:
        for source in (tmp_path, tmp_path / name):
            with pytest.raises(InputError, match=f"{name} is over 2 GB"):
                read_logs([source])
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_nan_is_kept_apart_from_a_gap_and_unknown_columns_stay(read):
    (log,) = read(
        '{"step": 1, "loss": NaN, "mine": 3, "phase": "a"}\n{"step": 2, "loss": null, "mine": "4"}\n'
        '{"step": 2, "eval_loss": 5}\n{broken\n{"step": 3, "loss": "Infinity"}\n{"step": 4, "loss": 1}\n'
    )
    assert log.metrics["loss"].steps.tolist() == [1, 3, 4] and log["loss"].values.tolist() == [1]
    assert (log["mine"].values.tolist(), log["eval_loss"].span, log.labels) == (
        [3, 4],
        (2, 2),
        {"phase": {1: "a"}},
    )


def test_several_runs_in_a_file_are_told_apart(read):
    wandb = read('"Step","a - b - loss","c - loss"\n"1","2",""\n"2","1","5"\n')
    assert [(log.name, log["loss"].values.tolist()) for log in wandb] == [("a - b", [2, 1]), ("c", [5])]
    assert [(log.name, values(log)[0]) for log in read(CSV + CSV)] == [("log", STEPS), ("log (2)", STEPS)]


def test_a_console_holds_one_run_after_another(read):
    first = FORMS["console"] + "{'train_runtime': 9, 'train_loss': 1}\n{'eval_loss': 1}\n"
    sft, grpo = read(first + bars("{{'reward': {1}}}").replace("/1000", "/2000"))
    assert (values(sft), grpo.method, grpo.facts["max_steps"]) == ((STEPS, LOSS, NORM), "grpo", 2000)


def test_steps_that_are_counted_within_epochs_and_tensorboards_download(read):
    assert read("epoch,step,loss\n0,1,4\n0,2,3\n1,1,2\n1,2,(0.5)\n")[0]["loss"].at(
        np.array([3, 4])
    ).tolist() == [2, -0.5]
    for content in ("Wall time,Step,Value\n" + lines("1,{},{}"), json.dumps([[1, *row[:2]] for row in ROWS])):
        assert read(content, "run-a-tag-train_loss.txt")[0]["loss"].values.tolist() == LOSS
        with pytest.raises(InputError, match="which metric"):
            read(content)


def test_a_console_without_usable_bars_counts_its_records(read):
    (log,) = read("| 9/9 [\n" + lines("{{'loss': {1}}}\n{{'eval_loss': {2}}}"))
    assert (log["eval_loss"].steps.tolist(), log.has_steps) == ([1, 2, 3], False)


def test_a_folder_gives_its_newest_checkpoint(tmp_path):
    for step, records in ((20, RECORDS[:2]), (1000, RECORDS)):
        (folder := tmp_path / f"runs/mine/checkpoint-{step}").mkdir(parents=True)
        (folder / "trainer_state.json").write_text(json.dumps({"log_history": records}))
    (log,) = read_logs([tmp_path / "runs"])
    assert (log.name, values(log)) == ("mine", (STEPS, LOSS, NORM))


@pytest.mark.parametrize("kind", [SummaryWriter, Writer])
def test_event_files_of_both_generations(tmp_path, kind):
    writer = kind(str(tmp_path))
    for step, loss, norm in ROWS:
        writer.add_scalar("train/loss", loss, step)
        writer.add_scalar("train/grad_norm", norm, step)
    writer.close()
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes() + path.read_bytes()[:30])
    for source in (tmp_path, path):
        assert values(*read_logs([source])) == (STEPS, LOSS, NORM)


def test_a_damaged_event_gives_no_wrong_value(tmp_path):
    with SummaryWriter(str(tmp_path)) as writer:
        for step, loss, _ in ROWS:
            writer.add_scalar("train/loss", loss, step)
    (path,) = tmp_path.iterdir()
    assert read_logs([path])[0].notes == []
    path.write_bytes(path.read_bytes().replace(np.float32(LOSS[-1]).tobytes(), np.float32(8).tobytes()))
    (log,) = read_logs([path])
    assert log["loss"].values.tolist() == LOSS[:-1] and "breaks off" in log.notes[0]


@pytest.mark.parametrize("mark", ";\t|")
def test_a_comma_in_a_runs_name_is_no_delimiter(read, mark):
    (log,) = read(f"Step{mark}lr=1e-5, beta=0.1 - loss\n" + lines("{}" + mark + "{}"))
    assert log["loss"].values.tolist() == LOSS


def test_event_files_are_read_as_tensorboard_reads_them(shared):
    path = shared / "logs/public/verl-04.tfevents"
    (log,), theirs = read_logs([path]), EventAccumulator(str(path)).Reload()
    for ours, tag in (("reward", "critic/score/mean"), ("eval_accuracy", "val-core/game2048/acc/mean@1")):
        assert list(zip(log[ours].steps, log[ours].values, strict=True)) == [
            (e.step, e.value) for e in theirs.Scalars(tag)
        ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n", "is empty"),
        ("Dear diary, the loss went down at every step.\n", "no steps with metrics"),
        ('{"question": "1 + 1?", "answer": 2}\n' * 2, "no steps with metrics"),
        ('{"log_history": []}', "no steps with metrics"),
        ("step,loss\n", "no steps with metrics"),
        ("<!DOCTYPE html><p>Sign in", "a web page"),
        (b"PK\x03\x04", "Excel"),
        (b"PAR1 and no more", "not a whole Parquet"),
        (b"SQLite format 3\0" + bytes(200), "not a whole one of trackio's"),
        (gzip.compress(CSV.encode())[:-9], "not a whole compressed"),
        (random.Random(0).randbytes(5000), "binary file"),
        ("[" * 100_000, "no steps with metrics"),
        ('{"a":' * 50_000, "no steps with metrics"),
    ],
    ids=range(13),
)
def test_what_cannot_be_read_is_told_why(read, content, message):
    with pytest.raises(InputError, match=f"log.txt.*{message}"):
        read(content)


def test_a_log_is_never_evaluated(read, tmp_path):
    (log,) = read(f"{{'loss': 1, 'grad_norm': open('{tmp_path}/ran', 'w').close()}}\n")
    assert log["loss"].values.tolist() == [1] and not (tmp_path / "ran").exists()


def test_a_damaged_log_is_read_or_refused_and_never_crashes(tmp_path):
    rng, path = random.Random(0), tmp_path / "log"
    junk = [
        "",
        "NaN",
        "-1e999",
        "null",
        '"',
        "{",
        "]",
        "\n",
        ",",
        "|",
        "-5",
        "true",
        "9" * 400,
        "[1]",
        "step",
    ]
    for _ in range(600):
        text = rng.choice(list(FORMS.values()))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(junk) + text[at + rng.randint(0, 6) :]
        path.write_text(text)
        try:
            assert all(diagnosis.rows for diagnosis in burnish.diagnose(path)), text
        except InputError as error:
            assert str(path) in str(error)


@pytest.mark.parametrize("name", ["dpo-trackio", "grpo-rlvr", "grpo-judge", "grpo-cosine", "grpo-env"])
def test_each_layout_holds_each_reference_log_whole(shared, tmp_path, name):
    (source,) = (shared / "logs/reference").glob(f"{name}.*")
    (log,) = read_logs([source])
    for to, file in (
        ("trainer-state", "a"),
        ("step-csv", "b"),
        ("json", "c"),
        ("trackio", "d"),
        ("trackio", "e.parquet"),
    ):
        (again,) = read_logs([burnish.convert(source, to=to, output=tmp_path / file)])
        for metric in filter(log.__getitem__, log.metrics):
            np.testing.assert_allclose(again[metric].values, log[metric].values, rtol=1e-12)
            assert again[metric].steps.tolist() == log[metric].steps.tolist()
    assert transformers.TrainerState.load_from_json(tmp_path / "a").global_step == log.steps[-1]
    if name == "grpo-rlvr":
        assert json.loads((tmp_path / "c").read_text()) == json.loads(source.read_text())
    elif source.suffix == ".csv":
        ours, theirs = (
            next(csv.reader(p.open())) for p in (tmp_path / ("d" if "dpo" in name else "b"), source)
        )
        assert ours == theirs


def test_convert_overwrites_nothing_and_writes_no_formula(read, tmp_path):
    read('"Step","=cmd() - loss","=cmd() - @x","b - loss"\n"1","-2","1","5"\n')
    source, output = tmp_path / "log.txt", tmp_path / "out.csv"
    with pytest.raises(InputError, match="Choose one of the runs"):
        burnish.convert(source, to="step-csv", output=output)
    assert "'@x" in burnish.convert(source, to="step-csv", output=tmp_path / "one", run="=cmd()").read_text()
    assert ",'=cmd(),0,-2.0" in burnish.convert(source, to="trackio", output=output).read_text()
    for write in (
        lambda: burnish.convert(source, to="trackio", output=output),
        lambda: burnish.report(source, output=source),
    ):
        with pytest.raises(InputError, match="exists"):
            write()


def test_the_doctor_reads_a_pipe_and_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "burnish", "doctor", "-", "--json", "--fail-on"]
    text = "step,loss,grad_norm\n" + lines("{},{},0")
    result = subprocess.run([*command, "critical"], input=text, capture_output=True, text=True)
    (run,) = json.loads(result.stdout)["runs"]
    assert (result.returncode, run["method"], run["rows"]) == (1, "sft", 3)
    assert run["findings"][0].keys() >= {"code", "severity", "steps", "evidence", "advice"}
    assert not any(name in result.stderr for name in ("torch", "burnish.config", "plotly", "pyarrow"))
    assert subprocess.run([*command, "info"], input=CSV, capture_output=True, text=True).returncode == 0


@pytest.mark.parametrize(
    "text",
    [
        "Step,Training Loss,Validation Loss\n10,2,2.1\n20,1.5,1.6\n30,1.2,nan\n",
        "step,loss,eval_loss\n10,2,\n15,1.8,1.9\n20,1.5,\n30,1.2,nan\n",
    ],
)
def test_a_last_held_out_loss_of_nan_is_no_gap(read, text):
    (log,) = read(text)
    assert log.metrics["eval_loss"].span[1] == 30 > log["eval_loss"].span[1]
