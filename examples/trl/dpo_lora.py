"""DPO with LoRA. To run it on TRL, change the import."""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig

from burnish.trl import DPOConfig, DPOTrainer

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"

pairs = Dataset.from_list(
    [
        {
            "prompt": [{"role": "user", "content": f"What is {n} + {n}?"}],
            "chosen": [{"role": "assistant", "content": f"{2 * n}."}],
            "rejected": [{"role": "assistant", "content": f"What a question! It may well be {2 * n + 1}."}],
        }
        for n in range(24)
    ]
).train_test_split(5, seed=0)
trainer = DPOTrainer(
    model=MODEL,
    train_dataset=pairs["train"],
    eval_dataset=pairs["test"],
    peft_config=LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
    args=DPOConfig(
        output_dir="runs/dpo-lora",
        learning_rate=5e-4,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        logging_steps=1,
        bf16=torch.cuda.is_available(),
    ),
)
trainer.log_metrics("train", trainer.train().metrics)
trainer.log_metrics("eval", trainer.evaluate())
trainer.save_model()
