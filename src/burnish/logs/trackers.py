"""Sends records to trackio, TensorBoard and W&B. Each has a thread, so none can stop or slow a run."""

import os
import queue
import re
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, Self

from burnish.errors import describe
from burnish.logs.layouts import for_trackers
from burnish.logs.records import Record

_PATIENCE = 60  # seconds for the trackers to finish, once the run has


class Tracked(NamedTuple):
    folder: Path
    settings: dict[str, Any]  # as they are stored
    step: int  # above 0, the run is being resumed


class Trackers:
    def __init__(self, names: Iterable[str], run: Tracked, warn: Callable[[str], None]) -> None:
        self._run, self._warn = run, warn
        self._queues: dict[str, queue.SimpleQueue[Record | None]] = {
            name: queue.SimpleQueue() for name in names
        }
        self._threads = [
            threading.Thread(target=self._serve, args=[name], name=name, daemon=True) for name in self._queues
        ]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        for records in list(self._queues.values()):
            records.put(None)
        deadline = time.monotonic() + (5 if kind else _PATIENCE)
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                self._warn(f"The tracker '{thread.name}' has not finished, and may lack the last records.")

    def send(self, record: Record) -> None:
        for records in list(self._queues.values()):
            records.put(record)

    def _serve(self, name: str) -> None:
        try:
            _SENDERS[name](self._run, iter(self._queues[name].get, None))
        except (Exception, SystemExit) as error:
            del self._queues[name]
            reason = without_secrets(describe(error))
            advice = f" Install Burnish with its extra '{name}'." if isinstance(error, ImportError) else ""
            self._warn(f"The tracker '{name}' failed ({reason}), and the run goes on without it.{advice}")


def without_secrets(text: str) -> str:
    for name in ("WANDB_API_KEY", "HF_TOKEN"):
        text = text.replace(os.environ.get(name) or "\0", "***")
    return text


def _tensorboard(tracked: Tracked, records: Iterable[Record]) -> None:
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    with closing(EventFileWriter(str(tracked.folder / "tensorboard"))) as writer:
        # This hides what an earlier process sent for the steps that are about to be done again.
        writer.add_event(
            Event(
                wall_time=time.time(), step=tracked.step + 1, session_log=SessionLog(status=SessionLog.START)
            )
        )
        for record in records:
            values = [
                Summary.Value(tag=tag, simple_value=value) for tag, value in for_trackers(record).items()
            ]
            writer.add_event(
                Event(wall_time=record["timestamp"], step=record["step"], summary=Summary(value=values))
            )
            writer.flush()


def _trackio(tracked: Tracked, records: Iterable[Record]) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import trackio

    run = trackio.init(
        os.environ.get("TRACKIO_PROJECT", "burnish"),
        name=tracked.folder.name,
        config=tracked.settings,
        resume="allow" if tracked.step else "never",
        embed=False,
    )
    for record in records:
        run.log(for_trackers(record), step=record["step"])
    run.finish()


def _wandb(tracked: Tracked, records: Iterable[Record]) -> None:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    folder = tracked.folder
    saved = folder / "wandb" / "id"
    if not tracked.step or not saved.is_file() or not re.fullmatch(r"\w+", saved.read_text()):
        saved.parent.mkdir(exist_ok=True)
        saved.write_text(os.urandom(6).hex())
    # It gets the metrics and the settings, and not the console, the command line or the code.
    private = wandb.Settings(
        console="off", silent=True, x_disable_meta=True, disable_git=True, save_code=False, login_timeout=1
    )
    with wandb.init(
        project=os.environ.get("WANDB_PROJECT", "burnish"),
        name=os.environ.get("WANDB_NAME", folder.name),
        id=saved.read_text(),
        resume="allow",
        dir=folder,
        config=tracked.settings,
        settings=private,
    ) as run:
        if run.disabled:
            raise RuntimeError("it is not logged in: set WANDB_API_KEY, or WANDB_MODE=offline")
        for record in records:
            run.log(for_trackers(record), step=record["step"], commit=True)


_SENDERS = {"tensorboard": _tensorboard, "trackio": _trackio, "wandb": _wandb}
