"""Matrix products in fp32 by product.c. They are not differentiable."""

import ctypes
from ctypes import c_long, c_void_p

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.model.kernels.native.library import empty, library, readable

_DEPTH = 576  # as in the kernel


class _Term(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("x", "weight")),
        *((name, c_long) for name in ("inputs", "per_output", "per_input")),
    )


def product(
    x: Tensor, weight: Tensor, bias: Tensor | None, beside: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """As F.linear, plus the same of the two matrices `beside`, such as LoRA's."""
    if beside and beside[1].shape[1] > _DEPTH:
        return product(x, weight, bias).add_(product(*beside, None))
    if not weight.numel():
        return F.linear(x, weight, bias)
    kernels, terms, held = library(), (_Term * 2)(), list[Tensor]()
    y = empty((*x.shape[:-1], len(weight)))
    for index, (rows, matrix) in enumerate([(x, weight), beside] if beside else [(x, weight)]):
        assert (*rows.shape, len(matrix)) == (*x.shape[:-1], matrix.shape[1], y.shape[-1])
        is_usable = matrix.dtype == torch.float32 and 1 in matrix.stride()
        rows, matrix = readable(rows), matrix if is_usable else readable(matrix)
        terms[index] = _Term(rows.data_ptr(), matrix.data_ptr(), matrix.shape[1], *matrix.stride())
        held += rows, matrix
    bias = None if bias is None else readable(bias)
    addresses = ctypes.addressof(terms), None if bias is None else bias.data_ptr(), y.data_ptr()
    assert kernels
    kernels.product(*addresses, x.numel() // x.shape[-1], len(weight), torch.get_num_threads())
    return y
