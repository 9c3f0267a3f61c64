"""A script's batches, their order, its length and its precision, in Burnish's terms."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from burnish.config.trl_settings import Translation
from burnish.data.order import Epochs
from burnish.errors import InputError
from burnish.model.devices import choose_device
from burnish.model.loading.source import context_length
from burnish.trl.configs import Arguments, refusal

_LONG = 32_768  # tokens, for a model whose context has no limit


def planned(args: Arguments, ranks: int) -> Translation:
    """All of a run's settings but its model, its data and its rewards."""
    result = args.translation(ranks)
    settings, size = (
        result.settings,
        args.per_device_train_batch_size * args.gradient_accumulation_steps * ranks,
    )
    if settings["method"] == "grpo":
        _plan_rollouts(args, size, result)
    else:
        settings["batch_size"] = size
    updates = settings.get("updates_per_rollout", 1) * settings.get("minibatches", 1)
    if args.max_steps <= 0:
        settings["epochs"] = args.num_train_epochs
    else:
        settings["steps"] = steps = math.ceil(args.max_steps / updates) * updates
        if steps != args.max_steps:
            result.notes.append(f"max_steps becomes {steps}, since each rollout is used for {updates} steps.")
    settings |= {
        "data": {"train": []},
        "keep_checkpoints": args.save_total_limit or None,
        "max_wasted_steps": None,  # TRL trains on, so there are only the warnings
        "device": "cpu" if args.use_cpu else "auto",
        "display": "plain" if args.disable_tqdm else "auto",
    }
    if args.asks_for_16_bits and choose_device(settings["device"]).type != "cuda":
        result.not_needed.append(f"{'fp16' if args.fp16 else 'bf16'} (this device computes in float32)")
    if getattr(args, "train_sampling_strategy", "random") not in ("random", "sequential"):
        result.not_needed.append("train_sampling_strategy")
    return result


def _plan_rollouts(args: Arguments, step: int, result: Translation) -> None:
    """`step` is the completions in an optimizer step."""
    group, name = (
        args.num_generations,
        "generation_batch_size" if args.generation_batch_size else "steps_per_generation",
    )
    sampled = args.generation_batch_size or step // args.gradient_accumulation_steps * (
        args.steps_per_generation or 0
    )
    if sampled and step % sampled == 0 and args.num_iterations == 1:
        sampled = 0  # the weights do not change between these generations, so they are one
    if sampled % step or sampled % group:
        raise InputError(refusal("grpo", name, getattr(args, name)))
    if not sampled and step % group:
        result.notes.append(
            f"The batch of {step} cannot hold whole groups of {group} completions. So it counts prompts, as "
            f"it did in TRL 0.14, and a step has {step * group} completions."
        )
        step *= group
    result.settings |= {
        "prompts_per_step": (sampled or step) // group,
        "minibatches": (sampled or step) // step,
    }


def precision(args: Arguments, model: Any) -> str:
    """With neither flag, a model computes as it was loaded."""
    if choose_device("cpu" if args.use_cpu else "auto").type != "cuda":
        return "float32"
    return "float16" if args.fp16 else "auto" if args.bf16 else str(model.dtype).removeprefix("torch.")


def within_context(settings: dict[str, Any], args: Arguments, model: Any) -> dict[str, Any]:
    """Fills in the lengths that the script has left open."""
    context = context_length(model.config) or _LONG
    if settings["method"] != "grpo":  # the rows come cut, so this is only for the record
        return settings | {"max_length": min(args.max_length or context, context)}
    return {"max_new_tokens": context // 2} | settings


def epochs(args: Arguments, settings: dict[str, Any], ranks: int, is_stream: bool) -> Epochs:
    """The same batches as TRL's data loader gives."""
    if settings["method"] == "grpo":
        unit, is_random, first_seed = settings["prompts_per_step"], args.shuffle_dataset, None
    else:
        unit = args.per_device_train_batch_size * ranks if args.dataloader_drop_last else 1
        is_random = args.train_sampling_strategy != "sequential"
        first_seed = args.seed if getattr(args, "shuffle_dataset", False) else None
    seed = args.seed if args.data_seed is None else args.data_seed
    return Epochs(partial(_order, first_seed, seed if is_random and not is_stream else None), unit)


def _order(first_seed: int | None, seed: int | None, count: int, epoch: int) -> NDArray[np.int64]:
    """`datasets` may shuffle the rows once, and the data loader then shuffles each epoch."""
    rows = np.arange(count) if first_seed is None else np.random.default_rng(first_seed).permutation(count)
    if seed is None:
        return rows
    generator = torch.Generator().manual_seed(seed + epoch)
    return rows.take(torch.randperm(count, generator=generator, device="cpu").tolist())
