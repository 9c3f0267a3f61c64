"""Opens a run's trained weights."""

from dataclasses import replace

from burnish.model.loading.source import Source, open_source
from burnish.results.saved_run import SavedRun
from burnish.training.build import check_start


def open_trained(run: SavedRun) -> Source:
    """An adapter is only right for the weights that it was trained on, wherever those are now."""
    if not run.config.lora:
        return open_source(str(run.weights))
    start = open_source(run.config.model, tokenizer=run.weights)
    check_start(start, run.recorded)
    trained = open_source(str(run.weights), start.base)
    if start.stored and trained.stored and trained.stored.tensors.keys() < start.stored.tensors.keys():
        # Earlier versions trained with the starting adapter's embeddings, but did not save them again.
        whole = replace(trained.stored, tensors=start.stored.tensors | trained.stored.tensors)
        return replace(trained, stored=whole)
    return trained
