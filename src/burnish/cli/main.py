"""Commands, and the exit status of each kind of error."""

import re
import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

import burnish
from burnish.cli.talk import talk
from burnish.doctor.findings import SEVERITIES, Finding, reaches
from burnish.doctor.words import lines
from burnish.errors import BurnishError, InputError
from burnish.logs.display import Display, printable
from burnish.logs.files import to_json
from burnish.recipes import summaries
from burnish.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Run = Annotated[str, typer.Argument(help="A run's folder, or a checkpoint in it.")]
Best = Annotated[bool, typer.Option("--best", help="Use the checkpoint that did best under eval_every.")]


Logs = Annotated[
    list[str], typer.Argument(help="Runs' folders, or logs of any trainer. - is standard input.")
]
Config = Annotated[str, typer.Argument(help="A YAML file, or a recipe that `burnish init` lists.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(help="Settings as key=value, such as steps=100 optimizer.lr=1e-4.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else.")]
Metric = Annotated[
    list[str] | None,
    typer.Option(metavar="METRIC=COLUMN", help="The column that holds a metric, as in reward=my_score."),
]


def _columns(given: list[str] | None) -> dict[str, str]:
    parts = [each.partition("=") for each in given or ()]
    if not all(name and column for name, _, column in parts):
        raise InputError("--metric takes METRIC=COLUMN, as in --metric reward=my_score.")
    return {name: column for name, _, column in parts}


def _severity(value: str | None) -> str | None:
    value = value and value.lower()
    if value not in (None, *SEVERITIES):
        raise typer.BadParameter(f"give one of {', '.join(SEVERITIES)}")
    return value


FailOn = Annotated[
    str | None,
    typer.Option(
        metavar="SEVERITY",
        callback=_severity,
        help="Exit with 1 on a finding that is at least info, warning or critical.",
    ),
]


def _settings(overrides: list[str] | None) -> dict[str, Any]:
    from burnish.config.load import parse_overrides  # slow to import, and `doctor` has no use for it

    return parse_overrides(overrides or [])


def _exit_on(findings: list[Finding], severity: str | None) -> None:
    if severity and reaches(findings, severity):
        raise typer.Exit(1)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"burnish {__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Post-train language models with GRPO, DPO, SFT and more, fast, and find out whether it worked."""


@app.command()
def train(config: Config, overrides: Overrides = None) -> None:
    """Train a model. The same command again resumes the run."""
    burnish.train(config, **_settings(overrides))


@app.command()
def check(
    config: Config,
    overrides: Overrides = None,
    fit: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="Only estimate whether it fits in this much memory, such as 16GB. It needs no weights.",
        ),
    ] = None,
    as_json: Json = False,
    fail_on: FailOn = None,
) -> None:
    """Try a run's data, rewards, memory and time, and train nothing."""
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        options: dict[str, Any] = {"fit": fit} | _settings(overrides)
        result = burnish.check(config, **options)
    if as_json:
        print(to_json(result.as_dict(), indent=2))
    if isinstance(result, burnish.Fit):
        raise typer.Exit(0 if result.fits else 1)
    _exit_on(result.findings, fail_on)


@app.command()
def doctor(
    logs: Logs,
    as_json: Json = False,
    fail_on: FailOn = None,
    metric: Metric = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Warn as the log grows, until the run ends or Ctrl-C.")
    ] = False,
) -> None:
    """Say whether a run learned, and what is wrong with it."""
    if follow:
        from burnish.doctor.diagnosis import diagnose_log
        from burnish.doctor.follow import follow as watch

        diagnoses = list(
            map(diagnose_log, watch(logs, _columns(metric), Display("none" if as_json else "auto")))
        )
    else:
        diagnoses = burnish.diagnose(*logs, metrics=_columns(metric))
    if as_json:
        print(to_json({"runs": [diagnosis.as_dict() for diagnosis in diagnoses]}, indent=2))
    else:
        display = Display("auto")
        for number, diagnosis in enumerate(diagnoses):
            for line in [("\n", "")] * bool(number) + list(lines(diagnosis)):
                display.paragraph(*line)
    _exit_on([finding for diagnosis in diagnoses for finding in diagnosis.findings], fail_on)


@app.command()
def report(
    logs: Logs,
    output: Annotated[str, typer.Option("--output", "-o", help="The page.")] = "report.html",
    metric: Metric = None,
) -> None:
    """Write findings and charts as one page that works offline. Several runs are compared."""
    Display("auto").note(f"Wrote {burnish.report(*logs, output=output, metrics=_columns(metric))}")


@app.command()
def convert(
    log: Annotated[str, typer.Argument(help="A run's folder, or a log of any trainer.")],
    to: Annotated[str, typer.Option(help="trainer-state, step-csv, json or trackio.")],
    output: Annotated[str, typer.Option("--output", "-o", help="A new file. For trackio, .csv or .parquet.")],
    run: Annotated[str | None, typer.Option(help="Which run, if the log holds several.")] = None,
) -> None:
    """Write a log's metrics in another layout."""
    Display("auto").note(f"Wrote {burnish.convert(log, to=to, output=output, run=run)}")


@app.command("eval")
def evaluate(
    run: Annotated[
        str, typer.Argument(help="A run's folder, a checkpoint, a model, a config, or ollama:NAME.")
    ],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Settings as key=value, such as data.eval=test.jsonl.")
    ] = None,
    against: Annotated[
        str | None, typer.Option(help="Another run or model, in place of the run's starting model.")
    ] = None,
    best: Best = False,
    samples: Annotated[int, typer.Option(help="For GRPO, samples per prompt: the k of pass@k.")] = 4,
    output: Annotated[
        str | None, typer.Option("--output", "-o", help="A folder for the answers and the report.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure a model on held-out rows, against its start or another. The same command again resumes."""
    if stray := [argument for argument in overrides or () if not re.match(r"[\w.]+=", argument)]:
        raise InputError(
            f"{stray[0]} is not key=value. To compare with a second model, write --against {stray[0]}."
        )
    options: dict[str, Any] = {"against": against, "best": best, "samples": samples, "output": output}
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        result = burnish.evaluate(run, **options | _settings(overrides))
    if as_json:
        print(to_json(result.as_dict(), indent=2))


@app.command()
def generate(
    run: Annotated[str, typer.Argument(help="A run's folder, a checkpoint in it, or a model.")],
    rows: Annotated[str, typer.Argument(help="A file of rows, in any format that training reads.")],
    output: Annotated[str, typer.Option("--output", "-o", help="A .jsonl file.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Settings as key=value, such as max_new_tokens=100.")
    ] = None,
    best: Best = False,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    max_new_tokens: Annotated[
        int | None, typer.Option(help="The limit for each answer. By default, the run's.")
    ] = None,
) -> None:
    """Answer each row of a file. The same command again resumes."""
    options: dict[str, Any] = {"best": best, "temperature": temperature, "output": output}
    if max_new_tokens is not None:
        options["max_new_tokens"] = max_new_tokens
    burnish.generate(run, rows, **options | _settings(overrides))


@app.command()
def sweep(
    config: Config,
    values: Annotated[
        list[str], typer.Argument(help="Values to try, such as optimizer.lr=1e-4,3e-4 seed=0,1.")
    ],
    as_json: Json = False,
) -> None:
    """Train with several values and seeds, and rank them. The same command again resumes."""
    from burnish.config.load import parse_grid

    grid, overrides = parse_grid(values)
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        result = burnish.sweep(config, grid, **overrides)
    if as_json:
        print(to_json(result.as_dict(), indent=2))


@app.command()
def export(
    run: Run,
    output: Annotated[str, typer.Option("--output", "-o", help="A new folder for the model.")],
    best: Best = False,
    format: Annotated[
        str, typer.Option(help="merged or adapter, for transformers. gguf, for llama.cpp and Ollama.")
    ] = "merged",
    dtype: Annotated[str, typer.Option(help="For merged: float32, bfloat16 or float16.")] = "float32",
    quantize: Annotated[
        str | None, typer.Option(help="For gguf: f16 (the default), q8_0, or a smaller kind like q4_k_m.")
    ] = None,
    converter: Annotated[
        str | None, typer.Option(help="For gguf of other families: llama.cpp's convert_hf_to_gguf.py.")
    ] = None,
    push: Annotated[
        str | None, typer.Option(metavar="NAME", help="Upload to this private repository on the hub.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Let --push publish the model.")] = False,
) -> None:
    """Write the trained model for other programs, to be prompted as it was trained."""
    burnish.export(
        run,
        output,
        best=best,
        dtype=dtype,
        format=format,
        quantize=quantize,
        converter=converter,
        push=push,
        public=public,
    )


@app.command()
def chat(
    run: Run,
    best: Best = False,
    system_prompt: Annotated[str | None, typer.Option(help="In place of the run's own.")] = None,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    max_new_tokens: Annotated[int, typer.Option(help="The limit for each reply.")] = 512,
    device: Annotated[str, typer.Option(help="auto, cpu, mps, cuda or cuda:N.")] = "auto",
) -> None:
    """Talk to the trained model, one message per line."""
    talk(
        burnish.chat(
            run,
            best=best,
            system_prompt=system_prompt,
            temperature=temperature,
            max_new_tokens=max_new_tokens,
            device=device,
        )
    )


@app.command()
def init(
    recipe: Annotated[
        str | None, typer.Argument(help="A built-in recipe. With none, they are listed.")
    ] = None,
    from_trl: Annotated[str | None, typer.Option(help="A TRL or open-r1 YAML file to translate.")] = None,
    method: Annotated[str | None, typer.Option(help="That file's method, if it cannot be guessed.")] = None,
    output: Annotated[str | None, typer.Option("--output", "-o", help="The new file.")] = None,
) -> None:
    """List the recipes, or write a commented config to edit."""
    if recipe or from_trl or method or output:
        burnish.init(recipe, from_trl=from_trl, method=method, output=output)
        return
    for name, summary in summaries().items():
        print(f"{name:<19}{summary}")


def main() -> None:
    try:
        app(prog_name="burnish")
    except BurnishError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except ModuleNotFoundError as error:  # as after an install of the doctor alone
        print(f"error: this needs {error.name}. For all of Burnish, run: pip install .", file=sys.stderr)
        sys.exit(2)
