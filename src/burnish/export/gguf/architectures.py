"""A model's settings and weights, under llama.cpp's names.

llama.cpp fixes in its code much that transformers reads from the config. A model that departs from what
llama.cpp computes is refused, because its file would load and give other answers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from burnish.errors import InputError, RunFailed

_ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral"), "llama"),
    **{name: name for name in ("qwen2", "qwen3", "gemma", "gemma2")},
    **dict.fromkeys(("gemma3", "gemma3_text"), "gemma3"),
}
_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_FOUR_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
# Every nth layer sees the whole context. The one size that scales attention otherwise has so many layers.
_FULL_LAYER_EVERY, _LAYERS_OF_27B = {"gemma2": 2, "gemma3": 6}, {"gemma2": 46, "gemma3": 62}
_YARN_DEFAULTS = {
    **dict.fromkeys(("attention_factor", "mscale", "mscale_all_dim")),
    **{"beta_fast": 32, "beta_slow": 1, "truncate": True},
}


@dataclass(frozen=True)
class Architecture:
    name: str
    config: Any  # of the language model

    @property
    def is_gemma(self) -> bool:
        return self.name.startswith("gemma")

    @property
    def head_size(self) -> int:
        config = self.config
        return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)

    @property
    def rope(self) -> dict[str, Any]:
        return dict(self.config.rope_parameters.get("full_attention", self.config.rope_parameters))

    @property
    def context_length(self) -> int:
        """llama.cpp has sliding windows only for Gemma. The others are exact within their window."""
        config = self.config
        slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
        window = getattr(config, "sliding_window", None) if slides and not self.is_gemma else None
        return int(min(window or config.max_position_embeddings, config.max_position_embeddings))


def read_architecture(config: Any) -> Architecture:
    if config.model_type not in _ARCHITECTURES:
        raise InputError(
            f"Burnish writes GGUF for the Llama, Mistral, Qwen and Gemma families, and this model is of the "
            f"type '{config.model_type}'. Give --converter the path of llama.cpp's convert_hf_to_gguf.py."
        )
    architecture = Architecture(_ARCHITECTURES[config.model_type], config.get_text_config())
    if setting := next(_unsupported_settings(architecture), None):
        raise InputError(
            f"llama.cpp computes a {architecture.name} model otherwise than this one's config asks, in "
            f"'{setting}', so its answers would differ. Export it without --format gguf."
        )
    return architecture


def _unsupported_settings(architecture: Architecture) -> Iterator[str]:
    name, config, rope = architecture.name, architecture.config, architecture.rope
    activation = "hidden_activation" if name in _FULL_LAYER_EVERY else "hidden_act"
    allowed: dict[str, tuple[Any, ...]] = {
        activation: ("gelu_pytorch_tanh", "gelu") if architecture.is_gemma else ("silu",),
        "attention_bias": (None, False, name in ("llama", "qwen2")),
        "use_bidirectional_attention": (None, False),
    }
    if every := _FULL_LAYER_EVERY.get(name):
        layers = range(1, config.num_hidden_layers + 1)
        is_27b = len(layers) == _LAYERS_OF_27B[name]
        width = config.hidden_size // config.num_attention_heads if is_27b else architecture.head_size
        allowed["query_pre_attn_scalar"] = (width,)
        allowed["layer_types"] = (["sliding_attention" if n % every else "full_attention" for n in layers],)
    yield from (key for key, values in allowed.items() if getattr(config, key, None) not in values)
    if name == "gemma2":
        caps = "attn_logit_softcapping", "final_logit_softcapping"
        yield from (key for key in caps if not getattr(config, key))
    local = {"rope_type": "default", "rope_theta": 10_000}
    if name == "gemma3" and not local.items() <= config.rope_parameters["sliding_attention"].items():
        yield "rope_parameters"

    # `dynamic` changes nothing within the model's context.
    scalings = {"llama": ("llama3", "yarn"), "qwen2": ("yarn",), "qwen3": ("yarn",)}.get(name, ())
    if rope["rope_type"] not in ("default", "dynamic", "linear", *scalings):
        yield "rope_type"
    defaults = {"partial_rotary_factor": 1} | (_YARN_DEFAULTS if rope["rope_type"] == "yarn" else {})
    yield from (key for key, default in defaults.items() if rope.get(key) not in (None, default))


def add_settings(writer: gguf.GGUFWriter, architecture: Architecture) -> None:
    config, rope = architecture.config, architecture.rope
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(architecture.context_length)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(architecture.head_size)
    writer.add_value_length(architecture.head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(architecture.head_size)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if architecture.name in _FULL_LAYER_EVERY:
        writer.add_sliding_window(config.sliding_window)
        if config.final_logit_softcapping:
            writer.add_final_logit_softcapping(config.final_logit_softcapping)
    if architecture.name == "gemma2":
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping)


def add_weights(writer: gguf.GGUFWriter, architecture: Architecture, model: Any, kind: str) -> None:
    """The model's own weights are left rounded as the file's are, so that the cost can be measured."""
    config, decoder = architecture.config, model.get_decoder()
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "f32" else f"MOSTLY_{kind.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    if architecture.rope["rope_type"] == "llama3":  # stored as a divisor for each frequency
        size = architecture.head_size
        plain = architecture.rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        writer.add_tensor("rope_freqs.weight", (plain / decoder.rotary_emb.inv_freq).numpy())

    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}
    for name, weight in _named_weights(architecture, model):
        part = name.split(".")[-2]
        if architecture.is_gemma and part.endswith("norm"):
            weight = weight + 1  # Gemma stores a norm's scale less one
        stored_as = _tensor_type(weight, kind)
        with np.errstate(over="ignore", invalid="ignore"):
            data = gguf.quantize(weight.numpy(), stored_as)
            weight.copy_(torch.from_numpy(gguf.dequantize(data, stored_as)))
        if not weight.isfinite().all():
            raise RunFailed(f"Nothing was exported: {name} does not fit in {kind}. Use --quantize bf16.")
        if architecture.name == "llama" and part in heads:
            # llama.cpp rotates neighbouring values of a head, and transformers one from each half.
            data = data.reshape(heads[part], 2, -1, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(name, data, raw_dtype=stored_as)


def _named_weights(architecture: Architecture, model: Any) -> Iterator[tuple[str, Tensor]]:
    decoder, head = model.get_decoder(), model.get_output_embeddings().weight.detach()
    # llama.cpp uses the embedding where a file has no head.
    if not torch.equal(head, decoder.embed_tokens.weight):
        if architecture.name in ("gemma", "gemma2"):
            raise InputError(
                f"This model's head is no longer the same as its embedding, and llama.cpp ties the two for "
                f"{architecture.name}. Export it without --format gguf."
            )
        yield "output.weight", head
    names = {"embed_tokens": "token_embd", "norm": "output_norm"}
    in_layer = _LAYER_NAMES | (_FOUR_NORMS if architecture.name in _FULL_LAYER_EVERY else {})
    for layer in range(architecture.config.num_hidden_layers):
        names |= {f"layers.{layer}.{own}": f"blk.{layer}.{its}" for own, its in in_layer.items()}
    for key, weight in decoder.named_parameters():
        module, _, ending = key.rpartition(".")
        yield f"{names[module]}.{ending}", weight.detach()


def _tensor_type(weight: Tensor, kind: str) -> gguf.GGMLQuantizationType:
    """Norms and biases stay in 32 bits. A row that is not a whole number of blocks cannot be quantised."""
    wanted = gguf.GGMLQuantizationType[kind.upper() if weight.ndim > 1 else "F32"]
    block_size = gguf.GGML_QUANT_SIZES[wanted][0]
    return gguf.GGMLQuantizationType.F16 if weight.shape[-1] % block_size else wanted
