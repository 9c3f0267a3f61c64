"""Tiny checkpoints of the published model families, with random weights and the tokenizer of `tiny`.

A checkpoint has the published class and weight names, and at least one of each kind of layer that its family
has. `conftest.family_folder` saves each one once.
"""

import copy
from typing import NamedTuple

import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

WIDTH = 32
# The ids that stand for pictures, video and sound. They are bytes that UTF-8 never uses.
MEDIA_IDS = range(186, 193)
_IMAGE, _VIDEO, _AUDIO, _IMAGE_START, _IMAGE_END, _AUDIO_START, _AUDIO_END = MEDIA_IDS
_KINDS = {"F": "full_attention", "S": "sliding_attention", "R": "linear_attention", "C": "conv"}


class Family(NamedTuple):
    published_as: str  # the class in transformers
    language: dict  # the settings of the language model
    wrapper: dict | None = None  # those of the multimodal model around it
    moved: tuple[str, str] = ("", "")  # how weight names begin when saved, and when published
    splits_experts: bool = True  # the checkpoint has a tensor for each expert

    @property
    def kind(self):
        return getattr(transformers, self.published_as)

    def config(self, **changes):
        """`changes` are made to the language model."""
        language = self.language | changes
        if self.wrapper is None:
            return self.kind.config_class(**copy.deepcopy(language))
        tying = {"tie_word_embeddings": language.get("tie_word_embeddings", False)}
        return self.kind.config_class(**copy.deepcopy(self.wrapper | tying), text_config=language | tying)


def _decoder(*traits, **settings):
    shape = {
        "hidden_size": WIDTH,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
    }
    for trait in (_IDS, *traits, settings):
        shape |= trait
    return shape


def _stack(letters):
    """Layers by their letters in `_KINDS`."""
    window = {"sliding_window": 5} if "S" in letters else {}
    return {"layer_types": [_KINDS[letter] for letter in letters], "num_hidden_layers": len(letters)} | window


def _rotary(rope_type="default", rope_theta=10_000.0, **rest):
    return {"rope_type": rope_type, "rope_theta": rope_theta, **rest}


def _tower(**settings):
    return {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4} | settings


def _qwen_wrapper(**tower):
    return {
        "vision_config": _tower(depth=1, num_heads=2, out_hidden_size=WIDTH, **tower),
        "image_token_id": _IMAGE,
        "video_token_id": _VIDEO,
        "vision_start_token_id": _IMAGE_START,
        "vision_end_token_id": _IMAGE_END,
    }


def _gemma4_wrapper(audio_config=None, **tower):
    return {
        "vision_config": _tower(
            **_ONE_LAYER, num_key_value_heads=2, head_dim=8, position_embedding_size=16, **tower
        ),
        "audio_config": audio_config,
        "image_token_id": _IMAGE,
        "video_token_id": _VIDEO,
        "audio_token_id": _AUDIO,
        "boi_token_id": _IMAGE_START,
        "eoi_token_id": _IMAGE_END,
        "boa_token_id": _AUDIO_START,
        "eoa_token_index": _AUDIO_END,
    }


_IDS = {
    "vocab_size": tiny.VOCABULARY,
    "pad_token_id": tiny.PAD,
    "bos_token_id": tiny.BOS,
    "eos_token_id": tiny.EOS,
}
_TIED = {"tie_word_embeddings": True}
_WIDE_HEADS = {"head_dim": 16}
_ONE_LAYER = {"num_hidden_layers": 1, "num_attention_heads": 2}
_STRETCHED = _rotary("yarn", factor=4.0, original_max_position_embeddings=512)
_MULTIPLIERS = {
    "embedding_multiplier": 2.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 3.0,
}

_FOUR_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_QWEN_EXPERTS = _FOUR_EXPERTS | {"shared_expert_intermediate_size": 16}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 16}
_EXPERTS_AFTER_A_DENSE_LAYER = {
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "routed_scaling_factor": 1.5,
}
_LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 8,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}

_DELTA_RULE = _stack("RFR") | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
_QWEN3_5 = _decoder(
    _DELTA_RULE,
    head_dim=24,
    rope_parameters=_rotary(partial_rotary_factor=0.25, mrope_section=[1, 1, 1], mrope_interleaved=True),
)
_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 12, "mamba_chunk_size": 16}

_GEMMA = _stack("SFS") | _WIDE_HEADS | {"query_pre_attn_scalar": 12}
_GEMMA3 = _decoder(
    _GEMMA, _TIED, rope_parameters={_KINDS["S"]: _rotary(), _KINDS["F"]: _rotary("linear", 1e6, factor=8.0)}
)
_GEMMA4 = _TIED | {
    "head_dim": 8,
    "global_head_dim": 16,
    "final_logit_softcapping": 30.0,
    "vocab_size_per_layer_input": tiny.VOCABULARY,
}

_DENSE = {
    "llama": Family(
        "LlamaForCausalLM",
        _decoder(
            _TIED,
            rope_parameters=_rotary(
                "llama3",
                factor=8.0,
                low_freq_factor=1.0,
                high_freq_factor=4.0,
                original_max_position_embeddings=256,
            ),
        ),
    ),
    "qwen2": Family("Qwen2ForCausalLM", _decoder(_TIED)),
    "qwen3": Family("Qwen3ForCausalLM", _decoder(_TIED, _WIDE_HEADS)),
    "gemma2": Family("Gemma2ForCausalLM", _decoder(_GEMMA, attn_logit_softcapping=2.0)),
    "gemma3_text": Family("Gemma3ForCausalLM", _GEMMA3),
    "granite": Family("GraniteForCausalLM", _decoder(_TIED, _MULTIPLIERS)),
    "mistral": Family("MistralForCausalLM", _decoder(sliding_window=5)),
    "phi3": Family(
        "Phi3ForCausalLM",
        _decoder(
            _TIED,
            original_max_position_embeddings=512,
            rope_parameters=_rotary(
                "longrope",
                partial_rotary_factor=0.75,
                short_factor=[1.0, 1.1, 1.2],
                long_factor=[2.0, 3.0, 4.0],
                original_max_position_embeddings=512,
            ),
        ),
    ),
    "olmo3": Family(
        "Olmo3ForCausalLM",
        _decoder(_stack("SF"), rope_parameters={_KINDS["S"]: _rotary(), _KINDS["F"]: _STRETCHED}),
    ),
    "smollm3": Family("SmolLM3ForCausalLM", _decoder(no_rope_layer_interval=2)),
    "gpt2": Family(
        "GPT2LMHeadModel", _IDS | {"n_embd": WIDTH, "n_layer": 2, "n_head": 4}, moved=("transformer.", "")
    ),
}
_EXPERTS = {
    "qwen3_moe": Family("Qwen3MoeForCausalLM", _decoder(_FOUR_EXPERTS, _WIDE_HEADS, norm_topk_prob=True)),
    "mixtral": Family("MixtralForCausalLM", _decoder(_LOCAL_EXPERTS)),
    "gpt_oss": Family(  # its attention has sinks
        "GptOssForCausalLM",
        _decoder(_stack("SF"), _LOCAL_EXPERTS, head_dim=8, rope_parameters=_STRETCHED | {"truncate": False}),
    ),
    "deepseek_v3": Family(
        "DeepseekV3ForCausalLM",
        _decoder(
            _EXPERTS_AFTER_A_DENSE_LAYER,
            _LATENT_ATTENTION,
            n_group=2,
            topk_group=1,
            rope_parameters=_STRETCHED | {"mscale": 1.0, "mscale_all_dim": 1.0},
        ),
    ),
    "glm4_moe": Family(
        "Glm4MoeForCausalLM",
        _decoder(_EXPERTS_AFTER_A_DENSE_LAYER, _WIDE_HEADS, attention_bias=True, use_qk_norm=True),
    ),
}
_RECURRENT = {
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", _QWEN3_5 | _TIED),
    "qwen3_next": Family("Qwen3NextForCausalLM", _decoder(_DELTA_RULE, _QWEN_EXPERTS, _WIDE_HEADS)),
    "lfm2": Family("Lfm2ForCausalLM", _decoder(_stack("CFC"), block_auto_adjust_ff_dim=False)),
    "lfm2_moe": Family("Lfm2MoeForCausalLM", _decoder(_stack("CFC"), _FOUR_EXPERTS, num_dense_layers=1)),
    "granitemoehybrid": Family(
        "GraniteMoeHybridForCausalLM",
        _decoder(
            _stack("RFR"),
            _MAMBA2,
            _LOCAL_EXPERTS,
            _MULTIPLIERS,
            _TIED,
            shared_intermediate_size=16,
            position_embedding_type="nope",
        ),
    ),
    "nemotron_h": Family(  # a layer is one of Mamba 2, an MLP, attention and experts
        "NemotronHForCausalLM",
        _decoder(
            hybrid_override_pattern="M*-ME",
            num_hidden_layers=5,
            head_dim=8,
            mamba_num_heads=8,
            mamba_head_dim=8,
            ssm_state_size=12,
            n_groups=2,
            chunk_size=16,
            n_routed_experts=4,
            moe_intermediate_size=16,
            moe_shared_expert_intermediate_size=16,
        ),
    ),
}
_MULTIMODAL = {
    "qwen3_5": Family(
        "Qwen3_5ForConditionalGeneration", _QWEN3_5 | _TIED, _qwen_wrapper(num_position_embeddings=16)
    ),
    "qwen3_5_moe": Family(
        "Qwen3_5MoeForConditionalGeneration",
        _QWEN3_5 | _QWEN_EXPERTS,
        _qwen_wrapper(num_position_embeddings=16),
        splits_experts=False,
    ),
    "qwen2_5_vl": Family(
        "Qwen2_5_VLForConditionalGeneration",
        _decoder(_TIED, rope_parameters=_rotary(mrope_section=[2, 1, 1])),
        _qwen_wrapper(window_size=16, fullatt_block_indexes=[0]),
    ),
    "qwen3_vl": Family(
        "Qwen3VLForConditionalGeneration",
        _decoder(
            _TIED, _WIDE_HEADS, rope_parameters=_rotary(mrope_section=[4, 2, 2], mrope_interleaved=True)
        ),
        _qwen_wrapper(num_position_embeddings=16, deepstack_visual_indexes=[0]),
    ),
    "mistral3": Family(
        "Mistral3ForConditionalGeneration",
        _decoder(_WIDE_HEADS, model_type="mistral", sliding_window=None),
        {
            "vision_config": _tower(**_ONE_LAYER, model_type="pixtral", image_size=16),
            "image_token_index": _IMAGE,
        },
    ),
    "idefics3": Family(  # as SmolVLM
        "Idefics3ForConditionalGeneration",
        _decoder(model_type="llama"),
        {"vision_config": _tower(**_ONE_LAYER, image_size=16), "image_token_id": _IMAGE},
    ),
    "llava_next": Family(  # it has a weight of its own, outside any tower
        "LlavaNextForConditionalGeneration",
        _decoder(model_type="llama"),
        {
            "vision_config": _tower(**_ONE_LAYER, model_type="clip_vision_model", image_size=16),
            "image_token_index": _IMAGE,
        },
    ),
    "gemma3": Family(
        "Gemma3ForConditionalGeneration",
        _GEMMA3,
        {
            "vision_config": _tower(**_ONE_LAYER, image_size=16, vision_use_head=False),
            "mm_tokens_per_image": 4,
            "image_token_index": _IMAGE,
            "boi_token_index": _IMAGE_START,
            "eoi_token_index": _IMAGE_END,
        },
        moved=("vision_tower.", "vision_tower.vision_model."),
    ),
    "gemma4": Family(  # embeddings for each layer, and two layers that borrow keys and values
        "Gemma4ForConditionalGeneration",
        _decoder(
            _GEMMA4,
            _stack("SFSFSF"),
            num_key_value_heads=1,
            num_kv_shared_layers=2,
            hidden_size_per_layer_input=8,
            use_double_wide_mlp=True,
        ),
        _gemma4_wrapper(_ONE_LAYER | {"hidden_size": 32, "output_proj_dims": 16}, use_clipped_linears=True),
    ),
    "gemma4_moe": Family(  # experts beside an MLP, and a layer that uses its keys as values
        "Gemma4ForConditionalGeneration",
        _decoder(
            _GEMMA4,
            _stack("SF"),
            hidden_size_per_layer_input=0,
            attention_k_eq_v=True,
            num_global_key_value_heads=1,
            enable_moe_block=True,
            num_experts=4,
            top_k_experts=2,
            moe_intermediate_size=16,
            use_bidirectional_attention="vision",
        ),
        _gemma4_wrapper(standardize=True),
    ),
}
FAMILIES = _DENSE | _EXPERTS | _RECURRENT | _MULTIMODAL

# Less common families, which arrange the same recurrent layers in other ways.
RELATIVES = {
    "bamba": Family(
        "BambaForCausalLM", _decoder(_MAMBA2, attn_layer_indices=[1], time_step_limit=(0.3, 1.2))
    ),
    "falcon_h1": Family(  # attention and Mamba 2 side by side in each layer
        "FalconH1ForCausalLM",
        _decoder(_MAMBA2, mamba_d_ssm=64, mamba_n_groups=2, lm_head_multiplier=0.7, ssm_in_multiplier=0.8),
    ),
    "zamba2": Family(  # its attention layers share their weights
        "Zamba2ForCausalLM",
        _decoder(
            layers_block_type=["linear_attention", "hybrid", "hybrid"],
            num_hidden_layers=3,
            num_key_value_heads=4,
            mamba_d_state=12,
            chunk_size=16,
            use_mem_rope=True,
        ),
    ),
    "mamba2": Family(  # no attention at all
        "Mamba2ForCausalLM",
        _IDS
        | {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_heads": 8, "head_dim": 8}
        | {"state_size": 12, "n_groups": 2, "chunk_size": 16},
    ),
    "olmo_hybrid": Family("OlmoHybridForCausalLM", _decoder(_DELTA_RULE, linear_num_key_heads=4)),
    "kimi_linear": Family(  # a gate for each channel
        "KimiLinearForCausalLM",
        _decoder(
            _stack("RF"),
            _LATENT_ATTENTION,
            num_local_experts=4,
            num_experts_per_tok=2,
            moe_intermediate_size=16,
            linear_num_heads=2,
            linear_head_dim=8,
        ),
    ),
}


def save(folder, name, **changes):
    """Write a family's checkpoint, which is the same every time. `changes` are to its language model."""
    family = (FAMILIES | RELATIVES)[name]
    torch.manual_seed(0)
    model = family.kind(family.config(**changes))
    _make_sensitive(model)
    model.save_pretrained(folder, save_original_format=family.splits_experts)
    saved, published = family.moved
    if saved:
        path = f"{folder}/model.safetensors"
        weights = {
            key.replace(saved, published, key.startswith(saved)): weight.clone()
            for key, weight in load_file(path).items()
        }
        save_file(weights, path, {"format": "pt"})
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def load(folder, name):
    """A checkpoint as transformers runs it: in the published class, with every weight and eager attention."""
    model, found = (FAMILIES | RELATIVES)[name].kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not found["missing_keys"] and not found["unexpected_keys"], found
    return model.eval()


@torch.no_grad()
def _make_sensitive(model):
    """As initialised, attention is flat, routers are tied and a recurrent state lasts for a token or two."""
    tiny.jolt(model.parameters(), 0.15)
    for name, tensor in model.state_dict().items():
        leaf = name.rpartition(".")[2]
        if leaf == "A_log":  # the log of the rate at which a state fades
            tensor.uniform_(-4, -2)
        elif leaf in ("dt_bias", "sinks") or name.endswith("dt_proj.bias"):
            tensor.normal_()
        elif tensor.is_floating_point() and (tensor == tensor.flatten()[:1]).all():  # such as a router's bias
            tensor += 0.1 * torch.randn_like(tensor)
