"""A trace on the page's timeline, as it was traced: steps, kernels, idle gaps and the host."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from stallscope.diagnosis.overview.lanes import MOST_ROWS, Axis, Lane, peaks, side_by_side
from stallscope.diagnosis.overview.moments import Moment
from stallscope.diagnosis.overview.view import TimelineView
from stallscope.signals.series import Floats, Intervals, Ints, Total, groups
from stallscope.timeline.trace.assembly import Rank
from stallscope.timeline.trace.events import Codes
from stallscope.timeline.trace.gaps import Reason, long_gaps
from stallscope.timeline.trace.names import Family, label_of
from stallscope.timeline.trace.steps import Phase
from stallscope.units import duration
from stallscope.whatif.graph.analysis import TraceAnalysis
from stallscope.whatif.graph.replay import Change, Path

# In one lane, over all its ranks.
_MOST_EVENTS = 16_000
# A shorter gap is the device's own step from one kernel to the next.
_LEAST_GAP_S = 5e-6
_NAME_CHARACTERS = 60
_PARTS_WITHOUT_STEPS = 20
_FAMILIES = [family.name.lower().replace("_", " ") for family in Family]


def trace_view(trace: TraceAnalysis, fixes: Mapping[str, Change]) -> TimelineView | None:
    """`fixes` are by cause. Of many ranks, those that waited least are drawn: the late ones."""
    collectives, ranks = trace.model.collectives, trace.ranks
    waited_s = np.bincount(collectives.process, collectives.waiting_s, len(ranks))
    shown = np.sort(waited_s.argsort(kind="stable")[:MOST_ROWS]).tolist()
    ends_s = np.concatenate([_ends_s(ranks[place]) for place in shown])
    axis = Axis(float(ends_s.min()), float(ends_s.max()), digits=7)
    if not axis.length_s > 0:
        return None
    moments = dict(_moments(axis, trace, fixes))
    drawer = _Drawer(axis, _MOST_EVENTS // len(shown), list(moments.values()))
    own = {}
    for place in shown:
        rank, exchanges = ranks[place], collectives.where(collectives.process == place)
        name = f"rank {rank.process.rank}"
        name += f", pid {rank.process.pid}" * (name in own)
        own[name] = [
            drawer.steps(rank),
            *(drawer.device(rank) if len(rank.process.operations) else ()),
            drawer.exchanges(exchanges, exchanges.waiting_s),
            drawer.host(rank),
        ]
    lanes = side_by_side(own, len(ranks), "rank") if len(ranks) > 1 else own.popitem()[1]
    drawn = [lane for lane in lanes if lane.is_drawn]
    return TimelineView(axis.length_s, drawn, moments, origin_s=axis.from_s, finest_s=1e-5)


def _ends_s(rank: Rank) -> Floats:
    operations, host_s = rank.process.operations, rank.host.time_s
    if not len(operations):
        return host_s[[0, -1]]
    # What the host does after the last kernel is mostly the profiler's stop.
    return np.array([min(operations.start_s.min(), host_s[0]), operations.end_s.max()])


def _moments(
    axis: Axis, trace: TraceAnalysis, fixes: Mapping[str, Change]
) -> Iterator[tuple[str, Moment]]:
    """The step in which each fix takes most off the critical path."""
    steps, times_s = trace.ranks[0].steps, trace.model.graph.nodes.time_s
    even = np.linspace(axis.from_s, axis.until_s, _PARTS_WITHOUT_STEPS)
    edges = axis.inner(steps.start_s if len(steps) > 1 else even)
    part = edges[1:-1].searchsorted(times_s)

    def on_path_s(path: Path) -> Floats:
        return np.bincount(part, path.lag_s + path.work_s, len(edges) - 1).astype(float)

    for cause, change in fixes.items():
        saved_s = on_path_s(trace.critical) - on_path_s(trace.path(change))
        if saved_s[worst := saved_s.argmax()] > 0:
            start_s, end_s = axis.place(edges[worst : worst + 2])
            yield cause, Moment(start_s, end_s)


class _Drawer:
    """A lane has `most` events. Of more, it has the longest at each time, and a few stretches in
    full: from each moment on, or else from the middle.
    """

    def __init__(self, axis: Axis, most: int, moments: Sequence[Moment]) -> None:
        self._axis, self._most = axis, most
        starts_s = {moment.start_s for moment in moments} or {axis.length_s / 2}
        self._in_full_s = sorted(axis.from_s + start_s for start_s in starts_s)

    def steps(self, rank: Rank) -> Lane:
        steps = rank.steps
        spans = Intervals(steps.start_s, np.append(steps.start_s[1:], rank.host.time_s[-1]))
        spans = spans.where(np.full(len(spans), steps.source is not None))
        phases = [phase.label for phase in Phase]
        return self._events("Steps on the host", spans, steps.phase, phases, "step {}".format)

    def device(self, rank: Rank) -> Iterator[Lane]:
        operations = rank.process.operations
        starts_s, ends_s, reasons = long_gaps(rank, _LEAST_GAP_S)
        gaps = Intervals(starts_s, ends_s)
        names, reason = np.unique(np.array(reasons, str), return_inverse=True)
        idle = [f"idle: {name}" for name in names]
        yield self._busy_and_idle(rank, gaps, {idle[n]: own for n, own in groups(reason).items()})
        labels = [label_of(name)[:_NAME_CHARACTERS] for name in operations.names]
        moving = operations.are(Family.COLLECTIVE, Family.HOST_COPY, Family.DEVICE_COPY)
        for title, chosen in (("Kernels", ~moving), ("Copies and collectives", moving)):
            spans = Intervals(operations.start_s[chosen], operations.end_s[chosen])
            family, name = operations.family[chosen], operations.name[chosen]
            yield self._events(title, spans, family, _FAMILIES, _named(labels, name), flat=True)
        lost = names[reason] != Reason.NO_REQUEST.label
        yield self._events("Idle gaps", gaps.where(lost), reason[lost], idle)

    def exchanges(self, spans: Intervals, waiting_s: Floats) -> Lane:
        met_s = spans.start_s + waiting_s
        parts = Intervals(np.append(spans.start_s, met_s), np.append(met_s, spans.end_s))
        kinds, kept = np.repeat([0, 1], len(spans)), parts.length_s > 0
        names = ("waiting for a rank", "transfer")
        return self._events("Communication", parts.where(kept), kinds[kept], names, flat=True)

    def host(self, rank: Rank) -> Lane:
        host, axis = rank.host, self._axis
        amounts_s = {
            Reason.LAUNCHING: host.dispatch_s - host.profiler_s,
            Reason.HOST_WORK: host.other_s * (~host.loading & ~host.idle),
            Reason.INPUT: host.other_s * host.loading,
            Reason.PROFILER: host.profiler_s,
        }
        edges = axis.edges(host.time_s, np.diff(host.time_s))
        seconds = {
            part.label: Total(host.time_s, np.cumsum(each, dtype=float)).per_slice(edges)
            for part, each in amounts_s.items()
        }
        stack = axis.percentages(edges, seconds)
        return Lane("Host time", "%", top=100, stack=stack, note="it waits in the rest")

    def _busy_and_idle(self, rank: Rank, gaps: Intervals, idle: Mapping[str, Ints]) -> Lane:
        """The mean of its devices."""
        operations, axis = rank.process.operations, self._axis
        exact = np.unique(np.concatenate([gaps.start_s, gaps.end_s, [operations.start_s.min()]]))
        edges, devices = axis.edges(exact, gaps.covered().per_slice(exact)), set(operations.device)
        spans = Intervals(operations.start_s, operations.end_s)
        busy_s = [spans.where(operations.device == d).covered().per_slice(edges) for d in devices]
        seconds = {"busy": np.mean(busy_s, axis=0)} | {
            name: gaps.where(own).level().integral().per_slice(edges) / len(devices)
            for name, own in idle.items()
        }
        stack = axis.percentages(edges, seconds)
        return Lane("GPU time", "%", top=100, stack=stack, note="a gap has its main reason")

    def _events(
        self,
        title: str,
        spans: Intervals,
        kinds: Codes,
        names: Sequence[str],
        note: Callable[[int], str] | None = None,
        *,
        flat: bool = False,
    ) -> Lane:
        kept = self._thinned(spans)
        kept = kept[spans.start_s[kept] < self._axis.until_s]
        spikes = [
            self._axis.spikes(names[kind], spans.where(own), list(map(note, own)) if note else ())
            for kind, places in groups(kinds[kept]).items()
            for own in [kept[places]]
        ]
        cut = f"{len(kept):,} of {len(spans):,}: the longest at each time, and a stretch in full"
        cut += f" from {', '.join(map(duration, self._in_full_s))}"
        unit = "" if flat else "ms"
        return Lane(title, unit, spikes=spikes, note=cut * (len(spans) > self._most), flat=flat)

    def _thinned(self, spans: Intervals) -> Ints:
        if len(spans) <= self._most:
            return np.arange(len(spans))
        order, each = spans.start_s.argsort(), self._most // 2 // len(self._in_full_s)
        firsts = spans.start_s[order].searchsorted(self._in_full_s)
        longest = peaks(self._axis.bins(spans.start_s, self._most // 2), spans.length_s)
        return np.unique(np.concatenate([longest, *(order[n : n + each] for n in firsts)]))


def _named(labels: Sequence[str], codes: Codes) -> Callable[[int], str]:
    return lambda place: labels[codes[place]]
