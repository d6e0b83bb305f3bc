"""Says where a slow LLM server's time went, why, and what a fix would gain.

The names in `__all__` are the public API. Each is imported on first use, so that the command
starts quickly.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stallscope.analysis.floors import Roofline
    from stallscope.causes.results import Diagnosis, Finding, Measurement
    from stallscope.errors import InputError, Interrupted, ServerError, StallscopeError
    from stallscope.load.options import Load
    from stallscope.workflows.api import analyse, bench, diagnose
    from stallscope.workflows.roofline import roofline

__version__ = "0.1.0"

__all__ = [
    "Diagnosis",
    "Finding",
    "InputError",
    "Interrupted",
    "Load",
    "Measurement",
    "Roofline",
    "ServerError",
    "StallscopeError",
    "analyse",
    "bench",
    "diagnose",
    "roofline",
]

_HOMES = ("errors", "load.options", "workflows.api", "workflows.roofline", "causes.results")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in __all__:
            for home in _HOMES:
                if hasattr(module := importlib.import_module(f"stallscope.{home}"), name):
                    return getattr(module, name)
        raise AttributeError(f"module 'stallscope' has no attribute {name!r}")
