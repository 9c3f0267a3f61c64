"""What the three trainers share. Training is `burnish.train` on the loaded model, driven by `Steering`."""

import math
import os
import time
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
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
from burnish.config.trl_arguments import arguments
from burnish.core.metrics import Metrics
from burnish.data.held_out import warn_of_overlap
from burnish.data.rows import Rows
from burnish.data.tally import Tally
from burnish.errors import InputError
from burnish.methods.base import Evaluation
from burnish.model.loading.checksums import take_first_ranks_weights
from burnish.model.loading.in_memory import LoadedModel
from burnish.model.loading.refusals import check_trainable
from burnish.ranks import Ranks
from burnish.rewards import base
from burnish.training.build import computing
from burnish.training.launch import joined_ranks
from burnish.training.stages import read_stages
from burnish.trl import checks, models, plan, reporting
from burnish.trl.configs import Arguments, refusal
from burnish.trl.evaluation import evaluate_loaded
from burnish.trl.output import Output
from burnish.trl.publishing import Publishing
from burnish.trl.rows import Packer, Reader, read_rows, records
from burnish.trl.steering import Steering

# They decide what a step trains on, and are not among a run's settings.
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
        checks.check_methods(self)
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
        self._check()
        checks.check_model(is_named, lora, quantization)

        loading = dict(args.model_init_kwargs or {})
        loading |= {"quantization_config": quantization} if quantization else {}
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
        unused = [key for key in loading if key in models.NOT_NEEDED or not is_named]
        checks.announce(args, plan.planned(args, self._ranks), self.model, unused, self._display)

        trackers = reporting.tracker_callbacks(args, self._display.warn)
        callbacks = [DefaultFlowCallback, *trackers, *callbacks, *reporting.progress_callbacks(args)]
        self.callback_handler = reporting.Handler(callbacks, self.model, self.processing_class, None, None)
        self.state = self.new_state()
        self.control = self.callback_handler.on_init_end(args, self.state, TrainerControl())

    def train(self, resume_from_checkpoint: Any = None, ignore_keys_for_eval: Any = None) -> TrainOutput:
        """Starts afresh, unless it is given a checkpoint, or True for the newest one in `output_dir`."""
        checks.check_methods(self)
        checks.check_attributes(self, self._config._method)
        args, settings, began = self.args, self._run_settings(), time.time()
        size = settings.get("batch_size") or settings["prompts_per_step"]
        is_stream = not isinstance(self.train_dataset, Sized)
        rows = self._rows(
            self.train_dataset, "train_dataset", settings["steps"] * size if is_stream else None
        )
        sets = self._eval_sets(self.eval_dataset, "eval") if args.evaluates else {}
        held_out = []
        for dataset in sets.values():
            warn_of_overlap(rows, own := self._rows(dataset, "eval_dataset"), self._display)
            held_out.append((dataset, list(own)))
        settings["data"] |= {"eval": [] if held_out else None, "max_eval_rows": None}
        self.state, self.control = self.new_state(), TrainerControl()
        with joined_ranks() as ranks:
            take_first_ranks_weights(self.model, ranks, lambda _: True)  # as DDP does
            reference, identity = self._begin(bool(resume_from_checkpoint))
            identity |= {name: getattr(args, name, None) for name in _ORDER}
            epochs = plan.epochs(args, settings, ranks.size, is_stream)
            steering = Steering(self, rows, held_out, epochs, reference, identity)
            with self._in_output(steering, resume_from_checkpoint, ranks):
                self._run(settings, steering, ranks)
        steps = len(steering.losses)
        metrics = speed_metrics("train", began, steps * size, steps)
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
        sets = self._eval_sets(self.eval_dataset if given is None else given, metric_key_prefix)
        args, handler, results = self.args, self.callback_handler, {}
        for prefix, dataset in sets.items():
            began, result = time.time(), self._measure(dataset)
            own, count = self._eval_metrics(result), len(result.samples)
            metrics = {f"{prefix}_{key}": value for key, value in own.items() if value is not None}
            metrics |= speed_metrics(prefix, began, count, math.ceil(count / args.per_device_eval_batch_size))
            self.log(metrics)
            self.control = handler.on_prediction_step(args, self.state, self.control)
            self.control = handler.on_evaluate(args, self.state, self.control, dict(metrics))
            results.update(metrics)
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

    def _check(self) -> None:
        settings = plan.planned(self.args, self._ranks).settings | self._own_settings()
        load_config(settings, {"model": "in memory"})
        checks.check_data(self.args, self.train_dataset, self.eval_dataset)

    def _run_settings(self) -> dict[str, Any]:
        self.args = self._config.of(self.args, {})  # the script may have changed them since
        self._output.path = Path(self.args.output_dir).resolve()
        settings = plan.planned(self.args, self._ranks).settings | self._own_settings()
        has_adapter = bool(getattr(self.model, "peft_config", None))
        settings |= {"lora": {} if has_adapter else None, "dtype": plan.precision(self.args, self.model)}
        return plan.within_context(settings, self.args, self.model)

    def _rows(self, dataset: Any, name: str, limit: int | None = None) -> Rows:
        is_training = name == "train_dataset"
        read = models.checking(self._reader(dataset, is_training), self.model)
        pack = self._packer(is_training)
        if pack and self.args.shuffle_dataset and is_dataset(dataset):
            dataset = dataset.shuffle(seed=self.args.seed)
        return read_rows(dataset, name, read, pack, limit, self._display)

    @staticmethod
    def _eval_sets(given: Any, prefix: str) -> dict[str, Any]:
        if given is None:
            raise InputError("There is no 'eval_dataset' to evaluate on. Give one.")
        if not isinstance(given, Mapping):
            return {prefix: given}
        return {f"{prefix}_{name}": each for name, each in given.items()}

    def _measure(self, dataset: Any) -> Evaluation:
        if self._steering and self._steering.run:
            return self._steering.measure(dataset, lambda: list(self._rows(dataset, "eval_dataset")))
        rows, state = list(self._rows(dataset, "eval_dataset")), self.state
        where = base.TrainerState(state.global_step, state.max_steps, state.epoch)
        with models.keeping_base_name(self.model):
            loaded, settings = LoadedModel(self.model, self.tokenizer), self._run_settings()
            return evaluate_loaded(settings, loaded, *self._reference(), rows, where, self._display)

    @contextmanager
    def _in_output(self, steering: Steering, resume: Any, ranks: Ranks) -> Iterator[None]:
        """A run that is refused before it begins leaves `output_dir` as it was."""
        source = Path(self.model.name_or_path).resolve()
        checkpoint, moved = ranks.on_main(partial(self._output.begin, resume, source))
        models.follow_move(self.model, source, moved)
        try:
            if checkpoint:
                steering.resume(checkpoint)
            yield
        except BaseException:
            if not steering.run:
                models.follow_move(self.model, moved, source)
                self._output.undo()
            raise

    def _run(self, settings: dict[str, Any], steering: Steering, ranks: Ranks) -> None:
        given, display = {"model": self.model, "tokenizer": self.tokenizer}, self._display
        self._steering = steering
        try:
            with (
                models.keeping_base_name(self.model),
                read_stages(settings, given, ranks, display.warn) as stages,
            ):
                train_stages(replace(stages, driver=steering), display, ranks)
                if self.args.load_best_model_at_end and (best := self.state.best_model_checkpoint):
                    assert stages.loaded
                    with computing(None):
                        stages.loaded.take_weights(Path(best), ())
                    display.note(f"trainer.model now has the weights of the best checkpoint, {best}.")
        finally:
            self._steering, self.callback_handler.model = None, self.model
            if steering.reference:
                steering.reference.hand_back()


def _is_nothing(value: Any) -> bool:
    return value is None or (isinstance(value, tuple) and all(part is None for part in value))
