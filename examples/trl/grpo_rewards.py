"""GRPO with several rewards. To run it on TRL, change the import."""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig

from burnish.trl import GRPOConfig, GRPOTrainer

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"


def correct(completions, answer, **kwargs):
    return [float(gold in turns[0]["content"]) for turns, gold in zip(completions, answer, strict=True)]


def brief(completion_ids, **kwargs):
    return [-len(ids) / 24 for ids in completion_ids]


sums = [(a, b) for a in range(2, 8) for b in range(2, 8)]
dataset = Dataset.from_list(
    [{"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)} for a, b in sums]
)
args = GRPOConfig(
    output_dir="runs/grpo-rewards",
    learning_rate=3e-4,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    num_generations=4,
    max_completion_length=24,
    reward_weights=[1.0, 0.2],
    beta=0.04,
    max_steps=4,
    logging_steps=1,
    bf16=torch.cuda.is_available(),
)
trainer = GRPOTrainer(
    model=MODEL,
    reward_funcs=[correct, brief],
    args=args,
    train_dataset=dataset,
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model(args.output_dir)
