"""Gives each state a colour and a hatching, so that neither alone has to tell two apart."""

import itertools
from typing import NamedTuple


class Fill(NamedTuple):
    """`colour` is a variable of the style sheet."""

    colour: str
    hatch: str = "none"

    def __str__(self) -> str:
        return f"fill-{self.colour}-{self.hatch}"


# Paths within a square of 6 by 6.
HATCHES = {
    "none": "",
    "rising": "M-1 1l2-2M0 6l6-6M5 7l2-2",
    "falling": "M-1 5l2 2M0 0l6 6M5-1l2 2",
    "level": "M0 3h6",
    "upright": "M3 0v6",
    "grid": "M0 3h6M3 0v6",
    "cross": "M0 0l6 6M0 6l6-6",
    "dots": "M2.3 3h1.4",
}

# Work is plain and blue. What is lost is hatched.
_FIXED = {
    Fill("blue"): (
        "computing",
        "decode",
        "running",
        "on a CPU",
        "gap",
        "kernel time",
        "kernels",
        "busy",
        "whole answer",
        "step",
        "matmul",
        "whole graph",
        "weights and other tensors",
    ),
    Fill("sky"): ("prefill", "first token", "KV cache", "interval", "start-up", "attention"),
    Fill("green"): ("experts",),
    Fill("yellow"): ("elementwise",),
    Fill("orange"): ("reduction",),
    Fill("red"): ("gather",),
    Fill("purple"): ("collective", "collectives", "transfer"),
    Fill("grey"): ("other",),
    Fill("blue", "dots"): ("others-decode",),
    Fill("sky", "grid"): ("sampling",),
    Fill("pale"): ("host-work", "reserved, not allocated"),
    Fill("pale", "level"): ("copies", "transit", "outside", "host copy"),
    Fill("pale", "upright"): ("kernel-gaps", "device copy"),
    Fill("grey", "falling"): ("profiler",),
    Fill("grey", "dots"): ("unexplained", "client", "unsent"),
    Fill("orange", "upright"): ("queue", "waiting", "in the run queue", "waiting for a rank"),
    Fill("red", "cross"): ("failed", "stall"),
    Fill("blank"): ("no-requests", "no-request", "asleep"),
}
_ALIKE = {
    "others-prefill": "other-prefill",
    "long-prefill": "other-prefill",
    "other_processes": "gpu-shared",
}
_COLOURS = ("red", "yellow", "purple", "green", "orange")
_HATCHED = ("rising", "falling", "grid", "level", "cross", "dots")


class Palette:
    """Of one page. The states that are asked for first get the fills that differ most."""

    def __init__(self) -> None:
        self._fills = {name: fill for fill, names in _FIXED.items() for name in names}
        self._spare = map(Fill, itertools.cycle(_COLOURS), itertools.cycle(_HATCHED))
        self.used: dict[str, Fill] = {}

    def fill(self, name: str) -> Fill:
        """`name` is `STATE` or `PHASE: STATE`. Queueing behind useful work is drawn as waiting."""
        phase, _, state = name.rpartition(": ")
        queued = phase == "queue" and state in ("computing", "host-work")
        if (key := phase if queued else _ALIKE.get(state, state)) not in self._fills:
            self._fills[key] = next(self._spare)
        return self.used.setdefault(name, self._fills[key])

    def ids(self) -> dict[str, str]:
        return {name: str(fill) for name, fill in self.used.items()}
