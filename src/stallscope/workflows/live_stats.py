"""The live view's figures, computed from the load's rows alone.

So it knows only what the client sees, and leaves the engine's states to the analysis.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from stallscope.engines.engine import Signal
from stallscope.run.clock import NS_PER_S, now_ns
from stallscope.run.manifest import Stage
from stallscope.run.tables import UNKNOWN, Chunk, Emit, Metric, Outcome, Purpose, Request, Row
from stallscope.units import counted

_CLIENT = "client"
# A client cannot tell these apart, unless the server times its prefill.
_BEFORE_PREFILL = "outside or queue"
_PREFILL = "prefill"
_BEFORE_TOKENS = "outside, queue or prefill"
_DECODE = "decode"
_UNSTREAMED = "outside, queue or running"
_PHASES = (_CLIENT, _BEFORE_PREFILL, _PREFILL, _BEFORE_TOKENS, _DECODE, _UNSTREAMED)

_FRESH_NS = 3 * NS_PER_S


class PhaseTime(NamedTuple):
    phase: str
    seconds: float
    state: str = ""


class LiveStats:
    """A `progress` callback that `record` also gives the stages and the rows."""

    def __init__(self, show: Callable[[str, Sequence[PhaseTime]], None]) -> None:
        self._show = show
        self._title = ""
        self._stage: Stage | None = None
        self._begun_ns = self._ended = self._ended_before = self._reported = 0
        self._open: dict[int, Request] = {}
        self._first_ns: dict[int, int] = {}
        self._waiting: dict[str, Metric] = {}
        self._spent_ns: dict[str, int] = defaultdict(int)
        # With several load processes, each has a thread here.
        self._lock = threading.Lock()

    def __call__(self, ok: int, failed: int) -> None:
        self._reported = ok + failed
        parts = self._progress(self._stage, failed) if self._stage else ()
        status = ": ".join(filter(None, (self._title, ", ".join(parts))))
        self._show(status, self._budget())

    def begin(self, title: str, stage: Stage | None = None) -> None:
        self._title, self._stage = title, stage
        self._begun_ns, self._ended_before = now_ns(), max(self._ended, self._reported)

    def tap(self, emit: Emit) -> Emit:
        note_first = self._first_ns.setdefault

        def tapped(row: Row) -> None:
            emit(row)
            if type(row) is Chunk:
                note_first(row.request, row.time_ns)
            elif type(row) is Request and row.purpose == Purpose.LOAD:
                self._open[row.request] = row
            elif type(row) is Outcome:
                self._end(row)
            elif type(row) is Metric and row.name == Signal.WAITING:
                self._waiting[row.engine] = row

        return tapped

    def _end(self, outcome: Outcome) -> None:
        request = self._open.pop(outcome.request, None)
        first_ns = self._first_ns.pop(outcome.request, outcome.end_ns)
        if request is None:
            return
        with self._lock:
            self._ended += 1
            if not outcome.failure:
                _add_phases(
                    self._spent_ns, request, first_ns, outcome.end_ns, outcome.server_prefill_ns
                )

    def _progress(self, stage: Stage, failed: int) -> Iterator[str]:
        # The rows of a cluster's workers do not pass here.
        done = max(self._ended, self._reported) - self._ended_before
        so_far = f"{done:,} of " if stage.requests else ""
        yield f"{so_far}{counted(stage.requests or done, 'request')} done"
        if stage.duration_s:
            left_s = stage.duration_s - (now_ns() - self._begun_ns) / NS_PER_S
            yield f"{math.ceil(left_s):,} s left" if left_s > 0 else "waiting for the last"
        yield f"{failed:,} failed"
        if self._open or self._ended:
            yield f"{len(self._open):,} in flight"
        rows = self._waiting.copy().values()
        if (waiting := sum(r.value for r in rows if now_ns() - r.time_ns < _FRESH_NS)) >= 1:
            yield f"{waiting:,.0f} in the engine's queue"

    def _budget(self) -> list[PhaseTime]:
        """Of the requests that succeeded, like the result's. Until one has, of those in flight."""
        with self._lock:
            spent_ns = self._spent_ns.copy()
        if not spent_ns:
            until_ns = now_ns()
            for number, request in self._open.copy().items():
                _add_phases(
                    spent_ns, request, self._first_ns.get(number, until_ns), until_ns, UNKNOWN
                )
        return [PhaseTime(name, spent_ns[name] / NS_PER_S) for name in _PHASES if spent_ns[name]]


def _add_phases(
    spent_ns: dict[str, int], request: Request, first_ns: int, end_ns: int, prefill_ns: int
) -> None:
    spent_ns[_CLIENT] += max(request.sent_ns - request.scheduled_ns, 0)
    before_ns = max(first_ns - request.sent_ns, 0)
    if not request.streamed:
        spent_ns[_UNSTREAMED] += before_ns
    elif prefill_ns < 0:
        spent_ns[_BEFORE_TOKENS] += before_ns
    else:
        spent_ns[_PREFILL] += min(prefill_ns, before_ns)
        spent_ns[_BEFORE_PREFILL] += max(before_ns - prefill_ns, 0)
    spent_ns[_DECODE] += max(end_ns - first_ns, 0)
