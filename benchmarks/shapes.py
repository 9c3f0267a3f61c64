"""Models of about 150M parameters with random weights, in the proportions of published families."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

_ATTENTION, _MLP = ["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj", "down_proj"]


class Shape(NamedTuple):
    model_type: str
    settings: dict[str, Any]
    lora_targets: list[str]  # every linear layer. Routers and fused experts are none

    def save(self, folder: Path, tokenizer: str) -> str:
        """In a process of its own, or the trainers' processes would inherit its peak memory."""
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            pool.submit(self._write, folder, tokenizer).result()
        return str(folder)

    def _write(self, folder: Path, tokenizer_name: str) -> None:
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, logging

        logging.disable_progress_bar()
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
        ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
        config = AutoConfig.for_model(
            self.model_type, vocab_size=len(tokenizer), tie_word_embeddings=True, **ids, **self.settings
        )
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)  # as they are published
        tokenizer.save_pretrained(folder)


SHAPES = {
    "qwen3.5": Shape(
        "qwen3_5_text",
        {
            "hidden_size": 640,
            "intermediate_size": 2048,
            "num_hidden_layers": 16,
            "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 4,
            "num_attention_heads": 4,
            "num_key_value_heads": 1,
            "head_dim": 256,
            "linear_num_key_heads": 10,
            "linear_num_value_heads": 10,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
        },
        [*_ATTENTION, *_MLP, "o_proj", "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"],
    ),
    "lfm2": Shape(
        "lfm2",
        {
            "hidden_size": 768,
            "intermediate_size": 2176,
            "block_auto_adjust_ff_dim": False,
            "num_hidden_layers": 16,
            "full_attn_idxs": [2, 5, 8, 10, 12, 14],
            "num_attention_heads": 12,
            "num_key_value_heads": 6,
        },
        [*_ATTENTION, "in_proj", "out_proj", "w1", "w2", "w3"],
    ),
    "experts": Shape(
        "qwen3_moe",
        {
            "hidden_size": 512,
            "moe_intermediate_size": 192,
            "num_experts": 32,
            "num_experts_per_tok": 4,
            "norm_topk_prob": True,
            "router_aux_loss_coef": 0.0,  # or TRL adds a loss that Burnish does not
            "num_hidden_layers": 12,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "head_dim": 64,
        },
        [*_ATTENTION, "o_proj"],
    ),
}
