"""What training changes in a user's model besides its weights, and how that is put back."""

from typing import Any

import torch

from burnish.model.kernels.quantized import is_packed
from burnish.model.loading.checksums import base_name, is_adapter_weight
from burnish.model.loading.published import language_model


class ModelState:
    """Weights are known by name, since peft makes new parameters when it puts an adapter on again."""

    def __init__(self, model: Any) -> None:
        self._model, self._attention = model, language_model(model).config._attn_implementation
        self._dtypes = {name: weight.dtype for name, weight in self._weights()}
        self._trainable = {name: weight.requires_grad for name, weight in self._weights()}
        self._modes = {module: module.training for module in model.modules()}
        self._forwards = {module: vars(module).get("forward") for module in model.modules()}
        self._checkpointed = [m for m in model.modules() if vars(m).get("gradient_checkpointing")]

    def suspend_checkpointing(self) -> None:
        """Burnish recomputes layers by itself. With this on, peft would add a hook each time it wraps."""
        for module in self._checkpointed:
            module.gradient_checkpointing = False

    def restore(self, outermost: Any) -> None:
        """`outermost` is the model, or the PeftModel around it."""
        for module in outermost.modules():
            module.training = self._modes.get(module, self._modes[self._model])
        for module in self._model.modules():  # in case a signal broke into the fast path as it cleaned up
            vars(module).pop("forward", None)
            if own := self._forwards.get(module):
                module.forward = own
        for module in self._checkpointed:
            module.gradient_checkpointing = True
        language_model(self._model).set_attn_implementation(self._attention)
        self._model.zero_grad()
        self._restore_precision()

    def restore_trainable(self) -> None:
        for name, weight in self._weights():
            weight.requires_grad_(self._trainable.get(name, weight.requires_grad))

    def _restore_precision(self) -> None:
        """No weight is rounded. LoRA's layers work in any precision, but the others must all have one."""
        widened = {name: w for name, w in self._weights() if w.dtype != self._dtypes.get(name)}
        trained = {
            name
            for name, weight in widened.items()
            if not (name in self._dtypes and _fits(weight, self._dtypes[name]))
        }
        needs_fp32 = any(".lora_" not in name for name in trained)
        for name, weight in self._weights():
            if needs_fp32 and weight.is_floating_point():
                weight.data = weight.data.float()
            elif name in self._dtypes and not (trained and is_adapter_weight(name)):
                weight.data = weight.data.to(self._dtypes[name])

    def _weights(self) -> list[tuple[str, Any]]:
        return [(base_name(name), w) for name, w in self._model.named_parameters() if not is_packed(w)]


def _fits(weight: torch.Tensor, dtype: torch.dtype) -> bool:
    return torch.equal(weight, weight.to(dtype).to(weight.dtype))
