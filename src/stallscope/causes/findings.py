"""What the results of a live run and of a trace have in common."""

import msgspec


class RuledOut(msgspec.Struct, frozen=True):
    cause: str
    reason: str


class Limit(msgspec.Struct, frozen=True):
    """What bounds a program that has nothing left to fix."""

    kind: str
    evidence: str
