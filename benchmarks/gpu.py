"""Burnish and TRL on a GPU, in bf16, with random weights of real shapes. It downloads nothing.

Random weights hardly ever stop, so both trainers sample every completion to its full length. TRL samples
with `generate`, and not with vLLM.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

SHAPES = {  # width, inner width, layers, heads, key heads and vocabulary, as in Qwen2.5
    "tiny": (64, 128, 2, 4, 2, 1000),
    "0.5B": (896, 4864, 24, 14, 2, 151_936),
    "1.5B": (1536, 8960, 28, 12, 2, 151_936),
}
PROMPTS, GROUP, PAIRS, STEPS, PROMPT_TOKENS = 8, 8, 16, 4, 200


def save_model(folder: Path, shape: str) -> None:
    names = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "vocab_size",
    )
    config = transformers.LlamaConfig(
        **dict(zip(names, SHAPES[shape], strict=True)), tie_word_embeddings=True, eos_token_id=0
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    core = Tokenizer(models.WordLevel({f"w{index}": index for index in range(config.vocab_size)}, "w1"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="w0", pad_token="w0"
    ).save_pretrained(folder)


def rows(method: str, tokens: int) -> list[dict[str, str]]:
    rng = random.Random(0)

    def words(count: int) -> str:
        """About so many. Lengths vary, as real ones do, so that nothing gains from shapes that repeat."""
        return "".join(f" w{rng.randrange(2, 1000)}" for _ in range(round(count * rng.uniform(0.8, 1.2))))

    sides = ("chosen", "rejected") if method == "dpo" else ()
    return [
        {"prompt": words(PROMPT_TOKENS)} | {side: words(tokens) for side in sides}
        for _ in range(PAIRS * STEPS)
    ]


def length(completions: list[str], **_: Any) -> list[float]:
    return [float(len(text)) for text in completions]


def with_burnish(method: str, folder: Path, options: argparse.Namespace) -> list[float]:
    import burnish

    settings = {
        "method": method,
        "model": folder / "model",
        "data": {"train": rows(method, options.tokens)},
        "beta": 0.04,
    }
    if method == "grpo":
        settings |= {
            "rewards": [length],
            "prompts_per_step": PROMPTS,
            "group_size": GROUP,
            "max_new_tokens": options.tokens,
        }
    else:
        settings |= {"batch_size": PAIRS, "max_length": 4096}
    run = burnish.train(
        settings, output=folder / method, steps=STEPS, device=options.device, dtype="bfloat16", display="none"
    )
    return [json.loads(line)["step_time"] for line in (run.output / "metrics.jsonl").read_text().splitlines()]


def with_trl(method: str, folder: Path, options: argparse.Namespace, micro_batch: int) -> list[float]:
    import trl
    from datasets import Dataset
    from trl_side import adapter

    torch.backends.cuda.enable_cudnn_sdp(False)  # as in Burnish
    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            if options.device == "cuda":
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

        on_train_begin = on_step_end

    settings = {
        "output_dir": str(folder / "trl"),
        "model_init_kwargs": {"dtype": torch.bfloat16},
        "use_cpu": options.device == "cpu",
        "gradient_checkpointing": False,  # its older name, which every supported transformers takes
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": (PROMPTS * GROUP if method == "grpo" else PAIRS) // micro_batch,
        "beta": 0.04,
        "max_steps": STEPS,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    common = {
        "train_dataset": Dataset.from_list(rows(method, options.tokens)),
        "peft_config": adapter(),
        "callbacks": [Clock()],
    }
    if method == "grpo":
        arguments = trl.GRPOConfig(**settings, num_generations=GROUP, max_completion_length=options.tokens)
        trl.GRPOTrainer(str(folder / "model"), length, arguments, **common).train()
    else:
        trl.DPOTrainer(
            str(folder / "model"), args=trl.DPOConfig(**settings, max_length=4096), **common
        ).train()
    return [end - start for start, end in pairwise(ends)]


def measure(trainer: Any, *arguments: Any) -> tuple[float, float]:
    """Seconds a step, without the first, and the device's peak GB."""
    sys.stdout = sys.stderr
    seconds = statistics.median(trainer(*arguments)[1:])
    return seconds, torch.cuda.max_memory_allocated() / 1e9 if torch.cuda.is_available() else float("nan")


def apart(trainer: Any, *arguments: Any) -> tuple[float, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(measure, trainer, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="0.5B")
    parser.add_argument("--tokens", type=int, default=256, help="of a completion or a reply")
    parser.add_argument(
        "--micro-batches", type=int, nargs="+", default=[8, 16], help="TRL's. The fastest is reported"
    )
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tries the script")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        print("Skipped: there is no CUDA device.")
        return
    print("| Method | Burnish (s) | Peak (GB) | TRL (s) | Peak (GB) | Speed |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        save_model(Path(name, "model"), options.shape)
        for method in ("grpo", "dpo"):
            job = method, Path(name), options
            peer = min(apart(with_trl, *job, size) for size in options.micro_batches)
            results = apart(with_burnish, *job), peer
            cells = " | ".join(f"{seconds:.2f} | {peak:.1f}" for seconds, peak in results)
            print(f"| {method} | {cells} | {results[1][0] / results[0][0]:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
