"""From settings to the parts that compute. Training, check, eval, chat and `Learner` all begin here."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError

from burnish.config.methods import DistillConfig
from burnish.config.prompting import lost_prompting, prompting, prompting_of, without_defaults
from burnish.config.schema import Config, LearnerConfig, OptimizerConfig
from burnish.config.stored import trained_weights
from burnish.core.rollouts import RolloutEngine
from burnish.data.order import Encoder, encode_held_out
from burnish.data.prompts import Prompt
from burnish.data.row import Row
from burnish.data.rows import Rows
from burnish.data.tally import Reporter, Tally
from burnish.data.template import Template, add_plain_template
from burnish.errors import InputError, RunFailed, describe, is_out_of_memory, require_bitsandbytes
from burnish.learner.optimizer import Optimizer
from burnish.learner.schedule import learning_rate
from burnish.learner.token_learner import TokenLearner
from burnish.methods.base import Method, Parts, prompt_encoder
from burnish.methods.teachers import LocalTeacher, ServedTeacher, Teacher
from burnish.model.devices import HalfOverflow, choose_device, choose_dtype
from burnish.model.loading.in_memory import LoadedModel
from burnish.model.loading.lora import lacking_targets
from burnish.model.loading.models import load_model, load_trained
from burnish.model.loading.own_rows import why_whole
from burnish.model.loading.reward_source import as_reward_model
from burnish.model.loading.source import Source, open_source, quiet
from burnish.model.memory.allocator import keep_freed_memory
from burnish.model.memory.budget import PROMPT_SHARE
from burnish.model.policy import Policy
from burnish.plugins import load_function
from burnish.ranks import ALONE, Ranks
from burnish.rewards.suite import RewardSuite
from burnish.rollout.builtin import BuiltInEngine
from burnish.rollout.vllm.agreement import Agreement
from burnish.rollout.vllm.engine import VllmEngine
from burnish.rollout.vllm.launch import own_server
from burnish.rollout.vllm.pool import Pool
from burnish.training.inputs import UserCode, start_rewards


@contextmanager
def computing(folder: Path | None) -> Iterator[None]:
    """Keep other libraries quiet, and explain the failures of the machine. Files go to `folder`."""
    # cuDNN's attention makes a new plan for each shape, and here no two forward passes have the same one.
    had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    default_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)  # a notebook may have set 16 bits, which would round our sums
    try:
        with quiet(), torch.enable_grad():
            yield
    except (OSError, SafetensorError) as error:
        advice = f" Check {folder} and its free space." if folder else ""
        raise RunFailed(f"Reading or writing failed ({describe(error)}).{advice}") from error
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise RunFailed(
            "Out of memory. Lower engine.tokens_per_pass or set engine.checkpointing=true, which change no "
            "result. If that is not enough, use shorter sequences, LoRA or a smaller model."
        ) from error
    finally:
        torch.backends.cuda.enable_cudnn_sdp(had_cudnn)
        torch.set_default_dtype(default_dtype)


def build(
    config: LearnerConfig,
    load: Callable[[torch.dtype], Any],
    warn: Callable[[str], None],
    max_new_tokens: int = 512,
    total_steps: int = 1,
    recorded: Mapping[str, Any] | None = None,
    ranks: Ranks = ALONE,
) -> tuple[TokenLearner, BuiltInEngine]:
    """`load` gives the model for a precision. `recorded` is what an earlier start of this run noted."""
    _check_optimizer(config, ranks)
    policy = _policy(config, load, warn, max_new_tokens, recorded or {}, ranks)
    if policy.weights.parameters and (lacking := lacking_targets(policy.model, config.lora)):
        warn(f"lora.targets: this model has no {', '.join(lacking)}, so LoRA goes on the other targets.")
    optimizer = Optimizer(policy.weights.parameters, config.optimizer, ranks, policy.weights.embeddings)
    schedule = partial(learning_rate, config.optimizer, config.peak_lr, total_steps)
    return TokenLearner(policy, optimizer, schedule), BuiltInEngine(policy, config.engine.graphs)


def _check_optimizer(config: LearnerConfig, ranks: Ranks) -> None:
    if config.optimizer.name != "adamw_8bit":
        return
    if ranks.size > 1 and not config.lora:
        raise InputError(
            "optimizer.name=adamw_8bit cannot train all weights on several ranks, because its blocks do not "
            "follow the shards. Remove the setting: the ranks already divide AdamW's state among them."
        )
    require_bitsandbytes("optimizer.name=adamw_8bit")


def build_frozen(
    config: LearnerConfig, source: Source, warn: Callable[[str], None], max_new_tokens: int = 512
) -> tuple[TokenLearner, BuiltInEngine]:
    """For a model that scores and is not trained. Among ranks, each has all of it."""
    plain = config.model_copy(update={"optimizer": OptimizerConfig()})
    return build(plain, partial(load_trained, source), warn, max_new_tokens)


def build_sampler(
    config: LearnerConfig,
    load: Callable[[torch.dtype], Any],
    warn: Callable[[str], None],
    max_new_tokens: int,
) -> BuiltInEngine:
    """For a model that is run and not trained."""
    policy = _policy(config, load, warn, max_new_tokens, {}, ALONE)
    policy.memory.widen(max_new_tokens + PROMPT_SHARE)
    return BuiltInEngine(policy, config.engine.graphs)


def _policy(
    config: LearnerConfig,
    load: Callable[[torch.dtype], Any],
    warn: Callable[[str], None],
    max_new_tokens: int,
    recorded: Mapping[str, Any],
    ranks: Ranks,
) -> Policy:
    device, engine = use_device(config.device, ranks), config.engine
    if recorded.get("device") == device.type == "cpu" and recorded.get("c_kernels") is False:
        engine = engine.model_copy(update={"kernels": False})  # they would round otherwise than the run did

    def in_precision(dtype: torch.dtype) -> Policy:
        return Policy(load(dtype), device, dtype, engine, ranks, recorded.get("matmul"), warn)

    policy = None
    with suppress(HalfOverflow) if config.dtype == "auto" else nullcontext():
        policy = in_precision(choose_dtype(config.dtype, device, recorded, ranks))
    if policy is None:
        warn(
            "This model overflows float16, so it computes in float32, which is slower and takes more memory."
        )
        gc.collect()  # the first copy must leave the device
        policy = in_precision(torch.float32)
    policy.memory.fit(max_new_tokens + PROMPT_SHARE, recorded, ranks)
    if policy.fallback_reason:
        warn(f"This model takes the plain, slower path, not the fast one: {policy.fallback_reason}.")
    return policy


def use_device(name: str, ranks: Ranks = ALONE) -> torch.device:
    device = choose_device(name, ranks)
    if device.type == "cpu":
        keep_freed_memory()
    elif device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    return device


def model_loader(
    config: LearnerConfig, source: Source, loaded: LoadedModel | None, ranks: Ranks = ALONE
) -> Callable[[torch.dtype], Any]:
    """The model to train, with its starting weights: from files, or the user's own object."""
    if loaded:
        is_prepared = False

        def prepare(dtype: torch.dtype) -> Any:
            nonlocal is_prepared
            if is_prepared:  # for another precision. It has not trained since
                loaded.equals = source.adapter or source.base
            is_prepared = True
            return loaded.prepare(source, config.lora, dtype, config.seed, ranks.size > 1)

        return prepare
    return lambda dtype: load_model(source, config.lora, dtype, config.seed)


def check_start(source: Source, recorded: Mapping[str, Any]) -> None:
    """A run's reference, and what it is compared with, is the model as it was when the run began."""
    if recorded and recorded.get("weights") != source.fingerprint():
        raise InputError(
            f"The weights in {source.adapter or source.base} have changed since this run started from them. "
            "Restore them, or start a new run."
        )


class Setup:
    """A run's parts in two stages: what turns rows into tokens, and only then what needs the weights."""

    def __init__(self, config: Config, source: Source, reporter: Reporter, rows: Rows | None = None) -> None:
        """With training `rows` that need one, a model that has no chat template is given one."""
        source = source if config.writes_text else as_reward_model(source)
        self._config, self.source, self._reporter = config, source, reporter
        for caveat in source.caveats:
            reporter.warn(caveat)
        if rows:  # a run that starts from an export is prompted by its own settings alone
            source.tokenizer.chat_template = without_defaults(source.tokenizer.chat_template)
        if rows and not source.tokenizer.chat_template and _needs_template(config, rows):
            add_plain_template(source.tokenizer)
            reporter.note("The model has no chat template, so it gets a plain one, which is saved with it.")
        self.template = Template(
            source.tokenizer, config.data, source.stop_ids, source.vocabulary, config.chat_template_kwargs
        )
        self._kind, self._stack = implementation(config), ExitStack()

    def close(self) -> None:
        """End what `method` has started."""
        self._stack.close()

    @cached_property
    def encoder(self) -> Encoder[Any]:
        return self._kind.encoder(self._config, self.template, self.source.context_length, self._reporter)

    def questions(self, rows: list[Row]) -> list[Prompt]:
        """Held-out rows to answer. It is no fault if those that were only to be shown do not fit."""
        encode = prompt_encoder(self._config, self.template, self.source.context_length)
        if self._config.scores_answers:
            return encode_held_out(rows, encode, self._reporter)
        return list(filter(None, (Tally().attempt(encode, row, Tally(), place=row.place) for row in rows)))

    def frozen(self, rewards: RewardSuite) -> Method[Any, Any]:
        """On a model that is measured and not trained."""
        source, reporter = self.source, self._reporter
        learner, rollouts = build_frozen(self._config, source, reporter.warn, self._config.max_new_tokens)
        teacher = cache(partial(self._teacher, self._config))
        return self._kind(
            self._config,
            Parts(
                learner, rollouts, self.template, source.context_length, rewards, reporter, {}, None, teacher
            ),
        )

    def method(
        self,
        code: UserCode,
        folder: Path | None,
        total_steps: int = 1,
        recorded: Mapping[str, Any] | None = None,
        ranks: Ranks = ALONE,
        loaded: LoadedModel | None = None,
        reference: LoadedModel | None = None,
    ) -> Method[Any, Any]:
        """With the starting weights. Rewards may keep files in `folder`."""
        config, source, reporter = self._config, self.source, self._reporter
        if loaded and not config.writes_text:
            raise InputError(
                "A reward model gets a new head. Give the model's name or folder, not the object."
            )
        device = use_device(config.device, ranks)  # a reward may load a model of its own
        start_rewards(config, code.rewards, folder, reporter)
        whole = config.model_copy(update={"device": str(device)})  # every rank scores all its pairs
        other = build(whole, reference.frozen, reporter.warn)[0] if reference else None
        teacher = cache(partial(self._teacher, whole))
        if isinstance(config, DistillConfig):  # first, so that the student budgets what memory is left
            ranks.gather(lambda: bool(teacher()))
        load, pool = model_loader(config, source, loaded, ranks), self._start_servers(device, ranks)
        if config.servers:
            lean = config.engine.model_copy(update={"sampler_copy": False})
            config = config.model_copy(update={"engine": lean})
        if config.servers and ranks.size > 1:
            if reason := "it was passed in memory" if loaded else why_whole(source, config.lora):
                reporter.warn(f"Each rank loads the whole model, because {reason}.")
            else:
                load = partial(load_model, source, config.lora, seed=config.seed, ranks=ranks)
        rollouts: RolloutEngine
        learner, rollouts = build(
            config, load, reporter.warn, config.max_new_tokens, total_steps, recorded, ranks
        )
        if config.servers:
            agreement = Agreement(learner.policy, source.tokenizer, source.context_length)
            shared = folder or next(path for path in Path(config.output).absolute().parents if path.is_dir())
            rollouts = VllmEngine(
                learner.policy, pool, agreement, config, source.context_length, shared.absolute()
            )
        self._stack.callback(rollouts.close)
        if config.rows == "prompts":
            rollouts.prepare()
        parts = Parts(
            learner,
            rollouts,
            self.template,
            source.context_length,
            code.rewards,
            reporter,
            code.plugins,
            other,
            teacher,
        )
        method = self._kind(config, parts)
        self._stack.callback(method.close)
        return method

    def _teacher(self, config: Config) -> Teacher:
        assert isinstance(config, DistillConfig)
        if config.teacher.base_url:
            return ServedTeacher(config.teacher, self.source)
        name, warn = trained_weights(config.teacher.model), self._reporter.warn
        try:
            source = open_source(name, quantize=config.teacher.quantize)
        except InputError as error:
            raise InputError(f"teacher: {error}") from None
        for warning in lost_prompting("The teacher's run", prompting_of(name), prompting(dict(config))):
            warn(warning)
        return LocalTeacher(
            source, self.source, lambda: build_frozen(config, source, warn, config.max_new_tokens)[0]
        )

    def _start_servers(self, device: torch.device, ranks: Ranks) -> Pool | None:
        """Only the first rank has them. A server of our own takes its memory before the trainer does."""
        config, pools = self._config, []

        def start() -> None:
            if settings := config.servers:
                own = partial(own_server, config, settings, self.source, device.type)
                pools.append(pool := Pool(settings, own, self._reporter.warn))
                self._stack.callback(pool.close)
                if not settings.base_url:
                    self._reporter.note("Starting vLLM.", "dim")
                pool.start()

        ranks.on_main(start)
        return pools[0] if pools else None


def implementation(config: Config) -> type[Method[Any, Any]]:
    return cast(type[Method[Any, Any]], load_function(*config.implementation.split(":")))


def _needs_template(config: Config, rows: Rows) -> bool:
    if not config.writes_text:  # it is used through one
        return True
    if config.data.chat is False and not config.environment:
        return any(isinstance(row.prompt, list) for row in rows)
    return rows.wants_chat or bool(config.data.chat)
