"""The plain path: the model's own forward pass, on whole sequences. Only sampling ever pads them.

It serves models that the fast path cannot, and it is what the fast path is checked against.
"""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from transformers import Cache

from burnish.core.sequences import Ids, TokenSequence
from burnish.model.engines.base import LOGPROBS_ONLY, TokenScores, Wanted, autocast
from burnish.model.head import entropy_of, is_likeliest, log_distribution, top_scores
from burnish.model.loading.score_head import rewards_of, scored_place


class PlainEngine:
    shares_prefixes = False

    def __init__(self, model: Any, dtype: torch.dtype, use_cache: bool = True) -> None:
        self.use_cache = use_cache  # without it, each decode step reads the whole sequence again
        self.pads = False  # whether sequences of different lengths may be decoded in one batch
        self._model, self._dtype = model, dtype
        self._arguments = inspect.signature(model.forward).parameters

    @property
    def device(self) -> torch.device:
        return cast(torch.device, self._model.device)

    def active(self) -> AbstractContextManager[None]:
        return nullcontext()

    def score(
        self, sequences: Sequence[TokenSequence], temperature: float, wanted: Wanted = LOGPROBS_ONLY
    ) -> TokenScores:
        parts = [self._score(sequence, temperature, wanted) for sequence in sequences]
        return TokenScores(*map(torch.cat, zip(*parts, strict=True)))

    def rewards(self, sequences: Sequence[TokenSequence]) -> TokenScores:
        def last_state(sequence: TokenSequence) -> Tensor:
            ids = torch.tensor([sequence.context], device=self.device)
            with autocast(self.device, self._dtype):
                hidden: Tensor = self._model.base_model(input_ids=ids, use_cache=False).last_hidden_state
            return hidden[0, scored_place(self._model, sequence)]

        return TokenScores(rewards_of(self._model, torch.stack(list(map(last_state, sequences)))))

    def decoder(self) -> "PlainDecoder":
        return PlainDecoder(self)

    def forward(self, ids: Tensor, last: int, **options: Any) -> Any:
        """The model's output, with logits for at least the `last` positions."""
        if "logits_to_keep" in self._arguments:
            options["logits_to_keep"] = last
        with autocast(self.device, self._dtype):
            return self._model(input_ids=ids, **options)

    def padding(self, lengths: list[int], width: int, unread: int) -> dict[str, Tensor]:
        """Tells the model that its rows are padded on the left. It gets their last `unread` tokens."""
        if min(lengths) == width:
            return {}
        positions = (torch.arange(-width, 0) + torch.tensor(lengths)[:, None]).to(self.device)
        options = {"attention_mask": (positions >= 0).long()}
        if "position_ids" in self._arguments:
            options["position_ids"] = positions[:, -unread:].clamp(min=0)
        return options

    def _score(self, sequence: TokenSequence, temperature: float, wanted: Wanted) -> list[Tensor]:
        ids = torch.tensor(sequence.ids, device=self.device)
        trained, length = torch.tensor(sequence.trained, device=self.device), len(sequence.context)
        output = self.forward(ids[None, :length], length - sequence.trained[0] + 1, use_cache=False)
        logits = output.logits[0, trained - 1 - length].float()
        logprobs = log_distribution(logits, temperature, sequence.candidates)
        chosen = logprobs.gather(1, ids[trained, None])[:, 0]
        if not wanted.any:
            return [chosen]
        entropy = entropy_of(logprobs if wanted.entropy_gradient else logprobs.detach())
        stats = [chosen, entropy, logits.detach().mean(-1), is_likeliest(logprobs, chosen)]
        top_ids = ids.new_tensor(sequence.top_ids) if sequence.top_ids else None
        return stats + top_scores(logprobs, top_ids) if wanted.top else stats


@dataclass(frozen=True)
class _Batch:
    width: int  # to which its rows are padded
    cache: dict[str, Any]  # the model's cache, under the name that the model gives it


_Key = tuple[int, int]  # when a batch was read, and its width then


class PlainDecoder:
    """Sequences that are read at the same time share a batch, where padding at most doubles any of them.
    If the model does not treat padding correctly, only those of one length do.

    A branch that has waited, or that gains several tokens, is read again from its start.
    """

    def __init__(self, engine: PlainEngine) -> None:
        self._engine = engine
        self._batches: dict[_Key, _Batch] = {}
        self._texts: list[Ids] = [()]  # of each branch
        self._places: dict[int, tuple[_Key, int]] = {}  # a branch's batch and its row there
        self._calls = 0

    def prefill(self, prompts: Sequence[Ids]) -> Tensor:
        return self.decode([0] * len(prompts), prompts)

    def decode(self, parents: Sequence[int], runs: Sequence[Ids]) -> Tensor:
        self._calls += 1
        self._texts = [self._texts[parent] + run for parent, run in zip(parents, runs, strict=True)]
        members: dict[_Key, list[int]] = defaultdict(list)
        lengths, width = list(map(len, self._texts)), 0
        for branch in sorted(range(len(runs)), key=lambda branch: -lengths[branch]):
            if len(runs[branch]) == 1 and parents[branch] in self._places:
                members[self._places[parents[branch]][0]].append(branch)
            elif runs[branch]:
                if not 0 < width <= lengths[branch] * (2 if self._engine.pads else 1):
                    width = lengths[branch]
                members[self._calls, width].append(branch)
        old, self._batches, logits, device = self._batches, {}, {}, self._engine.device
        for key, branches in members.items():
            caches = old[key].cache if key in old else {}
            for cache in caches.values():
                cache.reorder_cache(
                    torch.tensor([self._places[parents[b]][1] for b in branches], device=device)
                )
            batch = _Batch(old[key].width + 1 if key in old else key[1], caches)
            logits[key] = self._run(key, batch, [self._texts[branch] for branch in branches])
        self._places = {b: (key, row) for key, branches in members.items() for row, b in enumerate(branches)}
        return torch.stack([logits[key][row] for _, (key, row) in sorted(self._places.items())])

    def _run(self, key: _Key, batch: _Batch, texts: list[Ids]) -> Tensor:
        unread = 1 if batch.cache else batch.width
        rows = [(0,) * (unread - len(text)) + text[-unread:] for text in texts]
        options = batch.cache | self._engine.padding(list(map(len, texts)), batch.width, unread)
        ids = torch.tensor(rows, device=self._engine.device)
        output = self._engine.forward(ids, 1, use_cache=self._engine.use_cache, **options)
        caches = [(name, value) for name, value in output.items() if isinstance(value, Cache)]
        self._batches[key] = _Batch(batch.width, dict(caches[:1] if self._engine.use_cache else []))
        logits: Tensor = output.logits[:, -1].float()
        return logits
