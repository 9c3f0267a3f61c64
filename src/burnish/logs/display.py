"""Shows a run's progress: a live panel on a terminal, plain lines anywhere else."""

import math
import re
import textwrap
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from burnish.errors import shortened
from burnish.logs.progress import Progress, duration
from burnish.logs.records import Record

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SAMPLE_EVERY = 10
_TREND = "▁▂▃▄▅▆▇█"


def printable(text: str) -> str:
    """Text that cannot move the cursor, change colours or reorder the line."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


class Display:
    def __init__(self, mode: str, console: Console | None = None) -> None:
        """`mode` is the setting `display`, or "silent" to drop even warnings, which another rank gives."""
        self._console = console or Console(quiet=mode in ("none", "silent"), highlight=False)
        self._warnings = Console(stderr=True, highlight=False) if mode == "none" else self._console
        self._is_live = mode == "auto" and self._console.is_terminal and not self._console.is_dumb_terminal
        self._live: Live | None = None
        self._latest: Record = {}  # the last value of each metric
        self._shown: Sequence[tuple[str, str, str]] = ()
        self._leading: deque[float] = deque(maxlen=30)
        self._clock: deque[tuple[int, float]] = deque(maxlen=11)  # recent steps, and when they ended
        self._total = 0
        self._next_sample = 0

    def note(self, message: str, style: str = "") -> None:
        _print(self._console, message, style)

    def paragraph(self, text: str, style: str = "") -> None:
        """On a terminal, long lines are folded at spaces, and keep their indent."""
        for line in printable(text).split("\n"):
            indent = " " * (len(line) - len(line.lstrip()))
            width = min(self._console.width, 110) if self._console.is_terminal else math.inf
            self.note(
                textwrap.fill(line, int(width), subsequent_indent=indent, break_on_hyphens=False)
                if len(line) > width
                else line,
                style,
            )

    def warn(self, message: str) -> None:
        _print(self._warnings, f"warning: {message}", "yellow")

    def table(self, rows: Sequence[Sequence[str]]) -> None:
        """A header and its rows. The first column is aligned left, and the others right."""
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        for index, (name, *cells) in enumerate(rows):
            line = "  ".join([name.ljust(first), *map(str.rjust, cells, widths)])
            self.note(line, "" if index else "dim")

    @contextmanager
    def training(self, step: int, total: int, shown: Sequence[tuple[str, str, str]]) -> Iterator[None]:
        """`shown` has the label, the metric and the format of each field. The first leads the display."""
        self._total, self._shown = total, shown
        self._latest = {"step": step}
        self._clock.clear()
        self._leading.clear()
        self._clock.append((step, time.monotonic()))
        if not self._is_live:
            yield
            return
        # Drawn only when a step ends: a refresh thread would take time from a CPU run.
        with Live(self._panel(), console=self._console, auto_refresh=False) as self._live:
            yield
        self._live = None

    @contextmanager
    def progress(self, total: int, unit: str) -> Iterator[Progress]:
        if not self._is_live:
            yield Progress(total, unit, lambda line: self.note(str(line), "dim"), False)
            return
        with Live(console=self._console, auto_refresh=False, transient=True) as live:
            yield Progress(total, unit, partial(live.update, refresh=True), True)

    def step(self, record: Record, samples: Sequence[dict[str, Any]], is_logged: bool) -> None:
        self._latest |= record
        self._clock.append((record["step"], time.monotonic()))
        if (value := record.get(self._shown[0][1])) is not None and math.isfinite(value):
            self._leading.append(value)
        if self._live:
            self._live.update(self._panel(), refresh=True)
        elif is_logged:
            fields = "  ".join(f"{label} {value}" for label, value in self._fields(record))
            self.note(f"step {record['step']}/{self._total}  {fields}")
        if samples and record["step"] >= self._next_sample:
            self._next_sample = (record["step"] // _SAMPLE_EVERY + 1) * _SAMPLE_EVERY
            self.sample(samples[0])

    def sample(self, sample: dict[str, Any], label: str = "reply", with_prompt: bool = True) -> None:
        prompt = sample["prompt"] if isinstance(sample["prompt"], str) else sample["prompt"][-1]["content"]
        if with_prompt:
            self.note(f"  prompt: {_one_line(prompt)}", "dim")
        facts = [f"reward {number(sample['reward'])}"] * bool(
            sample.get("rewards") or sample["reward"] is not None
        )
        facts += ["cut off"] * (not sample["finished"])
        turns = [turn["content"] + _calls(turn) for turn in sample.get("transcript", ())]
        text = "  ->  ".join(filter(None, turns)) or sample["completion"]
        self.note(f"  {label}: {_one_line(text)}" + f"  ({', '.join(facts)})" * bool(facts), "cyan")

    def answers(self, samples: Mapping[str, dict[str, Any]], reference: object = None) -> None:
        """One prompt, and what each model that is named said to it."""
        for index, (name, sample) in enumerate(samples.items()):
            self.sample(sample, name, with_prompt=not index)
        if reference is not None:
            self.note(f"  reference: {_one_line(str(reference))}", "dim")

    def _fields(self, record: Record) -> list[tuple[str, str]]:
        (first, began), (last, ended) = self._clock[0], self._clock[-1]
        left = duration((ended - began) / (last - first) * (self._total - last)) if last > first else "-"
        return [
            (label, number(record[key], style) if key else left)
            for label, key, style in [*self._shown, ("s/step", "step_time", ".1f")]
            if not key or key in record
        ]

    def _panel(self) -> RenderableType:
        table = Table(box=None, pad_edge=False, header_style="dim")
        fields = self._fields(self._latest)
        for label, _ in fields:
            table.add_column(label, justify="right", style="bold" if label == self._shown[0][0] else "")
        table.add_row(*(value for _, value in fields))
        progress = Table.grid(padding=(0, 1))
        step = self._latest["step"]
        progress.add_row(
            f"step {step}/{self._total}", ProgressBar(self._total, step, width=28), self._trend()
        )
        return Group("", table, progress)

    def _trend(self) -> Text:
        if len(self._leading) < 2 or self._console.options.ascii_only:
            return Text()
        low, span = min(self._leading), max(self._leading) - min(self._leading) or 1
        bars = "".join(_TREND[round((value - low) / span * (len(_TREND) - 1))] for value in self._leading)
        return Text.assemble((f"{self._shown[0][0]} ", "dim"), (bars, "green"))


def number(value: float | None, style: str = ".2f") -> str:
    return "-" if value is None else format(value, style)


def _print(console: Console, message: str, style: str) -> None:
    text = printable(message).encode(console.encoding, "backslashreplace").decode(console.encoding)
    console.print(Text(text, style), soft_wrap=True)


def _calls(turn: dict[str, Any]) -> str:
    return "".join("{name}({arguments})".format(**call["function"]) for call in turn.get("tool_calls", ()))


def _one_line(text: str, limit: int = 300) -> str:
    return shortened(text.strip().replace("\n", "\\n"), limit)
