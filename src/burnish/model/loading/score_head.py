"""A reward model: a causal language model with one more layer, `score`, which is saved as a classifier's."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from burnish.core.sequences import TokenSequence
from burnish.errors import InputError
from burnish.model.loading.adapter_files import find_file

SCORE, SCORE_WEIGHT = "score", "score.weight"


def has_score(model: Any) -> bool:
    return isinstance(getattr(model, SCORE, None), nn.Module)


def is_reward_model(config: Any) -> bool:
    name = (config.architectures or [""])[0]
    return bool(name.endswith("ForSequenceClassification") and config.num_labels == 1)


def add_score(model: Any, weight: Tensor | None = None) -> None:
    """A new one is all zeros, so every reward starts at 0 and the loss at log 2."""
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    model.score = nn.Linear(model.config.hidden_size, 1, bias=False, device="meta")
    model.score.weight = nn.Parameter(
        torch.zeros(model.score.weight.shape) if weight is None else weight.float()
    )
    if head is not embedding:  # only the start-up probe uses it
        head.requires_grad_(False)


def read_score(name: str, revision: str | None) -> Tensor:
    index = find_file(name, "model.safetensors.index.json", revision)
    file = json.loads(index.read_bytes())["weight_map"][SCORE_WEIGHT] if index else "model.safetensors"
    if not (path := find_file(name, file, revision)):
        raise InputError(f"The reward model {name} has no {file}. Save it again as safetensors.")
    with safe_open(path, "pt") as tensors:
        return torch.clone(tensors.get_tensor(SCORE_WEIGHT))


def mark_as_classifier(folder: Path) -> None:
    """`save_pretrained` has written the causal class's name."""
    config = json.loads((folder / "config.json").read_bytes())
    config["architectures"] = [MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES[config["model_type"]]]
    config |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def scored_place(model: Any, sequence: TokenSequence) -> int:
    """transformers reads a classifier at the last token that is not the padding, which is often the EOS."""
    ids, padding = sequence.context, getattr(model.config, "pad_token_id", None)
    return next((place for place in reversed(range(len(ids))) if ids[place] != padding), 0)


def rewards_of(model: Any, hidden: Tensor) -> Tensor:
    """[rows, hidden] to [rows]."""
    rewards: Tensor = model.score(hidden.to(model.score.weight.dtype))
    return rewards[:, 0].float()
