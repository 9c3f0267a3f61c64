"""Results on the held-out rows, before training and after the latest step. They are kept in eval.json."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from burnish.core.metrics import Metrics
from burnish.data.prompts import Prompt
from burnish.data.rows import fingerprint
from burnish.logs.display import Display, number
from burnish.logs.files import read_json, to_json, write_text
from burnish.logs.records import reward_names
from burnish.methods.base import Evaluation, Method
from burnish.rewards.base import TrainerState
from burnish.training.plugin_state import PluginState

_SHOWN = {
    "loss": ("loss", ".4f"),
    "margin": ("margin", ".3f"),
    "length_baseline": ("accuracy by length alone", ".1%"),
    "rewards/accuracies": ("pairs moved the right way", ".0%"),
    "rewards/margins": ("margin", ".3f"),
    "mean_token_accuracy": ("token accuracy", ".1%"),
    "episodes/mean_turns": ("turns", ".1f"),
    "completions/mean_length": ("length", ".1f"),
    "completions/clipped_ratio": ("cut off", ".0%"),
}


class HeldOut:
    def __init__(
        self,
        run: Path,
        rows: Sequence[Any],
        questions: Sequence[Prompt],
        scoring: object,
        display: Display,
        plugins: PluginState,
    ) -> None:
        """`rows` are as the method takes them. If it does not answer them itself, it answers `questions`.

        `scoring` stands for the settings that score those answers, since a resumed run may change them.
        Measuring leaves the state of `plugins` as it was, or it would change what is trained.
        """
        self._path, self.rows, self._questions, self._display = run / "eval.json", rows, questions, display
        self._plugins, self._is_scored = plugins, bool(scoring)
        self.data = fingerprint(encoded.row for encoded in rows)
        if scoring:
            self.data += hashlib.sha256(to_json(scoring).encode()).hexdigest()[:8]
        self._results: dict[str, Any] = {"data": self.data}

    def restore(self) -> None:
        """Take up the stored results, unless they are for other rows."""
        stored = read_json(self._path) if self._path.is_file() else None
        if stored and (not self.rows or stored.get("data") == self.data):
            self._results = stored

    def forget(self, when: str) -> None:
        self._results.pop(when, None)

    def needs(self, when: str, step: int) -> bool:
        return bool(self.rows) and self._results.get(when, {}).get("step") != step

    def measure(self, when: str, method: Method[Any, Any], state: TrainerState) -> Metrics:
        """`when` is "before" or "after". Nothing is written until `save`."""
        time = f"after step {state.global_step}" if state.global_step else "before training"
        self._display.note(f"Evaluating on {len(self.rows):,} held-out rows {time}.", "dim")
        # Answers that are only shown are not worth a whole copy of sharded weights on each rank.
        is_answered = self._questions and (self._is_scored or not method.parts.learner.policy.is_sharded)
        with self._plugins.preserved():
            result = method.evaluate(self.rows, state)
            answers = method.answer(self._questions, state) if is_answered else Evaluation({}, [])
        for warning in result.warnings + answers.warnings:
            self._display.warn(warning)
        metrics = result.metrics | answers.metrics
        self._results[when] = {"step": state.global_step, "metrics": metrics, "samples": result.samples}
        if answers.samples:
            self._results[when]["answers"] = answers.samples
        return metrics

    def save(self) -> None:
        if "before" in self._results:
            write_text(self._path, to_json(self._results, indent=1) + "\n")
        else:
            self._path.unlink(missing_ok=True)  # left by an attempt that kept no weights

    def metrics(self, when: str) -> Metrics | None:
        return self._results[when]["metrics"] if self.rows else None

    def evaluation(self, when: str) -> Evaluation:
        return Evaluation(self._results[when]["metrics"], self._results[when]["samples"])

    def show(self) -> None:
        if not self.rows:
            return
        before, after = self._results["before"], self._results["after"]
        lines = {
            key: line for key, line in _SHOWN.items() if key in before["metrics"] and key in after["metrics"]
        }
        rewards = [
            name for name in reward_names(before["metrics"]) if f"rewards/{name}/mean" in after["metrics"]
        ]
        named = {"accuracy": ("accuracy", ".1%")} if "length_baseline" in lines else {}
        for name in rewards:
            named[f"rewards/{name}/mean"] = (f"reward '{name}'", ".2f")
            for key in before["metrics"]:
                part = key.removeprefix(f"rewards/{name}/")
                if part not in (key, "mean", "std", "failures") and key in after["metrics"]:
                    named[key] = (f"  {part}", ".2f")
        # An environment may have named a reward since the start, and then the sums do not compare.
        if len(rewards) > 1 and reward_names(before["metrics"]) == reward_names(after["metrics"]):
            named["reward"] = ("weighted sum", ".2f")
        lines = named | lines
        width = max(len(label) for label, _ in lines.values())
        how = "greedy, " if rewards else ""
        self._display.note(f"\nHeld-out, {how}{len(self.rows):,} rows (before -> after):", "bold")
        for key, (label, style) in lines.items():
            was, now = (number(side["metrics"][key], style) for side in (before, after))
            self._display.note(f"  {label:<{width}}  {was:>6} -> {now}")
        was, now = (side.get("answers", side["samples"] if rewards else ()) for side in (before, after))
        if pairs := list(zip(was, now, strict=False))[: 1 if rewards else None]:
            self._display.note("The first of them:", "bold")
        for first, second in pairs:
            self._display.answers({"before": first, "after": second}, second.get("reference"))
