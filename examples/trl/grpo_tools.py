"""GRPO with a tool. To run it on TRL, change the import."""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig

from burnish.trl import GRPOConfig, GRPOTrainer

MODEL = sys.argv[1] if len(sys.argv) > 1 else "Qwen/Qwen2.5-0.5B-Instruct"


def multiply(a: int, b: int) -> int:
    """Multiply two whole numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return a * b


def answered(completions, answer, **kwargs):
    return [float(gold in turns[-1]["content"]) for turns, gold in zip(completions, answer, strict=True)]


def used_tool(completions, **kwargs):
    return [0.5 * any(turn["role"] == "tool" for turn in turns) for turns in completions]


factors = [(317, 42), (88, 951), (604, 73), (29, 486)]
dataset = Dataset.from_list(
    [
        {"prompt": [{"role": "user", "content": f"What is {a} x {b}?"}], "answer": str(a * b)}
        for a, b in factors
    ]
)
trainer = GRPOTrainer(
    model=MODEL,
    reward_funcs=[answered, used_tool],
    tools=[multiply],
    train_dataset=dataset,
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    args=GRPOConfig(
        output_dir="runs/grpo-tools",
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=64,
        max_tool_calling_iterations=2,
        max_steps=2,
        logging_steps=1,
        bf16=torch.cuda.is_available(),
    ),
)
trainer.train()
