"""Writes an export's folder, which appears only once all of it is written and checked."""

import torch

from burnish.config.prompting import save_prompting
from burnish.data.template import Template
from burnish.export.card import is_on_hub, model_card, quantization_note
from burnish.export.prompting import Prompting, examples, read_prompting
from burnish.export.request import Request, require_unused
from burnish.export.reward_model import write_reward_model
from burnish.export.weights import write_tokenizer, write_weights
from burnish.logs.display import Display
from burnish.logs.files import new_folder
from burnish.model.loading.processor import lacks_processor
from burnish.ranks import ALONE
from burnish.results.saved_run import SavedRun
from burnish.results.trained import open_trained
from burnish.training.build import computing
from burnish.training.interrupts import Interrupts


def write_export(run: SavedRun, request: Request, name: str, display: Display) -> None:
    """`name` is what the model card calls the model."""
    config = run.config
    with Interrupts(ALONE), computing(request.folder), torch.no_grad(), new_folder(request.folder) as folder:
        source = open_trained(run)
        template = Template(
            source.tokenizer, config.data, run.recorded["stop_ids"], None, config.chat_template_kwargs
        )
        prompting = read_prompting(run, template)
        if request.format == "gguf":
            from burnish.export.gguf.write import write_gguf

            write_gguf(run, source, template, prompting, request, folder, display)
        else:
            write_tokenizer(source.tokenizer, prompting, examples(prompting, template), folder)
            merge = request.format == "merged"
            if config.writes_text:
                gap = write_weights(run, source, folder, request.dtype, merge)
                match = f"log-probabilities match to {gap:.1g} a token"
            else:
                match = f"rewards match to {write_reward_model(source, folder, request.dtype, merge):.1g}"
            save_prompting(dict(config), folder)
            display.note(f"Reloaded in plain transformers, its {match}.")
        if about_base := quantization_note(source, request):
            display.note(about_base)
        base = source.base if source.adapter else config.model
        card = model_card(run, base, name, request, prompting, about_base)
        (folder / "README.md").write_text(card, encoding="utf-8")
        require_unused(request.folder)  # something may have been put there in the meantime

    if request.dtype != "float32":
        display.note(
            f"That gap is {request.dtype}'s rounding, which can swallow the smallest changes that training "
            "made."
        )
    if request.format == "adapter" and not is_on_hub(source.base):
        display.warn(f"The adapter needs its base model, which it looks for in {source.base}.")
    if request.format == "merged" and lacks_processor(request.folder):
        display.warn(
            "The model that training began from has no processor files, so the export has none. To give it "
            "pictures or sound, copy preprocessor_config.json and processor_config.json from the original."
        )
    _say_what_to_send(run, prompting, display)
    display.note(f"The model is in {request.folder}")


def _say_what_to_send(run: SavedRun, prompting: Prompting, display: Display) -> None:
    if prompting.needs_filling:
        display.warn(
            "The export cannot apply data.prompt_template by itself. Send each prompt in this form, with "
            f"the braces filled in:\n{run.config.data.prompt_template}"
        )
    if not prompting.is_chat and (prompting.system or prompting.parts):
        display.note(
            "Its chat template turns a message into the raw text that it was trained on. To do without "
            "that template, send the text that its README.md shows."
        )
