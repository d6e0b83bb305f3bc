"""The document of `history`."""

from dataclasses import replace

import numpy as np

from stallscope.diagnosis.history.bins import DECODING, NORMAL_DECODING, TOKENS
from stallscope.diagnosis.history.results import HistoryDiagnosis
from stallscope.diagnosis.history.sentences import where
from stallscope.diagnosis.overview.lanes import Axis, Curve, Lane, Stack, rounded
from stallscope.diagnosis.overview.view import TimelineView
from stallscope.diagnosis.watch.binned import Binned
from stallscope.diagnosis.watch.segment import RUNNING, WAITING, WATCHED
from stallscope.report.document import Detail, Document, InteractiveTimeline, Items, Section, Table
from stallscope.report.results import replicas, verdict, watch
from stallscope.report.results.watch_timeline import incident_lanes, on_the_clock
from stallscope.signals.series import Floats, ratio
from stallscope.units import long_duration

_BRIEF_INCIDENTS, _BRIEF_EVENTS = 12, 6


def document(result: HistoryDiagnosis) -> Document:
    what = " ".join(filter(None, (result.model, f"({result.engine})")))
    subject = f"{what}, from {result.coverage.started} to {result.ended}"
    # Text begins with the incidents. The page has them under the timeline that shows them.
    incidents = _incidents(result)
    body = [
        InteractiveTimeline(_view(result)),
        *(replace(one, detail=Detail.FULL) for one in incidents),
        *_each(result),
        *_events(result),
        *watch.traffic(result),
        *replicas.sections(result),
    ]
    whole = verdict.document(result, subject, result.basis, body)
    first = (replace(one, until=Detail.SUMMARY) for one in incidents)
    return replace(whole, findings=[*first, *whole.findings])


def _incidents(result: HistoryDiagnosis) -> list[Section]:
    if not (incidents := result.incidents):
        return []
    rows = [
        (
            one.time,
            one.cause,
            where(one).removeprefix(" on ") or "-",
            long_duration(one.duration_s),
            f"{one.slowdown:.1f}x" if one.slowdown else "-",
            "-" if one.traffic is None else f"{one.traffic:.1f}x",
        )
        for one in incidents
    ]
    # After the costliest come failures, though they cost no request time.
    order = sorted(range(len(rows)), key=lambda n: -(incidents[n].lost_seconds or np.inf))
    costliest = max(order, key=lambda n: incidents[n].lost_seconds)
    brief = list(dict.fromkeys([costliest, *order]))[:_BRIEF_INCIDENTS]
    headings = ("Began", "Cause", "Where", "Lasted", "Slower", "Traffic")
    table = Table(headings, rows, text_columns=3, brief_rows=brief)
    findings = {finding.cause for finding in result.findings}
    worst = {incidents[n].cause: incidents[n] for n in order[::-1]}
    others = [
        (f"{one.cause} at {one.time}", f"{one.evidence} {one.advice}")
        for one in incidents
        if one.cause not in findings and worst[one.cause] is one
    ]
    return [Section(watch.incidents_title(result), [table, Items(others)])]


def _each(result: HistoryDiagnosis) -> list[Section]:
    each = [(f"{i.time}, {i.cause}{where(i)}", i.evidence) for i in result.incidents]
    return [Section("Each incident", [Items(each)], detail=Detail.FULL)] * bool(each)


def _events(result: HistoryDiagnosis) -> list[Section]:
    rows = [(one.time, one.replica, f"{one.kind} {one.detail}".strip()) for one in result.events]
    latest = range(max(len(rows) - _BRIEF_EVENTS, 0), len(rows))
    table = Table(("Time", "Replica", "Event"), rows, text_columns=3, brief_rows=latest)
    return [Section("Restarts and changes", [table])] * bool(rows)


def _view(result: HistoryDiagnosis) -> TimelineView:
    series: dict[str, Floats] = {
        name: np.array(values)
        for name, values in result.history.series.items()
        if name not in (RUNNING, WAITING)
    }
    lengths_s: Floats = series.pop(WATCHED, np.array([result.history.bin_s]))
    edges_s = rounded(np.append(0, np.cumsum(lengths_s)), 1)

    def take(name: str) -> Floats:
        return series.pop(name, 0 * lengths_s)

    def curve(name: str, values: Floats) -> Curve:
        return Curve(name, edges_s, rounded(values, 2))

    tokens = take(TOKENS)
    token_ms = {"taken": take(DECODING), "normal for such traffic": take(NORMAL_DECODING)}
    axis, bins = Axis(0, edges_s[-1]), Binned(result, result.history)
    states = {name: rounded(ratio(seconds, lengths_s), 2) for name, seconds in series.items()}
    lanes = [
        *incident_lanes(result),
        Lane("Request time by state", "s a second", stack=Stack(edges_s, states)),
        Lane(
            "A token's time",
            "ms",
            curves=[curve(n, 1000 * ratio(s, tokens)) for n, s in token_ms.items()],
        ),
        Lane("Traffic", "tokens a second", curves=[curve("output", ratio(tokens, lengths_s))]),
        bins.requests_lane(axis),
        *bins.replica_lanes(axis),
    ]
    return on_the_clock(result, edges_s[-1], lanes, {})
