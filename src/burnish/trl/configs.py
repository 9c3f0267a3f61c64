"""TRL's config classes. They are transformers' TrainingArguments, with a field for each row of the table."""

import copy
import dataclasses
from collections.abc import Mapping
from enum import Enum
from functools import partial
from typing import Any, ClassVar, Self

import torch
from transformers import TrainingArguments
from transformers.trainer_pt_utils import AcceleratorConfig
from transformers.trainer_utils import IntervalStrategy

from burnish.config.trl_arguments import arguments
from burnish.config.trl_settings import Translation, take_settings
from burnish.errors import InputError, brief, suggest

_INHERITED = {field.name: field for field in dataclasses.fields(TrainingArguments)}
# transformers would act on these, or refuse them for the hardware, and what they ask for is Burnish's affair.
_HIDDEN = {
    **dict.fromkeys(("bf16", "fp16", "bf16_full_eval", "fp16_full_eval", "torch_compile"), False),
    **dict.fromkeys(("tf32", "deepspeed", "fsdp", "fsdp_config", "dataloader_prefetch_factor"), None),
    **dict.fromkeys(("gradient_checkpointing", "gradient_checkpointing_kwargs"), None),
    "dataloader_pin_memory": True,
    "ddp_timeout": 7 * 24 * 3600,  # one rank may sample for long while the others wait
}
_PREPARING = {"skip_prepare_dataset", "add_special_tokens", "append_concat_token"}
_OLDER_OPTIMIZERS = {"adamw_hf": "adamw_torch"}


class Arguments(TrainingArguments):  # type: ignore[misc]
    _method: ClassVar[str]

    @property
    def _VALID_DICT_FIELDS(self) -> list[str]:
        """transformers reads these as JSON, if they come from the command line."""
        return [name for name, entry in arguments(self._method).items() if entry.defaults[name] is dict]

    def __post_init__(self) -> None:
        self._taken: dict[str, Any] = {}
        self._take_older_names()
        # Older releases read a `text` column before any other.
        self.names_text = getattr(self, "max_seq_length", None) is not None
        self.report_to: Any = self.report_to or "none"
        self.optim: Any = _OLDER_OPTIMIZERS.get(self.optim, self.optim)
        self.asks_for_16_bits: bool = bool(self.bf16 or self.fp16)
        self.bf16: bool = not self.fp16 if self.bf16 is None else self.bf16
        hidden = _HIDDEN | {"use_cpu": self.use_cpu or not torch.accelerator.is_available()}
        kept = {name: getattr(self, name) for name in hidden}
        _set(self, hidden)
        super().__post_init__()
        _set(self, kept)
        self.translation()

    @classmethod
    def of(cls, given: Any, changes: Mapping[str, Any]) -> Self:
        """From any TrainingArguments, and those arguments that older releases took on the trainer."""
        if not isinstance(given, TrainingArguments):
            raise InputError(f"'args' is {brief(given)}. Give a {cls.__name__} or a TrainingArguments.")
        known = [field.name for field in dataclasses.fields(cls)]
        for name in sorted(changes.keys() - set(known)):
            raise InputError(f"The trainer has no argument '{name}'. {suggest(name, arguments(cls._method))}")
        if isinstance(given, cls):
            args = copy.copy(given) if changes else given
        else:
            own = {
                field.name: getattr(given, field.name) for field in dataclasses.fields(given) if field.init
            }
            args = cls(**{name: value for name, value in own.items() if name in known})
            _set(args, {name: value for name, value in own.items() if name not in known})
        _set(args, {"_taken": dict(args._taken), **changes})
        args._take_older_names(insist=True)
        args.names_text |= "dataset_text_field" in changes
        names = [args.report_to] if isinstance(args.report_to, str) else args.report_to or ()
        args.report_to = [name for name in names if name != "none"]
        return args

    @property
    def evaluates(self) -> bool:
        return bool(self.eval_strategy != "no" or self.eval_on_start)

    def to_dict(self) -> dict[str, Any]:
        """Trackers are sent this."""
        values: dict[str, Any] = super().to_dict()
        loading = (name for name, value in values.items() if name.endswith("init_kwargs") and value)
        return values | {name: {k: v for k, v in values[name].items() if k != "token"} for name in loading}

    def values(self) -> dict[str, Any]:
        """The arguments that are not None, as plain values."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        if values["accelerator_config"] == AcceleratorConfig():
            del values["accelerator_config"]
        if self.use_cpu:  # transformers then turns it off
            del values["dataloader_pin_memory"]
        return {name: v.value if isinstance(v, Enum) else v for name, v in values.items() if v is not None}

    def translation(self, ranks: int = 1) -> Translation:
        """Raises InputError for whatever would change the result, and cannot be done."""
        values, table, result = self.values(), arguments(self._method), Translation()
        faults: list[str] = []
        for name, value in values.items():
            if (entry := table.get(name)) and entry.kind != "honoured" and entry.is_set(name, value):
                (faults if entry.kind == "refused" else result.not_needed).append(name)
            elif not entry and name in _INHERITED and value and value != _INHERITED[name].default:
                raise InputError(
                    f"'{name}' is newer than this Burnish, which cannot tell what it does. Remove it."
                )
        try:
            take_settings(
                {k: v for k, v in values.items() if k in table} | {"world_size": ranks}, self._method, result
            )
        except (TypeError, ValueError, ArithmeticError) as error:
            raise InputError(f"{type(self).__name__}: {error}. Fix it.") from None
        if faults := faults + result.left + self._other_faults():
            raise InputError("\n".join(refusal(self._method, name, values.get(name)) for name in faults))
        return result

    def _other_faults(self) -> list[str]:
        allowed = {
            "truncation_mode": ("keep_start", "keep_end"),
            "packing_strategy": ("bfd", "ffd", "bfd_split", "bfd-requeue", "wrapped"),
        }
        faults = [name for name, values in allowed.items() if getattr(self, name, values[0]) not in values]
        if not str(getattr(self, "chat_template_path", None) or ".j2").endswith((".jinja", ".j2")):
            faults.append("chat_template_path")
        faults += ["split_batches"] * bool(self.accelerator_config.split_batches)
        preparing = set(getattr(self, "dataset_kwargs", None) or ())
        return faults + ["dataset_kwargs"] * (not preparing <= _PREPARING)

    def _take_older_names(self, insist: bool = False) -> None:
        """Each is taken once. Unless we `insist`, a value under today's name wins."""
        table = arguments(self._method)
        for name, entry in table.items():
            if entry.renamed and (value := getattr(self, name)) not in (None, self._taken.get(name)):
                self._taken[name] = value
                if insist or getattr(self, entry.renamed) == table[entry.renamed].default(entry.renamed):
                    is_strategy = entry.renamed == "eval_strategy"
                    setattr(self, entry.renamed, IntervalStrategy(value) if is_strategy else value)


def _set(args: Any, values: Mapping[str, Any]) -> None:
    vars(args).update(values)


def refusal(method: str, name: str, value: Any) -> str:
    shown = f"={brief(value)}" if isinstance(value, str | int | float | list | dict) else ""
    return f"Burnish does not support {name}{shown}. {arguments(method)[name].note}"


def _with_fields(method: str) -> Any:
    """Real fields, so that HfArgumentParser and a dataclass of the user's own find them."""
    fields = []
    for name, entry in arguments(method).items():
        default, inherited = entry.default(name), _INHERITED.get(name)
        if not entry.is_field or (
            inherited and name not in ("learning_rate", "logging_steps", "bf16", "remove_unused_columns")
        ):
            continue
        given = entry.defaults[name]
        kind: Any = given if default is None else list[str] if isinstance(default, list) else type(default)
        kind = inherited.type if inherited else (dict | str if kind is dict else kind) | None
        made = partial(copy.copy, default)
        field = (
            dataclasses.field(default_factory=made)
            if isinstance(default, list)
            else dataclasses.field(default=default)
        )
        fields.append((name, kind, field))
    return dataclasses.make_dataclass(f"{method.upper()}Fields", fields, bases=(Arguments,))


class GRPOConfig(_with_fields("grpo")):  # type: ignore[misc]
    _method: ClassVar[str] = "grpo"


class DPOConfig(_with_fields("dpo")):  # type: ignore[misc]
    _method: ClassVar[str] = "dpo"


class SFTConfig(_with_fields("sft")):  # type: ignore[misc]
    _method: ClassVar[str] = "sft"
