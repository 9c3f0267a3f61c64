"""The fast path: the model's own layers, run over packed trees and a shared cache."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any, cast

import torch
from torch import Tensor

from burnish.model.attention import IMPLEMENTATION, Layout, TreeLayout, Unsupported
from burnish.model.cache import LaneCache
from burnish.model.engine import autocast
from burnish.model.head import Head
from burnish.model.matmul import PRODUCTS, speed_up_linears
from burnish.model.tree import Example, Ids, pack

_RUN = 32  # tokens that a branch gains in one pass, which bounds the attention masks


class FastEngine:
    """Changes how `model` computes, until `release` is called."""

    shares_prefixes = True

    def __init__(self, model: Any, dtype: torch.dtype, matmul: str) -> None:
        config = model.config.get_text_config()
        _check_layers(model, config)
        self.head = Head(model.get_output_embeddings(), config, PRODUCTS[matmul])
        self._model, self._dtype = model, dtype
        self._own_attention = model.config._attn_implementation
        model.set_attn_implementation(IMPLEMENTATION)
        if config._attn_implementation != IMPLEMENTATION:
            raise Unsupported("its attention cannot be replaced")
        is_cpu_fp32 = self.device.type == "cpu" and dtype == torch.float32
        self._undo = speed_up_linears(model.base_model, PRODUCTS[matmul]) if is_cpu_fp32 else lambda: None

    @property
    def device(self) -> torch.device:
        return cast(torch.device, self._model.device)

    def release(self) -> None:
        self._undo()
        self._model.set_attn_implementation(self._own_attention)

    def score(
        self, examples: Sequence[Example], temperature: float, stats: list[Tensor] | None = None
    ) -> list[Tensor]:
        tree = pack([example.context for example in examples])
        hidden = self.hidden(tree.tokens, tree.positions, TreeLayout(tree, self.device))
        # A token is predicted at the node before it. Examples that agree so far share that row of the head.
        rows: dict[tuple[int, int], int] = {}
        candidates: list[Tensor] = []
        wanted: list[int] = []
        for example, path in zip(examples, tree.paths, strict=True):
            nodes = path.tolist()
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


class FastDecoder:
    def __init__(self, engine: FastEngine) -> None:
        self._engine = engine

    def start(self, prompts: Sequence[Ids]) -> Tensor:
        tree = pack(prompts)
        states: list[tuple[Tensor, Tensor]] = []
        hidden = self._engine.hidden(
            tree.tokens, tree.positions, TreeLayout(tree, self._engine.device, states)
        )
        self._cache = LaneCache(tree, states)
        return self._engine.head.logits(hidden[[int(path[-1]) for path in tree.paths]])

    def advance(self, parents: Sequence[int], runs: Sequence[Ids]) -> Tensor:
        last: dict[int, Tensor] = {}  # the hidden state of each branch's last token
        for start in range(0, max(map(len, runs)), _RUN):
            pieces = [run[start : start + _RUN] for run in runs]
            counts = list(map(len, pieces))
            positions = self._cache.extend(range(len(runs)) if start else parents, counts)
            hidden = self._engine.hidden(torch.tensor(list(chain(*pieces))), positions, self._cache)
            last |= {
                branch: hidden[end - 1] for branch, end in enumerate(accumulate(counts)) if counts[branch]
            }
        return self._engine.head.logits(torch.stack(list(last.values())))


def _check_layers(model: Any, config: Any) -> None:
    """Refuse what a short probe could miss: layers that mix tokens in any way but causal attention."""
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds:
        raise Unsupported(f"it has {' and '.join(sorted(kinds))} layers")
    if any(isinstance(layer, torch.nn.Conv1d) for layer in model.get_decoder().modules()):
        raise Unsupported("it has recurrent or convolutional layers")
    if getattr(config, "attn_temperature_tuning", False):  # Llama 4 counts tokens by place in the batch
        raise Unsupported("its attention is scaled by position")
