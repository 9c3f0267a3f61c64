"""From settings to the parts that compute: an encoder, a policy and a method. Training and eval share it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from burnish.config.schema import Config
from burnish.data.order import Encoder
from burnish.data.prompts import Prompt, encode_prompt
from burnish.data.targets import ReplyEncoder, Written
from burnish.data.template import Template
from burnish.errors import InputError, RunFailed, describe
from burnish.logs.display import Display
from burnish.methods.base import Method
from burnish.methods.dpo import Dpo
from burnish.methods.grpo import Grpo
from burnish.methods.sft import Sft
from burnish.model.allocator import keep_freed_memory
from burnish.model.engine import is_out_of_memory
from burnish.model.loading import Source, choose_device, choose_dtype, load_model, quiet
from burnish.model.policy import Policy
from burnish.model.tree import Example
from burnish.ranks import ALONE, Ranks
from burnish.rewards.suite import RewardSuite

_PROMPT_SHARE = 256  # tokens of the cache that a completion is taken to need for its prompt and observations


@contextmanager
def computing(folder: Path) -> Iterator[None]:
    """Keep other libraries quiet, and explain the failures of the machine. Files go to `folder`."""
    # cuDNN's attention makes a new plan for each shape, and here no two passes have the same one.
    had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        with quiet(), torch.enable_grad():
            yield
    except (OSError, SafetensorError) as error:
        raise RunFailed(
            f"Reading or writing failed ({describe(error)}). Check {folder} and its free space."
        ) from error
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise RunFailed(
            "Out of memory. Lower engine.tokens_per_pass or set engine.checkpointing=true, which change no "
            "result. If that is not enough, use shorter sequences, LoRA or a smaller model."
        ) from error
    finally:
        torch.backends.cuda.enable_cudnn_sdp(had_cudnn)


def make_template(config: Config, source: Source) -> Template:
    return Template(
        source.tokenizer, config.data, source.stop_ids, source.vocabulary, config.chat_template_kwargs
    )


def make_encoder(config: Config, source: Source, template: Template, display: Display) -> Encoder[Any]:
    context = source.context_length
    if config.environment:  # the prompt is whole only once an episode has begun
        return lambda row, tally: Prompt(row, (), "")
    if config.method == "grpo":
        return partial(encode_prompt, template, context and context - config.max_new_tokens)
    if context and context < config.max_length:
        display.note(f"The model's context holds {context:,} tokens, so that is the max_length.", "dim")
    return ReplyEncoder(template, min(config.max_length, context or config.max_length))


def make_method(config: Config, policy: Policy, template: Template, rewards: RewardSuite) -> Method[Any]:
    if config.method == "grpo":
        return Grpo(config, policy, template, rewards)
    return Dpo(config, policy) if config.method == "dpo" else Sft(config, policy)


def check_start(source: Source, recorded: dict[str, Any]) -> None:
    """A run's reference, and what it is compared with, is the model as it was when the run began."""
    if recorded and recorded.get("weights") != source.fingerprint():
        raise InputError(
            f"The weights in {source.adapter or source.base} have changed since this run started from them. "
            "Restore them, or start a new run."
        )


def use_device(config: Config, ranks: Ranks = ALONE) -> torch.device:
    device = choose_device(config.device, ranks)
    if device.type == "cpu":
        keep_freed_memory()
    elif device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    return device


def load_policy(
    config: Config, source: Source, recorded: dict[str, Any], display: Display, ranks: Ranks = ALONE
) -> Policy:
    """The starting policy. `recorded` is what an earlier start of this run noted."""
    device = use_device(config, ranks)
    dtype = choose_dtype(config.dtype, device)
    model = load_model(source, config.lora, dtype, config.seed)
    policy = Policy(model, device, dtype, config.engine, ranks, recorded.get("matmul"))
    policy.note = display.warn
    policy.fit_memory(config.max_new_tokens + _PROMPT_SHARE, recorded)
    if policy.fallback_reason:
        display.warn(f"This model takes the plain, slower path, not the fast one: {policy.fallback_reason}.")
    return policy


@torch.no_grad()
def unlearned_stop(policy: Policy, template: Template, rows: Sequence[Written]) -> str | None:
    """The token that ends these replies, if the model gives it no more than chance: it was never trained."""
    ends = [target for row in rows for target in row.replies[0] if target.ids[-1] in template.stops]
    shortest = sorted(ends, key=lambda target: len(target.ids))[:3]
    scores = [policy.engine.score([Example(t.ids, t.scored[-1:])], 1.0)[0].item() for t in shortest]
    if not scores or sum(scores) / len(scores) > math.log(4 / len(template.tokenizer)):
        return None
    return str(template.tokenizer.convert_ids_to_tokens(shortest[0].ids[-1]))
