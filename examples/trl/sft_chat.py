"""SFT on chats, with callbacks. To run it on TRL, change the import."""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import EarlyStoppingCallback, TrainerCallback

from burnish.trl import SFTConfig, SFTTrainer

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"


class ShowHeldOut(TrainerCallback):
    def on_evaluate(self, args, state, control, metrics, **kwargs):
        print(f"After epoch {state.epoch:.0f}, the held-out loss is {metrics['eval_loss']:.3f}.")


def chat(n):
    question, answer = f"Who keeps light number {n}?", f"I do. I am keeper {n}."
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


trainer = SFTTrainer(
    model=MODEL,
    train_dataset=Dataset.from_list([chat(n) for n in range(10)]),
    eval_dataset=Dataset.from_list([chat(n) for n in (50, 600, 7000)]),
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    callbacks=[ShowHeldOut(), EarlyStoppingCallback(early_stopping_patience=1, early_stopping_threshold=0.5)],
    args=SFTConfig(
        output_dir="runs/sft-chat",
        learning_rate=1e-3,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=2,
        num_train_epochs=5,
        logging_steps=2,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
        bf16=torch.cuda.is_available(),
    ),
)
trainer.train()
trainer.save_model()
