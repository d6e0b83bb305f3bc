"""What the results of a live run and of a trace have in common."""

import msgspec


class RuledOut(msgspec.Struct, frozen=True):
    cause: str
    reason: str


class Limit(msgspec.Struct, frozen=True):
    """What bounds a program that has nothing left to fix."""

    kind: str
    evidence: str


def duration(seconds: float) -> str:
    if seconds < 0.9995e-3:
        return f"{seconds * 1e6:.3g} us"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:,.2f} s"
