"""The trace of a run that stallscope recorded: a load, or the segments of a watch."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from stallscope.diagnosis.load.analysis import Analysis
from stallscope.diagnosis.watch.results import Incident
from stallscope.exports.perfetto.counters import counter_events
from stallscope.exports.perfetto.engine import engine_events, other_sequence_events
from stallscope.exports.perfetto.events import Blocks, Trace
from stallscope.exports.perfetto.requests import request_events
from stallscope.exports.perfetto.states import stall_events, stretch_events, timeline_events
from stallscope.exports.perfetto.threads import thread_events
from stallscope.exports.request_phases import run_ns
from stallscope.run.reader import Run
from stallscope.signals.gpus import find_gpu_neighbours
from stallscope.signals.metrics import Metrics
from stallscope.timeline.sources.gauges import segment_edges
from stallscope.timeline.sources.watch import watch_timeline


def load_trace(analysis: Analysis) -> Iterator[bytes]:
    trace, about = _new_trace(analysis.run)
    return trace.json(_load_events(trace, analysis.run, analysis), about)


def watch_trace(
    first: Run, later: Iterable[Run], started_ns: int, incidents: Sequence[Incident]
) -> Iterator[bytes]:
    """Of a watch's segments. `started_ns` is what the incidents' times count from."""
    trace, about = _new_trace(first)
    since_s = (first.manifest.started_ns - started_ns) / 1e9
    stalls = [i for i in incidents if i.end_s > since_s and not i.failed_requests]
    events = (block for run in chain([first], later) for block in _segment_events(trace, run))
    return trace.json(chain(stall_events(trace, started_ns, stalls), events), about)


def _new_trace(run: Run) -> tuple[Trace, dict[str, object]]:
    """Perfetto drops what lies before time zero, and the probe's rows may precede the run."""
    manifest = run.manifest
    starts = (kind for kind, table in run.tables.items() if "start_ns" in table.column_names)
    origin_ns = min(
        int(run.column(kind, "start_ns").min(initial=manifest.started_ns)) for kind in starts
    )
    unix_ns = origin_ns + manifest.wall_clock.offset_ns
    return Trace(origin_ns), {"zero_run_ns": str(origin_ns), "zero_unix_ns": str(unix_ns)}


def _load_events(trace: Trace, run: Run, analysis: Analysis) -> Blocks:
    stalls, seen = analysis.diagnose().stalls, analysis.seen
    yield from request_events(trace, run, analysis.sent, analysis.streams, seen)
    if seen:
        yield from other_sequence_events(trace, run, seen.probed) if seen.probed else ()
        began_ns = int(run_ns(run, seen.timeline.requests.scheduled_s).min())
        yield from stall_events(trace, began_ns, stalls)
        yield from timeline_events(trace, run, seen.timeline)
    yield from _table_events(trace, run)


def _segment_events(trace: Trace, run: Run) -> Blocks:
    neighbours = find_gpu_neighbours(run, 0, segment_edges(run)[-1])
    yield from stretch_events(trace, run, watch_timeline(run, Metrics(run), neighbours)[0])
    yield from _table_events(trace, run)


def _table_events(trace: Trace, run: Run) -> Blocks:
    return chain(engine_events(trace, run), thread_events(trace, run), counter_events(trace, run))
