"""Every setting, with its type, limits and default. docs/config.md explains them."""

import math
import re
from collections.abc import Iterable, Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

ADAPTER_FILE = "adapter_config.json"
_SECRET = re.compile(r"(.*_)?(api_?key|password|(access|api|auth|bearer|hf)_token)|.*_secret", re.IGNORECASE)


def is_adapter(model: str) -> bool:
    return (Path(model) / ADAPTER_FILE).is_file()


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _path_as_text(value: Any) -> Any:
    return fspath(value) if isinstance(value, PathLike) else value


Integer = Annotated[int, BeforeValidator(_not_a_switch)]
Number = Annotated[float, BeforeValidator(_not_a_switch)]
Count = Annotated[Integer, Field(ge=1)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Decay = Annotated[Number, Field(ge=0, lt=1)]
Location = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class DataConfig(Section):
    train: Any
    eval: Any = None
    columns: dict[str, str] = {}
    system_prompt: str | None = None
    chat: bool | None = None
    max_eval_rows: Count | None = 200

    @field_validator("train", "eval")
    @classmethod
    def _source(cls, value: Any, info: Any) -> Any:
        if value is None and info.field_name == "eval":
            return None
        if isinstance(value, str | PathLike):
            return fspath(value)
        if isinstance(value, Mapping | bytes) or not isinstance(value, Iterable):
            raise ValueError("should be a JSONL file, a function as 'file.py:name', or a list of rows")
        return list(value)


class LoraConfig(Section):
    """What is left unset comes from the adapter that training starts from, or else takes its default."""

    rank: Count | None = None
    alpha: Positive | None = None
    targets: Annotated[list[str], Field(min_length=1)] | None = None

    @property
    def new_shape(self) -> tuple[int, float]:
        """The rank and alpha of a new adapter."""
        rank = self.rank or 16
        alpha = self.alpha or 2 * rank
        return rank, int(alpha) if alpha == int(alpha) else alpha


class OptimizerConfig(Section):
    lr: Positive | None = None
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup: NonNegative = 0
    min_lr_ratio: Annotated[Number, Field(ge=0, le=1)] = 0
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0
    max_grad_norm: Positive | None = 1.0

    @field_validator("warmup")
    @classmethod
    def _steps_or_share(cls, value: float) -> float:
        if value >= 1 and value != int(value):
            raise ValueError("should be a whole number of steps, or a share of the run below 1")
        return value


class RewardConfig(Section):
    """A reward and its weight. Any further keys are the reward's own options."""

    model_config = ConfigDict(extra="allow")

    use: Any
    weight: Number = 1.0
    name: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping) else {"use": value}

    @field_validator("use")
    @classmethod
    def _name_or_function(cls, value: Any) -> Any:
        if isinstance(value, str) or callable(value):
            return value
        raise ValueError("should be a built-in's name, 'file.py:function' or a function")

    @model_validator(mode="after")
    def _no_secrets(self) -> Self:
        for key in filter(_SECRET.fullmatch, self.options):
            raise ValueError(
                f"has the option '{key}', and options are saved with the run. "
                "Have the reward read its secret from an environment variable"
            )
        return self


class EngineConfig(Section):
    """How the work is cut up and computed. None of this changes a result beyond rounding."""

    fast: bool = True
    matmul: Literal["auto", "onednn", "torch"] = "auto"
    tokens_per_pass: Count | None = None
    decode_rows: Count | None = None


class Config(Section):
    method: Literal["grpo"] = "grpo"
    model: Location
    data: DataConfig
    output: Location
    seed: Annotated[Integer, Field(ge=0, lt=2**63)] = 0
    steps: Count | None = None
    epochs: Positive | None = None
    lora: LoraConfig | None = LoraConfig()
    optimizer: OptimizerConfig = OptimizerConfig()

    rewards: Annotated[list[RewardConfig], Field(min_length=1)]
    prompts_per_step: Count = 4
    group_size: Annotated[Integer, Field(ge=2)] = 8
    max_new_tokens: Count = 512
    temperature: Positive = 1.0
    top_p: Annotated[Number, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[Integer, Field(ge=0)] = 0

    loss: Literal["grpo", "dapo", "dr_grpo", "cispo"] = "dapo"
    beta: NonNegative = 0.0
    ratio: Literal["token", "sequence"] = "token"
    clip_low: Annotated[Number, Field(ge=0, le=1)] = 0.2
    clip_high: NonNegative | None = None
    updates_per_rollout: Count = 1
    scale_rewards: Literal["group", "batch", "none"] = "group"
    mask_truncated: bool = False

    log_every: Count = 1
    save_every: Count = 50
    keep_checkpoints: Count | None = 2
    max_wasted_steps: Count | None = 20
    display: Literal["auto", "plain", "none"] = "auto"
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    engine: EngineConfig = EngineConfig()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("'steps' and 'epochs' are both set. Keep one")
        if self.steps is not None and self.steps % self.updates_per_rollout:
            raise ValueError(
                f"'steps' ({self.steps}) should be a multiple of 'updates_per_rollout' "
                f"({self.updates_per_rollout})"
            )
        if self.top_k == 1:
            raise ValueError("'top_k' of 1 makes every completion of a group the same. Use 0 (off) or more")
        if self.loss == "cispo" and self.upper_clip < 1:
            raise ValueError("with 'cispo', 'clip_high' is the cap on the ratio itself. Use 1 or more")
        if not any(reward.weight for reward in self.rewards):
            raise ValueError("every reward has weight 0, so nothing could be learned. Give one a weight")
        return self

    @property
    def peak_lr(self) -> float:
        return self.optimizer.lr or (2e-5 if self.lora else 1e-6)

    @property
    def upper_clip(self) -> float:
        if self.clip_high is not None:
            return self.clip_high
        return 5.0 if self.loss == "cispo" else self.clip_low

    def total_steps(self, rows: int) -> int:
        """Optimizer steps in the whole run: `steps`, or enough for `epochs` (one by default)."""
        rollouts = math.ceil(round((self.epochs or 1) * rows / self.prompts_per_step, 9))
        return self.steps or max(1, rollouts) * self.updates_per_rollout
