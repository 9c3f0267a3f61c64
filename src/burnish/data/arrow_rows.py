"""Reads Parquet files and the data sets of the `datasets` library, on the hub or on disk."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from burnish.config.schema import HubSource
from burnish.errors import InputError, describe, suggest
from burnish.files.tables import without_nulls

_BATCH = 256
_SPLITS = {"train": ("train",), "eval": ("validation", "test", "eval", "dev")}


def read_parquet(file: IO[bytes], name: str) -> Iterator[tuple[str, Any]]:
    import pyarrow
    from pyarrow import parquet

    try:
        batches = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(_BATCH)
        yield from read_table((row for batch in batches for row in batch.to_pylist()), name)
    except (pyarrow.ArrowException, ValueError) as error:
        raise InputError(f"{name} is not a whole Parquet file ({describe(error)}). Copy it again.") from None


def read_table(rows: Iterable[dict[str, Any]], name: str) -> Iterator[tuple[str, Any]]:
    for number, row in enumerate(rows, 1):
        yield (
            f"{name}, row {number}",
            {column: without_nulls(_as_written(value)) for column, value in row.items()},
        )


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file()


def read_dataset(source: HubSource, role: str) -> Iterator[tuple[str, Any]]:
    """`role` is "train" or "eval", and chooses the split where the source names none."""
    import datasets

    try:
        if is_saved_dataset(Path(source.hub)):
            loaded = datasets.load_from_disk(source.hub)
        else:
            loaded = datasets.load_dataset(
                source.hub, source.config, split=source.split, revision=source.revision
            )
    except Exception as error:  # the hub, its client and the file formats share no narrower base
        raise InputError(
            f"data.{role}: '{source.hub}' is not a file here, and cannot be loaded as a data set "
            f"({describe(error)}). Check the path, or write {{hub: NAME, config: ..., split: ...}}. "
            "A gated data set needs HF_TOKEN in the environment."
        ) from error
    split = source.split
    if isinstance(loaded, datasets.DatasetDict):
        wanted = (split,) if split else _SPLITS[role]
        split = next((name for name in wanted if name in loaded), None)
        if split is None:
            raise InputError(
                f"data.{role}: {source.hub} has no split '{wanted[0]}'. {suggest(wanted[0], loaded)} "
                f"Name it as {{hub: {source.hub}, split: ...}}."
            )
        loaded = loaded[split]
    return read_table(loaded, f"{source.hub} ({split})" if split else source.hub)


def _as_written(value: Any) -> Any:
    """A float32 column gives 0.1 back as 0.10000000149011612."""
    is_widened = isinstance(value, float) and abs(value) < 2**24 and float(np.float32(value)) == value
    return float(str(np.float32(value))) if is_widened and len(repr(value)) > 12 else value
