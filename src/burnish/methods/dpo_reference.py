"""The starting policy's log-probabilities of each pair, computed once and kept with the checkpoints."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from burnish.core.sequences import Replies

_FILE = "reference.safetensors"


class ReferenceCache:
    """Pairs are known by their tokens, so an entry can never be taken for another row's."""

    def __init__(self, dtype: torch.dtype, is_sharded: bool) -> None:
        # Sharded weights are gathered in bf16, and so round otherwise than fp32 ones under autocast.
        self._facts = {"dtype": str(dtype) + ", sharded" * (is_sharded and dtype != torch.float32)}
        if dtype != torch.float32:
            self._facts["rounding"] = "2"  # raised by any change to how the engine rounds in bf16
        self._sums: dict[int, list[float]] = {}

    def missing(self, pairs: Sequence[Replies]) -> list[Replies]:
        return [pair for pair in pairs if _key(pair) not in self._sums]

    def put(self, pairs: Sequence[Replies], sums: Tensor) -> None:
        """`sums` is [pairs, 2]: the chosen reply's and the rejected one's."""
        self._sums.update(zip(map(_key, pairs), sums.tolist(), strict=True))

    def get(self, pairs: Sequence[Replies]) -> Tensor:
        return torch.tensor([self._sums[_key(pair)] for pair in pairs])

    def save(self, folder: Path) -> None:
        tensors = {"keys": torch.tensor(list(self._sums)), "sums": torch.tensor(list(self._sums.values()))}
        save_file(tensors, folder / _FILE, self._facts)

    def load(self, folder: Path) -> None:
        """Values from another precision are left: their rounding would look like a change of policy."""
        with safe_open(folder / _FILE, "pt") as file:
            if file.metadata() == self._facts:
                keys, sums = (file.get_tensor(name).tolist() for name in ("keys", "sums"))
                self._sums.update(zip(keys, sums, strict=True))


def _key(pair: Replies) -> int:
    tokens = [[(each.ids, each.trained) for each in reply] for reply in pair.replies]
    return int.from_bytes(hashlib.blake2b(str(tokens).encode(), digest_size=8).digest(), signed=True)
