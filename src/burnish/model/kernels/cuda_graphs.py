"""CUDA graphs for decoding. A step is thousands of small kernels, and Python cannot launch them as fast as
a GPU runs them. So a step is recorded once, and replayed for as long as its shapes stay the same.
"""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class GraphRunner:
    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._recorded: object = None
        self._seen: object = None

    def __call__(self, work: Callable[..., Tensor], inputs: Sequence[Tensor], scope: object) -> Tensor:
        """`work` on the inputs, which are moved to the device. The result holds until the next call.

        A graph knows tensors by their addresses, so `scope` must change if any other that `work` reads moves.
        """
        key = scope, [tensor.shape for tensor in inputs]
        if key != self._recorded:
            moved = [tensor.to(self._device) for tensor in inputs]
            if key != self._seen:  # it may never come again, and libraries must have run once
                self._seen = key
                return work(*moved)
            try:
                self._record(work, moved)
            except torch.OutOfMemoryError:  # while it records, the allocator cannot free what it has cached
                torch.cuda.empty_cache()
                return work(*moved)
            self._recorded = key
        else:
            for kept, tensor in zip(self._inputs, inputs, strict=True):
                kept.copy_(tensor)
        assert self._graph
        self._graph.replay()
        return self._output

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

    def _record(self, work: Callable[..., Tensor], inputs: list[Tensor]) -> None:
        """`torch.cuda.graph` would also empty the allocator's cache, which takes longer than all this."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            # Each graph takes over the last one's memory. Rewards may be using the GPU on other threads.
            graph.capture_begin(
                self._graph.pool() if self._graph else None, capture_error_mode="thread_local"
            )
            try:
                output = work(*inputs)
            finally:
                graph.capture_end()
        self._graph, self._inputs, self._output = graph, inputs, output
