"""Reads a watch, or a span of its time, for a comparison."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from msgspec import structs

from stallscope.comparison.conditions import Conditions, stated_conditions
from stallscope.comparison.parts import Setup, add
from stallscope.comparison.samples import RunSample
from stallscope.comparison.sources.counters import BLOCKS, sample_watch
from stallscope.diagnosis.watch.analysis import judge_watch
from stallscope.diagnosis.watch.caveats import has_mixed_replicas
from stallscope.diagnosis.watch.segment import enter_segment
from stallscope.diagnosis.watch.totals import WatchTotals
from stallscope.engines.engine import GAUGES
from stallscope.errors import InputError
from stallscope.run.clock import NS_PER_S
from stallscope.run.manifest import Ending, Manifest, Stage
from stallscope.run.quantities import NS_PER_UNIT, TIME_UNITS
from stallscope.run.reader import Run, read_run
from stallscope.run.stored import read_manifest
from stallscope.run.tables import Metric, Process
from stallscope.run.watch import WatchManifest, segment_name, stored_segments
from stallscope.signals.counters import Counters
from stallscope.signals.metrics import Metrics
from stallscope.signals.series import Floats, Level, groups
from stallscope.signals.settings import every_setting
from stallscope.timeline.costs.suspects import changed_in
from stallscope.timeline.sources.gauges import segment_edges
from stallscope.units import clock_time, long_duration
from stallscope.workflows.pages import run_name
from stallscope.workflows.watch.summary import read_totals

_UNITS_S = {"": 1.0, "m": 60, "min": 60, "h": 3600, "d": 86400}
_UNITS_S |= {word: NS_PER_UNIT[unit] / NS_PER_S for word, unit in TIME_UNITS.items()}
_FORM = "a window is FROM..TO, such as 10m..1h, -5m.. or 2025-06-01T14:00Z..2025-06-01T14:30Z"
_COVERED = 0.9


@dataclass
class _Block(Counters):
    gains: dict[str, float] = field(default_factory=dict)


def parse_window(text: str, started_s: float, length_s: float) -> tuple[float, float]:
    """In seconds since the watch began, which was at the Unix time `started_s`."""
    if len(ends := str(text).split("..")) != 2:
        raise InputError(f"{_FORM}; not {text!r:.80}")
    from_s, until_s = (
        min(max(_moment_s(end.strip(), started_s, length_s), 0.0), length_s)
        if end.strip()
        else edge
        for end, edge in zip(ends, (0.0, length_s), strict=True)
    )
    if until_s - from_s < 0.5:
        raise InputError(
            f"the window {text!r:.80} holds nothing of the run, which began at "
            f"{clock_time(started_s)} and lasted {long_duration(length_s)}"
        )
    return from_s, until_s


def _moment_s(text: str, started_s: float, length_s: float) -> float:
    found = re.fullmatch(r"(-?)(\d{1,7}(?:\.\d{1,9})?) ?([a-z]*)", text.lower())
    if found and found[3] in _UNITS_S:
        seconds = float(found[2]) * _UNITS_S[found[3]]
        return length_s - seconds if found[1] else seconds
    try:
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - started_s
    except (ValueError, OverflowError) as error:
        raise InputError(f"{_FORM}; {text!r:.80} is no such time") from error


def sample_window(path: Path, window: str | None) -> RunSample:
    manifest, totals = read_totals(path, anew=False)
    name, span_s = run_name(path), (0.0, totals.until_s)
    if window is not None:
        started_s = (manifest.started_ns + manifest.wall_clock.offset_ns) / NS_PER_S
        span_s, totals = parse_window(window, started_s, totals.until_s), WatchTotals()
        name += f" from {span_s[0]:,.1f} s to {span_s[1]:,.1f} s"
    blocks, edges_s = [_Block() for _ in range(BLOCKS)], np.linspace(*span_s, BLOCKS + 1)
    servers: list[tuple[Setup, Conditions]] = []
    for folder in [path / segment_name(number) for number in stored_segments(path)] or [path]:
        # A damaged segment shows as time that is missing.
        with suppress(InputError):
            if run := _cut(folder, manifest, span_s):
                every = [one.run for one in run.engines] or [run]
                for own in every:
                    _add_gains(blocks, own, edges_s - _offset_s(run.manifest, manifest))
                servers.append(_server(every[0]))
                if window is not None:
                    enter_segment(totals, run, manifest.started_ns)
    if has_mixed_replicas(totals):
        raise InputError(f"the counters of {name} kept falling; name each replica with --metrics")
    if not totals.watched_s:
        raise InputError(f"nothing of {name} is stored; a watch deletes its quiet segments first")
    if window is not None:
        ending = Ending.SERVER_GONE if totals.gone else Ending.COMPLETE
        manifest = structs.replace(manifest, ending=ending, ended_ns=None)
    diagnosis = judge_watch(manifest, totals, name, {})
    covered = totals.watched_s / max(span_s[1] - span_s[0], totals.watched_s)
    notes = [f"Only {covered:.0%} of this time is stored."] * (covered < _COVERED)
    if any(server != servers[-1] for server in servers):
        notes.append("The server changed within this time; its last settings are listed.")
    diagnosis = structs.replace(diagnosis, warnings=(*diagnosis.warnings, *notes))
    last = servers[-1] if servers else (Setup(manifest.server), {})
    return sample_watch(diagnosis, totals, blocks, *last)


def _offset_s(segment: Manifest, watch: WatchManifest) -> float:
    return (segment.started_ns - watch.started_ns) / NS_PER_S


def _cut(folder: Path, watch: WatchManifest, span_s: tuple[float, float]) -> Run | None:
    """The segment as if it had been recorded for its part of the span alone."""
    own = read_manifest(folder, Manifest)
    from_s, until_s = (end_s - _offset_s(own, watch) for end_s in span_s)
    if until_s <= 0 or any(from_s >= (s.duration_s or np.inf) for s in own.workload.stages):
        return None
    run = read_run(folder)
    length_s = float(segment_edges(run)[-1])
    if (kept_s := min(until_s, length_s) - (from_s := max(from_s, 0.0))) <= 0:
        return None
    return _from(run, own.started_ns + round(from_s * NS_PER_S), kept_s, until_s >= length_s - 1e-3)


def _from(run: Run, started_ns: int, kept_s: float, to_its_end: bool) -> Run:
    own, times_ns = run.manifest, run.column(Metric, "time_ns")
    kept = times_ns <= started_ns + kept_s * NS_PER_S
    # Each series opens with its last reading before the span.
    for rows in groups(run.column(Metric, "name") + "\0" + run.column(Metric, "engine")).values():
        kept[rows[times_ns[rows] <= started_ns][:-1]] = False
    workload = structs.replace(own.workload, stages=(Stage(None, duration_s=kept_s),))
    ending = own.ending if to_its_end else Ending.COMPLETE
    cut = structs.replace(own, started_ns=started_ns, workload=workload, ending=ending)
    parts = (replace(e, run=_from(e.run, started_ns, kept_s, to_its_end)) for e in run.engines)
    tables = run.tables | {Metric: run.tables[Metric].filter(kept)}
    return replace(run, manifest=cut, tables=tables, engines=tuple(parts))


def _add_gains(blocks: list[_Block], run: Run, edges_s: Floats) -> None:
    counters = {n: s for n, s in Metrics(run).series.items() if n not in GAUGES and ".le." not in n}
    gains = {n: np.diff(Level(s.time_s, s.increase()).at(edges_s)) for n, s in counters.items()}
    for place, block in enumerate(blocks):
        block.gains = add([block.gains, {name: own[place] for name, own in gains.items()}])


def _server(run: Run) -> tuple[Setup, Conditions]:
    """A watch has only some of the flags, and those only if it saw the server's process."""
    server = run.manifest.server
    if len(run.tables[Process]):
        server = structs.replace(server, options=changed_in(run))
    return Setup(server), stated_conditions(server, every_setting(run))
