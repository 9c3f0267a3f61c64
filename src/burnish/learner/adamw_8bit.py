"""bitsandbytes' AdamW, whose two moments take a byte each, with a state that safetensors can hold."""

from collections.abc import Iterable
from typing import Any

import bitsandbytes
from torch import Tensor


class AdamW8bit(bitsandbytes.optim.AdamW8bit):  # type: ignore[misc]
    """The moments of `embeddings` stay in fp32. Most of their rows have no gradient in most steps, and a
    second moment that has been rounded to 0 would then make an update of any size.
    """

    def __init__(self, groups: list[dict[str, Any]], embeddings: Iterable[Tensor], **settings: Any) -> None:
        super().__init__(groups, **settings)
        self._embeddings = set(embeddings)

    def get_config(self, gindex: int, pindex: int, group: dict[str, Any]) -> dict[str, Any]:
        bits = 32 if group["params"][pindex] in self._embeddings else 8
        return {**super().get_config(gindex, pindex, group), "optim_bits": bits}

    def init_state(self, group: dict[str, Any], p: Tensor, gindex: int, pindex: int) -> None:
        super().init_state(group, p, gindex, pindex)
        state = self.state[p]
        for key in state.keys() & {"qmap1", "qmap2"}:  # safetensors refuses tensors that share memory
            state[key] = state[key].clone()

    def update_step(self, group: dict[str, Any], p: Tensor, gindex: int, pindex: int) -> None:
        self.state[p]["step"] = int(self.state[p]["step"])  # a checkpoint holds it as a tensor
        super().update_step(group, p, gindex, pindex)
