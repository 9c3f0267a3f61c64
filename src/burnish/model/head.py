"""Hidden states to log-probabilities, a chunk of rows at a time, so that all logits never exist at once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from burnish.model.attention import Unsupported
from burnish.model.engine import autocast
from burnish.model.linears import Linear
from burnish.model.matmul import Matmul

_CHUNK_LOGITS = {"cpu": 7_000_000}  # 28 MB in fp32, which the allocator still reuses
_CHUNK_LOGITS_ELSEWHERE = 128_000_000


class Head:
    """A model's output layer, with the scaling and soft-capping that its config declares."""

    def __init__(self, layer: nn.Module | None, config: Any, dtype: torch.dtype, matmul: Matmul) -> None:
        if type(layer) is not nn.Linear:
            raise Unsupported("its output layer is not a plain linear layer")
        self.linear, self.dtype = Linear(layer, layer, matmul), dtype
        self._scale = (getattr(config, "logit_scale", None) or 1) / (
            getattr(config, "logits_scaling", None) or 1
        )
        self._cap: float | None = getattr(config, "final_logit_softcapping", None)

    @property
    def chunk_rows(self) -> int:
        weight = self.linear.weight
        return max(1, _CHUNK_LOGITS.get(weight.device.type, _CHUNK_LOGITS_ELSEWHERE) // len(weight))

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] to [rows, vocabulary] in fp32, as the model's own forward pass gives them."""
        with autocast(hidden.device, self.dtype):
            return self._shaped(self.linear.layer(hidden))

    def log_probs(
        self,
        hidden: Tensor,
        targets: Tensor,
        temperature: float,
        candidates: Sequence[Tensor] | None,
        stats: list[Tensor] | None = None,
    ) -> Tensor:
        """The log-probability of each row's target. Differentiable. `stats` collects `token_stats`."""
        wants_grad = torch.is_grad_enabled()
        weight, bias = self.linear.weight, self.linear.base.bias
        result: Tensor = _LogProbs.apply(
            hidden.to(self.dtype), weight, bias, self, targets, temperature, candidates, stats, wants_grad
        )
        return result

    def chunk(
        self,
        raw: Tensor,
        targets: Tensor,
        temperature: float,
        candidates: Sequence[Tensor] | None,
        slope: bool,
        stats: list[Tensor] | None,
    ) -> tuple[Tensor, Tensor]:
        """Target log-probs and, if `slope`, their gradient by the `raw` output [rows, vocabulary]."""
        logits = self._shaped(raw)
        cap_slope = 1 - (logits / self._cap).square_() if self._cap and slope else None
        mean_logits = None if stats is None else logits.mean(-1)
        log_probs = log_distribution(logits, temperature, candidates, overwrite=True)
        chosen = log_probs.gather(1, targets[:, None])
        if stats is not None and mean_logits is not None:
            stats.append(token_stats(mean_logits, log_probs, chosen[:, 0]))
        if not slope:
            return chosen[:, 0], chosen[:0]
        gradient = log_probs.exp_().scatter_(1, targets[:, None], chosen.expm1())  # p - onehot
        if cap_slope is not None:
            gradient *= cap_slope
        return chosen[:, 0], torch.mul(gradient, -self._scale / temperature, out=raw)

    def _shaped(self, raw: Tensor) -> Tensor:
        logits = raw.float()
        if self._scale != 1:
            logits *= self._scale
        return logits.div_(self._cap).tanh_().mul_(self._cap) if self._cap else logits


def log_distribution(
    logits: Tensor, temperature: float, candidates: Sequence[Tensor] | None = None, overwrite: bool = False
) -> Tensor:
    """The one definition of the policy: tempered logits, normalised over each row's candidates or all ids."""
    if temperature != 1:
        logits = logits.div_(temperature) if overwrite else logits / temperature
    if candidates is not None:
        rows = torch.repeat_interleave(torch.tensor([len(ids) for ids in candidates]))
        excluded = torch.ones_like(logits, dtype=torch.bool)
        excluded[rows.to(logits.device), torch.cat(list(candidates)).to(logits.device)] = False
        logits = logits.masked_fill(excluded, -torch.inf)
    return (
        torch.log_softmax(logits, -1, out=logits) if overwrite and logits.is_cpu else logits.log_softmax(-1)
    )


@torch.no_grad()
def token_stats(mean_logits: Tensor, log_probs: Tensor, chosen: Tensor) -> Tensor:
    """[rows, 3]: the mean logit, the entropy, and 1 where the chosen token is the likeliest."""
    entropy = -log_probs.exp().mul_(log_probs).nansum(-1)  # an impossible token gives 0 * -inf
    return torch.stack([mean_logits, entropy, (chosen >= log_probs.amax(-1)).float()], 1)


class _LogProbs(torch.autograd.Function):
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
        targets: Tensor,
        temperature: float,
        candidates: Sequence[Tensor] | None,
        stats: list[Tensor] | None,
        wants_grad: bool,
    ) -> Tensor:
        def chunk(
            rows: slice, states: Tensor, matrix: Tensor, slope: bool, stats: list[Tensor] | None = None
        ) -> tuple[Tensor, Tensor]:
            offset = head.linear.base.bias
            raw = linear(states[rows], matrix, None if offset is None else offset.to(head.dtype))
            return head.chunk(raw, targets[rows], temperature, candidates and candidates[rows], slope, stats)

        linear, matrix = head.linear.matmul.linear, weight.to(head.dtype)
        ctx.head, ctx.chunk = head, chunk
        ctx.slices = [
            slice(start, start + head.chunk_rows) for start in range(0, len(hidden), head.chunk_rows)
        ]
        ctx.trains = any(ctx.needs_input_grad[1:3])
        jacobian = torch.empty_like(hidden) if wants_grad and not ctx.trains else None
        log_probs = hidden.new_empty(len(hidden), dtype=torch.float32)
        for rows in ctx.slices:
            log_probs[rows], gradient = chunk(rows, hidden, matrix, jacobian is not None, stats)
            if jacobian is not None:
                jacobian[rows] = linear(gradient, matrix.T, None)
        ctx.save_for_backward(hidden if ctx.trains else jacobian)
        return log_probs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (saved,) = ctx.saved_tensors
        unused = (None,) * 6
        if not ctx.trains:
            return saved * grad[:, None], None, None, *unused
        layer: Linear = ctx.head.linear  # sharded weights have been gathered anew since the forward pass
        matrix = layer.weight.to(saved.dtype)
        grad_hidden, grad_weight = torch.empty_like(saved), torch.zeros_like(matrix, dtype=torch.float32)
        grad_bias = None if layer.base.bias is None else grad_weight.new_zeros(len(matrix))
        for rows in ctx.slices:
            gradient = ctx.chunk(rows, saved, matrix, True)[1].mul_(grad[rows, None])
            grad_hidden[rows] = layer.matmul.linear(gradient, matrix.T, None)
            if saved.dtype == torch.float32:
                grad_weight.addmm_(gradient.T, saved[rows])
            else:  # the sum over chunks must not round
                grad_weight += gradient.T @ saved[rows]
            if grad_bias is not None:
                grad_bias += gradient.sum(0, dtype=torch.float32)
        return grad_hidden, grad_weight, grad_bias, *unused
