"""Post-train language models with GRPO, DPO and SFT, fast, and find out whether it worked."""

from burnish.api import Result, chat, evaluate, export, init, train
from burnish.errors import BurnishError, InputError, RunFailed
from burnish.results.comparison import Comparison
from burnish.version import __version__

__all__ = [
    "BurnishError",
    "Comparison",
    "InputError",
    "Result",
    "RunFailed",
    "__version__",
    "chat",
    "evaluate",
    "export",
    "init",
    "train",
]
