"""Post-train language models with GRPO, fast, and find out whether it worked."""

from burnish.api import Result, train
from burnish.errors import BurnishError, InputError, RunFailed
from burnish.version import __version__

__all__ = ["BurnishError", "InputError", "Result", "RunFailed", "__version__", "train"]
