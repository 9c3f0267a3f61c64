"""Real model classes with tiny random weights, and a real tokenizer trained on the spot."""

import socket
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from burnish.config.load import load_config
from burnish.config.schema import EngineConfig, LoraConfig
from burnish.data.rows import load_rows
from burnish.model.loading.models import load_model
from burnish.model.loading.source import open_source
from burnish.model.policy import Policy
from burnish.recipes import word_problems
from burnish.training.inputs import row_use

VOCABULARY = 320
PAD, BOS, EOS, START, END = range(5)
MANY_STOPS = [EOS, *range(280, VOCABULARY)]  # with these, a random model ends a turn every few tokens
CHATML = (
    "{% for m in messages %}<|start|>{{ m['role'] }}\n{{ m['content'] }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

_SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
_WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
FAST = {
    "llama": _SHAPE | {"tie_word_embeddings": True, "attention_dropout": 0.5},
    "qwen2": _SHAPE | _WINDOWED | {"use_sliding_window": True},
    "qwen3": _SHAPE | {"head_dim": 16},
    "gemma2": _SHAPE
    | _WINDOWED
    | {"head_dim": 8, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": _SHAPE | _WINDOWED | {"head_dim": 8},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512},
    "granite": _SHAPE | {"logits_scaling": 3.0},
    "phi": _SHAPE,  # its head has a bias
}
HYBRID = {
    "lfm2": _SHAPE | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2},  # it takes the plain path
}


@cache
def _vocabulary():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<pad>", "<s>", "</s>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([row["question"] for row in word_problems.train()], trainer)
    return core.to_str()


def tokenizer(template=CHATML, adds_bos=False):
    core = Tokenizer.from_str(_vocabulary())
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        eos_token="</s>",
        bos_token="<s>" if adds_bos else None,
        chat_template=template,
    )


def save_model(folder, kind, **changes):
    settings = {"eos_token_id": EOS} | (FAST | HYBRID).get(kind, _SHAPE) | changes
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=VOCABULARY, pad_token_id=PAD, bos_token_id=BOS, **settings
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    jolt(model.parameters(), 0.15)  # as initialised, attention is too flat for a wrong mask to show
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def jolt(parameters, size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for parameter in parameters:
        parameter += size * torch.randn(parameter.shape, generator=generator).to(parameter)


def policy(folder, lora=True, dtype=torch.float32, device="cpu", **engine):
    """A policy whose adapter, if it has one, is not zero."""
    model = load_model(open_source(folder), LoraConfig(rank=4) if lora else None, dtype, seed=0)
    result = Policy(model, torch.device(device), dtype, EngineConfig(**engine))
    if lora:
        jolt(result.weights.parameters.values(), 0.05)
    return result


def config(**settings):
    return load_config({"model": "unused", "data": {"train": "unused"}, "rewards": ["math"]}, settings)


def pairs(problems):
    return [
        {"prompt": row["question"], "chosen": f"It is {row['answer']} in total.", "rejected": "How many?"}
        for row in problems
    ]


class Reporter(list):
    """Keeps what is said about data."""

    def note(self, message, style=""):
        self.append(message)

    def warn(self, message):
        self.append(f"warning: {message}")


def rows(source, method="grpo", reporter=None, **data):
    settings = config(method=method, data={"train": source, **data})
    return load_rows(settings.data, row_use(settings), "train", Reporter() if reporter is None else reporter)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def take_gradient(parameters):
    """The gradient as one vector. It is cleared."""
    parameters = list(parameters)
    flat = torch.cat(
        [(torch.zeros_like(p) if p.grad is None else p.grad).flatten().cpu() for p in parameters]
    )
    for parameter in parameters:
        parameter.grad = None
    return flat


def relative_error(actual, expected):
    assert expected.norm() > 0
    return ((actual - expected).norm() / expected.norm()).item()
