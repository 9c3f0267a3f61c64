"""The benchmark's workloads, and what each trainer reports about one."""

from dataclasses import dataclass

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, GROUP, RANK, ALPHA, LR = 4, 8, 16, 32, 3e-4
FINISH_WEIGHT = 0.2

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
    whole_run: bool = False  # compare wall time and accuracy, not time per completion token


WORKLOADS = {
    "short": Workload(max_new_tokens=96, beta=0.04, steps=3, trl_micro_batch=1),
    "long": Workload(96, beta=0.04, steps=3, trl_micro_batch=1, system_prompt=LONG_SYSTEM_PROMPT),
    "quickstart": Workload(max_new_tokens=32, beta=0.0, steps=30, trl_micro_batch=4, whole_run=True),
}


@dataclass(frozen=True)
class Step:
    """One optimizer step. Times are in seconds."""

    total: float
    sample: float
    reference: float
    completion_tokens: int
