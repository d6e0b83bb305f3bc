"""Turns columns into trace events, a block at a time, so that no whole trace is in memory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, repeat
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from stallscope.report.plain import printable
from stallscope.signals.packing import Lanes, NestingLanes
from stallscope.signals.series import Floats, Ints

_BLOCK_ROWS = 2**13

Column = NDArray[Any]


class Event(msgspec.Struct, omit_defaults=True, gc=False):
    """Times are microseconds. An arrow leads from `flow_out` to `flow_in` of one `bind_id`."""

    ph: str
    name: str
    pid: int
    tid: int | None = None
    ts: float | None = None
    dur: float | None = None
    cat: str = ""
    args: dict[str, object] | None = None
    bind_id: int = 0
    flow_out: bool = False
    flow_in: bool = False


Blocks = Iterator[list[Event]]


@dataclass(frozen=True)
class Slices:
    """`kind` is the category to query by. `arrows` number those that leave, or if negative end."""

    kind: Column | str
    name: Column | Sequence[str] | str
    start_ns: Ints
    end_ns: Ints
    details: Mapping[str, Column] = field(default_factory=dict)
    arrows: Ints | None = None

    @cached_property
    def texts(self) -> list[Column]:
        """The kind and the name of each."""
        columns = (np.asarray(text, object) for text in (self.kind, self.name))
        return [np.broadcast_to(column, len(self.start_ns)) for column in columns]

    def where(self, rows: Ints) -> "Slices":
        details = {key: column[rows] for key, column in self.details.items()}
        span_ns = self.start_ns[rows], self.end_ns[rows]
        arrows = None if self.arrows is None else self.arrows[rows]
        kinds, names = self.texts
        return Slices(kinds[rows], names[rows], *span_ns, details, arrows)


class Trace:
    """A group is drawn as a process, and each lane of a track as one of its threads."""

    def __init__(self, origin_ns: int) -> None:
        self._origin_ns, self._ids = origin_ns, count(1)
        self._groups: dict[str, int] = {}
        self._lanes: dict[tuple[str, str], tuple[Lanes, list[int]]] = {}
        self._labels: list[Event] = []

    def track(self, group: str, track: str, slices: Slices, *, nesting: bool = False) -> Blocks:
        return self.draw(group, self.lanes(group, track, slices, nesting=nesting), slices)

    def lanes(self, group: str, track: str, slices: Slices, *, nesting: bool = False) -> Ints:
        """The thread that each slice goes to. Perfetto drops one that half overlaps another."""
        new = NestingLanes() if nesting else Lanes()
        lanes, tids = self._lanes.setdefault((group, track), (new, []))
        placed = lanes.place(*self._span_ns(slices))
        for lane in range(len(tids), placed.max(initial=-1) + 1):
            pid = self._pid(group)
            tids.append(next(self._ids))
            self._label("thread", pid, tids[-1], f"{track} ({lane + 1})" if lane else track)
        return np.array(tids, np.int64)[placed]

    def draw(self, group: str, tids: Ints, slices: Slices) -> Blocks:
        """Of slices that begin together, the one around the others must be drawn first."""
        start_ns, end_ns = self._span_ns(slices)
        order, (kinds, names) = np.lexsort((-end_ns, start_ns)), slices.texts
        for first in range(0, len(order), _BLOCK_ROWS):
            rows, pid = order[first : first + _BLOCK_ROWS], self._pid(group)
            times_us = np.array([start_ns[rows], end_ns[rows] - start_ns[rows]]) / 1000
            columns = names[rows].tolist(), repeat(pid), tids[rows].tolist(), *times_us.tolist()
            details = _details(slices.details, rows)
            events = list(map(Event, repeat("X"), *columns, kinds[rows].tolist(), details))
            if slices.arrows is not None:
                _bind(events, slices.arrows[rows])
            yield events

    def counter(self, group: str, name: str, unit: str, time_ns: Ints, values: Floats) -> Blocks:
        """Each value holds from its time on. Repeats are left out."""
        kept = np.diff(values := values.round(3), prepend=np.nan) != 0
        kept[-1:] = True
        kept &= np.isfinite(values)
        times_us, values = (time_ns[kept] - self._origin_ns).clip(min=0) / 1000, values[kept]
        for first in range(0, len(values), _BLOCK_ROWS):
            rows, pid = slice(first, first + _BLOCK_ROWS), self._pid(group)
            samples = zip(times_us[rows].tolist(), values[rows].tolist(), strict=True)
            yield [Event("C", name, pid, ts=ts, args={unit: value}) for ts, value in samples]

    def json(self, blocks: Iterable[list[Event]], about: Mapping[str, object]) -> Iterator[bytes]:
        yield b'{"traceEvents":[\n'
        for block in filter(None, blocks):
            yield msgspec.json.encode(block)[1:-1] + b",\n"
        ending = {"displayTimeUnit": "ns", "otherData": about}
        yield (
            msgspec.json.encode(self._labels)[1:] + b",\n" + msgspec.json.encode(ending)[1:] + b"\n"
        )

    def _span_ns(self, slices: Slices) -> tuple[Ints, Ints]:
        start_ns = (slices.start_ns - self._origin_ns).clip(min=0)
        return start_ns, np.maximum(slices.end_ns - self._origin_ns, start_ns)

    def _pid(self, group: str) -> int:
        if group not in self._groups:
            self._groups[group] = pid = next(self._ids)
            self._label("process", pid, None, group)
        return self._groups[group]

    def _label(self, of: str, pid: int, tid: int | None, name: str) -> None:
        self._labels += [
            Event("M", f"{of}_name", pid, tid, args={"name": printable(name)}),
            Event("M", f"{of}_sort_index", pid, tid, args={"sort_index": tid or pid}),
        ]


def _details(columns: Mapping[str, Column], rows: Ints) -> Iterator[dict[str, object] | None]:
    """Without what is empty, or NaN, which differs from itself."""
    if not columns:
        return repeat(None)
    records = zip(*(column[rows].tolist() for column in columns.values()), strict=True)
    return (
        {key: v for key, v in zip(columns, record, strict=True) if v != "" and v == v}
        for record in records
    )


def _bind(events: list[Event], arrows: Ints) -> None:
    for row in np.flatnonzero(arrows).tolist():
        event, arrow = events[row], int(arrows[row])
        event.bind_id, event.flow_out, event.flow_in = abs(arrow), arrow > 0, arrow < 0
