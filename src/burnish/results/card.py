"""The model card of an exported model. It names no path and quotes no data."""

import json
from pathlib import Path

import yaml

from burnish.results.comparison import COMPARISON, table
from burnish.results.saved_run import SavedRun
from burnish.version import __version__


def model_card(run: SavedRun, base: str, name: str) -> str:
    config = run.config
    is_local = Path(base).is_absolute()
    header = {
        **({} if is_local else {"base_model": base}),
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["burnish", config.method],
    }
    start = Path(config.model).name if Path(config.model).is_absolute() else config.model
    weights = "a LoRA adapter, which is merged in" if config.lora else "all weights"
    settings = {
        "steps": run.step,
        "rows a step": config.rows_per_batch,
        "peak learning rate": config.peak_lr,
        **({} if config.method == "sft" else {"loss": config.loss, "beta": config.beta}),
        "seed": config.seed,
    }
    sections = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {name}",
        f"`{start}`, trained with {config.method.upper()} by Burnish {__version__} on {weights}. "
        "The licence and the limits of the starting model and of the training data still apply.",
        "## Use",
        f"```python\nfrom transformers import pipeline\n\n"
        f'generate = pipeline("text-generation", {json.dumps(name)})\n```',
        "## Training",
        _markdown([["Setting", "Value"], *([key, str(value)] for key, value in settings.items())]),
        "## Evaluation",
        _evaluation(run),
    ]
    return "\n\n".join(sections) + "\n"


def _evaluation(run: SavedRun) -> str:
    try:
        stored = json.loads((run.folder / COMPARISON).read_bytes())
        if stored["step"] == run.step:
            return "\n\n".join([stored["summary"], _markdown(table(stored["measures"])), *stored["notes"]])
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return "These weights were not compared with the starting model before they were exported."


def _markdown(rows: list[list[str]]) -> str:
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|" + "---|" * len(rows[0]), *body])
