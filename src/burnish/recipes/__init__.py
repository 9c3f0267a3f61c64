"""Built-in recipes: a YAML file each, and the small tasks that they use."""

from pathlib import Path


def recipe_files() -> dict[str, Path]:
    """Each recipe's name and its file."""
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
