"""One run from start to end: load, resume if there is a checkpoint, train, and compare."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import SafetensorError

from burnish.config.schema import Config
from burnish.data.prompts import Prompt, drop_overlong, encode_prompts, stop_ids
from burnish.data.rows import Row
from burnish.errors import InputError, RunFailed, describe
from burnish.logs.display import Display
from burnish.logs.run_folder import FINAL, RunFolder
from burnish.logs.writer import LogWriter
from burnish.methods.grpo import Grpo
from burnish.model.allocator import keep_freed_memory
from burnish.model.engine import is_out_of_memory
from burnish.model.loading import Source, choose_device, choose_dtype, load_model, open_source, quiet
from burnish.model.policy import Policy
from burnish.rewards.suite import RewardSuite
from burnish.training.checkpoints import Progress, latest_progress, read_snapshot, saved_steps
from burnish.training.held_out import HeldOut
from burnish.training.loop import Trainer


def run(
    config: Config,
    rows: list[Row],
    eval_rows: list[Row],
    rewards: RewardSuite,
    folder: RunFolder,
    display: Display,
) -> tuple[int, HeldOut]:
    """Returns the number of steps and the held-out results."""
    with quiet(), torch.enable_grad(), _explained_failures(folder):
        device = choose_device(config.device)
        source = open_source(config.model)
        prompts = _prompts(rows, source, config, display)
        held_out = HeldOut(folder.path, _prompts(eval_rows, source, config, display), display)
        total = config.total_steps(len(prompts))

        progress = latest_progress(folder.path, display.warn)
        final = read_snapshot(folder.path / FINAL, display.warn)
        if progress.step or final:
            held_out.restore()
        if final and final.step == total >= progress.step and not held_out.needs("after", total):
            display.note(f"This run has already finished its {total} steps. Raise 'steps' to train on.")
            return total, held_out
        _check_resumable(folder, progress, final, total)

        policy = _load_policy(config, source, device, folder.recorded, display)
        stops = _stops(policy, source.tokenizer, display)
        method = Grpo(config, policy, source.tokenizer, stops, prompts, rewards)
        trainer = Trainer(config, policy, source.tokenizer, method, total, display)
        display.note(
            f"{len(prompts):,} prompts. The first, as the model sees it: {_excerpt(source, prompts[0])}",
            "dim",
        )
        if held_out.needs("before", 0):
            held_out.measure("before", method, trainer.state)
        if progress.step:
            trainer.restore(progress)
        if folder.recorded:
            _announce_resume(folder.recorded, progress, total, policy, display)

        logs = LogWriter(folder.path, rewards.names, progress.step)
        folder.write_config(steps=total, stop_ids=sorted(stops), **policy.facts())
        held_out.forget("after")
        held_out.save()
        with display.training(progress.step, total):
            trainer.train(logs)
        if held_out.needs("after", total):
            held_out.measure("after", method, trainer.state)
            held_out.save()
        return total, held_out


@contextmanager
def _explained_failures(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RunFailed(
            f"Reading or writing failed ({describe(error)}). Check {folder.path} and its free space."
        ) from error
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise RunFailed(
            "Out of memory. Lower engine.tokens_per_pass and engine.decode_rows, which change no result, "
            "or use a smaller model."
        ) from error


def _prompts(rows: Sequence[Row], source: Source, config: Config, display: Display) -> list[Prompt]:
    prompts = encode_prompts(rows, source.tokenizer, config.data)
    vocabulary = source.config.get_text_config().vocab_size
    for prompt in prompts:
        if (unknown := max(prompt.ids)) >= vocabulary:
            raise InputError(
                f"{prompt.row.place} holds the token {source.tokenizer.decode([unknown])!r}, which the "
                "tokenizer has and the model lacks. Resize the model's embeddings, or use its own tokenizer."
            )
    if source.context_length is None:
        return prompts
    return drop_overlong(prompts, source.context_length - config.max_new_tokens, display.warn)


def _check_resumable(folder: RunFolder, progress: Progress, final: Progress | None, total: int) -> None:
    """Starting over is right only when it loses no weights."""
    reached = max(progress.step, final.step if final else 0)
    if reached > total:
        raise InputError(
            f"{folder.path} has already trained {reached} steps. Raise 'steps', or set a new output."
        )
    if not progress.step and (saved_steps(folder.path) or (folder.path / FINAL).exists()):
        raise InputError(
            f"{folder.path} holds trained weights but no sound checkpoint to resume from. Set a new output; "
            f"to start from those weights, also set model={folder.path / FINAL}."
        )


def _load_policy(
    config: Config, source: Source, device: torch.device, recorded: dict[str, Any], display: Display
) -> Policy:
    if device.type == "cpu":
        keep_freed_memory()
    dtype = choose_dtype(config.dtype, device)
    model = load_model(source, config.lora, dtype, config.seed).to(device)
    policy = Policy(model, dtype, config.engine, recorded.get("matmul"))
    trained = sum(parameter.numel() for parameter in policy.parameters.values())
    display.note(
        f"GRPO on {config.model}: {'LoRA' if config.lora else 'all weights'}, {trained:,} parameters, "
        f"{policy.facts()['dtype']} on {device}.",
        "bold",
    )
    if policy.fallback_reason:
        display.warn(f"This model takes the plain, slower path, not the fast one: {policy.fallback_reason}.")
    return policy


def _stops(policy: Policy, tokenizer: Any, display: Display) -> frozenset[int]:
    stops = stop_ids(tokenizer, policy.stop_ids)
    if not stops:
        display.warn("The model has no stop token, so every completion will run to max_new_tokens.")
    policy.add_stop_ids(stops)
    return stops


def _announce_resume(
    recorded: dict[str, Any], progress: Progress, total: int, policy: Policy, display: Display
) -> None:
    if not progress.step:
        display.note("The last attempt saved no checkpoint, so the run and its logs start over.")
        return
    display.note(f"Resuming after step {progress.step}.")
    if recorded.get("steps") != total:
        display.note(
            f"The run had {recorded.get('steps')} steps. The learning rate now follows a run of {total}."
        )
    if recorded.get("dtype") != policy.facts()["dtype"]:
        display.warn(f"The run was in {recorded.get('dtype')}. Another precision shifts the policy a little.")


def _excerpt(source: Source, prompt: Prompt, limit: int = 320) -> str:
    text = source.tokenizer.decode(prompt.ids)
    return repr(text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}")
