"""A model that the user has loaded. It is trained in place, and handed back as one that works by itself."""

import copy
import shutil
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import peft
import torch
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel

from burnish.config.schema import LearnerConfig, LoraConfig
from burnish.errors import InputError, brief
from burnish.model.loading.adapters import apply_adapter, load_adapter
from burnish.model.loading.checksums import (
    base_name,
    fingerprint,
    is_adapter_weight,
    is_untrained,
    matches_its_files,
    published_config,
)
from burnish.model.loading.lora import add_lora, check_adapter
from burnish.model.loading.models import add_stop_ids, save_model, saved_weights
from burnish.model.loading.source import Source, loading

C = TypeVar("C", bound=LearnerConfig)

_MARK = "fingerprint.txt"  # beside the starting weights that are stored in a run's folder
# For each set of weights that a run of this process left in a model, the runs that led to it.
_LINEAGE: dict[str, set[str]] = {}


class LoadedModel:
    """A run needs its start as files, to resume from and to compare with. Those are the model's own files if
    it still equals them, and otherwise a copy in the run's folder.
    """

    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        self._wrapper: Any = model if isinstance(model, peft.PeftModel) else None
        self._model = model.get_base_model() if self._wrapper else model
        _check(self._model, self._wrapper)
        self._is_bare = self._wrapper is None  # the user holds the transformers model, and not peft's
        self.tokenizer = _tokenizer(self._model.name_or_path if tokenizer is None else tokenizer)
        self._modes = {module: module.training for module in model.modules()}
        self._dtypes = {parameter: parameter.dtype for parameter in model.parameters()}
        self._trainable = {parameter: parameter.requires_grad for parameter in model.parameters()}
        self._attention = self._model.config._attn_implementation
        self._forwards = {module: vars(module).get("forward") for module in model.modules()}
        self._had_adapter = self._has_adapter
        self._runs: set[str] = set()
        self._equals: str | None = None  # the files that its weights are known to equal

    @property
    def _has_adapter(self) -> bool:
        return bool(getattr(self._model, "peft_config", None))

    def adapt(self, config: C, has_ranks: bool) -> C:
        """With what the settings leave open and the model settles: its adapter's shape, and its GPU."""
        stays = config.device == "auto" and self._model.device.index and not has_ranks
        device = str(self._model.device) if stays else config.device
        return config.model_copy(update={"lora": self._lora(config.lora), "device": device})

    def _lora(self, lora: LoraConfig | None) -> LoraConfig | None:
        if not self._has_adapter:
            return lora
        if lora is None:
            raise InputError(
                "'lora' is null, but the model has an adapter. Remove that setting to train the adapter, or "
                "merge it into the model first."
            )
        own = self._model.peft_config["default"]
        return lora.model_copy(update={"rank": lora.rank or own.r, "alpha": lora.alpha or own.lora_alpha})

    def name_start(self, start: Path, stored: str | None) -> str:
        """The run's `model` setting. `start` is its place for a copy, and `stored` its earlier setting."""
        self._fingerprint = fingerprint(self._model)
        self._runs, self._start = set(_LINEAGE.get(self._fingerprint, ())), start
        # After a run the model no longer holds its start, and the same call again must still resume it.
        if stored and str(start.parent) in self._runs:
            return stored
        self._runs.add(str(start.parent))
        self._own_files = matches_its_files(self._model)
        self._equals = str(start) if self._has_adapter or not self._own_files else self._own_files
        return self._equals

    def store_start(self, name: str, is_new: bool) -> None:
        """Write the copy, if `name_start` chose one. A run that has begun must have begun from the same."""
        if name != str(self._start) or name != self._equals:
            return
        if not is_new:
            if not (self._start / _MARK).is_file() or (self._start / _MARK).read_text() != self._fingerprint:
                raise InputError(
                    f"{self._start.parent} holds a run that began from other weights than this model has. "
                    "Pass the model as it was then, or set a new output."
                )
            return
        shutil.rmtree(self._start, ignore_errors=True)
        base = self._own_files or str(self._start) + "-base" * self._has_adapter
        if not self._own_files:
            self._save_base(Path(base))
        if self._has_adapter:
            self._model.peft_config["default"].base_model_name_or_path = base
            self._model.published_config = AutoConfig.from_pretrained(base, trust_remote_code=False)
            save_model(self._wrapped(), self._start)
        self.tokenizer.save_pretrained(self._start)
        (self._start / _MARK).write_text(self._fingerprint)

    def source(self) -> Source:
        """The model as it is now, for work that needs no files."""
        self._equals = name = self._model.name_or_path or type(self._model).__name__
        published = published_config(name)  # of a multimodal checkpoint, it may hold only the language model
        config = published if published and published.sub_configs else self._model.config
        return self.amend(Source(name, None, config, self.tokenizer, []))

    def amend(self, source: Source) -> Source:
        """With the stop tokens that it has been given since it was loaded."""
        ids = self._model.generation_config.eos_token_id
        return replace(source, stop_ids=[ids] if isinstance(ids, int) else list(ids or ()))

    def prepare(
        self, source: Source, lora: LoraConfig | None, dtype: torch.dtype, seed: int, has_ranks: bool = False
    ) -> Any:
        """The model to train, with the weights of `source` and without dropout."""
        with loading(source.adapter or source.base), torch.random.fork_rng(devices=[]):
            if self._equals != (source.adapter or source.base):
                self._rewind(source, lora)
            self._equals = None
            if lora and self._has_adapter:
                check_adapter(self._wrapped(), lora, self.tokenizer, "the model")
            elif lora:
                torch.default_generator.manual_seed(seed)
                self._wrapper = add_lora(self._model, lora, self.tokenizer)
        model, self._model.published_config = self._wrapper if lora else self._model, source.config
        if lora:
            self._model.peft_config["default"].base_model_name_or_path = source.base
            self._wrapper.set_requires_grad("default")
        elif not any(parameter.requires_grad for parameter in model.parameters()):
            model.requires_grad_()
        for parameter in model.parameters():  # widened where need be, and never rounded
            if parameter.is_floating_point() and (parameter.requires_grad or parameter.dtype != dtype):
                parameter.data, parameter.grad = parameter.data.float(), None
        model.eval()
        return copy.deepcopy(model) if has_ranks and not lora else model  # sharding cannot be undone

    def take_weights(self, folder: Path, stops: Iterable[int]) -> None:
        """Those of a run that had finished already."""
        self._load(folder)
        add_stop_ids(self._model, stops)

    def take_shards(self, collected: dict[str, torch.Tensor] | None) -> None:
        """Those of the copy that the ranks trained, if they did."""
        if collected:
            self._model.load_state_dict(collected)

    def hand_back(self) -> None:
        """However training ended. A bare model keeps its adapter as if `transformers` had added it."""
        model = self._model
        for module in model.modules():  # in case a signal broke into the fast path as it cleaned up
            vars(module).pop("forward", None)
            if own := self._forwards.get(module):
                module.forward = own
        model.set_attn_implementation(self._attention)
        if self._has_adapter and not self._had_adapter and is_untrained(model):
            self._remove_adapter()
        if self._is_bare:
            model._hf_peft_config_loaded = self._has_adapter
        # Training's small changes need fp32, so only a model whose own weights are as they were is narrowed.
        changed = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        is_intact = (
            all("lora_" in name for name in changed) if self._has_adapter else self._is_exact_as_given()
        )
        for name, parameter in model.named_parameters():
            parameter.grad = None
            if is_intact and not is_adapter_weight(name):
                parameter.data = parameter.data.to(self._dtypes.get(parameter, parameter.dtype))
        for module in (self._wrapper or model).modules():
            module.training = self._modes.get(module, self._modes[model])
        vars(model).pop("published_config", None)
        if self._runs and (trained := fingerprint(model)) != self._fingerprint:
            _LINEAGE.setdefault(trained, set()).update(self._runs)

    def _is_exact_as_given(self) -> bool:
        """Whether each weight still fits the precision that it came in, as after a check."""
        return all(
            torch.equal(p, p.to(dtype).to(p.dtype)) for p, dtype in self._dtypes.items() if p.dtype != dtype
        )

    def _rewind(self, source: Source, lora: LoraConfig | None) -> None:
        if source.stored and lora and not self._has_adapter:
            self._wrapper = apply_adapter(self._model, source.stored, source.vocabulary)
        elif source.stored:
            self._load(source.stored.folder)
        elif self._has_adapter:  # an earlier call gave it that, and will now make it anew from the seed
            self._remove_adapter()
        elif not lora:
            self._load(source.base)

    def _load(self, folder: Path | str) -> None:
        if self._has_adapter:
            load_adapter(self._wrapped(), Path(folder))
        else:
            self._model.float().load_state_dict(saved_weights(folder))

    def _wrapped(self) -> Any:
        """As a PeftModel. An adapter that `transformers` holds is put on again, with its weights."""
        if self._wrapper is None:
            weights = {name: p.data for name, p in self._model.named_parameters() if is_adapter_weight(name)}
            settings = self._model.peft_config.pop("default")
            start, base = settings.init_lora_weights, settings.base_model_name_or_path
            settings.init_lora_weights = True  # others, such as PiSSA's, would change the base weights again
            with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
                self._wrapper = peft.get_peft_model(self._model, settings)
            settings.init_lora_weights, settings.base_model_name_or_path = start, base
            for name, data in weights.items():
                self._model.get_parameter(name).data = data
        return self._wrapper

    def _remove_adapter(self) -> None:
        self._wrapped().unload()
        self._wrapper, self._had_adapter = None, False
        vars(self._model).pop("peft_config", None)
        for parameter in self._model.parameters():
            parameter.requires_grad_(self._trainable.get(parameter, True))

    def _save_base(self, folder: Path) -> None:
        state = {
            base_name(name): tensor
            for name, tensor in self._model.state_dict().items()
            if not is_adapter_weight(name)
        }
        self._model._hf_peft_config_loaded = False  # or it would write the adapter alone
        save_model(self._model, folder, state)


def _check(model: Any, wrapper: Any) -> None:
    if not isinstance(model, PreTrainedModel) or not model.can_generate() or model.config.is_encoder_decoder:
        raise InputError(
            f"'model' is a {type(model).__name__}. Give a name, a folder, or a causal language model from "
            "transformers or peft."
        )
    if getattr(model, "is_quantized", False):
        raise InputError("The model is quantised, which Burnish cannot train. Load it without quantisation.")
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) > 1 or torch.device("meta") in devices:
        raise InputError(
            "The model is spread over several devices, or offloaded. Load it without device_map."
        )
    adapters = getattr(wrapper or model, "peft_config", None) or {}
    if adapters and (list(adapters) != ["default"] or adapters["default"].peft_type != "LORA"):
        raise InputError(
            f"The model has the adapters {brief(list(adapters))}. Give it one LoRA adapter, named 'default'."
        )
    if any(
        getattr(layer, "merged_adapters", None) or vars(layer).get("_disable_adapters")
        for layer in model.modules()
    ):
        raise InputError("The model's adapter is merged or disabled. Unmerge or enable it, or unload it.")


def _tokenizer(given: Any) -> Any:
    """A loaded one, or the one that a name or a folder has."""
    if not isinstance(given, str | Path):
        return given
    try:
        tokenizer = AutoTokenizer.from_pretrained(given, trust_remote_code=False)
        if len(tokenizer) > len(tokenizer.added_tokens_decoder) + 1:  # a folder with none gives an empty one
            return tokenizer
    except Exception:  # the hub and the file formats share no narrower base
        pass
    raise InputError(f"No tokenizer can be loaded from '{given}'. Pass the model's own, as tokenizer=...")
