"""Attention over a tree on a CPU, in one call of kernels/native/tree_attention.c for each layer."""

import ctypes
from ctypes import c_float, c_int, c_long, c_void_p
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.model.kernels.native.library import empty, readable
from burnish.model.tree import Tree


class _Tree(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("query", "key", "value", "ends", "positions", "out", "totals")),
        *((name, c_long) for name in ("queries", "nodes", "heads", "kv_heads", "dim", "value_dim", "window")),
        ("scale", c_float),
    )


class TreeKernel:
    def __init__(self, tree: Tree, kernels: ctypes.CDLL) -> None:
        self.kernels, self.lanes = kernels, c_int.in_dll(kernels, "lanes").value
        self.nodes = tree.subtree_end.long().contiguous(), tree.positions.long().contiguous()

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """[heads, queries, dim] and twice [kv heads, nodes, dim], to [queries, heads, dim] in fp32."""
        assert query.shape[1] <= key.shape[1] == value.shape[1] == len(self.nodes[0])
        window, scale = min(window or 0, key.shape[1]), scale or query.shape[-1] ** -0.5
        padded = map(self._padded, (query.transpose(0, 1), key, value))
        out: Tensor = _Attention.apply(*padded, self, window, scale)
        return out if out.shape[-1] == value.shape[-1] else out[..., : value.shape[-1]]

    def _padded(self, states: Tensor) -> Tensor:
        padding = -states.shape[-1] % (2 * self.lanes)
        return readable(F.pad(states, (0, padding)) if padding else states)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, tree: TreeKernel, window: int, scale: float
    ) -> Tensor:
        (queries, heads, _), ctx.settings = query.shape, (tree, window, scale)
        out = empty((queries, heads, value.shape[-1]))
        totals = query.new_empty(heads, queries + -queries % (2 * tree.lanes))
        _run(tree.kernels.tree_attention, ctx.settings, query, key, value, out, totals)
        ctx.save_for_backward(query, key, value, totals)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, totals), grad = ctx.saved_tensors, readable(grad)
        of_query = empty(query.shape)
        of_key, of_value = (states.new_zeros(query.shape[1], *states.shape[1:]) for states in (key, value))
        kernel = ctx.settings[0].kernels.tree_attention_backward
        _run(kernel, ctx.settings, query, key, value, grad, totals, grad, of_query, of_key, of_value)
        shared = (each.unflatten(0, (len(key), -1)).sum(1) for each in (of_key, of_value))
        return of_query, *shared, None, None, None


def _run(kernel: Any, settings: tuple[TreeKernel, int, float], *tensors: Tensor) -> None:
    (tree, window, scale), (query, key, value, out, totals, *others) = settings, tensors
    (queries, heads, dim), (kv_heads, nodes, value_dim) = query.shape, value.shape
    threads = torch.get_num_threads()
    addresses = (tensor.data_ptr() for tensor in (query, key, value, *tree.nodes, out, totals))
    fields = _Tree(*addresses, queries, nodes, heads, kv_heads, dim, value_dim, window, scale)
    scratch = query.new_empty(threads * nodes * 5 * tree.lanes)
    kernel(ctypes.addressof(fields), *(tensor.data_ptr() for tensor in (*others, scratch)), threads)
