"""Commands, and the exit status of each kind of error."""

import sys
from typing import Annotated

import typer

from burnish import api
from burnish.config.load import parse_overrides
from burnish.errors import BurnishError, InputError
from burnish.logs.display import printable
from burnish.recipes import recipe_files
from burnish.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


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
    """Post-train language models with GRPO, fast, and find out whether it worked."""


@app.command()
def train(
    config: Annotated[
        str, typer.Argument(help=f"A YAML file, or a built-in recipe: {', '.join(recipe_files())}.")
    ],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Settings as key=value, such as steps=100 optimizer.lr=1e-4.")
    ] = None,
) -> None:
    """Train a model. The same command again resumes the run."""
    api.train(config, **parse_overrides(overrides or []))


def main() -> None:
    try:
        app(prog_name="burnish")
    except BurnishError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
