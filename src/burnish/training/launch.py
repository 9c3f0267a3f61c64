"""Finds the other ranks, if torchrun has started any. With none, torch is not imported."""

import os
from contextlib import AbstractContextManager, nullcontext

from burnish.ranks import ALONE, Ranks


def joined_ranks() -> AbstractContextManager[Ranks]:
    if os.environ.get("WORLD_SIZE", "1") in ("", "1"):
        return nullcontext(ALONE)

    from burnish.training.cluster import Cluster

    return Cluster()
