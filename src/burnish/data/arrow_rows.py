"""Reads Parquet files and the data sets of the `datasets` library, on the hub or on disk."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from burnish.config.schema import HubSource
from burnish.errors import InputError, describe, suggest
from burnish.files.tables import without_nulls

_BATCH = 256
_SPLITS = {"train": ("train",), "eval": ("validation", "test", "eval", "dev")}


class LabelledRecord(dict[str, Any]):
    """A row of a data set that stores classes as numbers. `class_names` has those cells with their names."""

    class_names: dict[str, Any]


def read_parquet(file: IO[bytes], name: str) -> Iterator[tuple[str, Any]]:
    import pyarrow
    from pyarrow import parquet

    try:
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        about = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        maps = [field.name for field in table.schema_arrow if pyarrow.types.is_map(field.type)]
        rows = (row for batch in table.iter_batches(_BATCH) for row in batch.to_pylist())
        yield from _records(rows, name, about.get("info", {}).get("features") or {}, maps)
    except (pyarrow.ArrowException, ValueError) as error:
        raise InputError(f"{name} is not a whole Parquet file ({describe(error)}). Copy it again.") from None


def read_table(dataset: Any, name: str) -> Iterator[tuple[str, Any]]:
    """A streamed data set may not know its features."""
    return _records(dataset, name, dataset.features.to_dict() if dataset.features else {})


def _records(
    rows: Iterable[dict[str, Any]], name: str, features: Mapping[str, Any], maps: Iterable[str] = ()
) -> Iterator[tuple[str, Any]]:
    classes = {column: feature for column, feature in features.items() if "ClassLabel" in str(feature)}
    for number, row in enumerate(rows, 1):
        record = LabelledRecord((column, without_nulls(_as_written(value))) for column, value in row.items())
        record.class_names = {c: _with_names(record[c], classes[c]) for c in classes if c in record}
        record.class_names |= {c: dict(record[c]) for c in maps if record[c] is not None}  # and not pairs
        yield f"{name}, row {number}", record


def _with_names(value: Any, feature: Any) -> Any:
    """`feature` is as the `datasets` library stores it. A class of -1 means that the row has none."""
    if isinstance(feature, list):  # the older way to write a list
        feature = {"_type": "List", "feature": feature[0]}
    if not isinstance(feature, dict):
        return value
    if feature.get("_type") == "ClassLabel" and isinstance(value, int):
        return feature["names"][value] if 0 <= value < len(feature["names"]) else None
    inner = feature.get("feature", feature) if "_type" in feature else feature
    if isinstance(value, list):
        return [_with_names(item, inner) for item in value]
    if isinstance(value, dict):
        return {key: _with_names(item, inner.get(key)) for key, item in value.items()}
    return value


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
