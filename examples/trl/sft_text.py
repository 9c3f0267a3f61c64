"""SFT on packed text. To run it on TRL, change the import."""

import sys

import torch
from datasets import Dataset

from burnish.trl import SFTConfig, SFTTrainer

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"

dataset = Dataset.from_list(
    [{"text": f"Day {n}. The lamp burned all night." + " A ship passed." * (n % 4)} for n in range(30)]
)
args = SFTConfig(
    output_dir="runs/sft-text",
    max_length=96,
    packing=True,
    per_device_train_batch_size=4,
    num_train_epochs=2,
    logging_steps=1,
    bf16=torch.cuda.is_available(),
)
trainer = SFTTrainer(MODEL, args=args, train_dataset=dataset)
result = trainer.train()
trainer.save_metrics("train", result.metrics)
trainer.save_state()
trainer.save_model()
