"""Marks a model to be loaded as a reward model, if transformers will be able to read it back as one."""

import copy
from dataclasses import replace

import torch
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

from burnish.errors import InputError
from burnish.model.loading.published import causal_class, is_multimodal, skeleton
from burnish.model.loading.score_head import SCORE, SCORE_WEIGHT
from burnish.model.loading.source import Source


def as_reward_model(source: Source) -> Source:
    config, stored = source.config, source.stored
    kind = (
        None if is_multimodal(config) else MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(config), None)
    )
    names = skeleton(kind, config).state_dict().keys() if kind else set()
    if names - skeleton(causal_class(config), config).state_dict().keys() != {SCORE_WEIGHT}:
        raise InputError(
            f"{source.base} cannot become a reward model: transformers has no text classifier for its type, "
            f"{config.model_type}, that only adds a layer '{SCORE}'. Choose a model such as Llama or Qwen3."
        )
    if stored and SCORE_WEIGHT not in stored.tensors:
        settings = copy.deepcopy(stored.settings)
        settings.task_type, settings.modules_to_save = "SEQ_CLS", [*(settings.modules_to_save or ()), SCORE]
        tensors = stored.tensors | {SCORE_WEIGHT: torch.zeros(1, config.hidden_size)}
        stored = replace(stored, settings=settings, tensors=tensors)
    return replace(source, stored=stored, has_score=True)
