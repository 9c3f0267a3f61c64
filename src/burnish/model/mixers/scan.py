"""Linear recurrences: Mamba 2, the gated delta rule, and the delta rule with a gate for each channel.

Each head's state S is a matrix [key dim, value dim]. For each token:

    S = exp(decay) * S
    S = S + rate * outer(key, value)              in Mamba 2
    S = S + rate * outer(key, value - key @ S)    in a delta rule
    output = query @ S
"""

from collections.abc import Callable
from ctypes import CDLL
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from burnish.model.kernels.native.library import readable
from burnish.model.mixers.base import OWN_KERNELS, Step
from burnish.model.mixers.segments import Forest

CHUNK = 64  # tokens that are solved together, between two states that the backward pass keeps
_GATED_CHUNK = 16  # with a gate for each channel, every pair of a chunk's tokens holds a whole key
_SHORTEST, _FUSED_LONGEST = 8, 4096  # of a segment. A fused kernel makes its own chunks
# The log of a decay is held above this. Less is as good as 0, and leads to denormals, which are slow.
_FADED = -30.0


class Inputs(NamedTuple):
    """A group of heads shares its queries and keys."""

    query: Tensor  # [..., groups, key dim]
    key: Tensor
    value: Tensor  # [..., heads, value dim]
    decay: Tensor  # [..., heads, 1 or key dim]
    rate: Tensor  # [..., heads, 1]


@dataclass(frozen=True)
class Scan:
    """A `Mixer`. Its states are [rows, groups, key dim, heads of a group, value dim]."""

    inputs: Inputs  # [tokens, ...]
    is_delta: bool  # then queries and keys have yet to be normalised
    # By transformers: [batch, length, ...] and states [batch, heads, key dim, value dim], to the same.
    fused: Callable[[Inputs, Tensor], tuple[Tensor, Tensor]]

    def empty(self) -> Tensor:
        (_, groups, key_dim), (_, heads, value_dim) = self.inputs.key.shape, self.inputs.value.shape
        return self.inputs.key.new_zeros(1, groups, key_dim, heads // groups, value_dim, dtype=torch.float32)

    def over(self, forest: Forest, states: Tensor) -> tuple[Tensor, Tensor | None]:
        is_own = states.device.type in OWN_KERNELS
        if is_own:
            plan = forest.batches(_SHORTEST, CHUNK if self.inputs.decay.shape[-1] == 1 else _GATED_CHUNK)
        else:
            plan = forest.batches(CHUNK, _FUSED_LONGEST)
        *vectors, decay, rate = (
            field.index_select(0, plan.tokens) for field in (self._prepared() if is_own else self.inputs)
        )
        is_token = plan.is_token[:, None, None]  # padding neither fades the state nor adds to it
        sizes = [len(batch.parents) * batch.length for batch in plan.batches]
        pieces = (field.split(sizes) for field in (*vectors, decay * is_token, rate * is_token))
        after, outputs = {-1 - row: state for row, state in enumerate(states.unbind())}, []
        for batch, *fields in zip(plan.batches, *pieces, strict=True):
            inputs = Inputs(*(field.unflatten(0, (-1, batch.length)) for field in fields))
            before = torch.stack([after[parent] for parent in batch.parents])
            if is_own:
                with torch.autocast(states.device.type, enabled=False):
                    output, final = _chunk(inputs, before, self.is_delta, bool(batch.lasts))
            else:
                output, final = self.fused(inputs, before.transpose(2, 3).flatten(1, 2))
                final = final.float().unflatten(1, (before.shape[1], -1)).transpose(2, 3)
            outputs.append(output.flatten(0, 1))
            if batch.lasts:
                after.update(zip(batch.lasts, final.unbind(), strict=True))
        output = torch.cat(outputs).index_select(0, plan.places).to(self.inputs.value.dtype)
        return output, torch.stack([after[end] for end in forest.ends]) if forest.ends else None

    def step(self, step: Step, states: Tensor, kernels: CDLL | None = None) -> Tensor:
        if kernels:
            return self._step_in_c(step.rows, states, kernels)
        query, key, *by_head = (field.index_select(0, step.tokens) for field in self._prepared())
        value, decay, rate = (field.unflatten(1, (key.shape[1], -1)) for field in by_head)
        is_active = step.is_active[:, None, None, None]
        states.mul_((decay * is_active).exp().mT[..., None])
        with torch.autocast(states.device.type, enabled=False):
            both = torch.stack([query, key], 2)  # which read the states in one pass
            seen, known = (both @ states.flatten(3)).unflatten(3, value.shape[2:]).unbind(2)
        written = (value - known if self.is_delta else value) * (rate * is_active)
        states.addcmul_(key[..., None, None], written[:, :, None])
        output = torch.addcmul(seen, (query * key).sum(2)[..., None, None], written)
        return output.flatten(1, 2).index_select(0, step.rows).to(self.inputs.value.dtype)

    def _step_in_c(self, rows: Tensor, states: Tensor, kernels: CDLL) -> Tensor:
        query, key, value, decay, rate = map(readable, self._prepared())
        assert states.is_contiguous() and len(rows) == len(value)
        tensors = states, rows, query, key, value, decay.exp(), rate, torch.empty_like(value)
        sizes = len(rows), *states.shape[1:], decay.shape[-1]
        kernels.scan_step(*map(Tensor.data_ptr, tensors), *sizes, self.is_delta, torch.get_num_threads())
        return tensors[-1].to(self.inputs.value.dtype)

    def _prepared(self) -> Inputs:
        query, key, value, decay, rate = (field.float() for field in self.inputs)
        if self.is_delta:
            query, key = _with_length(query, query.shape[-1] ** -0.5), _with_length(key, 1.0)
        return Inputs(query, key, value, decay.clamp(min=_FADED), rate)


def _with_length(vectors: Tensor, length: float) -> Tensor:
    squared = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).square()
    return vectors * (length * torch.rsqrt(squared + 1e-6))


def _chunk(inputs: Inputs, states: Tensor, is_delta: bool, to_end: bool) -> tuple[Tensor, Tensor]:
    """All the tokens [batch, length, ...] at once. The states come back unchanged unless `to_end`.

    Shapes below are [batch, groups, heads of a group, length, ...].
    """
    query, key = (field.transpose(1, 2).contiguous() for field in inputs[:2])
    value, decay, rate = (field.transpose(1, 2).unflatten(1, (key.shape[1], -1)) for field in inputs[2:])
    flat, has_channels = states.flatten(3), decay.shape[-1] > 1
    total = decay.cumsum(3)
    since_start: Tensor = total.clamp(min=_FADED).exp()
    gaps = total[..., None, :] - total[..., None, :, :]  # [later, earlier, gates]
    between: Tensor = gaps.clamp(_FADED, 0).exp()
    if has_channels:  # then a group is one head
        faded_keys: Tensor = between * key[:, :, None, None]

    def read(probes: Tensor) -> Tensor:
        """What queries or keys find in the first state, once it has faded."""
        if has_channels:
            return (probes[:, :, None] * since_start) @ flat[:, :, None]
        return torch.unflatten(probes @ flat, 3, states.shape[3:]).transpose(2, 3) * since_start

    def pairs(probes: Tensor) -> Tensor:
        """How much of what each token wrote they find. Only the lower triangle means anything."""
        if has_channels:
            return (faded_keys @ probes[:, :, None, :, :, None]).squeeze(-1)
        return (probes @ key.mT)[:, :, None] * between.squeeze(-1)

    if is_delta:  # what a token writes depends on what the earlier ones wrote
        written = torch.linalg.solve_triangular(
            pairs(key) * rate, (value - read(key)) * rate, upper=False, unitriangular=True
        )
    else:
        written = value * rate
    output = (read(query) + pairs(query).tril() @ written).flatten(1, 2).transpose(1, 2)
    if not to_end:
        return output, states
    until_end = (total[..., -1:, :] - total).clamp(_FADED, 0).exp()
    if has_channels:
        key = key * until_end.squeeze(2)
    else:
        written = written * until_end
    added = (key.mT @ written.transpose(2, 3).flatten(3)).view_as(states)
    return output, torch.addcmul(added, states, since_start[..., -1, :].mT[..., None])
