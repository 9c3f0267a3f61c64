"""The fast path: the model's own layers, run over packed trees and a shared cache."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from itertools import accumulate, chain
from typing import Any, cast

import torch
from torch import Tensor

from burnish.model.attention import IMPLEMENTATION, Layout, States, TreeLayout, Unsupported
from burnish.model.cache import LaneCache, LaneLayout, Lanes, Plan
from burnish.model.engine import autocast
from burnish.model.head import Head
from burnish.model.linears import find_linears, forwarding
from burnish.model.matmul import MATMULS
from burnish.model.norms import fused_norms
from burnish.model.replay import Replay
from burnish.model.sampler_copy import SamplerCopy, find_groups
from burnish.model.tree import SMALLEST, Example, Ids, pack

_RUN = 32  # tokens that a branch gains in one pass, which bounds the attention masks


class FastEngine:
    """Changes how `model` computes, until `release` is called."""

    shares_prefixes = True

    def __init__(self, model: Any, dtype: torch.dtype, matmul: str) -> None:
        config = model.config.get_text_config()
        _check_layers(model, config)
        self.head = Head(model.get_output_embeddings(), config, dtype, MATMULS[matmul])
        self._model, self._dtype = model, dtype
        self._own_attention = model.config._attn_implementation
        model.set_attn_implementation(IMPLEMENTATION)
        if config._attn_implementation != IMPLEMENTATION:
            raise Unsupported("its attention cannot be replaced")
        self._linears = find_linears(model.base_model, MATMULS[matmul])
        # fp32 weights that compute in bf16 are left to autocast.
        forwards: dict[Any, Any] = {
            linear.layer: linear
            for linear in (*self._linears, self.head.linear)
            if linear.weight.dtype == dtype and (linear.layer is not linear.base or matmul != "torch")
        }
        self._changes = ExitStack()
        self._changes.enter_context(forwarding(forwards | fused_norms(model.base_model)))
        self._opening: list[States] = []
        self.replay: Replay | None = None

    @property
    def device(self) -> torch.device:
        return cast(torch.device, self._model.device)

    def release(self) -> None:
        self._changes.close()
        self._model.set_attn_implementation(self._own_attention)

    def score(
        self, examples: Sequence[Example], temperature: float, stats: list[Tensor] | None = None
    ) -> list[Tensor]:
        tree = pack([example.context for example in examples])
        layout = TreeLayout(tree, self.device, known=self._opening)
        hidden = self.hidden(tree.tokens[layout.start :], tree.positions[layout.start :], layout)
        # A token is predicted at the node before it. Examples that agree so far share that row of the head.
        rows: dict[tuple[int, int], int] = {}
        candidates: list[Tensor] = []
        wanted: list[int] = []
        for example, path in zip(examples, tree.paths, strict=True):
            nodes = (path - layout.start).tolist()
            for index, position in enumerate(example.scored):
                edge = nodes[position - 1], example.ids[position]
                if example.candidates is not None and edge not in rows:
                    candidates.append(example.candidates[index])
                wanted.append(rows.setdefault(edge, len(rows)))
        sources, targets = torch.tensor(list(rows), device=self.device).T
        chunks: list[Tensor] | None = None if stats is None else []
        log_probs = self.head.log_probs(
            hidden.index_select(0, sources), targets, temperature, candidates or None, chunks
        )
        order, sizes = torch.tensor(wanted, device=self.device), [len(e.scored) for e in examples]
        if stats is not None and chunks:
            stats += torch.cat(chunks)[order].split(sizes)
        # Unlike indexing, index_select sums the gradients of repeated rows in a fixed order on a CPU.
        return list(log_probs.index_select(0, order).split(sizes))

    def read(self, ids: Ids) -> list[States]:
        tree, states = pack([ids]), list[States]()
        layout = TreeLayout(tree, self.device, states)
        self.hidden(tree.tokens, tree.positions, layout)
        layout.keep = None  # the graph holds the layout for recomputing, which must not hold the graph
        return states

    @cached_property
    @torch.no_grad()
    def shares_openings(self) -> bool:
        """States are found by their layer, so none may attend twice."""
        layers = [states.layer for states in self.read(SMALLEST.ids)]
        return len(set(layers)) == len(layers)

    @contextmanager
    def opened_with(self, states: list[States]) -> Iterator[None]:
        """In here every example begins with the ids that were `read` into `states`, and scores none of them.

        The passes' gradients gather on those keys and values, and go back through the opening at the end.
        """

        def cut(tensor: Tensor) -> Tensor:
            return tensor.detach().float().requires_grad_(tensor.requires_grad)

        ends = [States(layer, cut(key), cut(value)) for layer, key, value in states]
        self._opening = ends
        try:
            yield
        finally:
            self._opening = []
        pairs = [
            (tensor, end.grad.to(tensor.dtype))
            for own, cuts in zip(states, ends, strict=True)
            for tensor, end in zip(own[1:], cuts[1:], strict=True)
            if end.grad is not None
        ]
        if pairs:
            torch.autograd.backward([tensor for tensor, _ in pairs], [gradient for _, gradient in pairs])

    @torch.inference_mode()
    def use_graphs(self) -> None:
        """Replay decode steps as CUDA graphs from now on, if this model's can be recorded."""
        replay, decoder = Replay(self.device), FastDecoder(self)
        decoder.start([SMALLEST.ids])
        inputs = torch.zeros(1, dtype=torch.long), *decoder.cache.extend([0], [1])
        if replay.can_record(partial(self.decode, decoder.cache.states), inputs):
            self.replay = replay

    def copy_bytes(self) -> int:
        """What `sampler_copy` takes at most, or 0 for none: bf16 would round a merged LoRA away."""
        if self._dtype != torch.float32 and any(linear.adapter for linear in self._linears):
            return 0
        return self._dtype.itemsize * sum(
            layer.weight.numel() for layer in (*self._linears, self.head.linear)
        )

    def sampler_copy(self) -> SamplerCopy:
        with torch.inference_mode(False):  # or changes to a tensor are not counted
            groups = find_groups(self._linears, partial(self.score, [SMALLEST], 1.0))
        return SamplerCopy([*groups, [self.head.linear]], self._dtype)

    def decoder(self) -> "FastDecoder":
        return FastDecoder(self)

    def hidden(self, tokens: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        """The last hidden state [tokens, hidden] of a flat run of tokens."""
        with autocast(self.device, self._dtype):
            output = self._model.base_model(
                input_ids=tokens[None].to(self.device),
                position_ids=positions[None].to(self.device),
                use_cache=False,
                layout=layout,
            )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def decode(self, states: Lanes, tokens: Tensor, *parts: Tensor) -> Tensor:
        plan = Plan(*parts)
        return self.hidden(tokens, plan.positions, LaneLayout(states, plan))


class FastDecoder:
    def __init__(self, engine: FastEngine) -> None:
        self._engine = engine

    def start(self, prompts: Sequence[Ids]) -> Tensor:
        tree = pack(prompts)
        states: list[States] = []
        hidden = self._engine.hidden(
            tree.tokens, tree.positions, TreeLayout(tree, self._engine.device, states)
        )
        self.cache = LaneCache(tree, states, steady=self._engine.replay is not None)
        return self._engine.head.logits(hidden[[int(path[-1]) for path in tree.paths]])

    def advance(self, parents: Sequence[int], runs: Sequence[Ids]) -> Tensor:
        if max(map(len, runs)) == 1:
            return self._engine.head.logits(self._read(parents, runs))
        last: dict[int, Tensor] = {}  # the hidden state of each branch's last token
        for start in range(0, max(map(len, runs)), _RUN):
            pieces = [run[start : start + _RUN] for run in runs]
            hidden, ends = (
                self._read(range(len(runs)) if start else parents, pieces),
                accumulate(map(len, pieces)),
            )
            last |= {branch: hidden[end - 1] for branch, end in enumerate(ends) if pieces[branch]}
        return self._engine.head.logits(torch.stack(list(last.values())))

    def _read(self, parents: Sequence[int], runs: Sequence[Ids]) -> Tensor:
        """The hidden state of each token of the runs."""
        engine, tokens = self._engine, list(chain(*runs))
        plan = self.cache.extend(parents, list(map(len, runs)))
        inputs = torch.tensor(tokens + tokens[:1] * (len(plan.positions) - len(tokens))), *plan
        work = partial(engine.decode, self.cache.states)
        if engine.replay and max(map(len, runs)) == 1:
            return engine.replay(work, inputs, self.cache.scope)[: len(tokens)]
        return work(*(tensor.to(engine.device) for tensor in inputs))[: len(tokens)]


def _check_layers(model: Any, config: Any) -> None:
    """Refuse what a short probe could miss: layers that mix tokens in any way but causal attention."""
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds:
        raise Unsupported(f"it has {' and '.join(sorted(kinds))} layers")
    if any(isinstance(layer, torch.nn.Conv1d) for layer in model.get_decoder().modules()):
        raise Unsupported("it has recurrent or convolutional layers")
    if getattr(config, "attn_temperature_tuning", False):  # Llama 4 counts tokens by place in the batch
        raise Unsupported("its attention is scaled by position")
