"""DPO of all weights, with a reference model. To run it on TRL, change the import."""

import sys

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from burnish.trl import DPOConfig, DPOTrainer

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"

model, reference = (AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32) for _ in range(2))
dataset = Dataset.from_list(
    [{"prompt": f"{n} times two is", "chosen": f" {2 * n}.", "rejected": " hard to say."} for n in range(12)]
)
args = DPOConfig(
    output_dir="runs/dpo-reference",
    beta=0.2,
    loss_type="ipo",
    learning_rate=1e-5,
    lr_scheduler_type="cosine",
    warmup_steps=1,
    per_device_train_batch_size=4,
    max_steps=5,
    logging_steps=1,
    save_strategy="no",
    bf16=torch.cuda.is_available(),
)
trainer = DPOTrainer(
    model, reference, args=args, train_dataset=dataset, processing_class=AutoTokenizer.from_pretrained(MODEL)
)
trainer.train()
