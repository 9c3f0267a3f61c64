"""A model that the user has loaded. It is trained in place, and handed back as one that works by itself."""

import copy
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import peft
import torch
from peft.tuners.lora import ParamWrapper
from transformers import AutoConfig

from burnish.config.schema import LearnerConfig, LoraConfig
from burnish.errors import InputError
from burnish.model.kernels.linears import replace_quantized_forwards
from burnish.model.kernels.quantized import is_packed
from burnish.model.loading.adapters import apply_adapter, load_adapter, with_adapter
from burnish.model.loading.checksums import (
    base_name,
    is_adapter_weight,
    is_untrained,
    published_config,
    take_first_ranks_weights,
)
from burnish.model.loading.lora import add_lora, check_adapter
from burnish.model.loading.model_state import ModelState
from burnish.model.loading.models import add_stop_ids, save_model, saved_weights
from burnish.model.loading.processor import copy_processor
from burnish.model.loading.published import is_multimodal
from burnish.model.loading.quantization import Quantization, choose_quantization, require_lora
from burnish.model.loading.refusals import check_own_adapter, check_trainable, find_tokenizer
from burnish.model.loading.source import Source, loading
from burnish.model.loading.towers import put_towers_back
from burnish.ranks import Ranks

C = TypeVar("C", bound=LearnerConfig)


class LoadedModel:
    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        self._wrapper: Any = model if isinstance(model, peft.PeftModel) else None
        self.model = model.get_base_model() if self._wrapper else model
        check_trainable(self.model)
        if adapters := getattr(model, "peft_config", None):
            check_own_adapter(self.model, adapters)
        self.tokenizer = find_tokenizer(tokenizer, self.model)
        self._is_bare = self._wrapper is None  # the user holds the transformers model, and not peft's
        self._state = ModelState(self.model)
        self._had_adapter = self.has_adapter
        self.equals: str | None = None  # the files that its weights are known to equal
        self._published: Any = None  # the config of the files that a saved adapter will name
        self._set_aside: dict[str, torch.Tensor] = {}  # its weights, while it holds the run's starting ones

    @property
    def has_adapter(self) -> bool:
        return bool(getattr(self.model, "peft_config", None))

    def adapt(self, config: C, has_ranks: bool) -> C:
        """With what the settings leave open and the model settles: its adapter's shape, and its GPU."""
        if config.quantize and not Quantization.of(self.model.config):
            raise InputError(
                f"'quantize' is {config.quantize}, but the model is loaded already, and its weights would be "
                "lost. Pass its name, or load it with a BitsAndBytesConfig."
            )
        quantization = choose_quantization("the model", self.model.config, config.quantize)
        require_lora("the model", quantization, config.lora)
        stays = config.device == "auto" and self.model.device.index and not has_ranks
        device = str(self.model.device) if stays else config.device
        return config.model_copy(update={"lora": self._lora(config.lora), "device": device})

    def share_new_adapter(self, ranks: Ranks) -> None:
        """Its first factor is random, and a fingerprint passes over it."""
        is_new = is_untrained(self.model)
        take_first_ranks_weights(self.model, ranks, lambda name: is_new and ".lora_" in name)

    def _lora(self, lora: LoraConfig | None) -> LoraConfig | None:
        if not self.has_adapter:
            return lora
        if lora is None:
            raise InputError(
                "'lora' is null, but the model has an adapter. Remove that setting to train the adapter, or "
                "merge it into the model first."
            )
        own = self.model.peft_config["default"]
        return lora.model_copy(update={"rank": lora.rank or own.r, "alpha": lora.alpha or own.lora_alpha})

    def save_base(self, folder: Path) -> None:
        """Write the model without its adapter."""
        state = {
            base_name(name): tensor
            for name, tensor in self.model.state_dict().items()
            if not is_adapter_weight(name)
        }
        self.model._hf_peft_config_loaded = False  # or it would write the adapter alone
        quantizer = vars(self.model).pop("hf_quantizer", None)  # with one, it would ignore `state`
        try:
            save_model(self.model, folder, state)
        finally:
            if quantizer:
                self.model.hf_quantizer = quantizer
        if is_multimodal(self.model.config) and published_config(self.model.name_or_path):
            copy_processor(self.model.name_or_path, None, folder)  # for an export

    def save_adapter(self, folder: Path, base: str, is_copy: bool) -> None:
        """`base` names the model without it: its own files, or a copy that `save_base` wrote."""
        wrapper, settings = self._wrapped(), self.model.peft_config["default"]
        if is_copy and isinstance(settings.init_lora_weights, str):
            settings.init_lora_weights = True  # what PiSSA did to the base weights is in the copy
        settings.base_model_name_or_path, settings.revision = base, None
        self.model.published_config = AutoConfig.from_pretrained(base, trust_remote_code=False)
        save_model(wrapper, folder)

    def source(self) -> Source:
        """The model as it is now, for work that needs no files."""
        self.equals = name = self.model.name_or_path
        self._published = published_config(name)
        config = self.model.config
        return self.amend(
            Source(name, None, config, self.tokenizer, [], quantization=Quantization.of(config))
        )

    def amend(self, source: Source) -> Source:
        """With the stop tokens that it has been given since it was loaded."""
        ids = self.model.generation_config.eos_token_id
        return replace(source, stop_ids=[ids] if isinstance(ids, int) else list(ids or ()))

    def prepare(
        self,
        source: Source,
        lora: LoraConfig | None,
        dtype: torch.dtype | None,
        seed: int,
        has_ranks: bool = False,
    ) -> Any:
        """The model to train, with the weights of `source` and without dropout. It will compute in `dtype`,
        if it computes at all.
        """
        put_towers_back(self.model)  # an earlier stage set them aside
        self._state.suspend_checkpointing()
        replace_quantized_forwards(self.model)
        self._widen(lambda p: dtype not in (None, p.dtype))  # first, or peft would round a new adapter
        name = source.adapter or source.base
        self.model.published_config = self._published or source.config
        with loading(name or type(self.model).__name__), torch.random.fork_rng(devices=[]):
            if self.equals != name:
                self._rewind(source, lora)
            self.equals = None
            if lora and self.has_adapter:
                check_adapter(self._wrapped(), lora, self.tokenizer, "the model")
            elif lora:
                torch.default_generator.manual_seed(seed)
                self._wrapper = add_lora(self.model, lora, self.tokenizer, source.resumed)
        model = self._wrapper if lora else self.model
        self._tell_transformers()
        if lora:
            self.model.peft_config["default"].base_model_name_or_path = source.base or None
            if not any(p.requires_grad for key, p in model.named_parameters() if is_adapter_weight(key)):
                model.set_requires_grad("default")
        elif not any(parameter.requires_grad for parameter in model.parameters()):
            model.requires_grad_()
        self._widen(lambda p: p.requires_grad)
        model.eval()
        if has_ranks and not lora:  # sharding cannot be undone
            model = copy.deepcopy(model)
            model.generation_config = self.model.generation_config  # so that both gain the run's stop tokens
        return model

    def frozen(self, dtype: torch.dtype) -> Any:
        """The model as it is, to compute in `dtype` and never to train."""
        replace_quantized_forwards(self.model)
        self._widen(lambda p: p.dtype != dtype)
        return (self._wrapper or self.model).requires_grad_(False).eval()

    def keep_weights(self) -> None:
        """The model holds the run's latest weights, so those that it came with are no longer wanted."""
        self._set_aside = {}

    def take_weights(self, folder: Path, stops: Iterable[int]) -> None:
        """Those of a run that had finished already."""
        self._load(folder)
        add_stop_ids(self.model, stops)

    def take_shards(self, collected: dict[str, torch.Tensor] | None) -> None:
        """Those of the copy that the ranks trained, if they did."""
        if collected:
            self.model.load_state_dict(collected)

    def hand_back(self) -> None:
        """However training ended. A bare model keeps its adapter as if `transformers` had added it."""
        model = self.model
        put_towers_back(model)
        for name, parameter in model.named_parameters():
            if name in self._set_aside:
                parameter.data = self._set_aside[name].to(parameter.device)
        if self.has_adapter and not self._had_adapter and is_untrained(model):
            self._remove_adapter()
        self._tell_transformers()
        self._state.restore(self._wrapper or model)
        if self.has_adapter == self._had_adapter:  # under a new adapter the base stays frozen, as with peft
            self._state.restore_trainable()
        vars(model).pop("published_config", None)

    def _widen(self, is_wanted: Callable[[torch.Tensor], bool]) -> None:
        """To fp32. The user's weights are never rounded."""
        for parameter in filter(is_wanted, self.model.parameters()):
            if parameter.is_floating_point() and not is_packed(parameter):
                parameter.data, parameter.grad = parameter.data.float(), None

    def _tell_transformers(self) -> None:
        """Its `save_pretrained` writes the adapter alone if this flag is set."""
        if self._is_bare:
            self.model._hf_peft_config_loaded = self.has_adapter

    def _rewind(self, source: Source, lora: LoraConfig | None) -> None:
        """A run that resumes takes its reference from its starting weights, before it loads a checkpoint."""
        self._set_aside = self._set_aside or {
            name: parameter.detach().to("cpu", copy=True)
            for name, parameter in self.model.named_parameters()
            if not lora or is_adapter_weight(name) or (self.has_adapter and parameter.requires_grad)
        }
        if source.stored and lora and not self.has_adapter:
            self._wrapper = apply_adapter(self.model, source.stored, source.vocabulary)
        elif source.stored:
            self._load(source.stored.folder)
        elif self.has_adapter:  # an earlier call gave it that, and will now make it anew from the seed
            self._remove_adapter()
        elif not lora:
            self._load(source.base)

    def _load(self, folder: Path | str) -> None:
        if self.has_adapter:
            load_adapter(self._wrapped(), Path(folder))
        else:
            self.model.float().load_state_dict(saved_weights(folder, self.model))

    def _wrapped(self) -> Any:
        """As a PeftModel. An adapter that `transformers` holds is put on again, with its weights."""
        if self._wrapper is None:
            self._state.suspend_checkpointing()
            weights = {name: p for name, p in self.model.named_parameters() if is_adapter_weight(name)}
            for name, layer in list(self.model.named_modules()):
                if isinstance(layer, ParamWrapper) and name == base_name(f"{name}.")[:-1]:
                    self.model.set_submodule(name, layer.get_base_layer())  # peft wraps no experts twice
            settings = self.model.peft_config.pop("default")
            start, base = settings.init_lora_weights, settings.base_model_name_or_path
            settings.init_lora_weights = True  # others, such as PiSSA's, would change the base weights again
            with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
                self._wrapper = with_adapter(self.model, settings)
            settings.init_lora_weights, settings.base_model_name_or_path = start, base
            for name, old in weights.items():
                self.model.get_parameter(name).requires_grad_(old.requires_grad).data = old.data
        return self._wrapper

    def _remove_adapter(self) -> None:
        self._wrapped().unload()
        self._wrapper, self._had_adapter = None, False
