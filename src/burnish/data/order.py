"""Which rows a step trains on: a function of the seed and the step alone, so a resume needs no state."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


def batch_rows(seed: int, batch: int, size: int, rows: int) -> list[int]:
    """The rows of the batch'th batch, counted from 0.

    Each epoch is a fresh shuffle. A batch runs on into the next epoch, so none is short.
    """
    draws = range(batch * size, (batch + 1) * size)
    return [int(_shuffle(seed, draw // rows, rows)[draw % rows]) for draw in draws]


@lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, rows: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(rows)
