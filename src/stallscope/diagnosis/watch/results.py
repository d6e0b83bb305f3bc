"""What `watch` returns. The field names are the keys of `--json`."""

import msgspec

from stallscope.diagnosis.results import Diagnosis
from stallscope.diagnosis.watch.history import History
from stallscope.timeline.gauges.timeline import Basis


class Incident(msgspec.Struct, frozen=True):
    """A stall of the engine. `cause` may be `unexplained`.

    `detail` is the run that holds its worst part, while that is kept.
    """

    start_s: float
    duration_s: float
    lost_seconds: float
    cause: str
    evidence: str
    segment: int
    time: str = ""
    detail: str | None = None
    replica: str | None = None


class Coverage(msgspec.Struct, frozen=True):
    started: str
    watched_s: float
    busy_s: float
    unreachable_s: float
    restarts: int
    counter_resets: int
    segments: int
    segments_kept: int
    incidents: int


class WatchDiagnosis(Diagnosis, frozen=True, kw_only=True):
    """Shares and speedups are of `basis`. `incidents` has the costliest, in the order of time."""

    basis: Basis
    coverage: Coverage
    incidents: tuple[Incident, ...]
    history: History
