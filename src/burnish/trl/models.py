"""Loads a script's model, and gives it its adapter and its tokenizer, as TRL would."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import peft
from transformers import AutoConfig, AutoModelForCausalLM

from burnish.config.schema import is_adapter
from burnish.data.row import Row
from burnish.data.tally import Tally
from burnish.errors import InputError
from burnish.model.loading.checksums import is_untrained
from burnish.model.loading.models import add_stop_ids
from burnish.model.loading.published import published_class
from burnish.model.loading.refusals import find_tokenizer
from burnish.model.loading.source import context_length, loading
from burnish.trl.configs import Arguments
from burnish.trl.rows import Reader

NOT_NEEDED = ("device_map", "attn_implementation", "use_kernels")  # of from_pretrained's arguments


def load(model: Any, given: dict[str, Any] | None, trust_remote_code: bool) -> Any:
    """A model that is named is loaded in float32, unless the script says otherwise."""
    if not isinstance(model, str | os.PathLike):
        return model
    name, options = os.fspath(model), {k: v for k, v in (given or {}).items() if k not in NOT_NEEDED}
    options = {
        "dtype": options.pop("torch_dtype", "float32"),
        "trust_remote_code": trust_remote_code,
    } | options
    with loading(name):
        if is_adapter(name):
            return peft.AutoPeftModelForCausalLM.from_pretrained(name, is_trainable=True, **options)
        where = {
            key: options[key]
            for key in ("revision", "token", "cache_dir", "trust_remote_code")
            if key in options
        }
        kind = published_class(AutoConfig.from_pretrained(name, **where)) or AutoModelForCausalLM
        return kind.from_pretrained(name, **options)


def with_adapter(model: Any, settings: Any, warn: Callable[[str], None]) -> Any:
    """Older releases took `peft_config` beside a model that has an adapter."""
    if settings is None or (isinstance(model, peft.PeftModel) and model.active_peft_config is settings):
        return model
    if not isinstance(model, peft.PeftModel):
        return peft.get_peft_model(model, settings)
    if not (is_new := is_untrained(model)):
        warn(
            "The model's adapter is merged into it, and 'peft_config' adds a new one. To train on the old "
            "one, leave that out."
        )
    wrapped = peft.get_peft_model(model.unload() if is_new else model.merge_and_unload(), settings)
    vars(model).update(vars(wrapped))  # the script still holds the old wrapper
    return wrapped


def tokenizer_for(given: Any, model: Any, args: Arguments) -> Any:
    """Scripts count on the changes that TRL makes to it."""
    tokenizer = find_tokenizer(getattr(given, "tokenizer", given), model)
    tokenizer.chat_template = getattr(given, "chat_template", None) or tokenizer.chat_template
    if eos := getattr(args, "eos_token", None):
        if eos not in tokenizer.get_vocab():
            raise InputError(
                f"eos_token: the tokenizer has no token {eos!r}. Write it as its vocabulary does."
            )
        tokenizer.eos_token = eos
        add_stop_ids(model, [tokenizer.eos_token_id])
    if path := getattr(args, "chat_template_path", None):
        try:
            tokenizer.chat_template = Path(path).read_text(encoding="utf-8")
        except (OSError, UnicodeError) as error:
            raise InputError(f"chat_template_path cannot be read ({error}). Name a UTF-8 file.") from None
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def checking(read: Reader, model: Any) -> Reader:
    """Refuses tokens that the model would fail on. Rotary positions go on beyond the context, as in TRL."""
    config, vocabulary = model.config.get_text_config(), model.get_input_embeddings().weight.shape[0]
    longest = None if getattr(config, "rope_parameters", None) else context_length(config)

    def checked(place: str, record: Any, tally: Tally) -> Row:
        row = read(place, record, tally)
        for sequence in chain(*row.tokens.replies) if row.tokens else ():
            if sequence.ids and not 0 <= min(sequence.ids) <= max(sequence.ids) < vocabulary:
                raise InputError(
                    f"{place} holds a token that the model lacks. Resize its embeddings, or use its own "
                    "tokenizer."
                )
            if longest and len(sequence.ids) > longest:
                raise InputError(f"{place} is longer than the model's context. Set max_length={longest}.")
        return row

    return checked


def follow_move(model: Any, was: Path, now: Path) -> None:
    """The files that it was loaded from may have moved."""
    if now != was:
        inner(model).name_or_path = model.config.name_or_path = str(now)
        for adapter in getattr(model, "peft_config", {}).values():
            adapter.base_model_name_or_path = str(now)


@contextmanager
def keeping_base_name(model: Any) -> Iterator[None]:
    """A run's own files may name its copy of the base model. What the script saves must name the original."""
    names = [(each, each.base_model_name_or_path) for each in getattr(model, "peft_config", {}).values()]
    try:
        yield
    finally:
        for adapter, name in names:
            adapter.base_model_name_or_path = name


def inner(model: Any) -> Any:
    """The transformers model in peft's wrapper."""
    return model.get_base_model() if isinstance(model, peft.PeftModel) else model
