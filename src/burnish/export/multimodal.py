"""Makes the export of a multimodal model whole: the published class, with its towers."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from transformers import AutoConfig

from burnish.config.stored import earlier_run
from burnish.errors import InputError
from burnish.model.loading.models import load_weights
from burnish.model.loading.published import is_multimodal, published_class, published_paths
from burnish.model.loading.quantized_layers import dequantize_model
from burnish.model.loading.source import loading, open_source
from burnish.results.saved_run import SavedRun

Origin = tuple[str, str | None]  # a model's name and hub revision


def find_origin(run: SavedRun, tokenizer: Any) -> Origin | None:
    """The multimodal model that the run, or its earliest stage, began from. A run's own weights have no
    processor, and may have no towers.
    """
    found = None
    with suppress(InputError):  # an earlier stage may have been deleted
        for name in _starts(run.config.model):
            source = open_source(name, tokenizer=tokenizer)
            if is_multimodal(source.config):
                found = source.base, source.revision
    return found


def with_published_class(model: Any, origin: Origin) -> Any:
    """`model` has no adapter. If it is only the language model, it is put back among its towers."""
    name, revision = origin
    with loading(name):
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        if not (paths := published_paths(model, config)):
            return model
        whole = load_weights(name, model.dtype, published_class(config), revision)
        dequantize_model(whole, model.dtype)
    for own, published in paths.items():
        whole.set_submodule(published, model.get_submodule(own))
    whole.config.text_config = model.config  # it may have grown, or been untied
    whole.config.tie_word_embeddings = model.config.tie_word_embeddings
    return whole


def _starts(model: str) -> Iterator[str]:
    """The `model` setting of each stage, latest first."""
    seen = set()
    while model and model not in seen:
        yield model
        seen.add(model)
        model = (earlier_run(model) or {}).get("model", "")
