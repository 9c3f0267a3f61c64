"""How a script's run shows itself: in a notebook, and to the trackers in `report_to`."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from transformers.utils import is_in_notebook

from burnish.errors import describe
from burnish.logs.display import Display
from burnish.logs.records import Record
from burnish.logs.trackers import without_secrets
from burnish.trl.configs import Arguments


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

    return [NotebookProgressCallback]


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
