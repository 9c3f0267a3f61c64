"""Commands, and the exit status of each kind of error."""

import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from burnish import api
from burnish.cli.talk import talk
from burnish.config.load import parse_overrides
from burnish.errors import BurnishError, InputError
from burnish.logs.display import printable
from burnish.logs.files import to_json
from burnish.recipes import summaries
from burnish.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Run = Annotated[str, typer.Argument(help="A run's folder, or a checkpoint in it.")]
Best = Annotated[bool, typer.Option("--best", help="Use the checkpoint that did best under eval_every.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"burnish {__version__}")
        raise typer.Exit


@app.callback()
def burnish(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Post-train language models with GRPO, DPO and SFT, fast, and find out whether it worked."""


@app.command()
def train(
    config: Annotated[str, typer.Argument(help="A YAML file, or a recipe that `burnish init` lists.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Settings as key=value, such as steps=100 optimizer.lr=1e-4.")
    ] = None,
) -> None:
    """Train a model. The same command again resumes the run."""
    api.train(config, **parse_overrides(overrides or []))


@app.command("eval")
def evaluate(
    run: Run,
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Settings as key=value, such as data.eval=test.jsonl.")
    ] = None,
    best: Best = False,
    samples: Annotated[int, typer.Option(help="For GRPO, samples per prompt: the k of pass@k.")] = 4,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the result as JSON, and nothing else.")
    ] = False,
) -> None:
    """Compare the trained model with the starting one on held-out rows."""
    settings: dict[str, Any] = {"best": best, "samples": samples} | parse_overrides(overrides or [])
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        result = api.evaluate(run, **settings)
    if as_json:
        print(to_json(result.as_dict(), indent=2))


@app.command()
def export(
    run: Run,
    output: Annotated[str, typer.Option("--output", "-o", help="A new folder for the model.")],
    best: Best = False,
    dtype: Annotated[str, typer.Option(help="float32, bfloat16 or float16.")] = "float32",
) -> None:
    """Write the trained model as merged weights, and check them."""
    api.export(run, output, best=best, dtype=dtype)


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
        api.chat(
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
        api.init(recipe, from_trl=from_trl, method=method, output=output)
        return
    for name, summary in summaries().items():
        print(f"{name:<19}{summary}")


def main() -> None:
    try:
        app(prog_name="burnish")
    except BurnishError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
