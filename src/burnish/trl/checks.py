"""What a script asks for and will not get: it is refused, or else named."""

from collections.abc import Sized
from functools import partial
from inspect import isroutine
from typing import Any

import peft
import transformers

from burnish.config.trl_arguments import TRAINER_METHODS, arguments
from burnish.config.trl_settings import Translation
from burnish.data.tally import Reporter
from burnish.errors import InputError
from burnish.trl.configs import Arguments, refusal


def check_methods(trainer: Any) -> None:
    """A method that only TRL would call must not be lost in silence."""
    ours = next(kind for kind in type(trainer).__mro__ if kind.__module__.startswith("burnish."))
    for name in sorted(set(dir(trainer)) - set(dir(ours))):
        value = vars(trainer).get(name, getattr(type(trainer), name, None))
        is_function = isroutine(value) or isinstance(value, partial)
        if is_function and (name in TRAINER_METHODS or callable(getattr(transformers.Trainer, name, None))):
            raise InputError(
                f"{type(trainer).__name__} overrides '{name}', which Burnish never calls. Use a callback, "
                "or give burnish.train a loss or an advantage of your own."
            )


def check_attributes(trainer: Any, method: str) -> None:
    """A script may set on the trainer what TRL would then read from there."""
    own, handler = vars(trainer), trainer.callback_handler
    if trainer.optimizer is not handler.optimizer or trainer.lr_scheduler is not handler.lr_scheduler:
        raise InputError(refusal(method, "optimizers", None))
    for name, entry in arguments(method).items():
        if own.get(name) is not None and entry.kind == "refused":
            raise InputError(refusal(method, name, None))
        if name in own and entry.setting and own[name] != getattr(trainer.args, name):
            raise InputError(f"trainer.{name} is never read. Set trainer.args.{name} instead.")


def check_data(args: Arguments, train_dataset: Any, eval_dataset: Any) -> None:
    if train_dataset is None:
        raise InputError("The trainer has no 'train_dataset'. Give it one.")
    if not isinstance(train_dataset, Sized) and args.max_steps <= 0:
        raise InputError("train_dataset is a stream, which has no length. Set max_steps.")
    if eval_dataset is None and args.evaluates:
        raise InputError("There is no 'eval_dataset' to evaluate on. Give one, or set eval_strategy='no'.")


def check_model(is_named: bool, lora: Any, quantization: Any) -> None:
    if lora is not None and not isinstance(lora, peft.LoraConfig):
        raise InputError(f"'peft_config' is a {type(lora).__name__}. Burnish trains LoRA: give a LoraConfig.")
    if quantization and not is_named:
        raise InputError("'quantization_config' is for a model that is named. Pass it to from_pretrained.")


def announce(
    args: Arguments, translation: Translation, model: Any, unused: list[str], reporter: Reporter
) -> None:
    """`unused` are arguments for loading the model."""
    config = model.config.get_text_config().to_dict()
    for adapter in getattr(model, "peft_config", {}).values():
        config["lora_dropout"] = getattr(adapter, "lora_dropout", 0)
    rates = [name for name, rate in config.items() if name.endswith(("dropout", "pdrop")) and rate]
    if names := [*translation.not_needed, *unused, *(f"{name} (dropout is always off)" for name in rates)]:
        reporter.note(f"Not needed in Burnish, and without effect: {', '.join(dict.fromkeys(names))}.")
    for note in translation.notes:
        reporter.warn(note)
    if config.get("router_aux_loss_coef") and args.router_aux_loss_coef is None:
        reporter.warn(
            "TRL would add this model's load-balancing loss. Burnish adds none, as with "
            "router_aux_loss_coef=0."
        )
