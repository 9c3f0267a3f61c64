"""Opens a run's trained weights."""

from burnish.model.loading import Source, open_source
from burnish.results.saved_run import SavedRun
from burnish.training.setup import check_start


def open_trained(run: SavedRun) -> Source:
    """An adapter is only right for the weights that it was trained on, wherever those are now."""
    if not run.config.lora:
        return open_source(str(run.weights))
    start = open_source(run.config.model)
    check_start(start, run.recorded)
    return open_source(str(run.weights), start.base)
