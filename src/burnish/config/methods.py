"""The registry of methods. An entry has a method's own settings, and says which rows it reads, which losses
it has and how it is measured. It needs no torch. The code that computes is the entry's `implementation`.
"""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from burnish.config.components import PluginSetting, built_in_name, check_choice, options_of
from burnish.config.fields import Count, Integer, Location, NonNegative, Number, Positive, Section
from burnish.config.loss_options import DPO_LOSSES, SMOOTHED
from burnish.config.rollouts import KeyVariable, RolloutsConfig, server_root
from burnish.config.schema import TASK_KEYS, Config, Shown

ADVANTAGES = ("grpo", "rloo")
ADVANTAGE_ARGUMENTS = ("rewards", "lengths", "batch_rewards")
TEACHER_ARGUMENTS = ("top_logprobs", "teacher_logprobs", "teacher_top_logprobs")
_SHOWN_LENGTH = 96  # tokens of an answer that no reward scores


class GrpoConfig(Config):
    implementation = "burnish.methods.grpo:Grpo"
    rows = "prompts"
    losses = ("dapo", "grpo", "dr_grpo", "bnpo", "luspo", "cispo", "sapo", "vespo")
    loss_arguments: ClassVar[tuple[str, ...]] = (
        "logprobs", "old_logprobs", "sampler_logprobs", "ref_logprobs", "entropy", "advantage",
        "sequence_ids",
    )  # fmt: skip
    loss_settings = ("beta", "ratio", "clip_low", "clip_high")
    learning_rates = (2e-5, 1e-6)
    main_metrics: ClassVar[tuple[str, ...]] = ("reward", "reward_std")
    shown: ClassVar[tuple[Shown, ...]] = (
        Shown("reward", "reward", ".3f"),
        Shown("length", "completions/mean_length", ".1f"),
        Shown("cut off", "completions/clipped_ratio", ".0%"),
        Shown("time left"),
        Shown("turns", "episodes/mean_turns", ".1f"),
        Shown("tied", "frac_reward_zero_std", ".0%"),
        Shown("kl", "kl", ".2g"),
        Shown("held-out", "eval_reward", ".3f"),
    )
    without_rewards: ClassVar[str] = (
        "GRPO needs 'rewards', for example rewards: [math]. To train on written replies, set method: sft or "
        "method: dpo"
    )

    prompts_per_step: Count = 4
    group_size: Annotated[Integer, Field(ge=2)] = 8
    temperature: Positive = 1.0
    top_p: Annotated[Number, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[Integer, Field(ge=0)] = 0
    loss: PluginSetting = "dapo"
    advantage: PluginSetting = "grpo"
    beta: NonNegative = 0.0
    entropy_bonus: Number = 0.0
    ratio: Literal["token", "sequence"] = "token"
    clip_low: Annotated[Number, Field(ge=0, le=1)] = 0.2
    clip_high: NonNegative | None = None
    updates_per_rollout: Count = 1
    minibatches: Count = 1
    scale_rewards: Literal["group", "batch", "none"] = "group"
    mask_truncated: bool = False
    rollouts: RolloutsConfig = RolloutsConfig()

    @model_validator(mode="after")
    def _can_sample(self) -> Self:
        if self.servers and (self.top_k or self.top_p < 1):
            raise ValueError(
                "vLLM does not say which tokens 'top_k' and 'top_p' left, so the gradient would be biased. "
                "Remove them, and lower 'temperature' if you need tamer samples"
            )
        if self.servers and self.lora and self.lora.tokens:
            raise ValueError("vLLM cannot load an adapter with 'lora.tokens'. Remove it, or set lora=null")
        return self

    @model_validator(mode="after")
    def _can_learn(self) -> Self:
        check_choice(self.advantage, ADVANTAGES, "there is no advantage")
        may_reward = self.rewards or (self.environment and self.environment.may_reward)
        if self.trains_on_rewards and not may_reward:
            raise ValueError(self.without_rewards)
        updates = "'updates_per_rollout'" + " x 'minibatches'" * (self.minibatches > 1)
        for key in ("steps", "eval_every"):
            if (getattr(self, key) or 0) % self.updates_per_batch:
                raise ValueError(
                    f"'{key}' ({getattr(self, key)}) should be a multiple of {updates} "
                    f"({self.updates_per_batch})"
                )
        if (size := self.prompts_per_step * self.group_size) % self.minibatches:
            raise ValueError(f"'minibatches' should divide the {size} completions of a rollout")
        if self.top_k == 1:
            raise ValueError("'top_k' of 1 makes every completion of a group the same. Use 0 (off) or more")
        if built_in_name(self.loss) == "cispo" and self.resolved()["clip_high"] < 1:
            raise ValueError("with 'cispo', 'clip_high' is the cap on the ratio itself. Use 1 or more")
        if self.trains_on_rewards and not self.environment and not any(r.weight for r in self.rewards):
            raise ValueError("every reward has weight 0, so nothing could be learned. Give one a weight")
        return self

    def resolved(self) -> dict[str, Any]:
        default = 5.0 if built_in_name(self.loss) == "cispo" else self.clip_low
        return dict(self) | {"clip_high": default if self.clip_high is None else self.clip_high}

    @property
    def trains_on_rewards(self) -> bool:
        return True

    @property
    def servers(self) -> RolloutsConfig | None:
        return self.rollouts if self.rollouts.has_servers else None

    @property
    def sampling(self) -> tuple[float, int, float]:
        return self.temperature, self.top_k, self.top_p

    @property
    def rows_per_batch(self) -> int:
        return self.prompts_per_step

    @property
    def sequences_per_row(self) -> int:
        return self.group_size

    @property
    def updates_per_batch(self) -> int:
        return self.updates_per_rollout * self.minibatches


class TeacherConfig(Section):
    model: Location
    quantize: Literal["nf4", "int8"] | None = None
    base_url: Annotated[str, AfterValidator(server_root)] | None = None
    api_key_env: KeyVariable = "VLLM_API_KEY"


class DistillConfig(GrpoConfig):
    implementation = "burnish.methods.distill:Distill"
    loss_arguments = (*GrpoConfig.loss_arguments, *TEACHER_ARGUMENTS)
    learning_rates = (2e-4, 1e-5)
    main_metrics = ("teacher_kl",)
    shown = (
        Shown("teacher KL", "teacher_kl", ".3f"),
        *GrpoConfig.shown,
        Shown("held-out KL", "eval_loss", ".3f"),
    )
    without_rewards = "'reward_weight' needs 'rewards', for example rewards: [math]. Add some, or remove it"

    teacher: TeacherConfig
    forward_weight: Annotated[Number, Field(ge=0, le=1)] = 0.0
    reward_weight: NonNegative = 0.0
    prompts_per_step: Count = 16
    group_size: Count = 1

    @model_validator(mode="after")
    def _can_distill(self) -> Self:
        if self.reward_weight and self.group_size < 2:
            raise ValueError("rewards teach by comparing a prompt's completions. Set group_size=4 or more")
        if self.teacher.base_url and (self.sampling != (1, 0, 1) or self.teacher.quantize):
            raise ValueError(
                "a server scores with its own weights and its whole distribution. Remove 'temperature', "
                "'top_k', 'top_p' and 'teacher.quantize', or 'teacher.base_url'"
            )
        return self

    @property
    def trains_on_rewards(self) -> bool:
        return bool(self.reward_weight)


class SupervisedConfig(Config):
    """For methods that train on written replies. Their `rewards` only score held-out answers."""

    unused = frozenset({"environment"})

    batch_size: Count = 16
    max_length: Annotated[Integer, Field(ge=2)] = 1024

    @property
    def rows_per_batch(self) -> int:
        return self.batch_size

    def answer_length(self, context_length: int | None) -> int:
        """No row is lost for the sake of an answer that is only looked at."""
        length = self.max_new_tokens if self.rewards else min(self.max_new_tokens, _SHOWN_LENGTH)
        return min(length, context_length // 2) if context_length else length


class DpoConfig(SupervisedConfig):
    implementation = "burnish.methods.dpo:Dpo"
    rows = "pairs"
    losses = (*DPO_LOSSES, "mix")
    loss_arguments = ("chosen", "rejected", "ref_chosen", "ref_rejected", "chosen_length", "rejected_length")
    loss_settings = ("beta", "label_smoothing")
    learning_rates = (1e-5, 1e-6)
    main_metrics = ("rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies")
    shown = (
        Shown("loss", "loss", ".4f"),
        Shown("accuracy", "rewards/accuracies", ".0%"),
        Shown("margin", "rewards/margins", ".3f"),
        Shown("chosen", "rewards/chosen", ".3f"),
        Shown("time left"),
        Shown("held-out loss", "eval_loss", ".4f"),
        Shown("held-out reward", "eval_reward", ".3f"),
        Shown("held-out accuracy", "eval_rewards/accuracies", ".0%"),
    )

    loss: PluginSetting = "sigmoid"
    beta: NonNegative = 0.1
    label_smoothing: Annotated[Number, Field(ge=0, lt=0.5)] = 0.0
    sft_weight: NonNegative = 0.0

    @model_validator(mode="after")
    def _can_learn(self) -> Self:
        if not self.beta:
            raise ValueError("DPO learns nothing with a 'beta' of 0. Use about 0.1")
        names = self.loss_weights.keys()
        if self.label_smoothing and names and not names & SMOOTHED:
            raise ValueError(
                f"the loss '{built_in_name(self.loss)}' has no 'label_smoothing'. Remove it, or use 'sigmoid'"
            )
        if "exo_pair" in names and not self.label_smoothing:
            raise ValueError("the loss 'exo_pair' needs a 'label_smoothing' above 0, such as 0.001")
        return self

    @property
    def loss_weights(self) -> dict[str, float]:
        """The built-in losses that `loss` adds up."""
        name = built_in_name(self.loss)
        return dict(options_of(self.loss)["weights"]) if name == "mix" else {name: 1.0} if name else {}


class KtoConfig(SupervisedConfig):
    implementation = "burnish.methods.kto:Kto"
    rows = "replies"
    has_labels = True
    losses = ("kto", "apo_zero_unpaired")
    loss_arguments = ("completion", "ref_completion", "completion_length", "desirable", "kl")
    loss_settings = ("beta", "desirable_weight", "undesirable_weight")
    learning_rates = (1e-5, 1e-6)
    main_metrics = ("rewards/chosen", "rewards/rejected", "rewards/margins", "kl")
    shown = (
        Shown("loss", "loss", ".4f"),
        Shown("good", "rewards/chosen", ".3f"),
        Shown("bad", "rewards/rejected", ".3f"),
        Shown("kl", "kl", ".2g"),
        Shown("time left"),
        Shown("held-out loss", "eval_loss", ".4f"),
        Shown("held-out reward", "eval_reward", ".3f"),
        Shown("held-out margin", "eval_rewards/margins", ".3f"),
    )

    loss: PluginSetting = "kto"
    beta: Positive = 0.1
    desirable_weight: Positive = 1.0
    undesirable_weight: Positive = 1.0

    @model_validator(mode="after")
    def _can_learn(self) -> Self:
        if self.batch_size < 2 and built_in_name(self.loss) == "kto":
            raise ValueError("KTO measures its KL on the other rows of a step. Set batch_size=4 or more")
        return self


class SftConfig(SupervisedConfig):
    implementation = "burnish.methods.sft:Sft"
    rows = "replies"
    losses = ("cross_entropy", "dft")
    loss_arguments = ("logprobs", "entropy", "sequence_ids")
    learning_rates = (2e-4, 2e-5)
    main_metrics = ("mean_token_accuracy",)
    shown = (
        Shown("loss", "loss", ".4f"),
        Shown("token accuracy", "mean_token_accuracy", ".0%"),
        Shown("time left"),
        Shown("held-out loss", "eval_loss", ".4f"),
        Shown("held-out reward", "eval_reward", ".3f"),
    )
    unused = SupervisedConfig.unused | {"sft_first"}

    loss: PluginSetting = "cross_entropy"


class RewardModelConfig(SupervisedConfig):
    implementation = "burnish.methods.reward:RewardModelling"
    rows = "pairs"
    writes_text = False
    losses = ("bradley_terry",)
    loss_arguments = ("chosen", "rejected")
    loss_settings = ("center_rewards",)
    learning_rates = (3e-4, 1e-5)
    main_metrics = ("accuracy", "margin", "mean_reward")
    shown = (
        Shown("loss", "loss", ".4f"),
        Shown("accuracy", "accuracy", ".0%"),
        Shown("margin", "margin", ".3f"),
        Shown("time left"),
        Shown("held-out loss", "eval_loss", ".4f"),
        Shown("held-out accuracy", "eval_accuracy", ".0%"),
    )
    unused = frozenset(TASK_KEYS)

    loss: PluginSetting = "bradley_terry"
    center_rewards: NonNegative = 0.0

    @model_validator(mode="after")
    def _reads_as_it_will_be_used(self) -> Self:
        if self.data.chat is False:
            raise ValueError("a reward model is used through its chat template. Remove 'data.chat'")
        return self


METHODS: dict[str, type[Config]] = {
    "grpo": GrpoConfig,
    "dpo": DpoConfig,
    "sft": SftConfig,
    "kto": KtoConfig,
    "distill": DistillConfig,
    "reward": RewardModelConfig,
}


def foreign_keys(method: Any) -> set[str]:
    """The settings of other methods, which mean nothing to this one."""
    if (own := METHODS.get(str(method))) is None:
        return set()
    return {key for entry in METHODS.values() for key in entry.model_fields} - (
        own.model_fields.keys() - own.unused
    )
