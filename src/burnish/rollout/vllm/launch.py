"""The vLLM server that Burnish starts for a run that names none."""

import json
import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from burnish.config.rollouts import RolloutsConfig
from burnish.config.schema import Config
from burnish.errors import InputError
from burnish.local_server import LocalServer
from burnish.model.loading.source import Source

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # those that --max-lora-rank takes
# With these, the server would take itself for one of the training ranks.
_OF_TORCHRUN = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*")


def own_server(
    config: Config, settings: RolloutsConfig, source: Source, device: str, key: str
) -> LocalServer:
    """`device` is the kind that the trainer computes on."""
    if not settings.python and not find_spec("vllm"):
        raise InputError(
            "rollouts.engine=vllm needs vLLM. Install it in an environment of its own, with: pip install "
            "vllm, and set rollouts.python to that environment's python. Or set rollouts.base_url."
        )
    if device == "cuda" and not settings.devices:
        raise InputError("Set rollouts.devices to the GPUs that vLLM may take, such as [1] or [4, 5, 6, 7].")
    options: dict[str, Any] = {
        "model": source.base,
        "revision": source.revision,
        "dtype": "float32" if config.dtype == "auto" and device == "cpu" else config.dtype,
        "enforce_eager": device == "cpu" or None,
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
        "tensor_parallel_size": len(settings.devices) or None,
    }
    if config.lora:
        stored = source.stored and source.stored.settings
        rank = max([stored.r, *stored.rank_pattern.values()]) if stored else config.lora.new_shape[0]
        options |= {"enable_lora": True, "max_lora_rank": next((r for r in _LORA_RANKS if r >= rank), rank)}
    environment = {name: value for name, value in os.environ.items() if not _OF_TORCHRUN.fullmatch(name)} | {
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING" if config.lora else "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_API_KEY": key,
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
    }
    if settings.devices:
        environment["CUDA_VISIBLE_DEVICES"] = _visible(settings.devices)
    flags = [word for option in (options | settings.options).items() for word in _flag(*option)]
    return LocalServer(
        ["vllm.entrypoints.openai.api_server", *flags],
        environment,
        "vLLM did not start ({}). Check rollouts.python and rollouts.options.",
        settings.python and str(Path(settings.python).expanduser()),
    )


def _visible(devices: list[int]) -> str:
    """They are numbered as the trainer sees them."""
    if not (visible := os.environ.get("CUDA_VISIBLE_DEVICES")):
        return ",".join(map(str, devices))
    if max(devices) >= len(names := visible.split(",")):
        raise InputError(
            f"rollouts.devices has {max(devices)}, but CUDA_VISIBLE_DEVICES shows only {len(names)} GPUs. "
            "Number them from 0."
        )
    return ",".join(names[device] for device in devices)


def _flag(key: str, value: Any) -> list[str]:
    name = key.replace("_", "-")
    if value is None or isinstance(value, bool):
        return [] if value is None else [f"--{name}" if value else f"--no-{name}"]
    values = value if isinstance(value, list) else [value]
    return [f"--{name}", *(each if isinstance(each, str) else json.dumps(each) for each in values)]
