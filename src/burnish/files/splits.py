"""Tells by name which files, sheets or keys are for training, and which are held out."""

import re
from collections.abc import Collection

# The words of the `datasets` library, and a few that it misses. A word ends at anything but a letter.
_WORDS = {
    "train": "train|training",
    "validation": "validation|validate|valid|val|dev|evaluation|evals?",
    "test": "tests?|testing|devtest|h[oe]ld[-_ ]?out",
}
_PATTERNS = {
    split: re.compile(rf"(?<![a-z])(?:{words})(?:(?:data)?sets?|data|split)?(?![a-z])")
    for split, words in _WORDS.items()
}


def split_of(name: str) -> str | None:
    """One of "train", "validation" and "test", or None. In a path, any part that is held out decides."""
    *folders, last = map(_splits_in, name.split("/"))
    # A folder such as `train_test_split` says nothing about the files in it.
    named = [*last, *(splits[0] for splits in reversed(folders) if len(splits) == 1)]
    return next((split for split in named if split != "train"), "train" if named else None)


def is_held_out(name: str) -> bool:
    return split_of(name) in ("validation", "test")


def of_role(names: Collection[str], role: str) -> list[str]:
    """Training takes all that is not held out. Evaluation takes validation, or else test, or else all."""
    if role == "train":
        return [name for name in names if not is_held_out(name)]
    choices = ([name for name in names if split_of(name) == split] for split in ("validation", "test"))
    return next(filter(None, choices), list(names))


def are_splits(keys: Collection[object]) -> bool:
    """Whether these are the keys of `{"train": ..., "test": ...}`, and not columns such as `test_cases`."""
    return bool(keys) and all(
        any(pattern.fullmatch(str(key).lower().replace("_", "")) for pattern in _PATTERNS.values())
        for key in keys
    )


def _splits_in(part: str) -> list[str]:
    words = re.sub(
        r"(?<=[a-z])(?=[A-Z])(?!Eval)", " ", part
    ).lower()  # `myTest` is a split, `HumanEval` a name
    return [split for split, pattern in _PATTERNS.items() if pattern.search(words)]
