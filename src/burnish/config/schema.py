"""The settings that all methods share, with their types, limits and defaults. See docs/config.md."""

import math
from collections.abc import Iterable, Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, JsonValue, field_validator, model_validator

from burnish.config.components import EnvironmentConfig, PluginSetting, RewardConfig, check_choice
from burnish.config.fields import (
    ColumnTemplate,
    Count,
    Decay,
    Integer,
    Location,
    NonNegative,
    Number,
    Positive,
    Section,
    whole_or_share,
)
from burnish.config.loss_options import check_loss_options
from burnish.config.mixtures import SourceList, lists_sources
from burnish.config.rollouts import RolloutsConfig
from burnish.errors import method_name
from burnish.files.opening import COMPRESSED
from burnish.files.splits import are_splits, of_role
from burnish.files.tables import is_data_frame, rows_of_columns, rows_of_frame

ADAPTER_FILE, JUDGE_CACHE = "adapter_config.json", "judge_cache.jsonl"
TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
DATA_SUFFIXES = (*TABLE_SUFFIXES, *WORKBOOK_SUFFIXES, *COMPRESSED, ".txt")

# The settings that say how answers are sampled and scored.
TASK_KEYS = ("rewards", "task_reward", "reward_timeout", "environment", "max_new_tokens")


def is_adapter(model: str) -> bool:
    return model_file(model, ADAPTER_FILE) is not None


def model_file(model: str, name: str) -> Path | None:
    """A file of a folder or a hub repository, if it has one of that name."""
    if Path(model).exists() or model.count("/") != 1:
        return path if (path := Path(model) / name).is_file() else None
    from huggingface_hub import hf_hub_download  # slow to import
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(model, name))
    except (EntryNotFoundError, OSError, ValueError):  # loading the model explains a bad name
        return None


def is_dataset(value: Any) -> bool:
    """Whether it is a data set of the `datasets` library, which is slow to import."""
    return hasattr(value, "with_format") and hasattr(value, "features")


def python_rows(value: Any, role: str) -> Any:
    """A data set as it is, and any other table as a list of rows. Of several splits, the role's own."""
    if is_dataset(value):
        return value
    if is_data_frame(value):
        return rows_of_frame(value)
    if not isinstance(value, Mapping):
        return list(value)
    if not are_splits(value) and not any(map(is_dataset, value.values())):
        return rows_of_columns(value)
    own = of_role(value, role)
    if len(own) != 1:
        raise ValueError(f"has the splits {', '.join(value)}. Give one of them")
    return python_rows(value[own[0]], role)


class HubSource(Section):
    hub: Location
    config: str | None = None
    split: str | None = None
    revision: str | None = None


class DataConfig(Section):
    train: Any
    eval: Any = None
    eval_split: Annotated[Positive, AfterValidator(whole_or_share)] | None = None
    split_as: Literal["prompts", "replies", "pairs", "tasks"] | None = None
    max_eval_rows: Count | None = 200
    columns: dict[str, str] = Field(default_factory=dict)
    prompt_template: ColumnTemplate | None = None
    completion_template: ColumnTemplate | None = None
    system_prompt: str | None = None
    chat: bool | None = None
    encoding: str | None = None

    @field_validator("train", "eval")
    @classmethod
    def _source(cls, value: Any, info: Any) -> Any:
        if (value is None and info.field_name == "eval") or isinstance(value, HubSource):
            return value
        if isinstance(value, SourceList):
            return value.validated(info.field_name)
        if isinstance(value, str | PathLike):
            return fspath(value)
        if isinstance(value, Mapping) and "hub" in value:
            return HubSource.model_validate(value)
        is_settings = isinstance(value, Mapping) and any(isinstance(v, str | None) for v in value.values())
        if is_settings or isinstance(value, bytes) or not (isinstance(value, Iterable) or is_dataset(value)):
            raise ValueError(
                "should be a file, a folder, a pattern, {hub: NAME, config: ..., split: ...}, a function as "
                "'file.py:name', a list of those, a list of rows, a dict of lists, a DataFrame or a data set"
            )
        return python_rows(value, info.field_name)

    @field_validator("encoding")
    @classmethod
    def _encoding(cls, value: str | None) -> str | None:
        try:
            "a".encode(value or "utf-8")
        except LookupError:
            raise ValueError("should be an encoding that Python knows, such as cp1252 or shift_jis") from None
        return value


class LoraConfig(Section):
    """What is left unset comes from the adapter that training starts from, or else takes its default."""

    rank: Count | None = None
    alpha: Positive | None = None
    targets: Annotated[list[str], Field(min_length=1)] | None = None
    tokens: Annotated[list[str], Field(min_length=1)] | None = None

    @property
    def new_shape(self) -> tuple[int, float]:
        """The rank and alpha of a new adapter."""
        rank = self.rank or 16
        alpha = self.alpha or 2 * rank
        return rank, int(alpha) if alpha == int(alpha) else alpha


class OptimizerConfig(Section):
    name: Literal["adamw", "adamw_8bit"] = "adamw"
    lr: Positive | None = None
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup: Annotated[NonNegative, AfterValidator(whole_or_share)] = 0
    min_lr_ratio: Annotated[Number, Field(ge=0, le=1)] = 0
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0
    max_grad_norm: Positive | None = 1.0


class EngineConfig(Section):
    """How a step is split and computed. None of this changes a result beyond rounding."""

    fast: bool = True
    matmul: Literal["auto", "native", "onednn", "torch"] = "auto"
    tokens_per_pass: Count | None = None
    decode_rows: Count | None = None
    checkpointing: bool | Literal["auto"] = "auto"
    sampler_copy: bool | Literal["auto"] = "auto"
    graphs: bool = True
    kernels: bool = True


class LearnerConfig(Section):
    """What a learner needs, whether in a run or in a loop of the user's own."""

    seed: Annotated[Integer, Field(ge=0, lt=2**63)] = 0
    steps: Count | None = None
    lora: LoraConfig | None = LoraConfig()
    quantize: Literal["nf4", "int8"] | None = None
    optimizer: OptimizerConfig = OptimizerConfig()
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    engine: EngineConfig = EngineConfig()

    learning_rates: ClassVar[tuple[float, float]] = (2e-5, 1e-6)  # the defaults with LoRA, and without

    @model_validator(mode="after")
    def _trains_no_codes(self) -> Self:
        if self.quantize and not self.lora:
            raise ValueError(
                "'quantize' needs LoRA, because quantised weights cannot be trained, but 'lora' is null. "
                "Remove one of them. To train all weights in less memory, set optimizer.name=adamw_8bit"
            )
        return self

    @property
    def peak_lr(self) -> float:
        return self.optimizer.lr or self.learning_rates[self.lora is None]


class Shown(NamedTuple):
    """A field of the progress display. One whose metric a run lacks is left out."""

    label: str
    metric: str = ""  # none for the time that is left
    style: str = ""


class Config(LearnerConfig):
    """A run. Each method's entry in config/methods.py fills in the class variables, and adds settings."""

    implementation: ClassVar[str]
    rows: ClassVar[Literal["prompts", "replies", "pairs"]]
    has_labels: ClassVar[bool] = False  # whether each reply is marked as good or bad
    writes_text: ClassVar[bool] = True  # a reward model only scores it
    losses: ClassVar[tuple[str, ...]]  # the built-in ones, of which the first is the default
    loss_arguments: ClassVar[tuple[str, ...]]  # the tensors that a loss may declare
    loss_settings: ClassVar[tuple[str, ...]] = ()  # the settings that it may declare
    best_metric: ClassVar[tuple[str, int]] = ("eval_loss", -1)  # with 1 if more of it is better
    main_metrics: ClassVar[tuple[str, ...]]  # for step_metrics.csv
    shown: ClassVar[tuple[Shown, ...]]  # the first leads the display
    unused: ClassVar[frozenset[str]] = frozenset()  # those of the settings below that mean nothing to it

    method: str = "grpo"
    model: Location
    data: DataConfig
    output: Location
    epochs: Positive | None = None
    sft_first: dict[str, Any] | None = None
    loss: PluginSetting
    callbacks: list[PluginSetting] = Field(default_factory=list)

    rewards: list[RewardConfig] = Field(default_factory=list)
    task_reward: str | None = None
    reward_timeout: Positive | None = None
    environment: EnvironmentConfig | None = None
    max_new_tokens: Count = 512

    eval_every: Count | None = None
    log_every: Count = 1
    save_every: Count = 50
    keep_checkpoints: Count | None = 2
    max_wasted_steps: Count | None = 20
    trackers: list[Literal["trackio", "tensorboard", "wandb"]] = Field(default_factory=list)
    display: Literal["auto", "plain", "none"] = "auto"

    @model_validator(mode="before")
    @classmethod
    def _tasks_of_environment(cls, settings: dict[str, Any]) -> dict[str, Any]:
        data, environment = settings.get("data") or {}, settings.get("environment")
        use = environment.get("use") if isinstance(environment, Mapping) else environment
        if use and use != "tools" and isinstance(data, Mapping) and "train" not in data:
            held_out = {} if "eval_split" in data else {"eval": "burnish.envs.seeds:held_out"}
            settings = settings | {"data": {"train": "burnish.envs.seeds:train", **held_out, **data}}
        return settings

    @model_validator(mode="before")
    @classmethod
    def _lists_of_sources(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """They become tuples of Source, and a list is then always one of rows."""
        if not isinstance(data := settings.get("data"), Mapping):
            return settings
        lists = {role: SourceList(data[role]) for role in ("train", "eval") if lists_sources(settings, role)}
        return settings | {"data": {**data, **lists}}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("'steps' and 'epochs' are both set. Keep one")
        if self.data.eval is not None and self.data.eval_split:
            raise ValueError("'data.eval' and 'data.eval_split' are both set. Keep one")
        if self.eval_every and self.data.eval is None and not self.data.eval_split:
            raise ValueError("'eval_every' needs held-out rows. Set data.eval, or data.eval_split=0.05")
        check_choice(self.loss, self.losses, f"{self.method} has no loss", has_options=True)
        check_loss_options(self.loss)
        for callback in self.callbacks:
            check_choice(callback, (), "there is no callback")
        return self

    def resolved(self) -> dict[str, Any]:
        """The settings, with the defaults that depend on others filled in."""
        return dict(self)

    @property
    def scores_answers(self) -> bool:
        return bool(self.rewards or self.environment)

    @property
    def trains_on_rewards(self) -> bool:
        """If not, they only score answers to held-out rows."""
        return False

    @property
    def best_by(self) -> tuple[str, int]:
        """The metric that picks the best checkpoint. The task's own measure comes before the method's."""
        return ("eval_reward", 1) if self.scores_answers else self.best_metric

    @property
    def servers(self) -> RolloutsConfig | None:
        """Their settings, if servers sample for this run."""
        return None

    @property
    def sampling(self) -> tuple[float, int, float]:
        """The temperature, top-k and top-p of an answer that is not greedy."""
        return 1.0, 0, 1.0

    def answer_length(self, context_length: int | None) -> int:
        """The most tokens that an answer may have."""
        return self.max_new_tokens

    @property
    def title(self) -> str:
        return f"{method_name(self.method)} on {self.model}"

    @property
    def rows_per_batch(self) -> int:
        raise NotImplementedError

    @property
    def sequences_per_row(self) -> int:
        return 1

    @property
    def updates_per_batch(self) -> int:
        return 1

    def total_steps(self, rows: int) -> int:
        """Optimizer steps in the whole run: `steps`, or enough for `epochs` (one by default)."""
        batches = math.ceil(round((self.epochs or 1) * rows / self.rows_per_batch, 9))
        return self.steps or max(1, batches) * self.updates_per_batch
