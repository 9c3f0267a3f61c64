"""The starting weights of a model that was passed in memory.

A run needs them as files, to resume from and to compare with. Those are the model's own files if it still
equals them, and otherwise a copy in the run's folder.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from burnish.config.stored import stored_settings
from burnish.errors import InputError
from burnish.logs.files import as_os_error, new_folder
from burnish.logs.run_folder import START, START_BASE
from burnish.model.loading.checksums import fingerprint, matches_its_files
from burnish.model.loading.in_memory import LoadedModel
from burnish.model.loading.refusals import check_storable
from burnish.training.build import computing

_MARK = "fingerprint.txt"  # beside each copy


class _Run(NamedTuple):
    """Tells a run from a later one in the same folder that began otherwise."""

    folder: Path
    model: str
    mark: str | None  # of the copy, if `model` names one
    has_lora: bool


# For each set of weights that a run of this process left in a model, the runs that led to it.
_LINEAGE: dict[str, set[_Run]] = {}


class LoadedStart:
    """`name` is the run's `model` setting."""

    def __init__(self, loaded: LoadedModel, folder: Path, has_lora: bool) -> None:
        check_storable(loaded.model)
        self._loaded, self._folder, copy = loaded, folder, str(folder / START)
        self.fingerprint, self._template = fingerprint(loaded.model), loaded.tokenizer.chat_template
        self._runs = set(_LINEAGE.get(self.fingerprint, ()))
        self.name: str = (stored_settings(folder) or {}).get("model", "")
        mark = _mark(folder / START) if self.name == copy else None
        # After a run the model no longer holds its start, and the same call again must still resume it.
        self._is_trained = _Run(folder, self.name, mark, has_lora) in self._runs
        if self._is_trained:
            return
        # Weights that train are read back from their files in fp32, so those must match to the last bit.
        self._own_files = own = matches_its_files(loaded.model, may_be_rounded=has_lora)
        self.name = loaded.equals = own if own and not loaded.has_adapter and not mark else copy
        self._runs.add(_Run(folder, self.name, self.fingerprint if self.name == copy else None, has_lora))

    def store(self, name: str, is_new: bool) -> None:
        """Write the copy, if the stage whose `model` is `name` starts from one."""
        loaded, start = self._loaded, self._folder / START
        if name != str(start) or self._is_trained:
            return
        if not is_new:
            if _mark(start) != self.fingerprint:
                raise InputError(
                    f"{self._folder} holds a run that began from other weights than this model has. "
                    "Pass the model as it was then, or set a new output."
                )
        elif not loaded.has_adapter:
            self._write(start, loaded.save_base)
        elif self._own_files == name:
            raise InputError(f"The model was loaded from {start}, which would be replaced. Set a new output.")
        else:
            if not self._own_files:
                self._write(self._folder / START_BASE, loaded.save_base)
            base = self._own_files or str(self._folder / START_BASE)
            self._write(start, partial(loaded.save_adapter, base=base, is_copy=not self._own_files))

    def finish(self) -> None:
        """Once the model has been handed back."""
        if (trained := fingerprint(self._loaded.model)) != self.fingerprint:
            _LINEAGE.setdefault(trained, set()).update(self._runs)
        elif not self._is_trained:  # a plain template belongs only with weights that were trained on it
            self._loaded.tokenizer.chat_template = self._template

    def _write(self, path: Path, save: Callable[[Path], None]) -> None:
        if path.exists() and not _mark(path):
            raise InputError(f"{path} is not part of a Burnish run. Set output to a new or empty folder.")
        with computing(self._folder), new_folder(path) as folder, as_os_error():
            save(folder)
            self._loaded.tokenizer.save_pretrained(folder)
            (folder / _MARK).write_text(self.fingerprint)


def _mark(folder: Path) -> str | None:
    """The fingerprint of the model that is stored there, if one is."""
    return (folder / _MARK).read_text() if (folder / _MARK).is_file() else None
