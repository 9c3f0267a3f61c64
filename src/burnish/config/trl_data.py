"""Translates the data sets and mixtures of TRL, open-r1 and the alignment handbook into sources."""

from dataclasses import dataclass, field
from typing import Any

_FILE_LOADERS = ("json", "csv", "parquet", "text")


@dataclass
class Sources:
    train: list[dict[str, Any]] = field(default_factory=list)
    eval: list[dict[str, Any]] = field(default_factory=list)
    eval_split: float | None = None
    left: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def take_sources(trl: dict[str, Any]) -> Sources:
    """Removes the keys that it reads. A mixture wins over `dataset_name`, as it does there."""
    name, config = trl.pop("dataset_name", None), trl.pop("dataset_config", None)
    train, test = trl.pop("dataset_train_split", "train"), trl.pop("dataset_test_split", "test")
    if trl.get("datasets"):
        return _of_trl(trl.pop("datasets"), trl.pop("test_split_size", None), test)
    if trl.get("dataset_mixture"):
        return _of_handbook(trl.pop("dataset_mixture"))
    if trl.get("dataset_mixer"):
        splits, configs = trl.pop("dataset_splits", ["train", "test"]), trl.pop("dataset_configs", None)
        return _of_mixer(trl.pop("dataset_mixer"), splits, configs)
    return Sources([_hub(name, config, train)], [_hub(name, config, test)]) if name else Sources()


def _of_trl(entries: list[dict[str, Any]], held_out: float | None, test: str) -> Sources:
    """A `fraction` is a share of the mixture, as our weight is."""
    result = Sources(eval_split=held_out)
    for number, entry in enumerate(entries):
        given = {key: value for key, value in entry.items() if value is not None}
        path, split = given.pop("path"), given.pop("split", "train")
        sources = [_hub(path, given.pop("name", None), split)]
        if path in _FILE_LOADERS and given.keys() & {"data_files", "data_dir"}:
            files = given.pop("data_files" if "data_files" in given else "data_dir")
            files = files[split] if isinstance(files, dict) else files
            sources = [{"path": file} for file in ([files] if isinstance(files, str) else files)]
        if (fraction := given.pop("fraction", None)) is not None:
            sources = [source | {"weight": fraction / len(sources)} for source in sources]
            if len(sources) > 1:
                result.notes.append(f"The files of datasets.{number} now have equal parts of its fraction.")
        result.train += sources
        result.left += [f"datasets.{number}.{key}" for key in given]
    if any("weight" in source for source in result.train):
        result.notes.append(
            "Each fraction is now a weight. TRL ends an epoch when one data set runs out. Here an epoch is "
            "as long as all of them together, and a small one repeats, so check 'epochs' or set 'steps'."
        )
    elif len(entries) == 1 and "hub" in (only := result.train[0]) and not held_out:
        result.eval = [only | {"split": test}]
    return result


def _of_handbook(mixture: dict[str, Any]) -> Sources:
    """Its `weight` is the part of each data set that is kept, and no share of the mixture."""
    result = Sources(eval_split=mixture.get("test_split_size"))
    for number, entry in enumerate(mixture["datasets"]):
        source = _hub(entry["id"], entry.get("config"), entry.get("split", "train"))
        _add_part(result, source, 1 if entry.get("weight") is None else entry["weight"])
        result.left += [f"dataset_mixture.datasets.{number}.columns"] * bool(entry.get("columns"))
    return result


def _of_mixer(parts: dict[str, float], splits: list[str], configs: list[str] | None) -> Sources:
    """The handbook's older form. The splits for testing are kept whole."""
    result = Sources()
    for (name, part), config in zip(parts.items(), configs or [""] * len(parts), strict=True):
        for split in splits:
            if "train" in split:
                _add_part(result, _hub(name, config, split), part)
            else:
                result.eval.append(_hub(name, config, split))
    return result


def _add_part(result: Sources, source: dict[str, Any], part: float) -> None:
    if not 0 <= part <= 1:
        raise ValueError("the part of a data set to keep should be from 0 to 1")
    if 0 < part < 1:
        percent = max(1, round(100 * part))  # a split is sliced by whole percents
        source["split"] += f"[:{percent}%]"
        result.notes.append(f"Of {source['hub']}, the first {percent}% of the rows are read.")
    if part:
        result.train.append(source)


def _hub(name: str, config: str | None, split: str) -> dict[str, Any]:
    return {"hub": name} | ({"config": config} if config else {}) | {"split": split}
