"""Small trainers, built alike from TRL and from burnish.trl."""

import pytest
import tiny
import transformers
from datasets import Dataset
from peft import LoraConfig

import burnish.trl

TEXTS = [{"text": f"Ana has {n} apples." + " She buys more." * (n % 3)} for n in range(11)]
PAIRS = [
    {"prompt": f"Ben has {n} coins.", "chosen": " He gives away 2." * (1 + n % 2), "rejected": f" {n} books"}
    for n in range(7)
]
PROMPTS = [{"prompt": f"How many is {n}?", "answer": n} for n in range(6)]
ROWS = {"SFT": TEXTS, "DPO": PAIRS, "GRPO": PROMPTS}


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def vowels(completions, **_):
    return [sum(map(str(text).count, "aeiou")) for text in completions]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("base"), "llama", attention_dropout=0.0)


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def lora(**changes):
    return LoraConfig(
        **{"r": 4, "target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"} | changes
    )


def trainer(method, model, output, rows=None, library=burnish.trl, given=None, **settings):
    """`given` are the trainer's arguments. A large eps keeps Adam from magnifying rounding."""
    usual = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "logging_steps": 1}
    usual |= {"max_steps": 4, "learning_rate": 0.02, "adam_epsilon": 1e-2, "per_device_train_batch_size": 2}
    given = {"train_dataset": Dataset.from_list(rows or ROWS[method]), "peft_config": lora()} | (given or {})
    if method == "GRPO":
        usual |= {"num_generations": 2, "max_completion_length": 6, "per_device_train_batch_size": 4}
        given = {"reward_funcs": vowels} | given
    args = getattr(library, f"{method}Config")(str(output), **usual | settings)
    return getattr(library, f"{method}Trainer")(model, args=args, **given)


def trained(*arguments, **options):
    (made := trainer(*arguments, **options)).train()
    return made


def logged(trainer, key="loss"):
    return [record[key] for record in trainer.state.log_history if key in record]
