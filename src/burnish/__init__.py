"""Post-train language models fast, and find out whether it worked."""

from importlib import import_module
from typing import TYPE_CHECKING

from burnish.errors import BurnishError, InputError, RunFailed
from burnish.version import __version__

if TYPE_CHECKING:
    from burnish.api import Result, chat, check, evaluate, export, generate, init, sweep, train
    from burnish.core.sequences import TokenSequence, Trajectory
    from burnish.doctor.api import convert, diagnose, report
    from burnish.doctor.findings import Diagnosis, Finding
    from burnish.doctor.fit import Fit
    from burnish.doctor.preflight import Preflight
    from burnish.doctor_callback import DoctorCallback
    from burnish.results.comparison import Comparison
    from burnish.results.sweep import Sweep
    from burnish.training.own_loop import Learner
else:
    # The first import of the package export/ binds its name here, which would hide the function.
    import_module("burnish.export")
    globals().pop("export", None)

    def __getattr__(name: str) -> object:
        """Each name is imported on first use, so that `burnish doctor` loads nothing that trains."""
        homes = (
            ("doctor.findings", "doctor.api", "core.sequences", "api", "doctor_callback", "training.own_loop")
            if name in __all__
            else ()
        )
        for home in homes:
            if hasattr(module := import_module(f"burnish.{home}"), name):
                return getattr(module, name)
        raise AttributeError(f"module 'burnish' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "BurnishError",
    "Comparison",
    "Diagnosis",
    "DoctorCallback",
    "Finding",
    "Fit",
    "InputError",
    "Learner",
    "Preflight",
    "Result",
    "RunFailed",
    "Sweep",
    "TokenSequence",
    "Trajectory",
    "__version__",
    "chat",
    "check",
    "convert",
    "diagnose",
    "evaluate",
    "export",
    "generate",
    "init",
    "report",
    "sweep",
    "train",
]
