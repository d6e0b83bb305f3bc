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
    # The flags that make a command write to a folder. Empty if the command is not this engine's.
    flags: Callable[[Sequence[str], str], list[str]]
