"""How much a micro-batch and a decode batch may hold, from the memory that is really free."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from burnish.core.sequences import TokenSequence

# The least and the most tokens in a micro-batch. Below the first, recomputing is quicker than splitting
# further. Beyond the second, nothing is gained.
_TOKENS = {"cpu": (256, 1024)}
_TOKENS_ELSEWHERE = (2048, 16384)
_ROWS = {"cpu": 64}
_ROWS_ELSEWHERE = 256
PROMPT_SHARE = 256  # tokens of the cache that a completion is taken to need for its prompt and observations
_USABLE = 0.5  # of the free memory. The rest is for gradients in flight, logits and fragmentation


@dataclass
class Budget:
    tokens_per_pass: int
    decode_rows: int
    kept_tokens: float = math.inf  # a larger micro-batch keeps only each layer's input
    sampler_copy: bool = False

    @property
    def prefill_tokens(self) -> int:
        """The prompts that a decode batch may read at once."""
        return 2 * self.tokens_per_pass

    @property
    def paged_tokens(self) -> int:
        """The prompts that a paged cache may hold, since it takes in more as it goes."""
        return max(self.prefill_tokens, self.decode_rows * PROMPT_SHARE)

    @property
    def sizes(self) -> dict[str, int]:
        """The part that decides how a step rounds."""
        return {
            "tokens_per_pass": self.tokens_per_pass,
            "decode_rows": self.decode_rows,
            "sampler_copy": self.sampler_copy,
        }


def most(device: torch.device) -> Budget:
    return Budget(_TOKENS.get(device.type, _TOKENS_ELSEWHERE)[1], _ROWS.get(device.type, _ROWS_ELSEWHERE))


def fitted(device: torch.device, free: float, bytes_per_token: float, bytes_per_row: float) -> Budget:
    """Sizes are powers of two, so that a little more or less memory seldom changes how a run rounds."""
    tokens, rows = (max(_USABLE * free / max(size, 1), 1) for size in (bytes_per_token, bytes_per_row))
    least, largest = _TOKENS.get(device.type, _TOKENS_ELSEWHERE)[0], most(device)
    return Budget(
        min(max(1 << int(math.log2(tokens)), least), largest.tokens_per_pass),
        min(1 << int(math.log2(rows)), largest.decode_rows),
        tokens,
    )


def widened(budget: Budget, free: float, bytes_per_row: float) -> Budget:
    """For a model that only decodes, over many prompts: as large a batch as on a GPU, if it fits."""
    rows = min(1 << int(math.log2(max(_USABLE * free / max(bytes_per_row, 1), 1))), _ROWS_ELSEWHERE)
    factor = max(rows // budget.decode_rows, 1)  # more rows bring more prompts to read together
    return replace(
        budget, tokens_per_pass=budget.tokens_per_pass * factor, decode_rows=budget.decode_rows * factor
    )


def activation_bytes(score: Callable[[list[TokenSequence]], Any]) -> float:
    """What the backward pass keeps for a token. Two lengths are tried, so that the weights cancel."""

    def kept(length: int) -> int:
        storages: dict[int, Tensor] = {}

        def keep(tensor: Tensor) -> None:
            # Held, so that no address is used twice.
            storages[tensor.untyped_storage().data_ptr()] = tensor.detach()

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.zeros(0)):
            score([TokenSequence(tuple(range(length + 1)), range(1, length + 1))])
        return sum(tensor.untyped_storage().nbytes() for tensor in storages.values())

    return (kept(12) - kept(4)) / 8


def cache_bytes(config: Any, dtype: torch.dtype) -> int:
    """A token's keys and values. It is a guess for a model that is not a plain transformer."""
    config = config.get_text_config()
    if config.is_heterogeneous:
        widths = [layer.num_key_value_heads * layer.head_dim for layer in config.per_layer_config]
        return int(2 * sum(widths) * dtype.itemsize)
    width = getattr(config, "hidden_size", 4096)
    with suppress(AttributeError, TypeError):
        width = config.num_key_value_heads * (
            getattr(config, "head_dim", None) or width // config.num_attention_heads
        )
    return int(2 * getattr(config, "num_hidden_layers", 32) * width * dtype.itemsize)


def free_bytes(device: torch.device, sharers: int) -> float:
    """`sharers` is how many ranks draw on this host's memory."""
    if device.type == "cuda":
        return (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    free = min([psutil.virtual_memory().available, *container_free_bytes()]) / sharers
    if device.type == "mps":
        return min(free, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return float(free)


def container_free_bytes(root: Path = Path("/")) -> Iterator[int]:
    """What each of this process's control groups has left. Cached files that are idle count as free."""
    names = {
        "": ("memory.max", "memory.current", "inactive_file"),
        "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),  # version 1
    }
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, kind, path = line.split(":", 2)
            for group in (Path(path), *Path(path).parents) if kind in names else ():
                folder, (limit, used, idle) = (
                    root / "sys/fs/cgroup" / kind / str(group).lstrip("/"),
                    names[kind],
                )
                with suppress(OSError, ValueError):  # such as a limit of "max"
                    counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield (
                        int((folder / limit).read_text())
                        - int((folder / used).read_text())
                        + int(counts.get(idle, 0))
                    )
