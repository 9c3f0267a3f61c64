"""CUDA graphs for decoding. A step is thousands of small kernels, and Python cannot launch them as fast as
a GPU runs them. So a step is recorded once, and replayed whenever its shapes come again.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class _Recorded(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


class GraphRunner:
    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._last: torch.cuda.CUDAGraph | None = None
        self._scope: object = None
        self._graphs: dict[tuple[torch.Size, ...], _Recorded | None] = {}  # None if it has been seen once

    def __call__(self, work: Callable[..., Tensor], inputs: Sequence[Tensor], scope: object) -> Tensor:
        """`work` on the inputs, which are moved to the device. The result holds until the next call.

        A graph knows tensors by their addresses, so `scope` must change if any other that `work` reads moves.
        """
        if scope != self._scope:
            self._scope, self._graphs = scope, {}
        shapes = tuple(tensor.shape for tensor in inputs)
        if recorded := self._graphs.get(shapes):
            for kept, tensor in zip(recorded.inputs, inputs, strict=True):
                kept.copy_(tensor, non_blocking=True)
        else:
            moved = [tensor.to(self._device) for tensor in inputs]
            if shapes not in self._graphs:  # they may never come again, and libraries must have run once
                self._graphs[shapes] = None
                return work(*moved)
            try:
                recorded = self._graphs[shapes] = self._record(work, moved)
            except torch.OutOfMemoryError:  # while it records, the allocator cannot free what it has cached
                torch.cuda.empty_cache()
                return work(*moved)
        recorded.graph.replay()
        return recorded.output

    def can_record(self, work: Callable[..., Tensor], inputs: Sequence[Tensor]) -> bool:
        """Not if the host reads a result on the way, as some expert routers and rotary embeddings do."""
        moved, mode = [tensor.to(self._device) for tensor in inputs], torch.cuda.get_sync_debug_mode()
        work(*moved)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.cuda.set_sync_debug_mode("error")  # raises before CUDA would, and so leaves it sound
            try:
                self._record(work, moved)
            except RuntimeError:
                return False
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        return True

    def _record(self, work: Callable[..., Tensor], inputs: list[Tensor]) -> _Recorded:
        """`torch.cuda.graph` would also empty the allocator's cache, which takes longer than all this."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            # The graphs share their memory, as one runs at a time. Rewards may use the GPU on other threads.
            graph.capture_begin(self._last.pool() if self._last else None, capture_error_mode="thread_local")
            try:
                output = work(*inputs)
            finally:
                graph.capture_end()
        self._last = graph
        return _Recorded(graph, inputs, output)
