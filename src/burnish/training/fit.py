"""`burnish check --fit`: whether a run fits in a device's memory, and which settings would make it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from burnish.config.components import built_in_name
from burnish.config.methods import DistillConfig, SupervisedConfig
from burnish.config.schema import Config, LoraConfig
from burnish.data.row import Row
from burnish.data.rows import Rows
from burnish.data.tally import Reporter
from burnish.doctor.fit import CLOSE, Fit
from burnish.model.devices import choose_device, choose_dtype
from burnish.model.kernels.native.library import library
from burnish.model.loading.quantization import require_lora, stored_format
from burnish.model.loading.source import Source, open_source, quiet
from burnish.model.memory.budget import PROMPT_SHARE
from burnish.model.memory.estimate import Estimate, Parts
from burnish.model.memory.outline import Outline, outline
from burnish.training.workload import PROMPT, Lengths, measure_lengths, workload

_MIB = 2**20

Changes = Mapping[str, Any]  # overrides, by their dotted keys


@dataclass(frozen=True)
class _Stage:
    config: Config
    lengths: Lengths | None
    held_out: int


@dataclass(frozen=True)
class _Answer:
    config: Config
    dtype: torch.dtype
    training: Parts
    sampling: Parts

    @property
    def peak(self) -> float:
        return max(sum(self.training.values()), sum(self.sampling.values()))


@quiet()
def check_fit(
    configs: Sequence[Config],
    data: Sequence[tuple[Rows, list[Row]]],
    tokenizer: Any,
    memory: float,
    reporter: Reporter,
) -> Fit:
    """`configs` are a run's stages, which share a model. `data` has their training and held-out rows."""
    main = configs[-1]
    source = open_source(main.model, None, tokenizer, main.quantize, has_weights=False)
    require_lora(main.model, source.quantization, main.lora)
    device = choose_device("auto") if main.device == "auto" else torch.device(main.device)
    outlines: dict[tuple[Any, ...], Outline] = {}  # each takes a second or two
    stages = [
        _Stage(config, source.tokenizer and measure_lengths(config, source, rows, reporter), len(held_out))
        for config, (rows, held_out) in zip(configs, data, strict=True)
    ]

    def answer(changes: Changes) -> _Answer:
        return max((answer_stage(stage, changes) for stage in stages), key=lambda each: each.peak)

    def answer_stage(stage: _Stage, changes: Changes) -> _Answer:
        config = _changed(stage.config, changes if stage.config is main else _of_first_stage(changes))
        # The GPU may not be here to ask. If it has no bf16 it gets float16, which is as large.
        is_gpus_choice = config.dtype == "auto" and device.type == "cuda"
        dtype = torch.bfloat16 if is_gpus_choice else choose_dtype(config.dtype, device)
        work = workload(config, stage.lengths, stage.held_out, source.context_length)
        if (key := (bool(config.lora), dtype, config.engine.fast, config.engine.kernels)) not in outlines:
            outlines[key] = outline(source, config.lora, device, dtype, config.engine)
        kind = source.quantization.kind if source.quantization else config.quantize
        model = outlines[key].quantized(kind) if kind else outlines[key]
        sampled = config.max_new_tokens + PROMPT_SHARE
        result = Estimate(model, work, device, dtype, config.engine, memory, sampled)
        return _Answer(config, dtype, result.training(), result.sampling())

    now = answer({})
    options = [] if now.peak <= memory else list(_options(configs, source, device))
    changes, peak = _fewest(options, lambda changes: answer(changes).peak, memory)
    return Fit(
        fits=now.peak <= memory,
        memory_mb=memory / _MIB,
        peak_memory_mb=now.peak / _MIB,
        device=device.type,
        dtype=str(now.dtype).removeprefix("torch."),
        training={name: size / _MIB for name, size in now.training.items()},
        sampling={name: size / _MIB for name, size in now.sampling.items()},
        overrides=[f"{key}={value}".lower() for key, value in changes.items()] if peak <= memory else None,
        peak_with_overrides_mb=peak / _MIB,
        notes=list(_notes(now, main, source, device)),
    )


def _changed(config: Config, changes: Changes) -> Config:
    for key, value in changes.items():
        section, _, name = key.partition(".")
        if section != "sft_first":
            own = (
                (getattr(config, section) or LoraConfig()).model_copy(update={name: value}) if name else value
            )
            config = config.model_copy(update={section: own})
    return config


def _of_first_stage(changes: Changes) -> Changes:
    """What sft_first is given, and what it takes from the run."""
    reaching = ("sft_first", "engine", "dtype", "quantize", "lora")
    return {
        key.removeprefix("sft_first."): value for key, value in changes.items() if key.startswith(reaching)
    }


def _options(
    configs: Sequence[Config], source: Source, device: torch.device
) -> Iterator[tuple[str, list[Any]]]:
    """The settings that save memory, the least harmful first. Each has its values, the mildest first."""
    config = configs[-1]
    yield "engine.sampler_copy", [False]
    yield "engine.decode_rows", [128, 64, 32, 16, 8, 4, 2, 1]
    yield "engine.tokens_per_pass", [8192, 4096, 2048, 1024, 512, 256]
    yield "engine.checkpointing", [True]
    if device.type != "cpu":  # most CPUs are slow in 16 bits
        yield "dtype", ["auto" if device.type == "cuda" else "bfloat16"]
    quantize = [("quantize", ["nf4"])] * (not stored_format(source.config))
    yield from quantize if config.lora else ()
    yield "optimizer.name", ["adamw_8bit"]
    if not config.lora:
        yield "lora.rank", [source.stored.settings.r if source.stored else LoraConfig().new_shape[0]]
        yield from quantize
    for each in configs:
        if isinstance(each, SupervisedConfig):
            yield "max_length" if each is config else "sft_first.max_length", _halves(each.max_length)
    if config.environment:
        yield "environment.max_tokens", _halves(config.environment.max_tokens or 2**15, 2 * PROMPT)
    yield "max_new_tokens", _halves(config.max_new_tokens)


def _halves(length: int, shortest: int = 128) -> list[int]:
    return [length >> times for times in range(1, (length // shortest).bit_length())]


def _fewest(
    options: Sequence[tuple[str, list[Any]]], peak: Callable[[Changes], float], memory: float
) -> tuple[Changes, float]:
    """Overrides of which none can be left out, and their peak. No option is used if those before it do."""
    changes: dict[str, Any] = {}
    for key, values in options:
        if values and peak(changes | {key: values[-1]}) <= peak(changes) > memory:
            changes[key] = values[-1]
    if peak(changes) > memory:
        return changes, peak(changes)
    for key in reversed(list(changes)):
        rest = {other: value for other, value in changes.items() if other != key}
        if peak(rest) <= memory and not (key == "lora.rank" and "quantize" in rest):
            changes = rest
    limit = max(CLOSE * memory, 1.01 * peak(changes))
    for key, values in reversed(options):
        if key in changes:
            changes[key] = next(v for v in values if peak(changes | {key: v}) <= min(limit, memory))
    return changes, peak(changes)


def _notes(answer: _Answer, main: Config, source: Source, device: torch.device) -> Iterator[str]:
    config, weights = answer.config, answer.training["frozen weights"] + answer.training["trained weights"]
    if device.type == "cuda":
        yield f"On their way to the GPU, the weights take {weights / 2**30:.1f} GB of the host's memory."
    if main.device == "auto" and device.type != "cuda":
        yield f"This machine's device is {device.type}. To ask about a GPU, add device=cuda."
    if device.type == "cpu" and not (config.engine.fast and config.engine.kernels and library()):
        yield "Without the C kernels, the peak can rise well above this in a long run, as the heap fragments."
    elif device.type == "cpu" and config.dtype not in ("auto", "float32"):
        yield "In 16 bits on a CPU, the peak can rise above this in a long run, as the heap fragments."
    if config.method != main.method:
        yield "These figures are for sft_first, which needs more than the run after it."
    if config.environment:
        yield f"An episode's prompt, and each observation, is taken to have {PROMPT} tokens."
    elif not source.tokenizer:
        rows = (
            f"prompt is taken to have {PROMPT} tokens" if config.rows == "prompts" else "row has max_length"
        )
        yield f"The model has no tokenizer files, so every {rows}."
    if any(
        built_in_name(each.use) == "reward_model" or each.options.get("serve") or each.options.get("local")
        for each in main.rewards
    ):
        yield "A reward's own model is not counted. Take its size off the memory."
    if isinstance(main, DistillConfig) and not main.teacher.base_url:
        yield "The teacher is not counted. Take its size off the memory."
    if main.servers:
        yield "This is for the built-in sampler. With servers and several ranks, each holds only a part."
