"""The fast path's `Decoder`, over whichever caches the model and the device call for."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from burnish.core.sequences import Ids
from burnish.model.mixers.kv_cache import KVCache
from burnish.model.mixers.paged_cache import PagedCache
from burnish.model.mixers.pooled_cache import PooledCache
from burnish.model.mixers.states import StateCache
from burnish.model.tree import pack

if TYPE_CHECKING:
    from burnish.model.engines.fast import FastEngine

_RUN = 32  # without pages, the tokens that a branch gains in one pass, which bounds the attention masks
_PASS = {"cpu": 4096, "cuda": 32768}  # with pages, what longer runs gain in all, which bounds the activations


class FastDecoder:
    def __init__(self, engine: "FastEngine", spare_pages: int = 0) -> None:
        """A GPU's cache reserves `spare_pages` beside those of the prompts."""
        self._engine, self._spare_pages = engine, spare_pages

    def prefill(self, prompts: Sequence[Ids]) -> Tensor:
        """With a paged cache, the last prompt may be empty. It gets no logits, and others can start there."""
        tree, steady = pack([ids for ids in prompts if ids]), self._engine.graphs is not None
        hidden, (_, states, carried) = self._engine.read_tree(tree)
        ends = hidden[[int(path[-1]) for path in tree.paths]]
        if not prompts[-1]:
            tree = replace(tree, paths=[*tree.paths, tree.paths[0][:0]])
            carried = {layer: torch.cat([own, torch.zeros_like(own[:1])]) for layer, own in carried.items()}
        self._carried = StateCache(carried, len(prompts), self._engine.device, steady)
        self.cache: KVCache | PagedCache | PooledCache | None = None
        if states and self._engine.uses_triton:
            self.cache = PooledCache(tree, states, self._spare_pages, steady)
        elif states:
            kernels = self._engine.kernels
            self.cache = PagedCache(tree, states, kernels) if kernels else KVCache(tree, states, steady)
        return self._engine.head.logits(ends)

    def decode(self, parents: Sequence[int], runs: Sequence[Ids]) -> Tensor:
        if max(map(len, runs)) == 1:
            return self._engine.head.logits(self._read(parents, runs))
        last: dict[int, Tensor] = {}  # the hidden state of each branch's last token
        longest = max(map(len, runs))
        size = _RUN
        if longest > _RUN and isinstance(self.cache, PagedCache | PooledCache):
            size = max(_RUN, _PASS[self._engine.device.type] // sum(len(run) > _RUN for run in runs))
        for start in range(0, longest, size):
            pieces = [run[start : start + size] for run in runs]
            hidden = self._read(range(len(runs)) if start else parents, pieces)
            ends = accumulate(map(len, pieces))
            last |= {branch: hidden[end - 1] for branch, end in enumerate(ends) if pieces[branch]}
        return self._engine.head.logits(torch.stack(list(last.values())))

    def step(
        self, cache: KVCache | PooledCache, parents: Sequence[int], runs: Sequence[Ids]
    ) -> tuple[Callable[..., Tensor], list[Tensor]]:
        """For runs of at most one token: work that a CUDA graph can record, and its inputs."""
        tokens, counts = list(chain(*runs)), list(map(len, runs))
        plan = cache.extend(parents, counts)
        tokens += tokens[:1] * (len(plan.positions) - len(tokens))
        step = self._carried.step(parents, counts, len(tokens)) if self._carried.states else ()
        work = partial(self._engine.decode, cache.states, self._carried.states)
        return work, [torch.tensor(tokens), *plan, *step]

    def _read(self, parents: Sequence[int], runs: Sequence[Ids]) -> Tensor:
        """The hidden state of each token of the runs."""
        engine, cache, counts = self._engine, self.cache, list(map(len, runs))
        if engine.graphs and isinstance(cache, KVCache | PooledCache) and max(counts) == 1:
            work, inputs = self.step(cache, parents, runs)
            return engine.graphs(work, inputs, (cache.scope, self._carried.scope))[: sum(counts)]
        tokens, mixing = (
            torch.tensor(list(chain(*runs))),
            self._carried.extend(parents, counts, engine.kernels),
        )
        if cache is None:  # only attention asks for positions
            return engine.hidden(tokens, torch.zeros_like(tokens), None, mixing)
        if isinstance(cache, PagedCache):
            layout = cache.extend(parents, counts)
            return engine.hidden(tokens, layout.positions, layout, mixing)
        fields = [tensor.to(engine.device) for tensor in cache.extend(parents, counts)]
        return engine.hidden_after(cache.states, tokens, fields, mixing)
