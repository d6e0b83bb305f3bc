"""What `doctor` returns. The field names are the keys of `--json`."""

from enum import StrEnum

import msgspec


class Level(StrEnum):
    URL = "url"
    HOST = "host"
    GPU = "gpu"
    LAUNCHED = "launched"
    DEEP = "deep"
    EXTRAS = "extras"


class Check(msgspec.Struct, frozen=True):
    """`available` is None if it could not be tried, as without a server."""

    level: Level
    name: str
    available: bool | None
    detail: str
    unlock: str | None = None


class Checkup(msgspec.Struct, frozen=True):
    """`pid` is the root of the server's process tree, if that was found."""

    url: str | None
    pid: int | None
    checks: tuple[Check, ...]
