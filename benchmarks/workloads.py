"""The benchmark's workloads, and what each trainer reports about one."""

import json
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shapes import SHAPES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, GROUP, RANK, ALPHA, LR = 4, 8, 16, 32, 3e-4
FINISH_WEIGHT = 0.2
MARKS = (5, 10, 20)  # the steps after which a whole run is measured, besides its last
LEAN = {"checkpointing": True, "sampler_copy": False, "tokens_per_pass": 256}  # Burnish in the least memory
PAIRS, MAX_LENGTH, DPO_LR = 16, 1024, 1e-5
PREFERENCES = Path(
    os.environ.get(
        "BURNISH_BENCH_PAIRS", Path(__file__).parents[2] / "shared/data/preferences/hh-harmless.jsonl"
    )
)

# 200 tokens with SmolLM2's tokenizer.
LONG_SYSTEM_PROMPT = (
    "You are a patient tutor who helps young children with arithmetic word problems. Read each problem "
    "carefully and decide whether it asks you to add, to take away or to multiply. Write down the numbers "
    "that matter and ignore any that do not. Work through the calculation one step at a time, in short and "
    "simple sentences that a child of seven could follow. Do not use algebra, fractions or words that a "
    "child would have to look up. Keep the names of the people and the things exactly as the problem gives "
    "them. If the problem is about giving something away, remember that the result must be smaller than the "
    "amount at the start. If it is about boxes or bags that each hold the same amount, remember that "
    "multiplying is quicker than adding again and again. Check your result once before you give it. Be "
    "friendly and encouraging, but do not tell stories, ask questions or offer more exercises. Always finish "
    "with one sentence that states the final answer as a number, and then stop writing at that point."
)


@dataclass(frozen=True)
class Workload:
    max_new_tokens: int
    beta: float
    steps: int
    trl_micro_batch: int  # the fastest that `run.py --tune` found
    system_prompt: str | None = None
    method: str = "grpo"
    engine: dict[str, Any] = field(default_factory=dict)  # Burnish's
    whole_run: bool = False  # compare wall time and accuracy, not time per completion token
    model: str = MODEL  # or a key of SHAPES, which `run.py` replaces by the folder that it builds
    lora_targets: list[str] | None = None  # every linear layer by default


WORKLOADS = {
    "short": Workload(max_new_tokens=96, beta=0.04, steps=3, trl_micro_batch=1),
    "long": Workload(96, beta=0.04, steps=3, trl_micro_batch=1, system_prompt=LONG_SYSTEM_PROMPT),
    "quickstart": Workload(max_new_tokens=32, beta=0.0, steps=30, trl_micro_batch=4, whole_run=True),
    "dpo": Workload(max_new_tokens=0, beta=0.1, steps=3, trl_micro_batch=1, method="dpo"),
}
WORKLOADS |= {
    f"short-{name}": replace(WORKLOADS["short"], model=name, lora_targets=shape.lora_targets)
    for name, shape in SHAPES.items()
}


def preference_pairs(steps: int) -> list[dict[str, Any]]:
    """The first rows as chat messages. They make exactly one epoch, so both trainers see the same pairs."""
    pairs: list[dict[str, Any]] = []
    for line in PREFERENCES.read_text(encoding="utf-8").splitlines():
        chosen, rejected = (_messages(json.loads(line)[side]) for side in ("chosen", "rejected"))
        if chosen[:-1] == rejected[:-1] and chosen[-1]["content"] and rejected[-1]["content"]:
            pairs.append({"prompt": chosen[:-1], "chosen": chosen[-1:], "rejected": rejected[-1:]})
    return pairs[: steps * PAIRS]


def _messages(transcript: str) -> list[dict[str, str]]:
    parts = re.split(r"\n\n(Human|Assistant):", transcript)[1:]
    return [
        {"role": "user" if speaker == "Human" else "assistant", "content": words.strip()}
        for speaker, words in zip(parts[::2], parts[1::2], strict=True)
    ]


@dataclass(frozen=True)
class Step:
    """One optimizer step. Times are in seconds."""

    total: float
    sample: float
    reference: float
    completion_tokens: int
    flops: dict[str, float] = field(default_factory=dict)  # Burnish's, in products with the model's weights
