"""One measurement of gpu.py, in a process of its own. The model has random weights, in bf16.

Random weights hardly ever stop, so both trainers sample every completion to its full length. TRL samples
with `generate`, and not with vLLM.
"""

import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers
from gpu import GROUP, PAIRS, PROMPT_TOKENS, PROMPTS, SHAPES, STEPS, Job
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.profiler import DeviceType

RANK, ALPHA, BETA = 16, 32, 0.04
PROFILED_TOKENS, PROFILE_LINES = 17, 14


def save_model(job: Job) -> None:
    names = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "vocab_size",
    )
    config = transformers.LlamaConfig(
        **dict(zip(names, SHAPES[job.shape], strict=True)), tie_word_embeddings=True, eos_token_id=0
    )
    core = Tokenizer(models.WordLevel({f"w{index}": index for index in range(config.vocab_size)}, "w1"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="w0", pad_token="w0")
    unfinished = Path(f"{job.model}.part")  # a job may be stopped at any time
    with torch.device(job.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for part in (model, tokenizer):
        part.save_pretrained(unfinished)
    unfinished.rename(job.model)


def rows(job: Job) -> list[dict[str, str]]:
    rng = random.Random(0)

    def words(count: int) -> str:
        """About so many. Lengths vary, as real ones do, so that nothing gains from shapes that repeat."""
        return "".join(f" w{rng.randrange(2, 1000)}" for _ in range(round(count * rng.uniform(0.8, 1.2))))

    sides = ("chosen", "rejected") if job.method == "dpo" else ()
    prompt = min(PROMPT_TOKENS, job.tokens)
    return [
        {"prompt": words(prompt)} | {side: words(job.tokens) for side in sides} for _ in range(PAIRS * STEPS)
    ]


def length(completions: list[str], **_: Any) -> list[float]:
    return [float(len(text)) for text in completions]


def now(job: Job) -> float:
    if job.device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def summary(job: Job, seconds: list[float]) -> dict[str, float]:
    peak = {"peak": torch.cuda.max_memory_allocated() / 1e9} if job.device == "cuda" else {}
    return {"step": statistics.median(seconds[1:]), "first": seconds[0], **peak}


def learner_settings(job: Job) -> dict[str, Any]:
    return {
        "device": job.device,
        "dtype": "bfloat16",
        "lora": {"rank": RANK, "alpha": ALPHA},
        "engine": {"kernels": job.kernels},
    }


def with_burnish(job: Job, output: Path) -> dict[str, Any]:
    import burnish

    settings = {"method": job.method, "model": job.model, "data": {"train": rows(job)}, "beta": BETA}
    if job.method == "grpo":
        settings |= {
            "rewards": [length],
            "prompts_per_step": PROMPTS,
            "group_size": GROUP,
            "max_new_tokens": job.tokens,
        }
    else:
        settings |= {"batch_size": PAIRS, "max_length": 4096}
    run = burnish.train(settings, output=output, steps=STEPS, display="none", **learner_settings(job))
    records = [json.loads(line) for line in (run.output / "metrics.jsonl").read_text().splitlines()]
    phases = {
        phase: statistics.median(record[f"time/{phase}"] for record in records[1:])
        for phase in ("sample", "reference", "gradient")
        if records[-1].get(f"time/{phase}")
    }
    return summary(job, [record["step_time"] for record in records]) | phases


def with_trl(job: Job, output: Path) -> dict[str, Any]:
    import trl
    from datasets import Dataset
    from peft import LoraConfig

    torch.backends.cuda.enable_cudnn_sdp(False)  # as in Burnish
    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            ends.append(now(job))

        on_train_begin = on_step_end

    batch = PROMPTS * GROUP if job.method == "grpo" else PAIRS
    settings = {
        "output_dir": str(output),
        "model_init_kwargs": {"dtype": torch.bfloat16},
        "use_cpu": job.device == "cpu",
        "gradient_checkpointing": False,  # its older name, which every supported transformers takes
        "per_device_train_batch_size": job.micro_batch,
        "gradient_accumulation_steps": batch // job.micro_batch,
        "beta": BETA,
        "max_steps": STEPS,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    adapter = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM")
    common = {"train_dataset": Dataset.from_list(rows(job)), "peft_config": adapter, "callbacks": [Clock()]}
    if job.method == "grpo":
        arguments = trl.GRPOConfig(**settings, num_generations=GROUP, max_completion_length=job.tokens)
        trl.GRPOTrainer(job.model, length, arguments, **common).train()
    else:
        trl.DPOTrainer(job.model, args=trl.DPOConfig(**settings, max_length=4096), **common).train()
    return summary(job, [end - start for start, end in pairwise(ends)])


def with_profiler(job: Job, _output: Path) -> dict[str, Any]:
    """The time of a decode step, and where sampling and the gradient spend theirs."""
    import burnish

    prompts = [row["prompt"] for row in rows(job)[:PROMPTS]]
    with burnish.Learner(job.model, **learner_settings(job)) as learner:

        def sample(tokens: int) -> list[Any]:
            return [each for group in learner.sample(prompts, GROUP, max_new_tokens=tokens) for each in group]

        gradient = partial(learner.forward_backward, sample(job.tokens), lambda logprobs: -logprobs)
        gradient()
        # Two tokens take the prefill and whatever else is done once.
        long, short = (seconds(job, partial(sample, tokens)) for tokens in (job.tokens, 2))
        tokens = min(PROFILED_TOKENS, job.tokens)
        return {
            "decode": (long - short) / (job.tokens - 2),
            "profiles": {
                f"Prefill and {tokens - 1} decode steps": profile(job, partial(sample, tokens)),
                "Forward and backward pass": profile(job, gradient),
            },
        }


def seconds(job: Job, work: Callable[[], object]) -> float:
    times = [now(job)]
    for _ in range(3):
        work()
        times.append(now(job))
    return statistics.median(end - start for start, end in pairwise(times))


def profile(job: Job, work: Callable[[], object]) -> str:
    """The kernels that take the most time. On a CPU, torch's operations stand in for them."""
    wall, is_cuda = seconds(job, work), job.device == "cuda"
    with torch.profiler.profile() as profiler:
        work()
        now(job)
    events = profiler.key_averages()
    kernels = [
        (
            (event.self_device_time_total if is_cuda else event.self_cpu_time_total) / 1e3,
            event.count,
            event.key,
        )
        for event in events
        if event.device_type == (DeviceType.CUDA if is_cuda else DeviceType.CPU)
    ]
    waits = sum(event.count for event in events if event.key == "cudaStreamSynchronize")
    lines = [
        f"{wall * 1e3:.0f} ms without the profiler. {sum(count for _, count, _ in kernels):,} kernels took "
        f"{sum(ms for ms, _, _ in kernels):.0f} ms, and the host waited for the device {waits:,} times.",
        f"{'ms':>8} {'calls':>7}",
    ]
    top = sorted(kernels, reverse=True)[:PROFILE_LINES]
    return "\n".join([*lines, *(f"{ms:8.2f} {count:7,}  {name[:150]}" for ms, count, name in top)])


def main(settings: str, folder: str) -> None:
    job = Job(**json.loads(settings))
    if not Path(job.model).exists():
        save_model(job)
        if job.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
    measure = {"Burnish": with_burnish, "TRL": with_trl, "profile": with_profiler}[job.trainer]
    Path(folder, "result.json").write_text(json.dumps(measure(job, Path(folder, "run"))))


if __name__ == "__main__":
    main(*sys.argv[1:])
