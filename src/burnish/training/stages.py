"""What a call of `train` or `check` was given: one or two stages, and perhaps a model in memory."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from burnish.config.load import ConfigSource, load_config, split_stages
from burnish.config.schema import Config
from burnish.errors import InputError
from burnish.ranks import ALONE, Ranks
from burnish.training.interrupts import Interrupts

if TYPE_CHECKING:
    from burnish.model.loading.in_memory import LoadedModel
    from burnish.training.driver import Driver
    from burnish.training.loaded_start import LoadedStart


@dataclass(frozen=True)
class Stages:
    first: Config | None  # the SFT run that `sft_first` asks for
    main: Config
    loaded: "LoadedModel | None" = None
    tokenizer: Any = None  # the user's own, in place of the model's
    start: "LoadedStart | None" = None
    driver: "Driver | None" = None


@contextmanager
def read_stages(
    source: ConfigSource, overrides: Mapping[str, Any], ranks: Ranks, warn: Callable[[str], None]
) -> Iterator[Stages]:
    """However the work in here ends, a model in memory is handed back in working order."""
    given = {**(source if isinstance(source, Mapping) else {}), **overrides}
    model, tokenizer = given.get("model"), given.get("tokenizer")
    source, overrides = _without_tokenizer(source), _without_tokenizer(overrides)
    if (
        tokenizer is not None
        and not isinstance(tokenizer, str | Path)
        and not hasattr(tokenizer, "get_vocab")
    ):
        raise InputError(
            f"'tokenizer' is a {type(tokenizer).__name__}. Give a name, a folder or a tokenizer."
        )
    if isinstance(model, str | os.PathLike | int | float | list | dict | None):
        yield Stages(*split_stages(load_config(source, overrides, warn)), tokenizer=tokenizer)
        return
    config = load_config(source, {**overrides, "model": "in memory"}, warn)

    from burnish.model.loading.in_memory import LoadedModel
    from burnish.training.loaded_start import LoadedStart

    loaded = LoadedModel(model, tokenizer)
    loaded.share_new_adapter(ranks)
    config = loaded.adapt(config, ranks.size > 1)
    start = LoadedStart(loaded, Path((split_stages(config)[0] or config).output), config.lora is not None)
    if len(set(ranks.gather(lambda: start.fingerprint))) > 1:
        raise InputError("The ranks' models have different weights. Build them from the same files or seed.")
    try:
        first, main = split_stages(config.model_copy(update={"model": start.name}))
        yield Stages(first, main, loaded, loaded.tokenizer, start)
        loaded.keep_weights()
    finally:
        with Interrupts(ALONE) as interrupts:
            interrupts.hold()
            loaded.hand_back()
            start.finish()
            interrupts.release()


def _without_tokenizer(settings: Any) -> Any:
    if not isinstance(settings, Mapping):
        return settings
    return {key: value for key, value in settings.items() if key != "tokenizer"}
