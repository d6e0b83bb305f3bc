"""One line as each incident of a running watch begins, and one as it ends."""

from collections.abc import Callable
from dataclasses import dataclass

from stallscope.diagnosis.watch.results import QUIET_S, SERVER_DOWN, Incident
from stallscope.run.clock import NS_PER_S, map_wall_clock
from stallscope.units import clock_time, counted, long_duration
from stallscope.workflows.watch.status import Status

_DOWN_ADVICE = "Read the end of its log, and check for an out-of-memory kill."
# A later look at an open segment may move an incident's ends by this much.
_SLACK_S = 1.0

# The cause, and the replica.
_Key = tuple[str, str | None]


@dataclass
class _Open:
    """Stalls that follow each other within `QUIET_S` are announced as one."""

    start_s: float
    end_s: float
    lost_s: float = 0.0
    failed: int = 0


class Announcer:
    def __init__(self, status: Status, announce: Callable[[str], None]) -> None:
        self._status, self._announce = status, announce
        self._open: dict[_Key, _Open] = {}
        self._ended_s: dict[_Key, float] = {}
        self._was_up = False

    def update(self, *, last: bool = False) -> None:
        incidents, until_s = self._status.incidents
        by_key: dict[_Key, list[Incident]] = {}
        for one in sorted(incidents, key=lambda one: one.start_s):
            if one.end_s > self._ended_s.get((one.cause, one.replica), -QUIET_S) + _SLACK_S:
                by_key.setdefault((one.cause, one.replica), []).append(one)
        for key, own in by_key.items():
            self._follow(key, own)
        for key, known in list(self._open.items()):
            quiet_s = until_s - known.end_s
            if key[0] != SERVER_DOWN and quiet_s > (2 * _SLACK_S if last else QUIET_S):
                self._end(key)
        if not last:
            self._follow_outages()

    def _follow(self, key: _Key, incidents: list[Incident]) -> None:
        counted_ones: list[Incident] = []
        for one in incidents:
            if key in self._open and one.start_s > self._open[key].end_s + QUIET_S:
                self._end(key)
                counted_ones = []
            if key not in self._open:
                culprit = f"Culprit: {one.culprit}." if one.culprit else one.evidence
                self._begin(key, one.start_s, f"{culprit} Fix: {one.advice}")
            counted_ones.append(one)
            known = self._open[key]
            known.end_s = max(known.end_s, one.end_s)
            known.lost_s = max(known.lost_s, sum(i.lost_seconds for i in counted_ones))
            known.failed = max(known.failed, sum(i.failed_requests for i in counted_ones))

    def _follow_outages(self) -> None:
        status = self._status
        self._was_up |= (is_up := status.is_up())
        if not self._was_up or not status.server or not status.server.url:
            return
        lost: list[str | None] = list(status.lost_replicas()) if is_up else [None]
        for name in lost:
            if (SERVER_DOWN, name) not in self._open:
                self._begin(
                    (SERVER_DOWN, name),
                    status.elapsed_s,
                    f"It does not answer. Fix: {_DOWN_ADVICE}",
                )
        for key in [key for key in self._open if key[0] == SERVER_DOWN]:
            self._open[key].end_s = status.elapsed_s
            # While no replica answers, those that were lost before are not back.
            if key[1] not in lost and is_up:
                self._end(key)

    def _begin(self, key: _Key, start_s: float, text: str) -> None:
        self._open[key] = _Open(start_s, start_s)
        self._say(start_s, key, f"began. {text}")

    def _end(self, key: _Key) -> None:
        known = self._open.pop(key)
        self._ended_s[key] = known.end_s
        text = f"ended after {long_duration(max(known.end_s - known.start_s, 1))}."
        text += f" Requests lost {known.lost_s:,.1f} s." * bool(known.lost_s)
        self._say(
            known.end_s,
            key,
            text + f" {counted(known.failed, 'request')} failed." * bool(known.failed),
        )

    def _say(self, at_s: float, key: _Key, text: str) -> None:
        started_s = (self._status.started_ns + map_wall_clock().offset_ns) / NS_PER_S
        cause, replica = key
        self._announce(
            f"{clock_time(started_s + at_s)} {cause}{f' on {replica}' * bool(replica)} {text}"
        )
