"""The plain path: the model's own forward pass, on whole sequences with no padding.

It serves models that the fast path cannot, and it is what the fast path is checked against.
"""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from burnish.model.engine import autocast
from burnish.model.head import log_distribution, token_stats
from burnish.model.tree import Example, Ids


class PlainEngine:
    shares_prefixes = False

    def __init__(self, model: Any, dtype: torch.dtype, use_cache: bool = True) -> None:
        self.use_cache = use_cache  # without it, each decode step reads the whole sequence again
        self.device: torch.device = model.device
        self._model, self._dtype = model, dtype
        self._can_skip_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

    def score(
        self, examples: Sequence[Example], temperature: float, stats: list[Tensor] | None = None
    ) -> list[Tensor]:
        scores = []
        for example in examples:
            ids = torch.tensor(example.ids, device=self.device)
            scored = torch.tensor(example.scored, device=self.device)
            length = len(example.context)
            output = self.forward(ids[None, :length], length - example.scored[0] + 1, use_cache=False)
            logits = output.logits[0, scored - 1 - length].float()
            log_probs = log_distribution(logits, temperature, example.candidates)
            scores.append(log_probs.gather(1, ids[scored, None])[:, 0])
            if stats is not None:
                stats.append(token_stats(logits, log_probs, scores[-1]))
        return scores

    def decoder(self) -> "PlainDecoder":
        return PlainDecoder(self)

    def forward(self, ids: Tensor, last: int, **options: Any) -> Any:
        """The model's output, with logits for at least the `last` positions."""
        if self._can_skip_logits:
            options["logits_to_keep"] = last
        with autocast(self.device, self._dtype):
            return self._model(input_ids=ids, **options)


@dataclass(frozen=True)
class _Batch:
    ids: Tensor  # [rows, length]
    cache: dict[str, Any]  # the model's cache, under the name that the model gives it


class PlainDecoder:
    """Prompts of one length share a batch, because not every model treats padding correctly."""

    def __init__(self, engine: PlainEngine) -> None:
        self._engine = engine
        self._batches: dict[int, _Batch] = {}  # by prompt length
        self._branches: list[tuple[int, int]] = []  # each one's batch, and its row there

    def start(self, prompts: Sequence[Ids]) -> Tensor:
        logits = {}
        for key, members in self._arrange([len(prompt) for prompt in prompts]).items():
            ids = torch.tensor([prompts[member] for member in members], device=self._engine.device)
            logits[key] = self._run(key, _Batch(ids, {}))
        return torch.stack([logits[key][row] for key, row in self._branches])

    def advance(self, parents: Sequence[int], tokens: Sequence[int]) -> Tensor:
        origins = [self._branches[parent] for parent in parents]
        old, self._batches, logits = self._batches, {}, {}
        for key, members in self._arrange([key for key, _ in origins]).items():
            pairs = [(origins[member][1], tokens[member]) for member in members]
            rows, new = torch.tensor(pairs, device=self._engine.device).T
            for cache in old[key].cache.values():
                cache.reorder_cache(rows)
            logits[key] = self._run(
                key, _Batch(torch.cat([old[key].ids[rows], new[:, None]], 1), old[key].cache)
            )
        return torch.stack([logits[key][row] for key, row in self._branches])

    def _arrange(self, keys: list[int]) -> dict[int, list[int]]:
        """Note each branch's batch and row. Returns the branches of each batch."""
        members: dict[int, list[int]] = defaultdict(list)
        self._branches = []
        for branch, key in enumerate(keys):
            self._branches.append((key, len(members[key])))
            members[key].append(branch)
        return members

    def _run(self, key: int, batch: _Batch) -> Tensor:
        unread = batch.ids[:, -1:] if batch.cache else batch.ids
        output = self._engine.forward(unread, 1, use_cache=self._engine.use_cache, **batch.cache)
        caches = [(name, value) for name, value in output.items() if isinstance(value, Cache)]
        self._batches[key] = _Batch(batch.ids, dict(caches[:1] if self._engine.use_cache else []))
        logits: Tensor = output.logits[:, -1].float()
        return logits
