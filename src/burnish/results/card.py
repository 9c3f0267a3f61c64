"""The model card of an exported model. It names no path and quotes no row."""

import json
import textwrap
from pathlib import Path

import yaml

from burnish.logs.run_folder import CONFIG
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
    start = Path(config.model)
    if start.is_absolute():  # a run's weights are known by the run's name too
        start = Path(*start.parts[-2 if (start.parent / CONFIG).is_file() else -1 :])
    weights = "a LoRA adapter, merged in" if config.lora else "all weights"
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
        f"`{start.as_posix()}`, trained with {config.method.upper()} by Burnish {__version__} ({weights}). "
        "The licence and the limits of the starting model and of the training data still apply.",
        "## Use",
        f"```python\nfrom transformers import pipeline\n\n"
        f'generate = pipeline("text-generation", {json.dumps(name)})\n```',
        *_prompting(run),
        "## Training",
        _markdown([["Setting", "Value"], *([key, str(value)] for key, value in settings.items())]),
        "## Evaluation",
        _evaluation(run),
    ]
    return "\n\n".join(sections) + "\n"


def _prompting(run: SavedRun) -> list[str]:
    """What a prompt must have to look like those of training."""
    data = run.config.data
    parts = [] if run.recorded["chat"] else ["It was trained on raw text, with no chat template."]
    for label, text in (("system prompt", data.system_prompt), ("prompt template", data.prompt_template)):
        if text:
            parts += [f"It was trained with this {label}:", textwrap.indent(text, "    ")]
    return parts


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
