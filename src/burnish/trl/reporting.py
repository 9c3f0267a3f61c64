"""How a script's run shows itself: to callbacks, in a notebook, and to the trackers in `report_to`."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from transformers.trainer_callback import CallbackHandler
from transformers.utils import is_in_notebook

from burnish.errors import describe
from burnish.logs.display import Display
from burnish.logs.records import Record
from burnish.logs.trackers import without_secrets
from burnish.trl.configs import Arguments


class Handler(CallbackHandler):  # type: ignore[misc]
    def call_event(self, *arguments: Any, **named: Any) -> Any:
        """Callbacks for older releases ask for `tokenizer`."""
        return super().call_event(*arguments, tokenizer=self.processing_class, **named)


class _NotebookDisplay(Display):
    def step(self, record: Record, samples: Sequence[dict[str, Any]], is_logged: bool) -> None:
        """transformers' bar and table show the steps."""


def _has_bar(args: Arguments) -> bool:
    return is_in_notebook() and not args.disable_tqdm


def display_for(args: Arguments, rank: int) -> Display:
    kind = _NotebookDisplay if _has_bar(args) else Display
    return kind("silent" if rank else "plain" if args.disable_tqdm or _has_bar(args) else "auto")


def progress_callbacks(args: Arguments) -> list[Any]:
    if not _has_bar(args):
        return []
    from transformers.utils.notebook import NotebookProgressCallback  # it needs IPython

    class WithReward(NotebookProgressCallback):  # type: ignore[misc]
        def on_log(self, args: Any, state: Any, control: Any, logs: Record, **others: Any) -> None:
            if "reward" in logs and args.eval_strategy == "no":  # GRPO's loss says nothing
                line = {"Step": state.global_step, "Training Loss": logs["loss"], "Reward": logs["reward"]}
                self.training_tracker.write_line(line)
            else:
                super().on_log(args, state, control, logs, **others)

    return [WithReward]


def tracker_callbacks(args: Arguments, warn: Callable[[str], None]) -> list[Any]:
    """transformers' own. One that fails is dropped, and the run goes on."""
    if not args.report_to:
        return []
    from transformers.integrations import get_reporting_integration_callbacks  # slow to import

    if args.logging_dir:
        os.environ["TENSORBOARD_LOGGING_DIR"] = os.fspath(args.logging_dir)
    failed: set[str] = set()

    def guarded(name: str, work: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        try:
            return None if name in failed else work(*given, **named)
        except Exception as error:
            failed.add(name)
            warn(
                f"The tracker '{name}' failed ({without_secrets(describe(error))}), and the run goes on "
                "without it."
            )

    callbacks = []
    for name in args.report_to:
        for kind in guarded(name, get_reporting_integration_callbacks, [name]) or ():
            if callback := guarded(name, kind):
                events = [event for event in dir(callback) if event.startswith("on_")]
                vars(callback).update({e: partial(guarded, name, getattr(callback, e)) for e in events})
                callbacks.append(callback)
    return callbacks
