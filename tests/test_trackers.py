"""Each tracker, through its own library, read back through its own library."""

import json
import sys
import threading

import processes
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

import burnish
from burnish.logs import trackers
from burnish.logs.reading.files import read_logs

PROGRAM = """
import json, sys, burnish
settings = json.loads(sys.argv[1])
burnish.train(settings, steps=2)
burnish.train(settings, steps=4)
"""


def wandb_history(path):
    """Its store is a LevelDB log of protocol buffers, behind a header of 7 bytes."""
    data, at, parts = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        at += (32768 - at % 32768) * (32768 - at % 32768 < 7)
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        parts, at = parts + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            record, parts = Record.FromString(parts), b""
            if record.HasField("history"):
                yield {
                    item.key or item.nested_key[0]: json.loads(item.value_json)
                    for item in record.history.item
                }


def test_all_three_get_every_record_across_a_resume(supervised, tmp_path, read_log):
    supervised |= {"trackers": ["trackio", "tensorboard", "wandb"], "output": str(supervised["output"])}
    environment = {
        "TRACKIO_DIR": str(tmp_path / "trackio"),
        "WANDB_MODE": "offline",
        "WANDB_API_KEY": "k" * 40,
    }
    environment |= {f"WANDB_{name}_DIR": str(tmp_path / "wandb") for name in ("CONFIG", "CACHE", "DATA")}
    shown = processes.output("-c", PROGRAM, json.dumps(supervised), env=environment)
    assert "The tracker" not in shown, shown
    losses, run = pytest.approx([record["loss"] for record in read_log()]), tmp_path / "run"

    assert [
        e.value for e in EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train/loss")
    ] == losses
    assert [
        row["train/loss"] for path in sorted(run.rglob("*.wandb")) for row in wandb_history(path)
    ] == losses
    for source in (tmp_path / "trackio/burnish.db", run / "tensorboard"):
        (log,) = read_logs([source])
        assert (log["loss"].values.tolist(), log.steps.tolist()) == (losses, [1, 2, 3, 4])
    assert not any(b"k" * 40 in path.read_bytes() for path in run.rglob("*") if path.is_file())


def test_a_tracker_that_is_missing_fails_or_hangs_costs_only_itself(supervised, monkeypatch, capsys):
    def fails(run, records):
        raise ConnectionError(f"{next(records)['step']} refused for secret-key")

    release = threading.Event()
    monkeypatch.setenv("WANDB_API_KEY", "secret-key")
    monkeypatch.setitem(sys.modules, "trackio", None)
    monkeypatch.setitem(trackers._SENDERS, "wandb", fails)
    monkeypatch.setitem(trackers._SENDERS, "tensorboard", lambda *_: release.wait())
    monkeypatch.setattr(trackers, "_PATIENCE", 0.1)
    assert burnish.train(supervised, trackers=["trackio", "tensorboard", "wandb"]).steps == 4
    release.set()
    shown = capsys.readouterr().out
    assert all(
        text in shown for text in ("extra 'trackio'", "1 refused for ***", "'tensorboard' has not finished")
    )
