"""A model that `burnish eval` runs itself. Its weights are loaded only for work that the cache lacks."""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from burnish.data.order import encode_held_out
from burnish.data.prompts import Prompt
from burnish.data.row import Row
from burnish.data.rows import Rows
from burnish.data.targets import SupervisedExample
from burnish.logs.display import Display
from burnish.logs.progress import Progress
from burnish.methods.base import Method, collector
from burnish.model.devices import choose_device, choose_dtype
from burnish.results.answer_cache import AnswerCache, CachedEngine
from burnish.results.subjects import Subject
from burnish.results.trained import open_weights
from burnish.rewards.base import TrainerState
from burnish.rewards.suite import RewardSuite
from burnish.training.build import Setup

_ROWS_AT_ONCE = 32


class LocalModel:
    def __init__(
        self,
        subject: Subject,
        rows: Rows,
        rewards: RewardSuite,
        folder: Path,
        display: Display,
        progress: Progress,
    ) -> None:
        """What it computes is kept in its own run's folder, or else in `folder`."""
        config, source = subject.config, open_weights(subject)
        self._setup = setup = Setup(config, source, display, None if subject.run else rows)
        self._rewards, self._display, self._progress = rewards, display, progress
        self._kind = config.method
        self._method: Method[Any, Any] | None = None
        device = choose_device(config.device)
        self._cache = AnswerCache(
            subject.home or folder, (source.identity(), device.type, choose_dtype(config.dtype, device))
        )
        engine = CachedEngine(lambda: self._loaded().parts.rollouts, self._cache, progress)
        self.answerer = collector(config, engine, setup.template, source.context_length, rewards, display)

    @property
    def vocabulary(self) -> dict[str, int]:
        return dict(self._setup.source.tokenizer.get_vocab())

    def prompts(self, rows: list[Row]) -> list[Prompt]:
        return self._setup.questions(rows)

    def examples(self, rows: list[Row]) -> list[SupervisedExample]:
        return encode_held_out(rows, self._setup.encoder, self._display)

    def score(self, examples: Sequence[SupervisedExample | Prompt]) -> list[dict[str, Any]]:
        """The method's own figures for each row. Those of a prompt depend on a teacher, and are not kept."""
        keys = [
            None if isinstance(each, Prompt) else (self._kind, each.replies, each.row.is_desirable)
            for each in examples
        ]
        samples: list[Any] = [key and self._cache.get(key) for key in keys]
        missing = [index for index, sample in enumerate(samples) if sample is None]
        self._progress.advance(len(samples) - len(missing), is_stored=True)
        for start in range(0, len(missing), _ROWS_AT_ONCE):
            batch = missing[start : start + _ROWS_AT_ONCE]
            result = self._loaded().evaluate([examples[index] for index in batch], TrainerState())
            for index, sample in zip(batch, result.samples, strict=True):
                samples[index] = {key: sample[key] for key in sample if key not in ("place", "reference")}
                if keys[index]:
                    self._cache.put(keys[index], samples[index])
            self._progress.advance(len(batch))
        return samples

    def release(self) -> None:
        """Free the memory for the other model."""
        if self._method:
            self._method = None
            gc.collect()

    def _loaded(self) -> Method[Any, Any]:
        self._method = self._method or self._setup.frozen(self._rewards)
        return self._method
