"""What `watch` returns. The field names are the keys of `--json`."""

import msgspec

from stallscope.diagnosis.results import Diagnosis
from stallscope.diagnosis.watch.history import History
from stallscope.timeline.gauges.timeline import Basis

# Incidents in which requests got no answer, so that no time of theirs is counted.
FAILED_REQUESTS, SERVER_DOWN = "failed-requests", "server-down"
# Trouble that stays away for so long is over.
QUIET_S = 10.0


class Incident(msgspec.Struct, frozen=True):
    """A stall of the engine, or a slow period. `cause` may be `unexplained`, or one of the above.

    `detail` is the run that holds its worst part, while a watch keeps that. In a history,
    `slowdown` is its requests' time over their normal time, and `traffic` its tokens a second over
    the usual. `replica` is the one of its `replicas` on which it cost most. In a watch,
    `engine_lost_s` is the part of `duration_s` that the engine lost.
    """

    start_s: float
    duration_s: float
    lost_seconds: float
    cause: str
    evidence: str
    segment: int = 0
    time: str = ""
    detail: str | None = None
    culprit: str | None = None
    advice: str = ""
    slowdown: float | None = None
    traffic: float | None = None
    replica: str | None = None
    replicas: tuple[str, ...] = ()
    failed_requests: int = 0
    engine_lost_s: float = 0.0

    @property
    def end_s(self) -> float:
        return self.start_s + self.duration_s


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
    # `started`, to a fraction of a second.
    started_unix_s: float = 0.0


class WatchDiagnosis(Diagnosis, frozen=True, kw_only=True):
    """Shares and speedups are of `basis`. `incidents` has the costliest, in the order of time."""

    basis: Basis
    coverage: Coverage
    incidents: tuple[Incident, ...]
    history: History
