"""The model card of an exported model. It is published, so it holds no HTML, error, path or row."""

import html
import json
import re
import textwrap
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from burnish.config.stored import MANIFEST, earlier_run
from burnish.errors import method_name
from burnish.export.prompting import Prompting
from burnish.export.request import Request
from burnish.logs.comparisons import COMPARISON
from burnish.logs.display import printable
from burnish.logs.files import read_json
from burnish.methods.intervals import Measure
from burnish.model.loading.quantization import QUANTIZATION_FILE
from burnish.model.loading.source import Source
from burnish.results.comparison import conclude, table
from burnish.results.saved_run import SavedRun
from burnish.version import __version__

_LIBRARIES = {"merged": "transformers", "adapter": "peft", "gguf": "gguf"}
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FOLDERS = re.compile(r"(?<![\w.<])(~|[A-Za-z]:)?[/\\][^'<>]*[/\\]")
_SNAPSHOT = re.compile(r"final|checkpoint-\d+")
_ACCURACY_NOTE = re.compile(r"An answer is right when the (reward '.*') gives it 1\.", re.DOTALL)


def model_card(
    run: SavedRun, base: str, name: str, request: Request, prompting: Prompting, about_base: str = ""
) -> str:
    config = run.config
    start, earlier = _earlier_stages(config.model)
    stages = [*earlier, (config.method, run.step, bool(config.lora))]
    published = [model for model in (base, start) if is_on_hub(model)]
    header = {
        **({"base_model": published[0]} if published else {}),
        "library_name": _LIBRARIES[request.format],
        "pipeline_tag": "text-generation" if config.writes_text else "text-classification",
        "tags": ["burnish", *dict.fromkeys(method for method, _, _ in stages)],
    }
    settings = {
        "rows a step": config.rows_per_batch,
        "peak learning rate": config.peak_lr,
        "loss": _loss_name(config.loss),
        **{key: value for key, value in config if key == "beta"},
        "seed": config.seed,
    }
    methods = " and then ".join(method_name(method) for method, _, _ in stages)
    adapter = "a LoRA adapter" if request.format == "adapter" else "a LoRA adapter, merged in"
    stage_rows = (
        [method_name(method), str(steps), adapter if is_lora else "all weights"]
        for method, steps, is_lora in stages
    )
    sections = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {_text(name)}",
        f"This is {_text(_model_name(start))}, trained with {_text(methods)} by Burnish {__version__}. "
        "The licence and the limits of the starting model and of the training data still apply.",
        *[about_base] * bool(about_base),
        "## Use",
        *(_use(name, request, prompting) if config.writes_text else _scoring(name, request)),
        *_prompting(run, prompting),
        "## Training",
        _markdown([["Stage", "Steps", "What was trained"], *stage_rows]),
        _markdown(
            [[f"{method_name(config.method)} setting", "Value"], *([k, str(v)] for k, v in settings.items())]
        ),
        "## Evaluation",
        *["The starting model here is the one that the last stage began from."] * bool(earlier),
        _evaluation(run),
    ]
    return "\n\n".join(sections) + "\n"


def quantization_note(source: Source, request: Request) -> str:
    if not source.quantization:
        return ""
    trained = f"The adapter was trained on the base model quantised to {source.quantization.kind}"
    if request.format == "adapter":
        return f"{trained}, as {QUANTIZATION_FILE} records. On other weights its results differ."
    return f"{trained}. It is merged into those weights, dequantised, and not into the original ones."


def _loss_name(loss: Any) -> str:
    """Without the file that it came from."""
    return str(getattr(loss, "use", loss)).rpartition(":")[2].removesuffix(" from Python>").lstrip("<")


def _earlier_stages(model: str) -> tuple[str, list[tuple[str, int, bool]]]:
    """The model that training first began from, and the method, steps and use of LoRA of each run since."""
    stages: dict[str, tuple[str, int, bool]] = {}
    while model not in stages and (settings := earlier_run(model)):
        steps = read_json(Path(model) / MANIFEST)["progress"]["step"]
        stages[model] = settings["method"], steps, bool(settings["lora"])
        model = settings["model"]
    return model, list(reversed(stages.values()))


def is_on_hub(model: str) -> bool:
    return bool(_HUB_NAME.fullmatch(model)) and not Path(model).exists()


def _model_name(model: str) -> str:
    path = Path(model)
    if is_on_hub(model):
        return model
    return f"{path.parent.name}/{path.name}" if _SNAPSHOT.fullmatch(path.name) else path.name


def _use(name: str, request: Request, prompting: Prompting) -> list[str]:
    if request.format == "gguf":
        return [
            f"`model.gguf` holds the weights as {request.quantize}. In this folder, for Ollama or llama.cpp:",
            "```sh\nollama create my-model && ollama run my-model\nllama-server --model model.gguf\n```",
        ]
    has_template = prompting.is_chat or prompting.system or prompting.parts
    asked = '[{"role": "user", "content": "Your input"}]' if has_template else '"Your text"'
    return [
        "```python\nfrom transformers import pipeline\n\n"
        f'generate = pipeline("text-generation", {json.dumps(name)})\n'
        f"print(generate({asked}, do_sample=False))\n```"
    ]


def _scoring(name: str, request: Request) -> list[str]:
    library, kind = (
        ("peft", "AutoPeftModel") if request.format == "adapter" else ("transformers", "AutoModel")
    )
    return [
        f"```python\nfrom {library} import {kind}ForSequenceClassification\n"
        "from transformers import AutoTokenizer\n\n"
        f"tokenizer = AutoTokenizer.from_pretrained({json.dumps(name)})\n"
        f"model = {kind}ForSequenceClassification.from_pretrained({json.dumps(name)}, num_labels=1)\n"
        'turns = [{"role": "user", "content": "Your input"}, {"role": "assistant", "content": "A reply"}]\n'
        'print(model(**tokenizer.apply_chat_template(turns, return_tensors="pt")).logits.item())\n```'
    ]


def _prompting(run: SavedRun, prompting: Prompting) -> list[str]:
    """What a prompt must have to look like those of training. Markup does nothing in an indented block."""
    system, form, options = prompting.system, run.config.data.prompt_template, prompting.options
    if prompting.needs_filling:
        about_form = "Send each prompt in this form, as in training, with the braces filled in:"
    else:
        about_form = "Send only the input. The chat template puts it in this form, as in training:"
    parts = [] if prompting.is_chat else ["It was trained to continue raw text, not to chat."]
    raw = "\n\n".join(filter(None, [system, form or "{your text}"]))
    for label, text in (
        ("Unless you send a system message, it gets the one that it was trained with:", system),
        (about_form, form),
        (
            "Its chat template has these options set, as in training:",
            options and json.dumps(options, default=str),
        ),
        ("Without the chat template, send this text:", not prompting.is_chat and (system or form) and raw),
    ):
        if text:
            lines = str(text).replace("\r\n", "\n").split("\t")
            parts += [label, textwrap.indent("\t".join(map(printable, lines)), "    ")]
    return parts


def _evaluation(run: SavedRun) -> str:
    try:
        stored = json.loads((run.folder / COMPARISON).read_bytes())
        if stored["step"] == run.step:
            return _comparison(stored)
    except (OSError, ValueError, KeyError, TypeError, StopIteration):
        pass
    return "These weights were not compared with the starting model before they were exported."


def _comparison(stored: dict[str, Any]) -> str:
    """The summary is worded afresh, since a stored one may call any reward accuracy."""
    measures = {
        key: Measure(*(values[field.name] for field in fields(Measure)))
        for key, values in stored["measures"].items()
    }
    notes = []
    for note in stored["notes"]:
        if source := _ACCURACY_NOTE.fullmatch(note):
            if "greedy accuracy" in measures:
                measures.setdefault(source[1], measures["greedy accuracy"])
        else:  # what follows a colon may quote an exception, a row or a path
            notes.append(re.sub(r": .*", ".", note, flags=re.DOTALL))
    result = conclude(stored["method"], stored["step"], stored["rows"], measures, notes)
    cells = table(result.as_dict()["measures"])
    return "\n\n".join([_text(result.summary), _markdown(cells), *map(_text, notes)])


def _markdown(rows: list[list[str]]) -> str:
    header, *body = (f"| {' | '.join(map(_text, row))} |" for row in rows)
    return "\n".join([header, "|" + "---|" * len(rows[0]), *body])


def _text(text: str) -> str:
    """One line that Markdown shows as it is, with only the last part of any path."""
    line = printable(_FOLDERS.sub("", " ".join(text.split())))
    return html.escape(re.sub(r"[\\`*\[\]|]", r"\\\g<0>", line), quote=False)
