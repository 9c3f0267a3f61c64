"""Writes a run's weights for transformers, and proves that they are the model that was trained."""

import json
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor
from transformers import AutoTokenizer

from burnish.errors import RunFailed
from burnish.export.multimodal import find_origin, with_published_class
from burnish.export.prompting import ANSWER, QUESTION, Example, Prompting, render, with_defaults
from burnish.logs.files import as_os_error
from burnish.model.loading.adapter_files import read_tensors
from burnish.model.loading.adapters import merge_adapter
from burnish.model.loading.models import load_base, load_trained, load_weights, save_model
from burnish.model.loading.processor import copy_processor
from burnish.model.loading.source import Source, open_source
from burnish.results.saved_run import SavedRun

# The mean gap in log-probability that rounding explains.
TOLERANCE = {"float32": 2e-4, "bfloat16": 0.1, "float16": 0.1}
# A published model may ask for these. No answer was sampled with them in training.
_PENALTIES = "repetition_penalty", "no_repeat_ngram_size"


class Reference:
    """The trained model's log-probabilities of a short text, to compare an export with."""

    def __init__(self, source: Source) -> None:
        self._ids = torch.tensor(source.tokenizer.encode(f"{QUESTION} {ANSWER}")[: source.context_length])
        self._expected = self._logprobs(_as_stored(source))

    def gap(self, model: Any) -> float:
        return (self._logprobs(model) - self._expected).abs().mean().item()

    def require_match(self, model: Any, dtype: str = "float32") -> float:
        if not (gap := self.gap(model)) <= TOLERANCE[dtype]:
            advice = "Use the run's weights as they are." if dtype == "float32" else "Export in float32."
            raise RunFailed(
                f"Nothing was exported: the model's log-probabilities differ from the trained one's by "
                f"{gap:.2g} a token. {advice}"
            )
        return gap

    def _logprobs(self, model: Any) -> Tensor:
        logits: Tensor = model(input_ids=self._ids[None], use_cache=False).logits[0, :-1]
        return logits.log_softmax(-1).gather(1, self._ids[1:, None])[:, 0]


def load_merged(source: Source) -> Any:
    model = load_trained(source, torch.float32, dequantize=True)
    return merge_adapter(model) if source.adapter else model


def write_weights(run: SavedRun, source: Source, folder: Path, dtype: str, merge: bool = True) -> float:
    """Returns the mean gap in log-probability, once the folder is loaded as anyone would load it."""
    reference = Reference(source)
    model = load_merged(source).to(getattr(torch, dtype)) if merge else load_trained(source, torch.float32)
    if origin := find_origin(run, source.tokenizer):
        model = with_published_class(model, origin) if merge else model
        copy_processor(*origin, folder)
    save_model(model, folder)
    del model
    generation = json.loads((run.weights / "generation_config.json").read_bytes())
    kept = {key: value for key, value in generation.items() if key not in _PENALTIES}
    (folder / "generation_config.json").write_text(json.dumps(kept, indent=2) + "\n")

    saved = open_source(str(folder), tokenizer=source.tokenizer)
    if not set(run.recorded["stop_ids"]) <= set(saved.stop_ids):
        raise RunFailed(
            "Nothing was exported: once reloaded, the model lacks a stop token that it was trained with."
        )
    return reference.require_match(
        load_weights(str(folder), torch.float32) if merge else _as_stored(saved), dtype
    )


def write_tokenizer(
    tokenizer: Any, prompting: Prompting, examples: list[Example], folder: Path, fixed: bool = False
) -> None:
    """With a chat template that gives each example's ids, once reloaded."""
    own = tokenizer.chat_template
    # Plain text with nothing around it needs no template.
    is_needed = fixed or prompting.is_chat or prompting.system or prompting.parts
    for lead in ("", " "):  # SentencePiece puts a space before a raw prompt, but not behind a written BOS
        tokenizer.chat_template = with_defaults(own, prompting, lead, fixed) if is_needed else own
        try:
            with as_os_error():
                tokenizer.save_pretrained(folder)
        finally:
            tokenizer.chat_template = own
        saved = AutoTokenizer.from_pretrained(folder)
        if saved.encode(QUESTION) == tokenizer.encode(QUESTION) and all(
            saved.encode(render(saved, messages), add_special_tokens=False) == ids
            for messages, ids in (examples if is_needed else ())
        ):
            return
    raise RunFailed("Nothing was exported: once reloaded, the tokenizer or its template gives other tokens.")


def _as_stored(source: Source) -> Any:
    """The model as plain peft reads it, so that a fault in Burnish's own loading would show."""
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
