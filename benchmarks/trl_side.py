"""A workload on tuned TRL: no activation checkpointing, and Burnish's allocator settings.

The same scripts also run on `burnish.trl`, to measure what that layer costs.
"""

import importlib
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import turns
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, TrainerCallback
from workloads import (
    ALPHA,
    DPO_LR,
    FINISH_WEIGHT,
    GROUP,
    LR,
    MARKS,
    MAX_LENGTH,
    RANK,
    Step,
    Workload,
    examples,
    last_number,
    maths_problems,
    preference_pairs,
)

from burnish.model.memory.allocator import keep_freed_memory
from burnish.recipes import word_problems


class StepClock(TrainerCallback):
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.spent: Counter[str] = Counter()

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        turns.wait()
        self.spent.clear()
        self.start = time.perf_counter()

    def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
        """Every step is logged. Burnish times its phases by itself."""
        if "loss" in logs:
            total = time.perf_counter() - self.start
            phases = (logs.get(f"time/{phase}", self.spent[phase]) for phase in ("sample", "reference"))
            self.steps.append(Step(total, *phases, self.spent["tokens"]))


def common(workload: Workload, seed: int, output: Path, batch: int) -> dict[str, Any]:
    return {
        "output_dir": str(output),
        "model_init_kwargs": {"dtype": getattr(torch, workload.dtype)},
        "use_cpu": True,
        "bf16": workload.dtype == "bfloat16",
        "activation_checkpointing": False,
        "per_device_train_batch_size": workload.trl_micro_batch,
        "gradient_accumulation_steps": batch // workload.trl_micro_batch,
        "max_steps": workload.steps,
        "seed": seed,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def adapter(workload: Workload, task: str = "CAUSAL_LM") -> LoraConfig:
    targets = workload.lora_targets or "all-linear"
    return LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=targets, task_type=task)


def in_burnishs_order(rows: list[dict[str, Any]], seed: int) -> Dataset:
    """So that each step is alike."""
    return Dataset.from_list(
        [rows[index] for index in np.random.default_rng([seed, 0]).permutation(len(rows))]
    )


def supervised(
    kind: str, rows: list[dict[str, Any]], workload: Workload, seed: int, output: Path, **settings: Any
) -> tuple[Any, StepClock]:
    """A trainer for one epoch of `rows`, and its clock."""
    keep_freed_memory()
    trl, clock = importlib.import_module(workload.library), StepClock()
    settings |= common(workload, seed, output, len(rows) // workload.steps)
    trainer = getattr(trl, f"{kind}Trainer")(
        model=workload.model,
        train_dataset=in_burnishs_order(rows, seed),
        peft_config=adapter(workload, "SEQ_CLS" if kind == "Reward" else "CAUSAL_LM"),
        callbacks=[clock],
        args=getattr(trl, f"{kind}Config")(**settings, train_sampling_strategy="sequential"),
    )
    return trainer, clock


def sft(workload: Workload, seed: int, output: Path) -> list[Step]:
    """A micro-batch is packed into one sequence."""
    settings = {"learning_rate": LR, "max_length": None, "padding_free": workload.trl_micro_batch > 1}
    trainer, clock = supervised("SFT", examples(workload.steps), workload, seed, output, **settings)
    trainer.train()
    return clock.steps


def dpo(workload: Workload, seed: int, output: Path) -> list[Step]:
    settings = {"beta": workload.beta, "learning_rate": DPO_LR, "max_length": MAX_LENGTH}
    trainer, clock = supervised("DPO", preference_pairs(workload.steps), workload, seed, output, **settings)

    def tick(sign: int) -> Any:
        """A forward pass without gradients is the reference's."""
        return lambda *_: clock.spent.update(
            reference=sign * time.perf_counter() * (not torch.is_grad_enabled())
        )

    if workload.library == "trl":
        trainer.model.register_forward_pre_hook(tick(-1))
        trainer.model.register_forward_hook(tick(1))
    trainer.train()
    return clock.steps


def reward(workload: Workload, seed: int, output: Path) -> list[Step]:
    pairs = preference_pairs(workload.steps)
    trainer, clock = supervised(
        "Reward", pairs, workload, seed, output, learning_rate=LR, max_length=MAX_LENGTH
    )
    trainer.train()
    return clock.steps


def grpo(workload: Workload, seed: int, output: Path) -> list[Step]:
    keep_freed_memory()
    trl = importlib.import_module(workload.library)
    tokenizer = AutoTokenizer.from_pretrained(workload.model)
    clock = StepClock()
    spent = clock.spent

    def reward(completions: list[Any], completion_ids: list[list[int]], answer: list[str], **_: Any) -> Any:
        spent["tokens"] += sum(map(len, completion_ids))
        if workload.data:
            return last_number(completions, answer)
        finished = [ids[-1] == tokenizer.eos_token_id for ids in completion_ids]
        return [
            word_problems.correct(turn[0]["content"], gold, done) + FINISH_WEIGHT * done
            for turn, gold, done in zip(completions, answer, finished, strict=True)
        ]

    class TimedTrainer(trl.GRPOTrainer):  # type: ignore[name-defined]
        def _generate(self, *args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = super()._generate(*args, **kwargs)
            spent["sample"] += time.perf_counter() - start
            return result

        def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = super()._get_per_token_logps_and_entropies(*args, **kwargs)
            if not torch.is_grad_enabled():
                spent["reference"] += time.perf_counter() - start
            return result

    class Marks(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
            if workload.whole_run and state.global_step in MARKS:
                model.save_pretrained(output / f"checkpoint-{state.global_step}", save_embedding_layers=False)

    system = [{"role": "system", "content": workload.system_prompt}] if workload.system_prompt else []
    rows = [
        {"prompt": [*system, {"role": "user", "content": row["question"]}], "answer": row["answer"]}
        for row in word_problems.train()
    ]
    trainer = (TimedTrainer if workload.library == "trl" else trl.GRPOTrainer)(
        model=workload.model,
        processing_class=tokenizer,
        reward_funcs=reward,
        train_dataset=Dataset.from_list(maths_problems(workload) if workload.data else rows),
        peft_config=adapter(workload),
        callbacks=[clock, Marks()],
        args=trl.GRPOConfig(
            **common(workload, seed, output, workload.prompts * GROUP),
            beta=workload.beta,
            num_generations=GROUP,
            max_completion_length=workload.max_new_tokens,
            learning_rate=LR,
        ),
    )
    trainer.train()
    trainer.save_model(str(output / "final"))
    return clock.steps
