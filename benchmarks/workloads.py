"""The benchmark's workloads, and what each trainer reports about one."""

import json
import os
import random
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from shapes import SHAPES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, GROUP, RANK, ALPHA, LR = 4, 8, 16, 32, 3e-4
FINISH_WEIGHT = 0.2
MARKS = (5, 10, 20)  # the steps after which a whole run is measured, besides its last
LEAN = {"checkpointing": True, "sampler_copy": False, "tokens_per_pass": 256}  # Burnish in the least memory
PAIRS, MAX_LENGTH, DPO_LR = 16, 1024, 1e-5
EXAMPLES = 32  # in a step of SFT


class Data(NamedTuple):
    """A public data set, which the user brings."""

    variable: str
    default: str
    wanted: str

    @property
    def path(self) -> Path:
        return Path(os.environ.get(self.variable, Path(__file__).parents[2] / "shared/data" / self.default))

    def rows(self) -> list[dict[str, Any]]:
        return list(map(json.loads, self.path.read_text(encoding="utf-8").splitlines()))


DATA = {
    "pairs": Data(
        "BURNISH_BENCH_PAIRS", "preferences/hh-harmless.jsonl", "hh-rlhf's harmless-base test.jsonl"
    ),
    "gsm8k": Data("BURNISH_BENCH_GSM8K", "gsm8k/train.jsonl", "GSM8K's train.jsonl"),
    "snips": Data("BURNISH_BENCH_SNIPS", "snips/train.jsonl", "the tutorial's train.jsonl"),
}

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
# 150 tokens.
SNIPS_SYSTEM_PROMPT = (
    "You turn a spoken request to a voice assistant into JSON. Reply with one object that has the keys "
    '"intent" and "slots", and with nothing else. The intent is one of AddToPlaylist, BookRestaurant, '
    "GetWeather, PlayMusic, RateBook, SearchCreativeWork and SearchScreeningEvent. The slots are an object "
    "that maps the name of each detail in the request, such as an artist, a playlist, a city, a time or a "
    "rating, to the words that give it. Copy those words exactly as the request has them, and never correct "
    "their spelling. Leave out any detail that the request does not give, and never guess one. Write the "
    "slots in the order that they are spoken."
)


@dataclass(frozen=True)
class Workload:
    max_new_tokens: int
    beta: float
    steps: int
    trl_micro_batch: int  # the fastest that `run.py --tune` found
    system_prompt: str | None = None
    method: str = "grpo"
    data: str | None = None  # a key of DATA. Without one, the quickstart's word problems
    prompts: int = PROMPTS
    engine: dict[str, Any] = field(default_factory=dict)  # Burnish's
    whole_run: bool = False  # compare wall time and accuracy, not time per completion token
    model: str = MODEL  # or a key of SHAPES, which `run.py` replaces by the folder that it builds
    dtype: str = "float32"
    library: str = "trl"  # what TRL's side imports
    lora_targets: list[str] | None = None  # every linear layer by default


WORKLOADS = {
    "short": Workload(max_new_tokens=96, beta=0.04, steps=3, trl_micro_batch=1),
    "long": Workload(96, beta=0.04, steps=3, trl_micro_batch=1, system_prompt=LONG_SYSTEM_PROMPT),
    "quickstart": Workload(max_new_tokens=32, beta=0.0, steps=30, trl_micro_batch=4, whole_run=True),
    "dpo": Workload(max_new_tokens=0, beta=0.1, steps=3, trl_micro_batch=1, method="dpo", data="pairs"),
    "reward": Workload(max_new_tokens=0, beta=0.0, steps=3, trl_micro_batch=1, method="reward", data="pairs"),
    "reasoning": Workload(max_new_tokens=512, beta=0.0, steps=3, trl_micro_batch=1, data="gsm8k", prompts=8),
    "sft": Workload(max_new_tokens=0, beta=0.0, steps=3, trl_micro_batch=1, method="sft", data="snips"),
}
WORKLOADS |= {
    f"short-{name}": replace(
        WORKLOADS["short"], model=name, lora_targets=shape.lora_targets, trl_micro_batch=1
    )
    for name, shape in SHAPES.items()
}


def preference_pairs(steps: int) -> list[dict[str, Any]]:
    """The first rows as chat messages. They make exactly one epoch, so both trainers see the same pairs."""
    pairs: list[dict[str, Any]] = []
    for row in DATA["pairs"].rows():
        chosen, rejected = (_messages(row[side]) for side in ("chosen", "rejected"))
        if chosen[:-1] == rejected[:-1] and chosen[-1]["content"] and rejected[-1]["content"]:
            pairs.append({"prompt": chosen[:-1], "chosen": chosen[-1:], "rejected": rejected[-1:]})
    return pairs[: steps * PAIRS]


def examples(steps: int) -> list[dict[str, Any]]:
    """Exactly one epoch, as above."""
    system = {"role": "system", "content": SNIPS_SYSTEM_PROMPT}
    return [
        {
            "prompt": [system, {"role": "user", "content": row.pop("text")}],
            "completion": [{"role": "assistant", "content": json.dumps(row)}],
        }
        for row in random.Random(0).sample(DATA["snips"].rows(), steps * EXAMPLES)
    ]


def maths_problems(workload: Workload) -> list[dict[str, Any]]:
    """Exactly one epoch, as above."""
    return [
        {"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"].split()[-1]}
        for row in DATA["gsm8k"].rows()[: workload.steps * workload.prompts]
    ]


def last_number(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """The reward of `reasoning`, for both trainers."""
    numbers = (re.findall(r"\d+", turns[0]["content"].replace(",", ""))[-1:] for turns in completions)
    return [float(own == [gold.replace(",", "")]) for own, gold in zip(numbers, answer, strict=True)]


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
