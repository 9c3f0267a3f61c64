"""Checks the Triton kernels at start-up, against torch's operations in fp32 on the CPU.

The inputs are random, with the shapes and settings of the model's layers. So the weights need not be on the
device yet, and a fault in a single row shows.
"""

from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from burnish.errors import describe, is_out_of_memory
from burnish.model.engines.fast import FastEngine
from burnish.model.mixers.attention import Layout, Scoring, States, TreeLayout
from burnish.model.mixers.pages import PAGE
from burnish.model.mixers.pooled_cache import Places
from burnish.model.tree import SMALLEST, pack

# A prompt and two answers. After the known nodes there are 129, which leaves one alone in the last tile.
_TREE = pack([(0,) * 80 + (1,) * 50, (0,) * 80 + (2,) * 36])
_KNOWN, _WINDOW = 37, 40
_DECODED = slice(None, None, 32)
_RESULTS = "output", "query gradient", "key gradient", "value gradient", "sink gradient"


class Heads(NamedTuple):
    """The shape of a layer's attention."""

    queries: int  # heads
    keys: int  # kv heads
    dim: int
    value_dim: int
    dtype: torch.dtype


def has_triton(device: torch.device) -> bool:
    """Triton supports NVIDIA's GPUs from Ampere on."""
    is_supported = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return is_supported and find_spec("triton") is not None


def triton_fault(engine: FastEngine, device: torch.device) -> str | None:
    """Why the kernels cannot be used for this model's layers, if they cannot."""
    try:
        for heads, scoring in _kinds(engine):
            for name, error in errors(heads, scoring, device).items():
                if not error <= max(4 * torch.finfo(heads.dtype).eps, 1e-4):
                    return f"the {name} is off by {error:.2g} of its largest value"
    except Exception as error:  # compiling needs a C compiler, Python's headers and a folder to write in
        if is_out_of_memory(error):
            raise
        return f"they fail ({describe(error)})"
    return None


@torch.no_grad()
def _kinds(engine: FastEngine) -> list[tuple[Heads, Scoring]]:
    """One layer of each kind that the model has."""
    kinds = {}

    class Recording(TreeLayout):
        def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            heads = Heads(len(query), len(key), key.shape[2], value.shape[2], value.dtype)
            kinds[heads, scoring.softcap, scoring.window, scoring.sinks is None] = heads, scoring
            return super().attend(query, key, value, scoring)

    own, engine.tree_layout = engine.tree_layout, Recording
    try:
        engine.read(SMALLEST.ids)
    finally:
        engine.tree_layout = own
    return list(kinds.values())


@torch.inference_mode(False)
@torch.enable_grad()
def errors(heads: Heads, scoring: Scoring, device: torch.device) -> dict[str, float]:
    """The largest error in each of the kernels' results, as a share of that result's largest value."""
    from burnish.model.kernels.gpu.rotary import rotate
    from burnish.model.kernels.gpu.tree import TiledLayout

    generator, nodes = torch.Generator().manual_seed(0), len(_TREE.tokens)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(heads.dtype)

    spread = (scoring.scale or heads.dim**-0.5) * heads.dim**0.5  # of the scores, which is to be about 1
    query = noise(heads.queries, nodes - _KNOWN, heads.dim) / spread
    inputs = [query, noise(heads.keys, nodes, heads.dim), noise(heads.keys, nodes, heads.value_dim)]
    inputs += [] if scoring.sinks is None else [noise(heads.queries).to(scoring.sinks.dtype)]
    slope = noise(nodes - _KNOWN, heads.queries, heads.value_dim)

    def run(layout: Callable[..., Layout], tensors: list[Tensor]) -> list[Tensor]:
        query, key, value, *sinks = tensors = [tensor.detach().requires_grad_() for tensor in tensors]
        known = [States(scoring.layer, key[:, :_KNOWN], value[:, :_KNOWN])]
        output = layout(_TREE, query.device, known=known).attend(
            query, key[:, _KNOWN:], value[:, _KNOWN:], probed(sinks)
        )
        return [output.detach(), *torch.autograd.grad(output, tensors, slope.to(output))]

    def probed(sinks: list[Tensor]) -> Scoring:
        return replace(scoring, window=scoring.window and _WINDOW, sinks=sinks[0] if sinks else None)

    expected, moved = run(TreeLayout, [each.float() for each in inputs]), [each.to(device) for each in inputs]
    pairs = dict(zip(_RESULTS, zip(run(TiledLayout, moved), expected, strict=True), strict=False))
    pairs["decoded output"] = _paged(moved[0], moved[1], moved[2], probed(moved[3:])), expected[0][_DECODED]
    turned = (
        noise(1, heads.queries, 2, heads.dim),
        noise(1, heads.keys, 2, heads.dim),
        *noise(2, 1, 2, heads.dim),
    )
    pairs["rotary embedding"] = (
        torch.cat(rotate(*(each.to(device) for each in turned)), 1),
        torch.cat(apply_rotary_pos_emb(*(each.float() for each in turned)), 1),
    )
    return {
        name: ((ours.cpu() - right).abs().max() / right.abs().max()).item()
        for name, (ours, right) in pairs.items()
    }


def _paged(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """Each node is decoded in the last branch that has it. The branches share the prompt's pages."""
    from burnish.model.kernels.gpu import paged

    tables = torch.tensor([[8, 7, 6, 5, 4, 3, 2, 1, 0], [8, 7, 6, 5, 4, 9, 10, 11, 0]])
    branches = torch.isin(torch.arange(key.shape[1]), _TREE.paths[1]).long()
    places = Places(*(field.to(key.device) for field in (tables, branches, _TREE.positions)))
    keys, values = (each.new_full((12, len(each), PAGE, each.shape[2]), torch.nan) for each in (key, value))
    paged.store_states(key, value, keys, values, places)
    asked = Places(places.tables, *(field[_KNOWN:][_DECODED].clone() for field in places[1:]))
    return paged.attend(query[:, _DECODED], keys, values, asked, scoring)
