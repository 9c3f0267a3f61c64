"""Tiny models of the families that are written as GGUF, with their tokenizers and chat templates."""

import json
from importlib.util import find_spec
from pathlib import Path

import tiny
import torch
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import burnish
from burnish.data.prompts import encode_prompt
from burnish.data.row import Row
from burnish.data.tally import Tally
from burnish.recipes import word_problems
from burnish.results.saved_run import open_run
from burnish.results.trained import open_trained
from burnish.training.build import Setup

PUBLISHED = Path(find_spec("trl").origin).parent / "chat_templates"
AWKWARD = [
    "It's 3.14159, I'LL pay $1,234,567 (or 50%)... x+=y**2;  #1",
    "if a:\n\n\n        b  =\tc \r\n\t\t \n     d",
    "Größe café 東京タワー Привет مرحبا 🍐👩\u200d🔬 \u00a0\u2028",
    "  How   many HowMany a/b//\n\nc ",
    'She said "don\'t" \\n {{ x }}',
]
# Nothing in it may be read as Jinja, as Go or as a line of a Modelfile.
SYSTEM = 'Say "hi" {{ .Prompt }} {% if %} {# a #} }} \\n \\é \'s\n\tFROM x\n"quoted"'
HARDER_SYSTEM = f' {SYSTEM} """\nPARAMETER stop a\r\n\u00a0👩\u200d🔬 \x1b"\\'
FORM = 'Réad "{question}" as {{json}}.\n'
WINDOW = 16

_CORPUS = [row["question"] for row in word_problems.train()[:200]] + AWKWARD * 40
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_LLAMA_3 = _WORDS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _learned(splitter, size, alphabet=()):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = splitter
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=list(alphabet), show_progress=False)
    core.train_from_iterator(_CORPUS, trainer)
    model = json.loads(core.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def _bytes():
    """Merges cross the borders of words, so that any other way of splitting text gives other tokens."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return _learned(splitter, 640, pre_tokenizers.ByteLevel.alphabet())


def byte_level(pattern, bos, eos, *special):
    core = Tokenizer(models.BPE(*_bytes(), ignore_merges=True))
    steps = [
        pre_tokenizers.Split(Regex(pattern), "isolated"),
        pre_tokenizers.ByteLevel(False, use_regex=False),
    ]
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    core.add_special_tokens([bos, eos, *special])
    first = [(bos, core.token_to_id(bos))]
    core.post_processor = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=first)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token=bos, eos_token=eos)


def _sentencepiece(*special):
    """As transformers converts one: a merge for every way to split a piece, in the pieces' order."""
    learned, _ = _learned(pre_tokenizers.Metaspace(), 330, "[]/<>|_")
    pieces = [p for p in sorted(learned, key=learned.get) if "東" not in p and (len(p) == 1 or "\n" not in p)]
    pieces = [*pieces, "▁▁", "▁▁▁", "▁▁▁▁", "\n\n", "\n\n\n"]
    merges = [(p[:i], p[i:]) for p in pieces for i in range(1, len(p)) if p[:i] in pieces and p[i:] in pieces]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    return {"vocab": {token: index for index, token in enumerate(tokens)}, "merges": merges}


def llama_2(**options):
    vocabulary = _sentencepiece("<unk>", "<s>", "</s>")
    return transformers.LlamaTokenizer(**vocabulary, add_bos_token=True, **options)


def _llama_3():
    return byte_level(_LLAMA_3, "<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>")


def _qwen():
    tokenizer = transformers.Qwen2Tokenizer(*_bytes())
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def _gemma():
    turns = ["<start_of_turn>", "<end_of_turn>"]
    vocabulary = _sentencepiece("<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *turns)
    tokenizer = transformers.GemmaTokenizer(**vocabulary, add_bos_token=True)
    tokenizer.add_tokens(turns, special_tokens=True)
    tokenizer.add_tokens([AddedToken(t, normalized=False) for t in ("\n", "\n\n", "\n\n\n", "▁▁", "▁▁▁")])
    return tokenizer


def _rope(kind, **settings):
    return {"rope_type": kind, "rope_theta": 500.0, **settings}


_ZEPHYR = (
    "{% for m in messages %}<|{{ m['role'] }}|>\n{{ m['content'] + eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
# As Mistral Nemo's does, it puts the system prompt in the last of the user's turns.
_NEMO = (
    "{{ bos_token }}{% for m in messages if m['role'] != 'system' %}{% if m['role'] == 'user' %}[INST]"
    "{% if loop.last and messages[0]['role'] == 'system' %}{{ messages[0]['content'] + '\\n\\n' }}{% endif %}"
    "{{ m['content'] }}[/INST]{% else %}{{ m['content'] + eos_token }}{% endif %}{% endfor %}"
)
_LLAMA_3_ROPE = _rope(
    "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
)
YARN = _rope("yarn", factor=4.0, original_max_position_embeddings=512)
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": WINDOW}
_GEMMA_3_ROPE = {
    "full_attention": _rope("linear", factor=8.0),
    "sliding_attention": {"rope_type": "default", "rope_theta": 10_000.0},
}
# The model's type, its tokenizer, its chat template and its settings.
FAMILIES = {
    "llama2": (
        "llama",
        llama_2,
        _ZEPHYR,
        {"attention_bias": True, "rope_parameters": _rope("linear", factor=2.0)},
    ),
    "llama3": (
        "llama",
        _llama_3,
        "llama3_1",
        {"tie_word_embeddings": True, "rope_parameters": _LLAMA_3_ROPE},
    ),
    "mistral": ("mistral", llama_2, "mistral", {"sliding_window": 1024}),
    "nemo": (
        "mistral",
        lambda: byte_level(_TEKKEN, "<s>", "</s>", "[INST]", "[/INST]"),
        _NEMO,
        {"head_dim": 32, "sliding_window": None},
    ),
    "qwen2": ("qwen2", _qwen, "qwen2_5", {"tie_word_embeddings": True, "rope_parameters": YARN}),
    "qwen3": ("qwen3", _qwen, "qwen3", {"head_dim": 32}),
    "gemma": ("gemma", _gemma, "gemma", {"head_dim": 32}),
    "gemma2": (
        "gemma2",
        _gemma,
        "gemma",
        _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    ),
    "gemma3": (
        "gemma3_text",
        _gemma,
        "gemma3",
        _GEMMA | {"num_hidden_layers": 6, "rope_parameters": _GEMMA_3_ROPE},
    ),
}


def save_model(folder, family, tokenizer=None, template=None, **changes):
    kind, make_tokenizer, own_template, settings = FAMILIES[family]
    tokenizer, template = tokenizer or make_tokenizer(), template or own_template
    tokenizer.chat_template = template if "{" in template else (PUBLISHED / f"{template}.jinja").read_text()
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=len(tokenizer) + 5,  # as published models pad theirs
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=None,
        **shape | {"num_key_value_heads": 2, "max_position_embeddings": 2048} | settings | changes,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    tiny.jolt(model.parameters(), 0.15)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def train(model, output, options=None, lr=0.01, **data):
    rows = [{"question": f"Is {n} odd?", "topic": "sums", "completion": "Maybe."} for n in range(2)]
    settings = {"method": "sft", "steps": 1, "batch_size": 2, "lora": {"rank": 4}, "optimizer": {"lr": lr}}
    settings |= {"device": "cpu", "display": "none", "chat_template_kwargs": options or {}}
    return burnish.train(
        settings | {"model": model, "output": output, "data": {"train": rows, **data}}
    ).output


def chat(*turns, system=None):
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
    return messages if system is None else [{"role": "system", "content": system}, *messages]


def in_form(text):
    return f'Réad "{text}" as {{json}}.\n'


def trained_ids(run, prompts):
    """What the run's own training code makes of each prompt, a text or a list of messages."""
    saved = open_run(run, False, {}, print)
    template = Setup(saved.config, open_trained(saved), tiny.Reporter()).template
    return [list(encode_prompt(template, None, Row("a row", p, {}), Tally()).ids) for p in prompts]
