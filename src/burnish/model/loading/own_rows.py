"""Reads and writes a model's weights so that no rank ever holds all of them.

A matrix that has been read is hollow, and has this rank's part of it as its `own_rows`, until it is sharded.
"""

import copy
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import core_model_loading, modeling_utils

from burnish.config.schema import LoraConfig
from burnish.model.loading.published import language_model
from burnish.model.loading.quantized_reading import one_tensor_at_a_time
from burnish.model.loading.source import Source
from burnish.model.memory.hollow import hollow
from burnish.model.memory.shards import is_sharded, own_rows, rows_of
from burnish.ranks import Ranks

_LARGEST_FILE = 2 << 30


def why_whole(source: Source, lora: LoraConfig | None) -> str | None:
    """What keeps this model from being read in rows."""
    if source.quantization:
        return "quantised weights cannot be sharded"
    if source.stored and not (lora and source.vocabulary == source.config.get_text_config().vocab_size):
        return "its adapter changes the base weights. Start from a merged export to avoid that"
    return None


@contextmanager
def keeping_own_rows(ranks: Ranks) -> Iterator[None]:
    """In here `from_pretrained` keeps only this rank's rows of each of the language model's matrices.

    They are cut after transformers has renamed, split or stacked them, which it does for each family.
    """
    place = core_model_loading.set_param_for_module

    @cache
    def matrices(model: Any) -> set[str]:
        own = {*language_model(model).modules(), model.get_output_embeddings()}
        names = (name for name, weight in model.named_parameters(remove_duplicate=False) if weight.ndim > 1)
        return {name for name in names if model.get_submodule(name.rpartition(".")[0]) in own}

    def cut(model: Any, name: str, value: Tensor, *rest: Any) -> None:
        if name in matrices(model) and value.is_floating_point():
            rows = value[own_rows(len(value), ranks)].detach().clone()
            vars(value := nn.Parameter(hollow(value)))["own_rows"] = rows
        place(model, name, value, *rest)

    def are_equal(first: Tensor, second: Tensor) -> bool:
        """A head that a checkpoint has is tied only if it is the embedding. All hollow ones would be."""
        return all(ranks.gather(lambda: torch.equal(rows_of(first, ranks), rows_of(second, ranks))))

    with (
        patch.object(modeling_utils, "_tied_params_are_equal", are_equal),
        patch.object(core_model_loading, "set_param_for_module", cut),
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),  # or it reads every tensor ahead
        one_tensor_at_a_time(),
    ):
        yield


def save_in_parts(
    model: Any, folder: Path, ranks: Ranks, dtype: torch.dtype = torch.float32, repeats_tied: bool = False
) -> None:
    """Write a model that `transformers` loads. All ranks call it, and each writes a file at a time."""
    state = model.state_dict(keep_vars=True)
    first_names = {id(tensor): name for name, tensor in reversed(state.items())}  # of tied weights
    state = {name: t.detach() for name, t in state.items() if repeats_tied or first_names[id(t)] == name}
    parts = _parts({name: tensor.numel() * dtype.itemsize for name, tensor in state.items()}, ranks.size)

    def write(number: int, tensors: dict[str, Tensor]) -> dict[str, str]:
        if not tensors:
            return {}
        name = f"model-{number + 1:05}-of-{len(parts):05}.safetensors"
        published = core_model_loading.revert_weight_conversion(model, tensors)
        save_file({key: t.contiguous() for key, t in published.items()}, folder / name, {"format": "pt"})
        return dict.fromkeys(published, name)

    files: dict[str, str] = {}
    for start in range(0, len(parts), ranks.size):
        own: dict[str, Tensor] = {}
        for rank, names in enumerate(parts[start : start + ranks.size]):
            for name in names:
                tensor = state[name]  # a vector, such as a router's bias, may need its precision
                tensor = tensor.to(dtype) if tensor.is_floating_point() and tensor.ndim > 1 else tensor
                tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
                if rank == ranks.rank:
                    own[name] = tensor.to("cpu", copy=True)  # safetensors refuses two that share memory
        for written in ranks.gather(partial(write, start + ranks.rank, own)):
            files |= written
    ranks.on_main(partial(_describe, model, folder, files, dtype))


def _parts(sizes: dict[str, int], ranks: int) -> list[list[str]]:
    """The names in each file. A layer stays together, since a published tensor may join several."""
    limit, parts, size = min(sum(sizes.values()) / ranks / 4, _LARGEST_FILE), list[list[str]](), 0
    for _, layer in groupby(sizes, lambda name: re.sub(r"(\.\d+)\..*", r"\1", name)):
        names = list(layer)
        added = sum(sizes[name] for name in names)
        if not parts or size + added > limit:
            parts, size = [*parts, []], 0
        parts[-1] += names
        size += added
    return parts


def _describe(model: Any, folder: Path, files: dict[str, str], dtype: torch.dtype) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], dtype
    config.save_pretrained(folder)
    model.generation_config.to_json_file(folder / "generation_config.json")
    size = sum((folder / name).stat().st_size for name in set(files.values()))
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
