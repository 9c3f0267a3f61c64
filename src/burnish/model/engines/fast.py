"""The fast path: the model's own layers, run over packed trees and a shared cache."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from burnish.core.sequences import Ids, TokenSequence
from burnish.model.engines.base import LOGPROBS_ONLY, TokenScores, Unsupported, Wanted, autocast
from burnish.model.engines.fast_decoder import FastDecoder
from burnish.model.engines.whole_layers import WholeLayers
from burnish.model.head import Head, Targets
from burnish.model.kernels.cuda_graphs import GraphRunner
from burnish.model.kernels.experts import find_experts
from burnish.model.kernels.linears import find_linears, forwarding
from burnish.model.kernels.matmul import MATMULS
from burnish.model.kernels.native.layers import fused_layers
from burnish.model.kernels.native.packed_copy import PackedCopy
from burnish.model.kernels.norms import fused_norms
from burnish.model.kernels.rotary import rotating_with
from burnish.model.kernels.sampler_copy import SamplerCopy, find_groups
from burnish.model.loading.published import language_model
from burnish.model.loading.score_head import rewards_of, scored_place
from burnish.model.mixers.attention import IMPLEMENTATION, Layout, States, TreeLayout
from burnish.model.mixers.base import Carried, Mixing, Step
from burnish.model.mixers.kv_cache import Blocks, CacheLayout, KVCache, Plan
from burnish.model.mixers.pooled_cache import Places, PooledCache, PooledLayout
from burnish.model.mixers.recurrent import HybridLayout, recurrent_layers
from burnish.model.mixers.segments import Forest
from burnish.model.mixers.states import ForestMixing, StepMixing
from burnish.model.tree import SMALLEST, Tree, pack

_LAYER_TYPES = {"full_attention", "sliding_attention", "linear_attention", "conv", "hybrid", "mlp", "moe"}


class Past(NamedTuple):
    """What the layers keep of the tokens that they have read."""

    tokens: int
    attended: list[States]
    carried: Carried  # a row for each sequence

    @property
    def tensors(self) -> list[Tensor]:
        return [*(tensor for states in self.attended for tensor in states[1:]), *self.carried.values()]


class FastEngine:
    shares_prefixes = True

    def __init__(
        self, model: Any, dtype: torch.dtype, matmul: str, kernels: ctypes.CDLL | None = None
    ) -> None:
        """`kernels` are the C ones, for a model on a CPU."""
        config = model.config.get_text_config()
        _check_layers(config)
        # All but the head. A language model cut out of a multimodal one may give itself as its base.
        self._body = getattr(model, "model", model) if model.base_model is model else model.base_model
        self._recurrent = recurrent_layers(self._body)
        self.head = Head(model.get_output_embeddings(), config, dtype, MATMULS[matmul])
        self._model, self._dtype = model, dtype
        self._linears = find_linears(self._body, MATMULS[matmul])
        # fp32 weights that compute in bf16 are left to autocast.
        forwards: dict[Any, Any] = {
            linear.layer: linear
            for linear in (*self._linears, self.head.linear)
            if (linear.quantized or linear.weight.dtype == dtype)
            and (linear.layer is not linear.base or matmul != "torch")
        }
        self.experts = find_experts(self._body, dtype)
        forwards |= {experts.layer: experts for experts in self.experts}
        self._norms = fused_norms(self._body)
        forwards |= self._norms
        if kernels and dtype == torch.float32:
            forwards |= fused_layers(self._body, self._norms, kernels)
        self._forwards, self.kernels = forwards, kernels
        self._own_attention, self._is_active = config._attn_implementation, False
        self._prefix = Past(0, [], {})
        self.tree_layout: Callable[..., Any] = partial(TreeLayout, kernels=kernels)
        self.uses_triton = False  # for decoding
        self._rotating: dict[Any, Any] = {}
        self.graphs: GraphRunner | None = None
        with self.active():
            if config._attn_implementation != IMPLEMENTATION:
                raise Unsupported("its attention cannot be replaced")

    @property
    def device(self) -> torch.device:
        return cast(torch.device, self._model.device)

    @property
    def is_hybrid(self) -> bool:
        return bool(self._recurrent)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Outside this the model is the user's own, and its `forward` and `generate` work as ever."""
        if self._is_active:
            yield
            return
        try:
            self._is_active = True
            language_model(self._model).set_attn_implementation(IMPLEMENTATION)
            with forwarding(self._forwards), forwarding(self._recurrent):
                yield
        finally:
            self.release()

    def release(self) -> None:
        self._is_active = False
        language_model(self._model).set_attn_implementation(self._own_attention)

    def score(
        self, sequences: Sequence[TokenSequence], temperature: float, wanted: Wanted = LOGPROBS_ONLY
    ) -> TokenScores:
        (tree, hidden), start = self._forward(sequences), self._prefix.tokens
        # A token is predicted at the node before it. Sequences that agree so far share that row of the head.
        rows: dict[tuple[int, int, int, bytes], int] = {}
        candidates: list[Any] = []
        order = []
        for sequence, path in zip(sequences, tree.paths, strict=True):
            nodes = (path - start).tolist()
            for index, position in enumerate(sequence.trained):
                among = sequence.candidates[index : index + 1] if sequence.candidates else []
                top = sequence.top_ids[index] if sequence.top_ids else 0
                edge = nodes[position - 1], sequence.ids[position], top, b"".join(map(bytes, among))
                if edge not in rows:
                    candidates += among
                order.append(rows.setdefault(edge, len(rows)))
        sources, ids, tops = torch.tensor([edge[:3] for edge in rows], device=self.device).T
        targets = Targets(
            ids, temperature, candidates or None, wanted, tops if sequences[0].top_ids else None
        )
        scores = self.head.score(hidden.index_select(0, sources), targets)
        # Unlike indexing, index_select sums the gradients of repeated rows in a fixed order on a CPU.
        places = torch.tensor(order, device=self.device)
        return TokenScores(*(field.index_select(0, places) for field in scores if field is not None))

    def rewards(self, sequences: Sequence[TokenSequence]) -> TokenScores:
        tree, hidden = self._forward(sequences)
        nodes = [
            int(path[scored_place(self._model, s)]) for s, path in zip(sequences, tree.paths, strict=True)
        ]
        rows = torch.tensor(nodes, device=self.device) - self._prefix.tokens
        return TokenScores(rewards_of(self._model, hidden.index_select(0, rows)))

    def _forward(self, sequences: Sequence[TokenSequence]) -> tuple[Tree, Tensor]:
        """The last hidden state of each node after the shared prefix."""
        tree = pack([sequence.context for sequence in sequences])
        start, attended, carried = self._prefix
        layout = self.tree_layout(tree, self.device, known=attended)
        mixing = ForestMixing(Forest.of_tree(tree, self.device, start), carried) if self._recurrent else None
        return tree, self.hidden(tree.tokens[start:], tree.positions[start:], layout, mixing)

    def read(self, ids: Ids) -> Past:
        return self.read_tree(pack([ids]))[1]

    def read_tree(self, tree: Tree) -> tuple[Tensor, Past]:
        """The last hidden state of each node, and what the layers need in order to go on from each path."""
        past = Past(len(tree.tokens), [], {})
        layout = self.tree_layout(tree, self.device, past.attended)
        mixing = ForestMixing(Forest.of_tree(tree, self.device, to_ends=True), keep=past.carried)
        hidden = self.hidden(tree.tokens, tree.positions, layout, mixing if self._recurrent else None)
        layout.keep = mixing.keep = None  # the graph holds these for recomputing, so they must not hold it
        return hidden, past

    @cached_property
    @torch.no_grad()
    def can_reuse_prefix(self) -> bool:
        """States are found by their layer, so none may attend twice."""
        layers = [states.layer for states in self.read(SMALLEST.ids).attended]
        return len(set(layers)) == len(layers)

    @torch.no_grad()
    def past_bytes(self) -> tuple[int, int]:
        """A token's keys and values, and a sequence's recurrent states."""
        past = self.read(SMALLEST.ids[:1])
        cache = sum(key.numel() + value.numel() for _, key, value in past.attended) * self._dtype.itemsize
        return cache, sum(states.nbytes for states in past.carried.values())

    @contextmanager
    def after_prefix(self, past: Past) -> Iterator[None]:
        """In here every sequence begins with the ids that were `read` into `past`, and trains none of them.

        Gradients gather on its tensors, and go back through the prefix once, at the end.
        """

        def leaf(tensor: Tensor) -> Tensor:
            return tensor.detach().float().requires_grad_(tensor.requires_grad)

        leaves = self._prefix = Past(
            past.tokens,
            [States(layer, leaf(key), leaf(value)) for layer, key, value in past.attended],
            {layer: leaf(states) for layer, states in past.carried.items()},
        )
        try:
            yield
        finally:
            self._prefix = Past(0, [], {})
        pairs = [
            (tensor, copy.grad.to(tensor.dtype))
            for tensor, copy in zip(past.tensors, leaves.tensors, strict=True)
            if copy.grad is not None
        ]
        if pairs:
            torch.autograd.backward([tensor for tensor, _ in pairs], [gradient for _, gradient in pairs])

    def use_triton(self) -> None:
        from burnish.model.kernels.gpu import rotary, tree

        self.tree_layout, self.uses_triton = tree.TiledLayout, True
        self._rotating = rotating_with(rotary.rotate, self._body)

    @torch.inference_mode()
    def use_graphs(self) -> None:
        """Run decode steps as CUDA graphs from now on, if this model's can be recorded."""
        graphs, decoder = GraphRunner(self.device), FastDecoder(self)
        decoder.prefill([SMALLEST.ids])
        if isinstance(decoder.cache, KVCache | PooledCache) and graphs.can_record(
            *decoder.step(decoder.cache, [0], [(0,)])
        ):
            self.graphs = graphs

    def copy_bytes(self, device: torch.device) -> int:
        """What `sampler_copy` takes at most, or 0 for none."""
        if any(linear.quantized for linear in self._linears):  # it would take what quantising has saved
            return 0
        weights = [layer.weight for layer in (*self._linears, self.head.linear)]
        if self._packs:
            experts = [weight for layer in self.experts for weight in layer.matrices()]
            return sum(weight.nbytes for weight in (*weights, *experts))
        has_adapter = any(linear.adapter for linear in self._linears)
        if self._dtype != torch.float32 and has_adapter and device.type != "cuda":  # it only saves launches
            return 0
        return self._dtype.itemsize * sum(weight.numel() for weight in weights)

    @property
    def _packs(self) -> bool:
        """Whether the C kernels multiply for the sampler. They read no fp16."""
        return bool(self.kernels) and self._dtype != torch.float16

    def sampler_copy(self) -> SamplerCopy | PackedCopy:
        if self.kernels and self._packs:
            whole = WholeLayers(self._body, self._norms, self.kernels)
            linears = [*self._linears, self.head.linear]
            return PackedCopy(linears, self.kernels, self.experts, whole, self._dtype)
        with self.active(), torch.inference_mode(False):  # or changes to a tensor are not counted
            groups = find_groups(self._linears, partial(self.score, [SMALLEST], 1.0))
        return SamplerCopy([*groups, [self.head.linear]], self._dtype)

    def decoder(self, spare_pages: int = 0) -> FastDecoder:
        return FastDecoder(self, spare_pages)

    def hidden(
        self, tokens: Tensor, positions: Tensor, layout: Layout | None, mixing: Mixing | None
    ) -> Tensor:
        """The last hidden state [tokens, hidden] of a flat run of tokens."""
        with self.active(), autocast(self.device, self._dtype):
            output = self._body(
                input_ids=tokens[None].to(self.device),
                position_ids=positions[None].to(self.device),
                use_cache=False,
                layout=HybridLayout(layout, mixing) if mixing else layout,
            )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def decode(self, states: Blocks, carried: Carried, tokens: Tensor, *fields: Tensor) -> Tensor:
        """A step from tensors: the fields of a cache's plan, then of a `Step` if any is `carried`."""
        if not carried:
            return self.hidden_after(states, tokens, fields, None)
        split = -len(Step._fields)
        return self.hidden_after(states, tokens, fields[:split], StepMixing(carried, Step(*fields[split:])))

    def hidden_after(
        self, states: Blocks, tokens: Tensor, plan: Sequence[Tensor], mixing: Mixing | None
    ) -> Tensor:
        """As `hidden`, for tokens that follow a cache's `states`. Its `plan` is on the device."""
        if not self.uses_triton:
            blocks = Plan(*plan)
            return self.hidden(tokens, blocks.positions, CacheLayout(states, blocks), mixing)
        places = Places(*plan)
        with self.active(), forwarding(self._rotating):
            return self.hidden(tokens, places.positions, PooledLayout(states, places), mixing)


def _check_layers(config: Any) -> None:
    """Refuse what a short probe could miss."""
    if kinds := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise Unsupported(f"it has {' and '.join(sorted(kinds))} layers")
    if getattr(config, "attn_temperature_tuning", False):  # Llama 4 counts tokens by place in the batch
        raise Unsupported("its attention is scaled by position")
