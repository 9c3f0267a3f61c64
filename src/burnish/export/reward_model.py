"""Writes a reward model for transformers, and proves that it scores there as it did in training."""

from pathlib import Path

import torch
from peft import AutoPeftModelForSequenceClassification
from transformers import AutoModelForSequenceClassification

from burnish.core.sequences import TokenSequence
from burnish.errors import InputError, RunFailed
from burnish.export.prompting import ANSWER, QUESTION
from burnish.export.weights import TOLERANCE
from burnish.model.engines.plain import PlainEngine
from burnish.model.loading.adapters import merge_adapter
from burnish.model.loading.models import load_trained, save_model
from burnish.model.loading.reward_source import as_reward_model
from burnish.model.loading.source import Source


def write_reward_model(source: Source, folder: Path, dtype: str, merge: bool) -> float:
    """Returns the mean gap in reward, over the beginnings of a short text."""
    if source.quantization and not merge:
        raise InputError("This adapter scores rightly only on its quantised base model. Leave out --format.")
    ids = source.tokenizer.encode(f"{QUESTION} {ANSWER}")[: source.context_length]
    texts = [tuple(ids[:end]) for end in range(len(ids), 0, -4)]
    model = load_trained(as_reward_model(source), torch.float32, dequantize=merge)
    plain = PlainEngine(model.get_base_model() if source.adapter else model, torch.float32)
    expected = plain.rewards([TokenSequence(text, [len(text)]) for text in texts]).logprobs
    if merge:
        model = (merge_adapter(model) if source.adapter else model).to(getattr(torch, dtype))
    head = model.get_output_embeddings().weight
    is_spare = head is not model.get_input_embeddings().weight
    state = {k: v for k, v in model.state_dict(keep_vars=True).items() if not (is_spare and v is head)}
    save_model(model, folder, state)
    (folder / "generation_config.json").unlink()
    del model, plain, state, head

    kind = AutoModelForSequenceClassification if merge else AutoPeftModelForSequenceClassification
    saved = kind.from_pretrained(str(folder), dtype=torch.float32, **({} if merge else {"num_labels": 1}))
    found = torch.cat([saved.eval()(input_ids=torch.tensor([text])).logits[0] for text in texts])
    if not (gap := (found - expected).abs().mean().item()) <= TOLERANCE[dtype]:
        raise RunFailed(
            f"Nothing was exported: once reloaded, the model's rewards differ by {gap:.2g}. "
            + ("Use the run's weights as they are." if dtype == "float32" else "Export in float32.")
        )
    return gap
