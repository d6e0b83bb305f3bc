"""How an engine's own profiler is switched on, and where it writes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Profiler:
    start_route: str
    stop_route: str
    # What to start the engine with, for advice.
    enable: str
    # The folder that the engine's command line names.
    folder: Callable[[Sequence[str]], str | None]
    # What to add to a command so that it writes to a folder: nothing, if it is another program's.
    flags: Callable[[Sequence[str], str], list[str]]
