"""What the results of a live run and of a trace have in common."""

from enum import StrEnum

import msgspec

from stallscope.causes.base.registry import CAUSES
from stallscope.run.experiment import Change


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


class FloorDistance(msgspec.Struct, frozen=True):
    """The usual decode step, and the least that the device's bandwidth and peak allow for it."""

    step_ms: float
    floor_ms: float


def pointer(cause: str) -> str:
    """From the root of the repository, and of the installed package."""
    return f"docs/causes.md#{cause}"


class BaseFinding(msgspec.Struct, frozen=True, kw_only=True):
    """What every kind of finding has. `docs` follows from `cause`."""

    cause: str
    lost_share: float
    evidence: str
    advice: str
    docs: str = ""
    gain_source: GainSource = GainSource.MODELLED
    assumptions: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "docs", pointer(self.cause))


class SpeedupFinding(BaseFinding, frozen=True, kw_only=True):
    predicted_speedup: float
    predicted_speedup_low: float
    predicted_speedup_high: float
    speedup_after_other_fixes: float
    culprit: str | None = None


def about(cause: str) -> str:
    """A finding's last line."""
    summary = f"{CAUSES[cause].summary} " if cause in CAUSES else ""
    return f"About {cause}: {summary}See {pointer(cause)}"


class Remedy(msgspec.Struct, frozen=True):
    """Other values of one setting, each worth a trial. `plan` is the file that tests them."""

    cause: str
    changes: tuple[Change, ...]
    predicted_speedup: float
    metric: str = "e2e_ms"
    plan: str | None = None
    # Whether that file has the server's command.
    has_command: bool = False
