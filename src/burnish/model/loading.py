"""Loads a tokenizer and a model from a hub name, a folder or a LoRA adapter folder."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils import logging

from burnish.config.schema import ADAPTER_FILE, LoraConfig, is_adapter
from burnish.errors import InputError, describe
from burnish.model.lora import add_lora, check_adapter
from burnish.ranks import ALONE, Ranks


@dataclass(frozen=True)
class Source:
    """Where a model is, with what can be known before its weights are read."""

    base: str
    adapter: str | None
    config: Any
    tokenizer: Any
    stop_ids: list[int]  # of the generation config

    @property
    def vocabulary(self) -> int:
        return int(self.config.get_text_config().vocab_size)

    def fingerprint(self) -> str:
        """Changes when weights in a local folder do. It reads samples of them, so that it is quick."""
        digest = hashlib.sha256()
        for folder in filter(None, (self.base, self.adapter)):
            for path in sorted(Path(folder).glob("*.safetensors")):
                size = path.stat().st_size
                with path.open("rb") as file:
                    for offset in range(0, size, size // 256 + 1):
                        file.seek(offset)
                        digest.update(file.read(1024))
        return digest.hexdigest()[:16]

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


def open_source(name: str, base: str | None = None) -> Source:
    """If `name` is an adapter, `base` stands in for the model that it names, which may have moved."""
    folder = Path(name)
    if (folder.is_absolute() or name.startswith((".", "~"))) and not folder.is_dir():
        raise InputError(f"The model folder {name} does not exist. Set 'model' to a folder or a hub name.")
    if (folder / "final").is_dir() and not (folder / "config.json").exists():
        raise InputError(f"{name} is a run's folder. Set 'model' to the weights in it: {folder / 'final'}")
    with _loading(name):
        adapter = json.loads((folder / ADAPTER_FILE).read_bytes()) if is_adapter(name) else None
        if adapter and adapter["peft_type"] != "LORA":
            raise InputError(
                f"{name} is a {adapter['peft_type']} adapter. Merge it first, or use a LoRA one."
            )
        base = base or adapter["base_model_name_or_path"] if adapter else name
        config = AutoConfig.from_pretrained(base, trust_remote_code=False)
        has_tokenizer = (folder / "tokenizer_config.json").is_file()
        tokenizer = AutoTokenizer.from_pretrained(name if has_tokenizer else base, trust_remote_code=False)
        stops = _stop_ids(name if (folder / "generation_config.json").is_file() else base, config)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # what a folder with no tokenizer gives
        raise InputError(f"{name} has no tokenizer files. Save the tokenizer in the same folder.")
    return Source(base, name if adapter else None, config, tokenizer, stops)


def choose_device(name: str, ranks: Ranks = ALONE) -> torch.device:
    """Each rank of a host takes a GPU of its own."""
    available = {
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    device = torch.device(
        next(kind for kind, count in available.items() if count) if name == "auto" else name
    )
    if ranks.size > 1 and device.type != "cpu":
        if device.type == "mps" or (device.index is not None and ranks.local_size > 1):
            raise InputError(
                f"Several ranks cannot share the device '{device}'. Set device=cuda or device=cpu."
            )
        if available["cuda"] > 1 or ranks.local_size > 1:
            device = torch.device("cuda", ranks.local_rank if device.index is None else device.index)
    if (device.index or 0) >= available[device.type]:
        raise InputError(f"torch finds no device '{device}' on this machine. Set device=auto or device=cpu.")
    return device


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if name == "bfloat16" or (name == "auto" and has_bf16) else torch.float32


def load_model(source: Source, lora: LoraConfig | None, dtype: torch.dtype, seed: int) -> Any:
    """The model to train, on the CPU and without dropout. Only frozen weights are kept in `dtype`.

    Weights that train stay in fp32, because bf16 rounds a typical update to nothing.
    """
    with _loading(source.adapter or source.base), torch.random.fork_rng(devices=[]):
        model = load_weights(source.base, dtype if lora else torch.float32)
        torch.default_generator.manual_seed(seed)
        if source.adapter:
            model = peft.PeftModel.from_pretrained(
                model, source.adapter, is_trainable=True, torch_device="cpu"
            )
            if lora is None:
                model = model.merge_and_unload().requires_grad_()
            else:
                check_adapter(model.peft_config["default"], lora, source.adapter)
        elif lora:
            model = add_lora(model, lora, source.tokenizer)
    return model.eval()


def load_trained(source: Source, dtype: torch.dtype) -> Any:
    """A model to run and not to train."""
    with _loading(source.adapter or source.base):
        model = load_weights(source.base, dtype)
        if source.adapter:
            model = peft.PeftModel.from_pretrained(model, source.adapter, torch_device="cpu")
    return model.requires_grad_(False).eval()


def load_weights(name: str, dtype: torch.dtype) -> Any:
    config = AutoConfig.from_pretrained(name, trust_remote_code=False).get_text_config()
    # The default attention silently leaves soft-capping out.
    attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
    model, report = AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, attn_implementation=attention, trust_remote_code=False, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{name} lacks {len(missing)} weights, such as {missing[0]}, which would start at random. "
            "Use a checkpoint of a whole causal language model."
        )
    return model


@contextmanager
def quiet() -> Iterator[None]:
    """Keep the progress bars and advice of `transformers` out of the display."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _stop_ids(name: str, config: Any) -> list[int]:
    try:
        ids = GenerationConfig.from_pretrained(name).eos_token_id
    except OSError:  # many models have no such file
        ids = GenerationConfig.from_model_config(config).eos_token_id
    return [ids] if isinstance(ids, int) else list(ids or ())


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # the hub, the file formats and peft share no narrower base
        raise InputError(
            f"The model '{name}' cannot be loaded ({describe(error)}). 'model' must be a hub name, a model "
            "folder or a LoRA adapter folder. A gated model needs HF_TOKEN in the environment."
        ) from error
