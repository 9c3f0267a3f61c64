"""The file that `burnish init` writes: a recipe, or a TRL config in our terms."""

from collections.abc import Callable
from pathlib import Path

from burnish.config.from_trl import translate
from burnish.config.load import load_config
from burnish.config.yaml_files import read_yaml, to_yaml
from burnish.errors import InputError, describe, suggest
from burnish.recipes import recipe_files


def write_recipe(name: str, output: Path | None) -> Path:
    recipes = recipe_files()
    if name not in recipes:
        raise InputError(f"There is no recipe '{name}'. {suggest(name, recipes)}")
    return _write_new(output or Path(f"{name}.yaml"), recipes[name].read_text(encoding="utf-8"))


def write_translation(
    source: Path, method: str | None, output: Path | None, say: Callable[[str], None]
) -> Path:
    if not source.is_file():
        raise InputError(f"{source} is not a file. Name the YAML that you give to TRL.")
    trl = read_yaml(source)
    if not trl.keys() & {
        "model_name_or_path",
        "dataset_name",
        "learning_rate",
        "output_dir",
        "num_generations",
    }:
        raise InputError(
            f"{source} has none of TRL's usual keys, such as model_name_or_path. Name a TRL config."
        )
    try:
        result = translate(trl, "/".join(source.resolve().parts[-2:]), method)
    except (TypeError, ValueError, AttributeError, KeyError, ArithmeticError) as error:
        raise InputError(
            f"{source} has a value that TRL would not take either ({describe(error)}). Fix it."
        ) from None
    try:
        load_config(result.settings)
        problems = []
    except InputError as error:
        problems = [line.removeprefix("config: ") for line in str(error).splitlines()]
    lines = []
    for title, items in (
        ("Fix before training", problems),
        ("Not carried over", result.left),
        ("Check", result.notes),
        ("Not needed here", [", ".join(result.not_needed)] if result.not_needed else []),
    ):
        lines += [f"{title}:", *(f"- {' '.join(item.split())}" for item in items)] if items else []
    header = "".join(f"# {line}\n" for line in [f"Translated from {source.name!r}.", *lines])
    text = header + to_yaml(result.settings)
    path = _write_new(output or Path(f"{source.stem}-burnish.yaml"), text)
    say("\n".join(lines))
    return path


def _write_new(path: Path, text: str) -> Path:
    try:
        with path.expanduser().open("x", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{path} exists already. Name another file with --output.") from None
    except OSError as error:
        raise InputError(
            f"Cannot write {path} ({error.strerror}). Name another file with --output."
        ) from None
    return path
