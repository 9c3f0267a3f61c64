"""The three trainers, with TRL's arguments in TRL's order. Any argument of a config may be given too."""

import re
from collections.abc import Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from burnish.core.metrics import Metrics
from burnish.errors import InputError
from burnish.losses.averages import chunks
from burnish.methods.base import Evaluation
from burnish.model.loading.checksums import fingerprint
from burnish.model.loading.in_memory import LoadedModel
from burnish.trl import models
from burnish.trl.configs import DPOConfig, GRPOConfig, SFTConfig
from burnish.trl.evaluation import trained_weights
from burnish.trl.packing import packed
from burnish.trl.rows import Packer, Reader, formatted, prompt_row, records
from burnish.trl.tokens import ExampleTokens, PairTokens
from burnish.trl.trainer import Trainer

_NO_LIMIT = 10**6  # turns or seconds. TRL has none
_TASKS = 1024  # rows that stand in for a data set, where the environment sets its own tasks


class GRPOTrainer(Trainer):
    _config = GRPOConfig

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: Any = None,
        *,
        tools: Any = None,
        environment_factory: Any = None,
        **others: Any,
    ) -> None:
        self.reward_funcs, self.reward_processing_classes = (
            _listed(reward_funcs),
            _listed(reward_processing_classes),
        )
        self.tools, self.environment_factory = _listed(tools), environment_factory
        if train_dataset is None and environment_factory:
            if args is None or args.max_steps <= 0:
                raise InputError("Without a train_dataset there are no epochs. Set max_steps.")
            train_dataset = [{}] * _TASKS
        super().__init__(
            model, args, train_dataset, eval_dataset, processing_class, callbacks=callbacks, **others
        )

    def _check(self) -> None:
        if self.args.metric_for_best_model in ("loss", "eval_loss"):
            self._display.warn(
                "GRPO has no held-out loss here, so the best model is the one with the highest eval_reward."
            )
            self.args.metric_for_best_model, self.args.greater_is_better = "reward", True
        if not self.reward_funcs and not self.environment_factory:
            raise InputError("GRPO needs 'reward_funcs', or an environment_factory with get_reward.")
        super()._check()

    def _reader(self, dataset: Any, is_training: bool) -> Reader:
        return partial(prompt_row, self.args.max_prompt_length, bool(self.environment_factory))

    def _own_settings(self) -> dict[str, Any]:
        count, args = len(self.reward_funcs), self.args
        weights = [1.0] * count if args.reward_weights is None else args.reward_weights
        tokenizers = self.reward_processing_classes or [None] * count
        for name, values in (("reward_weights", weights), ("reward_processing_classes", tokenizers)):
            if len(values) != count:
                raise InputError(
                    f"There are {len(values)} {name} for {count} reward_funcs. Give one for each."
                )
        settings: dict[str, Any] = {"rewards": list(map(_reward, self.reward_funcs, weights, tokenizers))}
        if self.tools or self.environment_factory:
            turns = (
                _NO_LIMIT
                if args.max_tool_calling_iterations is None
                else args.max_tool_calling_iterations + 1
            )
            factory = {"factory": self.environment_factory} if self.environment_factory else {}
            settings["environment"] = {
                "use": "tools",
                "functions": self.tools,
                "max_turns": turns,
                "timeout": _NO_LIMIT,
                **factory,
            }
        return settings

    def _run_settings(self) -> dict[str, Any]:
        settings = super()._run_settings()
        if any(
            isinstance(record.get("prompt"), str)
            for _, record in islice(records(self.train_dataset, "train_dataset"), 1)
        ):
            settings["data"]["chat"] = False  # so that `burnish eval` and `generate` prompt as training did
        return settings


class DPOTrainer(Trainer):
    _config = DPOConfig

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        **others: Any,
    ) -> None:
        super().__init__(
            model, args, train_dataset, eval_dataset, processing_class, data_collator=data_collator, **others
        )
        options = self.args.ref_model_init_kwargs or self.args.model_init_kwargs
        self.ref_model = (
            None if ref_model is model else models.load(ref_model, options, self.args.trust_remote_code)
        )
        if (
            self.ref_model is not None
            and self.ref_model.get_input_embeddings() is self.model.get_input_embeddings()
        ):
            raise InputError(
                "'ref_model' shares its weights with 'model'. Leave it out: the model's start is the "
                "reference."
            )
        self._start: dict[str, Tensor] | None = None

    def _reader(self, dataset: Any, is_training: bool) -> Reader:
        return PairTokens(self.tokenizer, self.args)

    def _begin(self, is_resumed: bool) -> tuple[LoadedModel | None, dict[str, Any]]:
        """A ref_model that equals the model is not run, since the model's own start is quicker to ask."""
        if self.ref_model is None:
            if not is_resumed or self._start is None:
                self._start = trained_weights(models.inner(self.model))
            return None, {"ref_model": None}
        own, other = (
            fingerprint(models.inner(each), with_new_adapter=False) for each in (self.model, self.ref_model)
        )
        return None if own == other else self._reference()[0], {"ref_model": other}

    def _reference(self) -> tuple[LoadedModel | None, Any]:
        return (
            (None, self._start)
            if self.ref_model is None
            else (LoadedModel(self.ref_model, self.tokenizer), None)
        )


class SFTTrainer(Trainer):
    _config = SFTConfig

    def __init__(
        self,
        model: Any,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        formatting_func: Any = None,
        **others: Any,
    ) -> None:
        self.data_collator, self.formatting_func = data_collator, formatting_func
        super().__init__(model, args, train_dataset, eval_dataset, processing_class, **others)

    def _check(self) -> None:
        if self.formatting_func and self.args.completion_only_loss:
            raise InputError(
                "A formatting_func makes one text of each row, so completion_only_loss cannot find the "
                "prompt. Give the rows 'prompt' and 'completion' columns instead."
            )
        if (self.args.packing or self.args.eval_packing) and not self.args.max_length:
            raise InputError("packing needs a max_length. Set one.")
        super()._check()

    def _reader(self, dataset: Any, is_training: bool) -> Reader:
        read = ExampleTokens(self.tokenizer, self.args, self.data_collator, bool(self._packer(is_training)))
        sample: Mapping[str, Any] = next((record for _, record in records(dataset, "The data set")), {})
        if not self.formatting_func or "input_ids" in sample:
            return read
        return formatted(self.formatting_func, sample, self.args.dataset_text_field, read)

    def _packer(self, is_training: bool) -> Packer | None:
        args = self.args
        packs = args.packing if is_training or args.eval_packing is None else args.eval_packing
        if not packs or (args.dataset_kwargs or {}).get("skip_prepare_dataset"):
            return None
        return partial(packed, args.max_length, args.packing_strategy)

    def _eval_metrics(self, result: Evaluation) -> Metrics:
        """TRL takes the mean of each batch's tokens, and then of the rows."""
        batches = chunks(result.samples, self.args.per_device_eval_batch_size)
        means = (
            len(own) * sum(row["log_prob"] for row in own) / sum(row["tokens"] for row in own)
            for own in batches
        )
        return result.metrics | {"loss": -sum(means) / len(result.samples)}


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _reward(given: Any, weight: float, tokenizer: Any) -> dict[str, Any]:
    """Text names a reward model."""
    model = models.inner(given)
    if not isinstance(model, str | PreTrainedModel):
        return {"use": given, "weight": weight}
    name = re.sub(r"[^\w.-]", "_", Path(model if isinstance(model, str) else model.name_or_path).name)
    return {
        "use": "reward_model",
        "model": model,
        "tokenizer": tokenizer,
        "weight": weight,
        "name": name or None,
    }
