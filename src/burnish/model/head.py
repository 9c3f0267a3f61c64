"""Hidden states to log-probabilities, a chunk of rows at a time, so that all logits never exist at once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from burnish.model.engines.base import TokenScores, Unsupported, Wanted, autocast
from burnish.model.kernels.linears import Linear
from burnish.model.kernels.matmul import Matmul

Candidates = Sequence[NDArray[np.int32]]  # for each row, the ids that top-k and top-p left

_CHUNK_LOGITS = {"cpu": 7_000_000}  # 28 MB in fp32, which the allocator still reuses
_CHUNK_LOGITS_ELSEWHERE = 128_000_000
# A slope is computed before the loss's scale can reach it, so in fp16 it has a scale of its own. This one
# keeps probabilities down to 2e-10, and its product with weights below 128 cannot overflow.
_HALF_SLOPE = 256.0


@dataclass(frozen=True)
class Targets:
    """The token that each row of hidden states is asked about, and how."""

    ids: Tensor
    temperature: float
    candidates: Candidates | None
    wanted: Wanted
    top_ids: Tensor | None = None

    def __getitem__(self, rows: slice) -> "Targets":
        top_ids = None if self.top_ids is None else self.top_ids[rows]
        return replace(
            self, ids=self.ids[rows], candidates=self.candidates and self.candidates[rows], top_ids=top_ids
        )


def chunk_rows(vocabulary: int, device: torch.device) -> int:
    return max(1, _CHUNK_LOGITS.get(device.type, _CHUNK_LOGITS_ELSEWHERE) // vocabulary)


class Head:
    """A model's output layer, with the scaling and soft-capping that its config declares."""

    def __init__(self, layer: nn.Module | None, config: Any, dtype: torch.dtype, matmul: Matmul) -> None:
        if type(layer) is not nn.Linear:
            raise Unsupported("its output layer is not a plain linear layer")
        self.linear, self.dtype = Linear(layer, layer, matmul), dtype
        factor = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1
        self._scale = factor / (getattr(config, "logits_scaling", None) or 1)
        self._cap: float | None = getattr(config, "final_logit_softcapping", None)

    @property
    def chunk_rows(self) -> int:
        return chunk_rows(len(self.linear.weight), self.linear.weight.device)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] to [rows, vocabulary] in fp32, as the model's own forward pass gives them."""
        with autocast(hidden.device, self.dtype):
            return self._shaped(self.linear.layer(hidden))

    def score(self, hidden: Tensor, targets: Targets) -> TokenScores:
        weight, bias = self.linear.weight, self.linear.base.bias
        return TokenScores(
            *_Scores.apply(hidden.to(self.dtype), weight, bias, self, targets, torch.is_grad_enabled())
        )

    def chunk(self, raw: Tensor, targets: Targets, slope: bool) -> tuple[list[Tensor], list[Tensor]]:
        """The fields of `TokenScores` and, if `slope`, the gradients of the differentiable ones by the
        `raw` output [rows, vocabulary], which is overwritten. They are in units of `slope_unit`.
        """
        logits, ids = self._shaped(raw), targets.ids[:, None]
        cap_slope = 1 - (logits / self._cap).square_() if self._cap and slope else None
        mean_logit = logits.mean(-1) if targets.wanted.any else None
        logprobs = log_distribution(logits, targets.temperature, targets.candidates, overwrite=True)
        chosen = logprobs.gather(1, ids)
        values = [chosen[:, 0]]
        if mean_logit is not None:
            values += [entropy_of(logprobs), mean_logit, is_likeliest(logprobs, chosen[:, 0])]
        if targets.wanted.top:
            values += top_scores(logprobs, targets.top_ids)
        if not slope:
            return values, []

        def by_raw(falling: Tensor, out: Tensor) -> Tensor:
            """From minus the gradient by the tempered logits."""
            falling = falling if cap_slope is None else falling.mul_(cap_slope)
            return torch.mul(falling, -self._scale / targets.temperature / self.slope_unit(targets), out=out)

        others = []
        if targets.wanted.entropy_gradient:  # p (log p + H), where an impossible token gives 0 * -inf
            others.append((logprobs + values[1][:, None]).mul_(logprobs.exp()).nan_to_num_(0))
        if targets.wanted.top:
            top, top_ids = (value[:, None] for value in values[-2:])
            others.append(logprobs.exp().scatter_(1, top_ids.long(), top.expm1()))
        others = [by_raw(falling, falling).to(raw.dtype) for falling in others]
        return values, [by_raw(logprobs.exp_().scatter_(1, ids, chosen.expm1()), raw), *others]

    def slope_unit(self, targets: Targets) -> float:
        return self._scale / targets.temperature / _HALF_SLOPE if self.dtype == torch.float16 else 1.0

    def _shaped(self, raw: Tensor) -> Tensor:
        logits = raw.float()
        if self._scale != 1:
            logits *= self._scale
        return logits.div_(self._cap).tanh_().mul_(self._cap) if self._cap else logits


def log_distribution(
    logits: Tensor, temperature: float, candidates: Candidates | None = None, overwrite: bool = False
) -> Tensor:
    """The one definition of the policy: tempered logits, normalised over each row's candidates or all ids."""
    if temperature != 1:
        logits = logits.div_(temperature) if overwrite else logits / temperature
    if candidates is not None:
        rows = torch.repeat_interleave(torch.tensor([len(ids) for ids in candidates]))
        columns = torch.from_numpy(np.concatenate(candidates))
        excluded = torch.ones_like(logits, dtype=torch.bool)
        excluded[rows.to(logits.device), columns.to(logits.device)] = False
        logits = logits.masked_fill(excluded, -torch.inf)
    return (
        torch.log_softmax(logits, -1, out=logits) if overwrite and logits.is_cpu else logits.log_softmax(-1)
    )


def entropy_of(logprobs: Tensor) -> Tensor:
    """Of each row. An impossible token would give 0 * -inf, in the value or in its gradient."""
    if logprobs.requires_grad:
        return -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)
    return -logprobs.exp().mul_(logprobs).nansum(-1)


def is_likeliest(logprobs: Tensor, chosen: Tensor) -> Tensor:
    return (chosen >= logprobs.amax(-1)).float()


def top_scores(logprobs: Tensor, ids: Tensor | None) -> list[Tensor]:
    """The last two fields of `TokenScores`."""
    ids = logprobs.argmax(-1) if ids is None else ids
    return [logprobs.gather(1, ids[:, None])[:, 0], ids.float()]


class _Scores(torch.autograd.Function):
    """With a frozen head, each row's gradient by its hidden state is taken while its logits are at hand.

    A head that trains needs the loss's gradient first, so the backward pass computes its logits again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: Head,
        targets: Targets,
        wants_grad: bool,
    ) -> tuple[Tensor, ...]:
        ctx.head, ctx.targets, ctx.trains = head, targets, any(ctx.needs_input_grad[1:3])
        ctx.slices = [
            slice(start, start + head.chunk_rows) for start in range(0, len(hidden), head.chunk_rows)
        ]
        differentiable, matrix = targets.wanted.differentiable, weight.to(head.dtype)
        jacobians = [torch.empty_like(hidden) for _ in differentiable if wants_grad and not ctx.trains]
        outputs = {name: hidden.new_empty(len(hidden), dtype=torch.float32) for name in targets.wanted.fields}
        for rows in ctx.slices:
            values, slopes = head.chunk(_raw(head, hidden[rows], matrix), targets[rows], bool(jacobians))
            for output, value in zip(outputs.values(), values, strict=True):
                output[rows] = value
            for jacobian, slope in zip(jacobians, slopes, strict=True):
                jacobian[rows] = head.linear.matmul.linear(slope, matrix.T, None)
        ctx.save_for_backward(*([hidden] if ctx.trains else jacobians))
        ctx.mark_non_differentiable(*(outputs[name] for name in outputs if name not in differentiable))
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        wanted, unit = ctx.targets.wanted, ctx.head.slope_unit(ctx.targets)
        grads = tuple(grads[wanted.fields.index(name)] * unit for name in wanted.differentiable)
        if not ctx.trains:
            parts = [
                jacobian * grad[:, None] for jacobian, grad in zip(ctx.saved_tensors, grads, strict=False)
            ]
            return sum(parts[1:], parts[0]), None, None, None, None, None
        (hidden,), head = ctx.saved_tensors, ctx.head
        layer: Linear = head.linear  # sharded weights have been gathered anew since the forward pass
        matrix = layer.weight.to(hidden.dtype)
        grad_hidden, grad_weight = torch.empty_like(hidden), torch.zeros_like(matrix, dtype=torch.float32)
        grad_bias = None if layer.base.bias is None else grad_weight.new_zeros(len(matrix))
        targets = replace(ctx.targets, wanted=wanted._replace(stats=False))
        for rows in ctx.slices:
            _, slopes = head.chunk(_raw(head, hidden[rows], matrix), targets[rows], True)
            parts = [slope.mul_(grad[rows, None]) for slope, grad in zip(slopes, grads, strict=False)]
            gradient = sum(parts[1:], parts[0])
            grad_hidden[rows] = layer.matmul.linear(gradient, matrix.T, None)
            if hidden.dtype == torch.float32:
                grad_weight.addmm_(gradient.T, hidden[rows])
            else:  # the sum over chunks must not round
                grad_weight += gradient.T @ hidden[rows]
            if grad_bias is not None:
                grad_bias += gradient.sum(0, dtype=torch.float32)
        return grad_hidden, grad_weight, grad_bias, None, None, None


def _raw(head: Head, hidden: Tensor, matrix: Tensor) -> Tensor:
    bias = head.linear.base.bias
    return head.linear.matmul.linear(hidden, matrix, None if bias is None else bias.to(head.dtype))
