"""Finds a model or a LoRA adapter, by its hub name or its folder, and loads its tokenizer."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from logging import ERROR, getLogger
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils import cached_file, find_adapter_config_file, logging

from burnish.config.schema import ADAPTER_FILE
from burnish.errors import InputError, describe
from burnish.model.loading.adapter_files import Adapter, find_file, open_adapter
from burnish.model.loading.processor import processor_template
from burnish.model.loading.published import causal_class
from burnish.model.loading.quantization import Quantization, caveats, choose_quantization

_TOKENIZER_FILES = "tokenizer_config.json", "tokenizer.json"


@dataclass(frozen=True)
class Source:
    """Where a model is, with what can be known before its weights are read."""

    base: str
    adapter: str | None
    config: Any
    tokenizer: Any
    stop_ids: list[int]  # of the generation config
    stored: Adapter | None = None  # the adapter's files
    quantization: Quantization | None = None  # of the base model, once it is loaded
    resumed: Path | None = None  # the checkpoint whose weights will be loaded
    has_score: bool = False  # whether it is loaded as a reward model

    @property
    def vocabulary(self) -> int:
        if self.stored:
            return self.stored.vocabulary(self.config)
        return int(self.config.get_text_config().vocab_size)

    @property
    def revision(self) -> str | None:
        """The hub revision of the base model, if the adapter names one."""
        return self.stored.settings.revision if self.stored else None

    @property
    def caveats(self) -> list[str]:
        """What the user must be told before the weights load."""
        return list(caveats(self.config, self.quantization, self.stored))

    def fingerprint(self) -> str:
        """Changes when weights in a local folder do. It reads samples of them, so that it is quick."""
        digest = hashlib.sha256()
        for folder in filter(None, (self.base, str(self.stored.folder) if self.stored else None)):
            for path in sorted(Path(folder).glob("*.safetensors")):
                size = path.stat().st_size
                with path.open("rb") as file:
                    for offset in range(0, size, size // 256 + 1):
                        file.seek(offset)
                        digest.update(file.read(1024))
        return digest.hexdigest()[:16]

    def identity(self) -> list[Any]:
        """Tells apart any two models that compute differently, and survives a move of their folders."""
        config = Path(str(cached_file(self.base, "config.json", revision=self.revision)))
        commit = None if Path(self.base).is_dir() else config.parent.name
        pickled = [(path.name, path.stat().st_mtime) for path in sorted(config.parent.glob("*.bin"))]
        scale = self.stored and self.stored.settings.lora_alpha
        quantization = [self.quantization.settings] if self.quantization else []
        return [self.fingerprint(), config.read_bytes(), commit, pickled, scale, *quantization]

    @property
    def context_length(self) -> int | None:
        return context_length(self.config)


def context_length(config: Any) -> int | None:
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Beyond this, the rotation of every token changes with the longest sequence in the batch.
        return int(rope["original_max_position_embeddings"])
    length = getattr(config, "max_position_embeddings", None)
    return length if length and length > 0 else None


def open_source(
    name: str,
    base: str | None = None,
    tokenizer: Any = None,
    quantize: str | None = None,
    has_weights: bool = True,
) -> Source:
    """If `name` is an adapter, `base` stands in for the model that it names, which may have moved.

    `tokenizer`, a loaded one, a name or a folder, stands in for the model's own. Without `has_weights`,
    the model will never be loaded: an adapter's tensors are not read, and the tokenizer may be None.
    """
    folder = Path(name)
    if (folder.is_absolute() or name.startswith((".", "~"))) and not folder.is_dir():
        raise InputError(f"The model folder {name} does not exist. Set 'model' to a folder or a hub name.")
    if (folder / "final").is_dir() and not any(
        (folder / file).exists() for file in ("config.json", ADAPTER_FILE)
    ):
        raise InputError(f"{name} is a run's folder. Set 'model' to the weights in it: {folder / 'final'}")
    with loading(name):
        adapter = open_adapter(name, has_weights)
        base = _base_of(adapter, base) if adapter else name
        revision = adapter.settings.revision if adapter else None
        config = AutoConfig.from_pretrained(base, revision=revision, trust_remote_code=False)
        if causal_class(config) is None:
            subject = f"{name} is an adapter for {base}, which" if adapter else name
            raise InputError(
                f"{subject} is not a causal language model: its type is {config.model_type}. Choose a model "
                "that reads and writes from left to right."
            )
        quantization = choose_quantization(base, config, quantize, adapter)
        if isinstance(tokenizer, str | Path | None):
            where, at = (tokenizer, None) if tokenizer else _owner("tokenizer_config.json", adapter, base)
            if not (has_weights or tokenizer or any(find_file(str(where), f, at) for f in _TOKENIZER_FILES)):
                return Source(base, name if adapter else None, config, None, [], adapter, quantization)
            tokenizer = AutoTokenizer.from_pretrained(
                where, revision=at, config=config, trust_remote_code=False
            )
            tokenizer.chat_template = processor_template(config, where, at) or tokenizer.chat_template
        tokenizer.chat_template = tokenizer.chat_template or processor_template(config, base, revision)
        stops = _stop_ids(*_owner("generation_config.json", adapter, base), config)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # what a folder with no tokenizer gives
        raise InputError(f"{name} has no tokenizer files. Save the tokenizer in the same folder.")
    return Source(base, name if adapter else None, config, tokenizer, stops, adapter, quantization)


def _base_of(adapter: Adapter, given: str | None) -> str:
    base = given or adapter.settings.base_model_name_or_path
    if not base:
        raise InputError(
            f"The adapter {adapter.name} names no base model. Set base_model_name_or_path in its "
            "adapter_config.json."
        )
    if Path(base).is_absolute() and not Path(base).is_dir():
        raise InputError(
            f"The adapter {adapter.name} was trained on {base}, which does not exist. Correct "
            "base_model_name_or_path in its adapter_config.json."
        )
    lower = find_adapter_config_file(base)
    if lower and not Path(lower).parent.samefile(adapter.folder):
        raise InputError(
            f"The adapter {adapter.name} names another adapter, {base}, as its base model. Merge that one "
            "into its own base, and set base_model_name_or_path in adapter_config.json to the result."
        )
    return str(base)


def _owner(file: str, adapter: Adapter | None, base: str) -> tuple[str, str | None]:
    """The name and revision to read a file from. An adapter's own come before its base model's."""
    if adapter is None:
        return base, None
    return (adapter.name, None) if find_file(adapter.name, file) else (base, adapter.settings.revision)


@contextmanager
def quiet() -> Iterator[None]:
    """Keep the progress bars and advice of `transformers` out of the display."""
    # On some processors, importing bitsandbytes warns of a kernel that Burnish does not use.
    getLogger("bitsandbytes.backends.cpu.ops").setLevel(ERROR)
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _stop_ids(name: str, revision: str | None, config: Any) -> list[int]:
    try:
        ids = GenerationConfig.from_pretrained(name, revision=revision or "main").eos_token_id
    except OSError:  # many models have no such file
        ids = GenerationConfig.from_model_config(config).eos_token_id
    return [ids] if isinstance(ids, int) else list(ids or ())


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # the hub, the file formats and peft share no narrower base
        raise InputError(
            f"The model '{name}' cannot be loaded ({describe(error)}). 'model' must be a hub name or a "
            "folder, of a model or a LoRA adapter. A gated model needs HF_TOKEN in the environment."
        ) from error
