"""What the results of a live run and of a trace have in common."""

from enum import StrEnum

import msgspec


class GainSource(StrEnum):
    """A trial measured it, a replay of timed losses gave it, or a constant sets the loss."""

    MEASURED = "measured"
    MODELLED = "modelled"
    ASSUMED = "assumed"


class RuledOut(msgspec.Struct, frozen=True):
    cause: str
    reason: str


class Limit(msgspec.Struct, frozen=True):
    """What bounds a program that has nothing left to fix."""

    kind: str
    evidence: str


def pointer(cause: str) -> str:
    return f"docs/causes.md#{cause}"


class Documented(msgspec.Struct, frozen=True):
    """A finding, whose field `docs` follows from its `cause`."""

    cause: str

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "docs", pointer(self.cause))


def duration(seconds: float) -> str:
    if seconds < 0.9995e-3:
        return f"{seconds * 1e6:.3g} us"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:,.2f} s"


def size(size_bytes: float) -> str:
    unit, name = (1e9, "GB") if size_bytes >= 0.9995e9 else (1e6, "MB")
    return f"{size_bytes / unit:.3g} {name}" if size_bytes >= 1e4 else f"{size_bytes:,.0f} bytes"
