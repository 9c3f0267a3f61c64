"""Built-in recipes: a YAML file each, and the small tasks that they use."""

from pathlib import Path


def recipe_files() -> dict[str, Path]:
    """Each recipe's name and its file."""
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def summaries() -> dict[str, str]:
    """Each recipe's name and the first line of its file."""
    files = sorted(recipe_files().items())
    return {name: path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ") for name, path in files}
