"""Greedy answers to held-out prompts, before and after training. They are kept in eval.json."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from burnish.data.prompts import Prompt
from burnish.data.rows import fingerprint
from burnish.logs.display import Display, number
from burnish.logs.files import read_json, to_json, write_text
from burnish.methods.grpo import Grpo
from burnish.methods.rollout import length_metrics, sample_records
from burnish.rewards.base import TrainerState


class HeldOut:
    def __init__(self, run: Path, prompts: Sequence[Prompt], display: Display) -> None:
        self._path, self._prompts, self._display = run / "eval.json", prompts, display
        self._results: dict[str, Any] = {"data": fingerprint([prompt.row for prompt in prompts])}

    def restore(self) -> None:
        """Take up the stored results, unless they are for other rows."""
        stored = read_json(self._path) if self._path.is_file() else None
        if stored and (not self._prompts or stored.get("data") == self._results["data"]):
            self._results = stored

    def forget(self, when: str) -> None:
        self._results.pop(when, None)

    def needs(self, when: str, step: int) -> bool:
        return bool(self._prompts) and self._results.get(when, {}).get("step") != step

    def measure(self, when: str, method: Grpo, state: TrainerState) -> None:
        """`when` is "before" or "after". Nothing is written until `save`."""
        self._display.note(f"Answering {len(self._prompts)} held-out prompts {when} training.", "dim")
        completions, batch, scores = method.greedy(self._prompts, state)
        for name in scores.by_reward:
            if failures := scores.failures(name):
                self._display.warn(
                    f"The reward '{name}' failed on {len(failures)} of {len(completions)} held-out "
                    f"completions: {failures[0].reason}. They are left out of its mean."
                )
        metrics = scores.metrics() | length_metrics(completions)
        first = next(iter(scores.by_reward))
        if set(scores.values(first)) <= {0, 1}:
            metrics["accuracy"] = metrics[f"rewards/{first}/mean"]
        self._results[when] = {
            "step": state.global_step,
            "metrics": metrics,
            "samples": sample_records(batch, scores),
        }

    def save(self) -> None:
        if "before" in self._results:
            write_text(self._path, to_json(self._results, indent=1) + "\n")
        else:
            self._path.unlink(missing_ok=True)  # left by an attempt that kept no weights

    def metrics(self, when: str) -> dict[str, float | None] | None:
        return self._results[when]["metrics"] if self._prompts else None

    def show(self) -> None:
        if not self._prompts:
            return
        before, after = self._results["before"], self._results["after"]
        names = list(after["samples"][0]["rewards"])
        lines = {f"rewards/{name}/mean": (f"reward '{name}'", ".2f") for name in names}
        if "accuracy" in before["metrics"] and "accuracy" in after["metrics"]:
            lines[f"rewards/{names[0]}/mean"] = f"accuracy ('{names[0]}')", ".2f"
        lines |= {
            "completions/mean_length": ("length", ".1f"),
            "completions/clipped_ratio": ("cut off", ".0%"),
        }
        width = max(len(label) for label, _ in lines.values())
        self._display.note(f"\nHeld-out, greedy, {len(self._prompts)} prompts (before -> after):", "bold")
        for key, (label, style) in lines.items():
            was, now = (number(side["metrics"][key], style) for side in (before, after))
            self._display.note(f"  {label:<{width}}  {was:>5} -> {now}")
        self._display.note("The first of them:", "bold")
        self._display.sample(before["samples"][0], "before")
        self._display.sample(after["samples"][0], "after", with_prompt=False)
