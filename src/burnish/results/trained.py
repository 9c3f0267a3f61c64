"""Opens the weights that a run trained, or began from."""

from dataclasses import replace

from burnish.model.loading.source import Source, open_source
from burnish.results.saved_run import SavedRun
from burnish.results.subjects import Subject
from burnish.training.build import check_start


def open_trained(run: SavedRun) -> Source:
    """An adapter is only right for the weights that it was trained on, wherever those are now."""
    if not run.config.lora:
        return open_source(str(run.weights))
    start = _open_start(run)
    trained = replace(open_source(str(run.weights), start.base), quantization=start.quantization)
    if start.stored and trained.stored and trained.stored.tensors.keys() < start.stored.tensors.keys():
        # Earlier versions trained with the starting adapter's embeddings, but did not save them again.
        whole = replace(trained.stored, tensors=start.stored.tensors | trained.stored.tensors)
        return replace(trained, stored=whole)
    return trained


def open_weights(subject: Subject) -> Source:
    if (run := subject.run) is None:
        return open_source(subject.config.model, quantize=subject.config.quantize)
    if not subject.is_start:
        return open_trained(run)
    return replace(_open_start(run), stop_ids=run.recorded["stop_ids"])


def _open_start(run: SavedRun) -> Source:
    """With the run's own tokenizer, which has its template."""
    start = open_source(run.config.model, tokenizer=run.weights, quantize=run.config.quantize)
    check_start(start, run.recorded)
    return start
