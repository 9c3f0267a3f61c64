"""Writes a run's weights as one plain model, and proves that it is the model that was trained."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor
from transformers import AutoTokenizer, GenerationConfig

from burnish.errors import RunFailed
from burnish.logs.display import Display
from burnish.logs.files import as_os_error, new_folder
from burnish.model.loading.adapter_files import find_file, read_tensors
from burnish.model.loading.adapters import merge_adapter
from burnish.model.loading.models import load_base, load_trained, load_weights
from burnish.model.loading.source import Source
from burnish.results.card import model_card
from burnish.results.saved_run import SavedRun
from burnish.results.trained import open_trained
from burnish.training.build import computing

# The mean gap in log-probability that rounding explains.
_TOLERANCE = {"float32": 2e-4, "bfloat16": 0.1, "float16": 0.1}
# Servers need these to load a multimodal class, even for text.
_PROCESSOR_FILES = "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"
_TEXT = (
    "A shop sells 12 pencils on Monday and 9 on Tuesday. How many is that in all?",
    "It sells 12 + 9 = 21 pencils in all. I hope that helps, and I am happy to explain any step.",
)


def export(run: SavedRun, output: Path, dtype: str, display: Display) -> None:
    """`output` appears only once it has passed the check."""
    with computing(output), torch.no_grad():
        source, options = open_trained(run), run.config.chat_template_kwargs
        probes = _probe_ids(source.tokenizer, options)
        ids = probes[0][: source.context_length]
        expected = _logprobs(_as_stored(source), ids)
        model = load_trained(source, torch.float32)
        if source.adapter:
            model = merge_adapter(model)
        source.tokenizer.chat_template = _with_defaults(source.tokenizer.chat_template, options)
        model.generation_config = GenerationConfig()  # save_pretrained refuses many published ones

        with new_folder(output) as folder:
            model.to(getattr(torch, dtype)).save_pretrained(folder)
            del model
            shutil.copy(run.weights / "generation_config.json", folder)
            for name in _PROCESSOR_FILES if source.config.sub_configs else ():
                if path := find_file(source.base, name, source.revision):
                    shutil.copyfile(path, folder / name)
            with as_os_error():
                source.tokenizer.save_pretrained(folder)
            base = source.base if source.adapter else run.config.model
            (folder / "README.md").write_text(model_card(run, base, output.name), encoding="utf-8")

            gap = _check(folder, probes, run.recorded["stop_ids"], ids, expected)
            if not gap <= _TOLERANCE[dtype]:
                advice = "Use the adapter as it is." if dtype == "float32" else "Export in float32."
                raise RunFailed(
                    f"Nothing was exported: once reloaded, the model's log-probabilities differ from the "
                    f"trained one's by {gap:.2g} a token. {advice}"
                )
    display.note(f"Reloaded in plain transformers, its log-probabilities match to {gap:.1g} a token.")
    if dtype != "float32":
        display.note(
            f"That gap is {dtype}'s rounding, which can swallow the smallest changes that training made."
        )
    display.note(f"The model is in {output}")


def _as_stored(source: Source) -> Any:
    """The trained model as plain peft reads it, so that a fault in Burnish's own loading would show."""
    model = load_base(source, torch.float32)
    if not source.stored:
        return model
    if source.vocabulary != source.config.get_text_config().vocab_size:
        model.resize_token_embeddings(source.vocabulary, mean_resizing=False)
    model = peft.PeftModel.from_pretrained(model, source.stored.name, torch_device="cpu")
    inherited = source.stored.tensors.keys() - read_tensors(source.stored.folder).keys()  # see open_trained
    model.get_base_model().load_state_dict(
        {key: source.stored.tensors[key] for key in inherited}, strict=False
    )
    return model.eval()


def _with_defaults(template: Any, options: Mapping[str, Any]) -> Any:
    """The chat template, or each of several, with `options` as the values that a caller need not give."""
    if isinstance(template, dict):
        return {name: _with_defaults(text, options) for name, text in template.items()}
    lines = []
    for key, value in options.items():
        # transformers always passes `documents`, as none if the caller gave none.
        is_unset = "none" if key == "documents" else "undefined"
        if key.isidentifier():  # or no template can read it
            lines.append(f"{{% if {key} is {is_unset} %}}{{% set {key} = {value!r} %}}{{% endif %}}\n")
    return template and "".join(lines) + template


def _check(
    folder: Path, probes: list[list[int]], stops: list[int], ids: list[int], expected: Tensor
) -> float:
    """Load the folder as anyone would. Returns the mean gap in log-probability."""
    reloaded = AutoTokenizer.from_pretrained(folder)
    if _probe_ids(reloaded, {}) != probes:
        raise RunFailed(
            "Nothing was exported: once reloaded, the tokenizer or its template gives other tokens."
        )
    model = load_weights(str(folder), torch.float32)  # from_pretrained, and no weight may be missing
    listed = model.generation_config.eos_token_id
    if not set(stops) <= set(listed if isinstance(listed, list) else [listed]):
        raise RunFailed(
            "Nothing was exported: once reloaded, the model lacks a stop token that it was trained with."
        )
    return (_logprobs(model, ids) - expected).abs().mean().item()


def _probe_ids(tokenizer: Any, options: Mapping[str, Any]) -> list[list[int]]:
    """A whole conversation, and the prompt for its reply."""
    chat = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), _TEXT, strict=True)]
    try:
        texts = [
            tokenizer.apply_chat_template(messages, add_generation_prompt=is_open, tokenize=False, **options)
            for messages, is_open in ((chat, False), (chat[:1], True))
        ]
    except Exception:  # there is no template, or it insists on more than this
        texts = [" ".join(_TEXT)]
    return [list(tokenizer.encode(text)) for text in texts]


def _logprobs(model: Any, ids: list[int]) -> Tensor:
    tokens = torch.tensor(ids)
    logits: Tensor = model(input_ids=tokens[None], use_cache=False).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
