"""Says where a slow LLM server's time went, why, and what a fix would gain.

The names in `__all__` are the public API. Each is imported on first use, so that the command
starts quickly.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stallscope.analysis.floors import Roofline
    from stallscope.causes.results import Diagnosis, Finding, Measurement
    from stallscope.causes.trace.results import TraceDiagnosis
    from stallscope.errors import InputError, Interrupted, ServerError, StallscopeError
    from stallscope.load.options import Load
    from stallscope.version import __version__ as __version__
    from stallscope.workflows.api import analyse, bench, diagnose
    from stallscope.workflows.roofline import roofline
    from stallscope.workflows.tracing import trace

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
    "TraceDiagnosis",
    "analyse",
    "bench",
    "diagnose",
    "roofline",
    "trace",
]

_HOMES = {
    "analysis.floors": ("Roofline",),
    "causes.results": ("Diagnosis", "Finding", "Measurement"),
    "causes.trace.results": ("TraceDiagnosis",),
    "errors": ("InputError", "Interrupted", "ServerError", "StallscopeError"),
    "load.options": ("Load",),
    "version": ("__version__",),
    "workflows.api": ("analyse", "bench", "diagnose"),
    "workflows.roofline": ("roofline",),
    "workflows.tracing": ("trace",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"stallscope.{home}"), name)
        raise AttributeError(f"module 'stallscope' has no attribute {name!r}")
