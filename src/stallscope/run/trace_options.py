"""The options of `trace`, stored in its run so that `report` gives the same result."""

import math
from typing import Annotated

import msgspec

from stallscope.errors import InputError
from stallscope.run.model import ModelShape

MAX_WHAT_IFS = 32

_KINDS = ("no-sync", "graph", "fuse", "faster", "on-time", "prepare-first")
_FORMS = "no-sync[:TEXT], graph, fuse[:TEXT], faster[:TEXT]=FACTOR, on-time:RANK or prepare-first"


class TraceOptions(msgspec.Struct, frozen=True):
    model: ModelShape | None = None
    device: str | None = None
    bytes_per_s: Annotated[float, msgspec.Meta(gt=0)] | None = None
    what_ifs: Annotated[tuple[str, ...], msgspec.Meta(max_length=MAX_WHAT_IFS)] = ()


class WhatIfSpec(msgspec.Struct, frozen=True):
    """One `--what-if`. `text` holds case-insensitive substrings of names, separated by `|`."""

    kind: str
    text: str
    factor: float

    def matches(self, names: list[str]) -> list[bool]:
        parts = [part.strip() for part in self.text.lower().split("|") if part.strip()] or [""]
        return [any(part in name.lower() for part in parts) for name in names]


def parse_what_if(what_if: str) -> WhatIfSpec:
    rest, factor = what_if.strip(), 1.0
    if rest.lower().startswith("faster"):
        rest, _, number = rest.rpartition("=")
        try:
            factor = float(number.lower().removesuffix("x"))
        except ValueError:
            factor = math.nan
        if not factor > 1:
            raise InputError(f"--what-if {what_if} needs a factor above 1, as in faster:gemm=1.5")
    kind, _, text = (part.strip() for part in rest.partition(":"))
    kind = kind.lower()
    if (
        kind not in _KINDS
        or (kind == "on-time" and not text.isdecimal())
        or (kind in ("graph", "prepare-first") and text)
    ):
        raise InputError(f"--what-if takes {_FORMS}, not {what_if!r}")
    return WhatIfSpec(kind, text, factor)
