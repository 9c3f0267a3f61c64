"""The parts of a run that a caller brings ready-made, in place of those that the settings would give."""

from pathlib import Path
from typing import Any

from burnish.data.order import Encoder, Epochs
from burnish.data.row import Row
from burnish.data.rows import Rows
from burnish.methods.base import Method
from burnish.model.loading.in_memory import LoadedModel
from burnish.training.held_out import HeldOut
from burnish.training.run import Callback


class Driver(Callback):
    """This one brings nothing. `burnish.trl` has the other. It is called before the user's callbacks."""

    data: tuple[Rows, list[Row]] | None = None  # the training rows and the held-out ones
    epochs: Epochs | None = None
    reference: LoadedModel | None = None
    steers = False  # it says when to save, and whether a run that was stopped goes on
    saves_last_step = True
    how_to_resume = "The same command resumes the run."

    def attach(self, method: Method[Any, Any], encoder: Encoder[Any], held_out: HeldOut) -> None:
        """The model has its starting weights."""

    def save(self, checkpoint: Path) -> None:
        """Store what it will want on a resume."""
