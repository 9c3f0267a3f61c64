"""The Python API. torch takes seconds to import, so each function looks for bad input first."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from burnish.config.load import ConfigSource
from burnish.config.prompting import with_rows_prompting, with_sources_template
from burnish.config.schema import Config
from burnish.config.starter import write_recipe, write_translation
from burnish.data.held_out import load_data
from burnish.doctor.findings import SEVERITIES
from burnish.doctor.fit import Fit, read_size
from burnish.doctor.preflight import Preflight
from burnish.doctor.report import REPORT
from burnish.errors import InputError, counted, require
from burnish.export.request import make_parent, read_request
from burnish.logs.display import Display
from burnish.logs.run_folder import FINAL, RunFolder
from burnish.ranks import ALONE, Ranks
from burnish.results.comparison import Comparison
from burnish.results.evaluation import check_folder, measure, present, result_folder
from burnish.results.generation_files import OutputFile, read_prompts
from burnish.results.saved_run import open_run
from burnish.results.subjects import kind_of, open_subjects, open_to_generate
from burnish.results.sweep import Sweep
from burnish.results.sweep_runs import plan_sweep, run_sweep
from burnish.training.checkpoints import checkpoint_path
from burnish.training.earlier_stage import warn_of_earlier_overlap, warn_of_lost_prompting
from burnish.training.inputs import RowCache, checked_inputs, row_use
from burnish.training.launch import joined_ranks
from burnish.training.stages import Stages, read_stages

if TYPE_CHECKING:
    from burnish.results.chat import Chat

Folder = str | os.PathLike[str]


@dataclass(frozen=True)
class Result:
    """A finished run."""

    output: Path
    """The run's folder."""
    final: Path
    """The trained adapter or model."""
    steps: int
    before: dict[str, float | None] | None
    """The starting model's metrics on the held-out rows, if there are any."""
    after: dict[str, float | None] | None
    """The same for the trained model."""
    best: Path | None
    """With `eval_every`, the checkpoint that did best on them."""


def train(config: ConfigSource, /, **overrides: Any) -> Result:
    """Train a model, or resume the run that is already in the output folder.

    `config` is a YAML file, a built-in recipe's name or a dict. Data may be a list of dicts or a
    `datasets.Dataset`, and rewards may be functions. An override that is a dict is merged into its
    section, as in `optimizer={"lr": 1e-4}`, and dotted keys work too.

    `model` may be a loaded transformers or peft model, with its `tokenizer`. It is trained in place.
    `loss`, `advantage` and `callbacks` take functions and objects.

    Under torchrun, every rank makes this call.

    Raises InputError for bad input, and RunFailed when training cannot go on.
    """
    warnings: list[str] = []
    with joined_ranks() as ranks, read_stages(config, overrides, ranks, warnings.append) as stages:
        return train_stages(
            stages, _display("silent" if ranks.rank else stages.main.display, warnings), ranks
        )


def train_stages(stages: Stages, display: Display, ranks: Ranks) -> Result:
    settings, driver = stages.main, stages.driver
    with checked_inputs(settings, display, driver.data if driver else None) as inputs:
        warn_of_lost_prompting(settings, stages.first, inputs.rows, display.warn)
        warn_of_earlier_overlap(settings, stages.first, inputs.eval_rows, display.warn)
        folder = RunFolder(settings, inputs.rows.fingerprint, is_shared=bool(driver))
        with folder.claim(ranks):
            if stages.first:
                train_stages(replace(stages, first=None, main=stages.first), display, ranks)
                display.note("")
            if start := stages.start:
                ranks.on_main(lambda: start.store(settings.model, is_new=not folder.recorded))

            from burnish.training.job import run_job

            progress, held_out = run_job(stages, inputs, folder, display, ranks)
    held_out.show()
    if (folder.path / REPORT).is_file():
        display.note(f"Charts and findings are in {folder.path / REPORT}", "dim")
    display.note(f"The trained {'adapter' if settings.lora else 'model'} is in {folder.path / FINAL}")
    if inputs.eval_rows and not driver:
        display.note(f"For an interval and a verdict: burnish eval {folder.path}", "dim")
    best = checkpoint_path(folder.path, progress.best["step"]) if progress.best else None
    before, after = held_out.metrics("before"), held_out.metrics("after")
    return Result(folder.path, folder.path / FINAL, progress.step, before, after, best)


@overload
def check(config: ConfigSource, /, *, fit: None = None, **overrides: Any) -> Preflight: ...
@overload
def check(config: ConfigSource, /, *, fit: str | float, **overrides: Any) -> Fit: ...
def check(config: ConfigSource, /, *, fit: str | float | None = None, **overrides: Any) -> Preflight | Fit:
    """Try a run's first batches, and say what would waste it and how long it will take.

    It takes what `train` takes. Nothing is trained or written, but rewards and judges are really called.

    With `fit`, a size such as "16GB", it only estimates whether the run fits in that much memory, and which
    settings would make it fit. No weights are downloaded or read, and `device` need not be in this machine.
    """
    if fit is not None:
        return _check_fit(config, read_size(fit), overrides)
    warnings: list[str] = []
    with read_stages(config, overrides, ALONE, warnings.append) as stages:
        display, first, findings = _display(stages.main.display, warnings), stages.first, []
        if first and (stages.loaded or not Path(stages.main.model).is_dir()):
            earlier = _check(replace(stages, first=None, main=first), display)
            findings = [replace(f, evidence=f"In sft_first: {f.evidence}") for f in earlier.findings]
            display.note("\nsft_first has not run, so what follows is for the model before it.", "bold")
            stages = replace(stages, main=stages.main.model_copy(update={"model": first.model}))
        result = _check(stages, display)
    return replace(
        result, findings=sorted(result.findings + findings, key=lambda f: -SEVERITIES.index(f.severity))
    )


def _check_fit(config: ConfigSource, memory: float, overrides: Mapping[str, Any]) -> Fit:
    warnings: list[str] = []
    with read_stages(config, overrides, ALONE, warnings.append) as stages:
        if stages.loaded:
            raise InputError("'fit' reads no weights. Give the model's name or folder, not a loaded model.")
        display, first = _display(stages.main.display, warnings), stages.first
        configs = [first, stages.main.model_copy(update={"model": first.model})] if first else [stages.main]
        data = [load_data(each.data, row_use(each), display) for each in configs]

        from burnish.training.fit import check_fit

        result = check_fit(configs, data, stages.tokenizer, memory, display)
    for line in result.lines():
        display.paragraph(*line)
    return result


def _check(stages: Stages, display: Display) -> Preflight:
    settings = stages.main
    with checked_inputs(settings, display) as inputs:
        warn_of_lost_prompting(settings, stages.first, inputs.rows, display.warn)
        warn_of_earlier_overlap(settings, stages.first, inputs.eval_rows, display.warn)
        folder = RunFolder(settings, inputs.rows.fingerprint)
        folder.check()

        from burnish.training.preflight import try_first_batches

        result = try_first_batches(settings, inputs, folder, display, stages.loaded, stages.tokenizer)
    for line in result.lines():
        display.paragraph(*line)
    for finding in result.findings if settings.display == "none" else ():
        if finding.severity != "info":
            display.warn(f"{finding.code}: {finding.evidence} {finding.advice}")
    return result


def evaluate(
    run: ConfigSource,
    /,
    *,
    against: ConfigSource | None = None,
    best: bool = False,
    samples: int = 4,
    output: Folder | None = None,
    **overrides: Any,
) -> Comparison:
    """Compare a run's trained model with its starting model, or with `against`, on the same held-out rows.

    Each of the two is a run's folder, a checkpoint, a model, or "ollama:NAME". A config stands for its model,
    untrained. What is not a run is measured alone, unless `against` is given.

    For GRPO, `samples` is the k of pass@k; 0 samples nothing. The answers and a report go to `output`.
    Overrides are as for `train`: `data={"eval": rows}` gives other rows. Data and rewards that were Python
    objects must be given again.
    """
    require(type(samples) is int and samples >= 0, "samples", samples, "a whole number from 0")
    warnings: list[str] = []
    task, subjects = open_subjects(run, against, best, overrides, warnings.append)
    display = _display(task.config.display if "display" in overrides else "auto", warnings)
    folder = Path(output).expanduser().resolve() if output else result_folder(task, subjects)
    check_folder(folder, subjects)
    if kind_of(run) == "config" and "model" not in overrides and (Path(task.config.output) / FINAL).is_dir():
        display.note(
            f"This is {task.config.model}, untrained. For the run: burnish eval {task.config.output}"
        )
    result, answers = measure(task, subjects, samples, folder, RowCache(), display)
    if best:
        result.notes.append("If these rows chose this checkpoint as the best, they flatter it a little.")
    return present(result, answers, folder, display)


def generate(
    run: ConfigSource,
    rows: Any,
    /,
    output: Folder,
    *,
    best: bool = False,
    temperature: float = 0.0,
    **overrides: Any,
) -> Path:
    """Write each of `rows` to a JSON Lines file, in order, with the model's answer as its "completion".

    `run` is a run's folder, a checkpoint or a model, and `rows` is anything that `data.eval` takes. Rows are
    prompted as in training, and overrides such as `max_new_tokens` are as for `train`. A temperature of 0 is
    greedy. The same call again carries on a file that is unfinished.
    """
    _require_temperature(temperature)
    warnings: list[str] = []
    subject = open_to_generate(run, rows, best, overrides, warnings.append)
    _require_text(subject.config)
    display = _display(subject.config.display if "display" in overrides else "auto", warnings)
    file = OutputFile(Path(output).expanduser().resolve())
    prompts = read_prompts(subject.config.data, display)

    from burnish.results.generate import generate as write

    write(subject, prompts, file, temperature, display)
    display.note(f"{file.path} has {counted(len(prompts), 'row')}.")
    return file.path


def sweep(config: ConfigSource, grid: Mapping[str, Sequence[Any]], /, **overrides: Any) -> Sweep:
    """Train a run for each combination of values, and rank the settings on the held-out rows.

    `grid` is like `{"optimizer.lr": [1e-4, 3e-4], "seed": [0, 1]}`. Runs that differ only in their seed are
    pooled. The same call again resumes the sweep, and values may be added to it.
    """
    if os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
        raise InputError("A sweep runs in one process. Start it without torchrun.")
    warnings: list[str] = []
    trials = plan_sweep(config, grid, overrides, warnings.append)
    display = _display(trials[0].stages.main.display, list(dict.fromkeys(warnings)))
    return run_sweep(trials, lambda stages: train_stages(stages, display, ALONE), display)


def export(
    run: Folder,
    /,
    output: Folder,
    *,
    best: bool = False,
    dtype: str = "float32",
    format: str = "merged",
    quantize: str | None = None,
    converter: Folder | None = None,
    push: str | None = None,
    public: bool = False,
) -> Path:
    """Write a run's model for other programs, with the prompting that it was trained with as its default.

    `format` is "merged" or "adapter" for transformers, or "gguf" for llama.cpp and Ollama. For GGUF,
    `quantize` is the kind of file (f16 by default), and `converter` is the path of llama.cpp's
    convert_hf_to_gguf.py, for a family that Burnish does not write itself.

    The folder appears only once it is whole and checked. `push` names a repository on the Hugging Face Hub
    to upload it to, which is private unless `public` is true.
    """
    request = read_request(output, format, dtype, quantize, converter)
    require(type(public) is bool, "public", public, "True or False")
    if public and push is None:
        raise InputError("--public is for an upload. Add --push NAME.")
    display = Display("auto")
    saved = open_run(run, best, {}, display.warn)
    config = with_rows_prompting(with_sources_template(saved.config, display.warn), saved.recorded)
    saved = replace(saved, config=config)
    if request.format == "gguf":
        _require_text(config)
    if request.format == "adapter" and not saved.config.lora:
        raise InputError(f"{run} trained all weights, so it has no adapter. Leave out --format.")

    from burnish.export.hub import Repository

    repository = None if push is None else Repository(push, public)
    make_parent(request.folder)

    from burnish.export.write import write_export

    write_export(saved, request, repository.name if repository else request.folder.name, display)
    if repository:
        repository.upload(request.folder, display)
    return request.folder


def chat(
    run: Folder,
    /,
    *,
    best: bool = False,
    system_prompt: str | None = None,
    temperature: float = 0.0,
    max_new_tokens: int = 512,
    device: str = "auto",
) -> "Chat":
    """Start a conversation with a run's trained model: `chat(run).send("Hello")` returns its reply.

    A temperature of 0 is greedy. Without `system_prompt`, the run's own is used.
    """
    _require_temperature(temperature)
    require(type(max_new_tokens) is int and max_new_tokens > 0, "max_new_tokens", max_new_tokens, "1 or more")
    display = Display("auto")
    overrides = {"device": device} | ({} if system_prompt is None else {"data.system_prompt": system_prompt})
    saved = open_run(run, best, overrides, display.warn)
    _require_text(saved.config)
    saved = replace(saved, config=with_rows_prompting(saved.config, saved.recorded, overrides))

    from burnish.results.chat import Chat

    return Chat(saved, temperature, max_new_tokens, display)


def init(
    recipe: str | None = None,
    /,
    *,
    from_trl: Folder | None = None,
    method: str | None = None,
    output: Folder | None = None,
) -> Path:
    """Write a config to edit: a built-in recipe, or the translation of a TRL or open-r1 YAML file.

    What could not be translated is printed, and listed at the head of the file. Nothing is overwritten.
    """
    if (recipe is None) == (from_trl is None) or (recipe and method):
        raise InputError("Name either a recipe, or a TRL config with --from-trl and perhaps its --method.")
    method = method and str(method).lower()
    require(method in (None, "grpo", "dpo", "sft"), "method", method, "one of grpo, dpo, sft")
    display, target = Display("auto"), Path(output) if output else None
    if from_trl is None:
        path = write_recipe(str(recipe), target)
    else:
        path = write_translation(Path(from_trl).expanduser(), method, target, display.note)
    display.note(f"Wrote {path}. To run it: burnish train {path}")
    return path


def _require_text(config: Config) -> None:
    if not config.writes_text:
        raise InputError(
            "This is a reward model, which scores text and writes none. Use it in a run, as in "
            f"rewards: [{{use: reward_model, model: {config.output}}}], or export it for transformers."
        )


def _require_temperature(temperature: float) -> None:
    is_number = type(temperature) in (int, float) and 0 <= temperature < math.inf
    require(is_number, "temperature", temperature, "a number from 0")


def _display(mode: str, warnings: list[str]) -> Display:
    display = Display(mode)
    for warning in warnings:
        display.warn(warning)
    return display
