"""A task for a small judge: someone has had bad luck, and the reply should cheer them up."""

import random
from itertools import product

_THINGS = [
    "kettle", "backpack", "lamp", "toaster", "jacket", "keyboard", "blender", "umbrella", "clock", "chair",
    "camera", "mirror", "tent", "printer", "guitar", "suitcase",
]  # fmt: skip
_TRAINED = [
    "I lost my {}.",
    "My {} broke this morning.",
    "Someone stole my {}.",
    "I paid too much for my {}.",
    "I have to sell my {}.",
    "My dog chewed my {}.",
    "My new {} has not arrived.",
    "I dropped my {} down the stairs.",
]
_HELD_OUT = [
    "I left my {} on the train.",
    "The rain ruined my {}.",
    "My brother borrowed my {} and never gave it back.",
    "The shop will not repair my {}.",
]


def train() -> list[dict[str, str]]:
    """128 messages to train on."""
    return _rows(_TRAINED)


def held_out() -> list[dict[str, str]]:
    """64 messages about other kinds of bad luck."""
    return _rows(_HELD_OUT)


def _rows(mishaps: list[str]) -> list[dict[str, str]]:
    rows = [
        {"prompt": f"{mishap.format(thing)} Say one sentence to me."}
        for mishap, thing in product(mishaps, _THINGS)
    ]
    random.Random(0).shuffle(rows)
    return rows
