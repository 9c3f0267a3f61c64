"""What the three trainers share. Training is `burnish.train` on the loaded model, driven by `Steering`."""

import math
import os
import time
from collections.abc import Mapping, Sized
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from inspect import isroutine
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

import transformers
from transformers import trainer_pt_utils
from transformers.trainer_callback import DefaultFlowCallback, TrainerControl, TrainerState
from transformers.trainer_utils import TrainOutput, speed_metrics

from burnish.api import train_stages
from burnish.config.load import load_config
from burnish.config.schema import is_dataset
from burnish.config.trl_arguments import TRAINER_METHODS, arguments
from burnish.core.metrics import Metrics
from burnish.data.held_out import warn_of_overlap
from burnish.data.rows import Rows
from burnish.data.tally import Tally
from burnish.errors import InputError
from burnish.methods.base import Evaluation
from burnish.model.loading.checksums import take_first_ranks_weights
from burnish.model.loading.in_memory import LoadedModel
from burnish.model.loading.refusals import check_trainable
from burnish.rewards import base
from burnish.training.build import computing
from burnish.training.launch import joined_ranks
from burnish.training.stages import read_stages
from burnish.trl import models, plan, reporting
from burnish.trl.configs import Arguments, refusal
from burnish.trl.evaluation import evaluate_loaded
from burnish.trl.output import Output
from burnish.trl.publishing import Publishing
from burnish.trl.rows import Packer, Reader, read_rows, records
from burnish.trl.steering import Steering

_ORDER = (
    "data_seed",
    "dataloader_drop_last",
    "train_sampling_strategy",
    "shuffle_dataset",
    "max_prompt_length",
)


class Trainer(Publishing):
    """A subclass for a method says how rows are read, and adds its own settings."""

    _config: ClassVar[type[Arguments]]
    is_fsdp_enabled = is_deepspeed_enabled = False  # scripts ask, to know how to save
    optimizer: Any = None
    lr_scheduler: Any = None

    def __init__(
        self,
        model: Any,
        args: Any,
        train_dataset: Any,
        eval_dataset: Any,
        processing_class: Any,
        **given: Any,
    ) -> None:
        """Every argument is checked before any weights are loaded."""
        given = {name: value for name, value in given.items() if not _is_nothing(value)}
        tokenizer, callbacks = given.pop("tokenizer", None), given.pop("callbacks", [])
        lora, quantization = given.pop("peft_config", None), given.pop("quantization_config", None)
        lora = lora.get("default", lora) if isinstance(lora, Mapping) else lora  # a model's own peft_config
        method, is_named = self._config._method, isinstance(model, str | os.PathLike)
        self._check_methods()
        for name in given.keys() & {name for name, entry in arguments(method).items() if not entry.is_field}:
            raise InputError(refusal(method, name, None))
        if args is None:
            args = self._config(f"{Path(model if is_named else model.name_or_path).name}-{method.upper()}")
        self.args = args = self._config.of(args, given)
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self._rank, self._ranks = (int(os.environ.get(name) or 0) for name in ("RANK", "WORLD_SIZE"))
        self._ranks = max(self._ranks, 1)
        self._display = reporting.display_for(args, self._rank)
        self._output = Output(Path(args.output_dir).resolve(), self._display)
        self._steering: Steering | None = None
        self._check(lora)
        loading = dict(args.model_init_kwargs or {}) | (
            {"quantization_config": quantization} if quantization else {}
        )
        if quantization and not is_named:
            raise InputError(
                "'quantization_config' is for a model that is named. Pass it to from_pretrained instead."
            )

        transformers.set_seed(args.seed)
        model = models.load(model, loading, args.trust_remote_code)
        check_trainable(models.inner(model))
        processing_class = tokenizer if processing_class is None else processing_class
        self.tokenizer = models.tokenizer_for(processing_class, model, args)
        self.processing_class = (
            self.tokenizer if isinstance(processing_class, str | None) else processing_class
        )
        for place, record in records(self.train_dataset, "train_dataset"):
            Tally().attempt(self._reader(self.train_dataset, True), place, record, Tally(), place=place)
            break
        self.model = models.with_adapter(model, lora, self._display.warn)
        self._announce([key for key in loading if key in models.NOT_NEEDED or not is_named])

        trackers, progress = (
            reporting.tracker_callbacks(args, self._display.warn),
            reporting.progress_callbacks(args),
        )
        self.callback_handler = reporting.Handler(
            [DefaultFlowCallback, *trackers, *callbacks, *progress],
            self.model,
            self.processing_class,
            None,
            None,
        )
        self.state = self.new_state()
        self.control = self.callback_handler.on_init_end(args, self.state, TrainerControl())

    def train(self, resume_from_checkpoint: Any = None, ignore_keys_for_eval: Any = None) -> TrainOutput:
        """Starts afresh, unless it is given a checkpoint, or True for the newest one in `output_dir`."""
        self._check_methods()
        self._check_attributes()
        args, display, began = self.args, self._display, time.time()
        settings, is_stream = self._run_settings(), not isinstance(self.train_dataset, Sized)
        size = settings.get("batch_size") or settings["prompts_per_step"]
        rows = self._rows(self.train_dataset, "train_dataset", is_stream and settings["steps"] * size)
        is_measured = args.eval_strategy != "no" or args.eval_on_start
        sets = self._eval_sets(self.eval_dataset, "eval") if is_measured else {}
        held_out = [(dataset, self._rows(dataset, "eval_dataset")) for dataset in sets.values()]
        for _, own in held_out:
            warn_of_overlap(rows, own, display)
        settings["data"] |= {"eval": [] if held_out else None, "max_eval_rows": None}
        self.state, self.control = self.new_state(), TrainerControl()
        with joined_ranks() as ranks, ExitStack() as stack:
            take_first_ranks_weights(self.model, ranks, lambda _: True)  # as DDP does
            reference, identity = self._begin(bool(resume_from_checkpoint))
            identity |= {name: getattr(args, name, None) for name in _ORDER}
            epochs = plan.epochs(args, settings, ranks.size, is_stream)
            steering = Steering(
                self, rows, [(d, list(own)) for d, own in held_out], epochs, reference, identity
            )
            source = Path(self.model.name_or_path).resolve()
            checkpoint, moved = ranks.on_main(partial(self._output.begin, resume_from_checkpoint, source))
            stack.push(partial(self._undo, steering, source if moved != source else None))
            if moved != source:
                models.rename(self.model, moved)
            if checkpoint:
                steering.resume(checkpoint)
            stack.callback(self._end, self._base_names(), reference)
            self._steering = steering
            given = {"model": self.model, "tokenizer": self.tokenizer}
            with read_stages(settings, given, ranks, display.warn) as stages:
                train_stages(replace(stages, driver=steering), display, ranks)
                if args.load_best_model_at_end and (best := self.state.best_model_checkpoint):
                    assert stages.loaded
                    with computing(None):
                        stages.loaded.take_weights(Path(best), ())
                    display.note(f"trainer.model now has the weights of the best checkpoint, {best}.")
        steps = len(steering.losses)
        metrics = speed_metrics("train", began, steps * settings.get("batch_size", size), steps)
        metrics["train_loss"] = fmean(steering.losses or [0.0])
        self.log(metrics)
        if steering.run:
            self.control = self.callback_handler.on_train_end(args, self.state, self.control)
        if args.push_to_hub:
            self.push_to_hub()
        return TrainOutput(self.state.global_step, metrics["train_loss"], metrics)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, Any]:
        given = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        results: dict[str, Any] = {}
        for prefix, dataset in self._eval_sets(
            self.eval_dataset if given is None else given, metric_key_prefix
        ).items():
            began, result = time.time(), self._measure(dataset)
            metrics = {
                f"{prefix}_{key}": value
                for key, value in self._eval_metrics(result).items()
                if value is not None
            }
            count = len(result.samples)
            metrics |= speed_metrics(
                prefix, began, count, math.ceil(count / self.args.per_device_eval_batch_size)
            )
            self.log(metrics)
            self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
            self.control = self.callback_handler.on_evaluate(
                self.args, self.state, self.control, dict(metrics)
            )
            results |= metrics
        return results

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        logs["epoch"] = self.state.epoch
        if self.args.include_num_input_tokens_seen != "no":
            logs["num_input_tokens_seen"] = self.state.num_input_tokens_seen
        self.state.log_history.append(logs | {"step": self.state.global_step})
        self.control = self.callback_handler.on_log(self.args, self.state, self.control, logs)

    log_metrics, save_metrics = trainer_pt_utils.log_metrics, trainer_pt_utils.save_metrics
    save_state, metrics_format = trainer_pt_utils.save_state, staticmethod(trainer_pt_utils.metrics_format)

    def add_callback(self, callback: Any) -> None:
        self.callback_handler.add_callback(callback)

    def pop_callback(self, callback: Any) -> Any:
        return self.callback_handler.pop_callback(callback)

    def remove_callback(self, callback: Any) -> None:
        self.callback_handler.remove_callback(callback)

    @property
    def model_wrapped(self) -> Any:
        return self.model

    def get_num_trainable_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters() if parameter.requires_grad)

    def is_world_process_zero(self) -> bool:
        return not self._rank

    def is_local_process_zero(self) -> bool:
        return int(os.environ.get("LOCAL_RANK") or 0) <= 0

    @cached_property
    def accelerator(self) -> Any:
        """For the script's own use, as in `is_main_process`. Training does not go through it."""
        from accelerate import Accelerator

        return Accelerator(cpu=self.args.device.type == "cpu")

    def new_state(self, **known: Any) -> TrainerState:
        zero = {
            "is_world_process_zero": self.is_world_process_zero(),
            "is_local_process_zero": self.is_local_process_zero(),
        }
        return TrainerState(train_batch_size=self.args.per_device_train_batch_size, **zero, **known)

    def _reader(self, dataset: Any, is_training: bool) -> Reader:
        raise NotImplementedError

    def _packer(self, is_training: bool) -> Packer | None:
        return None

    def _own_settings(self) -> dict[str, Any]:
        return {}

    def _begin(self, is_resumed: bool) -> tuple[LoadedModel | None, dict[str, Any]]:
        """A model in place of the starting one as the reference, and what tells it from others."""
        return None, {}

    def _reference(self) -> tuple[LoadedModel | None, Any]:
        """Outside a run: such a model, or else the starting weights if training has changed them."""
        return None, None

    def _eval_metrics(self, result: Evaluation) -> Metrics:
        return result.metrics

    def _check(self, lora: Any) -> None:
        args = self.args
        models.check_lora(lora)
        load_config(plan.planned(args, self._ranks).settings | self._own_settings(), {"model": "in memory"})
        if self.train_dataset is None:
            raise InputError("The trainer has no 'train_dataset'. Give it one.")
        if not isinstance(self.train_dataset, Sized) and args.max_steps <= 0:
            raise InputError("train_dataset is a stream, which has no length. Set max_steps.")
        if self.eval_dataset is None and (args.eval_strategy != "no" or args.eval_on_start):
            raise InputError(
                "There is no 'eval_dataset' to evaluate on. Give one, or set eval_strategy='no'."
            )

    def _check_methods(self) -> None:
        """A method that only TRL would call must not be lost in silence."""
        ours = next(kind for kind in type(self).__mro__ if kind.__module__.startswith("burnish."))
        for name in sorted(set(dir(self)) - set(dir(ours))):
            value = vars(self).get(name, getattr(type(self), name, None))
            is_function = isroutine(value) or isinstance(value, partial)
            if is_function and (
                name in TRAINER_METHODS or callable(getattr(transformers.Trainer, name, None))
            ):
                raise InputError(
                    f"{type(self).__name__} overrides '{name}', which Burnish never calls. Use a callback, "
                    "or give burnish.train a loss or an advantage of your own."
                )

    def _check_attributes(self) -> None:
        """A script may set on the trainer what TRL would then read from there."""
        method, own = self._config._method, vars(self)
        if (self.optimizer, self.lr_scheduler) != (
            self.callback_handler.optimizer,
            self.callback_handler.lr_scheduler,
        ):
            raise InputError(refusal(method, "optimizers", None))
        for name, entry in arguments(method).items():
            if own.get(name) is not None and entry.kind == "refused":
                raise InputError(refusal(method, name, None))
            if name in own and entry.setting and own[name] != getattr(self.args, name):
                raise InputError(f"trainer.{name} is never read. Set trainer.args.{name} instead.")

    def _announce(self, unused: list[str]) -> None:
        translation, config = plan.planned(self.args, self._ranks), self.model.config.get_text_config()
        names = [
            *translation.not_needed,
            *unused,
            *(f"{n} (dropout is always off)" for n in models.dropout(self.model)),
        ]
        if names:
            self._display.note(
                f"Not needed in Burnish, and without effect: {', '.join(dict.fromkeys(names))}."
            )
        for note in translation.notes:
            self._display.warn(note)
        if getattr(config, "router_aux_loss_coef", 0) and self.args.router_aux_loss_coef is None:
            self._display.warn(
                "TRL would add this model's load-balancing loss. Burnish adds none, as with "
                "router_aux_loss_coef=0."
            )

    def _run_settings(self) -> dict[str, Any]:
        self.args = self._config.of(self.args, {})  # the script may have changed them since
        self._output.path = Path(self.args.output_dir).resolve()
        settings = plan.planned(self.args, self._ranks).settings | self._own_settings()
        has_adapter = bool(getattr(self.model, "peft_config", None))
        settings |= {"lora": {} if has_adapter else None, "dtype": plan.precision(self.args, self.model)}
        return plan.within_context(settings, self.args, self.model)

    def _rows(self, dataset: Any, name: str, limit: int | None = None) -> Rows:
        is_training = name == "train_dataset"
        read, pack = (
            models.checking(self._reader(dataset, is_training), self.model),
            self._packer(is_training),
        )
        if pack and self.args.shuffle_dataset and is_dataset(dataset):
            dataset = dataset.shuffle(seed=self.args.seed)
        return read_rows(dataset, name, read, pack, limit or None, self._display)

    @staticmethod
    def _eval_sets(given: Any, prefix: str) -> dict[str, Any]:
        if given is None:
            raise InputError("There is no 'eval_dataset' to evaluate on. Give one.")
        return (
            {f"{prefix}_{name}": each for name, each in given.items()}
            if isinstance(given, Mapping)
            else {prefix: given}
        )

    def _measure(self, dataset: Any) -> Evaluation:
        if self._steering and self._steering.run:
            return self._steering.measure(dataset, lambda: list(self._rows(dataset, "eval_dataset")))
        rows, state = list(self._rows(dataset, "eval_dataset")), self.state
        where = base.TrainerState(state.global_step, state.max_steps, state.epoch)
        with ExitStack() as stack:
            stack.callback(self._end, self._base_names(), None)
            loaded = LoadedModel(self.model, self.tokenizer)
            return evaluate_loaded(
                self._run_settings(), loaded, *self._reference(), rows, where, self._display
            )

    def _undo(self, steering: Steering, source: Path | None, error: type | None, *_: object) -> None:
        if error and not steering.run:
            if source:
                models.rename(self.model, source)
            self._output.undo()

    def _base_names(self) -> list[tuple[Any, str | None]]:
        return [
            (each, each.base_model_name_or_path) for each in getattr(self.model, "peft_config", {}).values()
        ]

    def _end(self, base_names: list[tuple[Any, str | None]], reference: LoadedModel | None) -> None:
        """A run's own files may name its copy of the base model. What the script saves names the original."""
        for adapter, name in base_names:
            adapter.base_model_name_or_path = name
        if reference:
            reference.hand_back()
        self._steering, self.callback_handler.model = None, self.model


def _is_nothing(value: Any) -> bool:
    return value is None or (isinstance(value, tuple) and all(part is None for part in value))
