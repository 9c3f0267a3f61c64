"""A list of sources in `data.train` or `data.eval`, and how it is told from a list of rows."""

import difflib
import os
import re
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import Field, TypeAdapter, model_validator

from burnish.config.fields import ColumnTemplate, Location, NonNegative, Section

OWN_SETTINGS = ("columns", "prompt_template", "completion_template", "encoding")

_ENDS_LIKE_A_PATH = re.compile(r"[./\\:][\w*-]+/?\Z")


class Source(Section):
    """One entry of the list. The `OWN_SETTINGS` that it names replace those of `data`, even with null."""

    path: Location | None = None
    hub: Location | None = None
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    weight: NonNegative | None = None
    columns: dict[str, str] = Field(default_factory=dict)
    prompt_template: ColumnTemplate | None = None
    completion_template: ColumnTemplate | None = None
    encoding: str | None = None

    @model_validator(mode="after")
    def _names_one(self) -> Self:
        if (self.path is None) == (self.hub is None):
            raise ValueError("should have either 'path' or 'hub'")
        if self.path and (self.config or self.split or self.revision):
            raise ValueError("has 'config', 'split' or 'revision', which go with 'hub' and not with 'path'")
        return self

    def __iter__(self) -> Generator[tuple[str, Any], None, None]:
        """Only what was given, so that a stored entry still tells null from unset."""
        yield from ((key, value) for key, value in super().__iter__() if key in self.model_fields_set)

    @property
    def name(self) -> str:
        return self.path or " ".join(filter(None, (self.hub, self.config, self.split)))

    @property
    def own_settings(self) -> dict[str, Any]:
        return {key: value for key, value in self if key in OWN_SETTINGS}


class SourceList(list[Any]):
    """A list that `lists_sources` has recognised, on its way to validation."""

    def validated(self, role: str) -> tuple[Source, ...]:
        entries = [{"path": entry} if isinstance(entry, str | os.PathLike) else entry for entry in self]
        sources = TypeAdapter(tuple[Source, ...]).validate_python(entries)
        if role == "eval" and any(source.weight is not None for source in sources):
            raise ValueError("cannot have weights, since every held-out row counts once. Remove them")
        if all(source.weight == 0 for source in sources):
            raise ValueError("has a weight of 0 for every source. Raise one")
        return sources


def lists_sources(settings: Mapping[str, Any], role: str, folder: Path = Path()) -> bool:
    """Whether `data.train` or `data.eval` is a list of sources. Relative paths start at `folder`.

    Rows may have a column `path` too, for an environment or a template. Then only a weight makes a source.
    """
    data = settings["data"]
    entries = data.get(role)
    if not isinstance(entries, list | tuple) or not entries or not all(map(_may_be_source, entries)):
        return False

    def is_path(value: Any) -> bool:
        if not isinstance(value, str):
            return isinstance(value, os.PathLike)
        exists = os.path.exists(folder / value)  # noqa: PTH110  # it never raises
        return exists or bool(_ENDS_LIKE_A_PATH.search(value))

    tables = [entry for entry in entries if isinstance(entry, Mapping)]
    if not tables:
        return any(isinstance(entry, Source) or is_path(entry) for entry in entries)
    readers = f"{data.get('prompt_template')} {data.get('columns')}".lower()
    may_be_rows = settings.get("environment") or re.search(r"[{'](path|hub)[}']", readers)
    if may_be_rows and len(tables) == len(entries):
        return any("weight" in entry and is_path(entry.get("path") or entry.get("hub")) for entry in tables)
    return True


def _may_be_source(entry: Any) -> bool:
    """A key that is nearly a source's is a typing error, to be reported as one."""
    if not isinstance(entry, Mapping):
        return isinstance(entry, str | os.PathLike | Source)
    return ("path" in entry or "hub" in entry) and all(
        difflib.get_close_matches(str(key), Source.model_fields, cutoff=0.8) for key in entry
    )
