"""`replicas[]` of saved files: a row for each server, or for each of its engines."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from stallscope.diagnosis.fleet.totals import list_engines
from stallscope.diagnosis.replicas import ReplicaResult
from stallscope.diagnosis.saved.parts import Part
from stallscope.diagnosis.saved.servers import SavedServer
from stallscope.engines.engine import Signal
from stallscope.signals.counters import as_count
from stallscope.signals.pages.window import Window
from stallscope.signals.series import ratio
from stallscope.timeline.logged.speed import Basis
from stallscope.timeline.logged.work import Kind
from stallscope.timeline.replicas.data_parallel import EngineTotals
from stallscope.timeline.sources.logs import LogTimeline


def list_replicas(
    ranked: Sequence[tuple[SavedServer, Sequence[Part]]],
) -> tuple[ReplicaResult, ...]:
    parts = {part.replica: part for _, own in ranked for part in own}
    rows = [row for server, own in ranked for row in _rows(server, own, parts)]
    if len(rows) < 2:
        return ()
    spent_s = [parts[row.name].timeline.total_s if row.name in parts else 0.0 for row in rows]
    requests = sum(row.requests for row in rows)
    return tuple(
        replace(
            row,
            request_share=float(ratio(row.requests, requests)),
            time_share=float(ratio(own_s, sum(spent_s))) if any(spent_s) else row.time_share,
            causes=tuple(c.cause for c in parts[row.name].ranking.confirmed) if own_s else (),
        )
        for row, own_s in zip(rows, spent_s, strict=True)
    )


def _rows(
    server: SavedServer, own: Sequence[Part], parts: Mapping[str | None, Part]
) -> Iterator[ReplicaResult]:
    if window := server.window:
        engines = window.engines or {"": window}
        for row in list_engines({label: _totals(one) for label, one in engines.items()}):
            engine = row.name if window.engines else ""
            yield replace(row, name=", ".join(filter(None, (server.name, engine))))
        return
    answered = sum(server.log.facts.statuses.values()) if server.log and len(own) < 2 else 0
    blank = ReplicaResult(
        server.name, "", as_count(answered), 0, 0, None, None, None, None, causes=(), ranks=()
    )
    logged = [part for part in own if part.replica]
    for part in logged:
        assert isinstance(part.timeline, LogTimeline)
        yield _of_log(replace(blank, name=part.replica), part.timeline)
    if not logged:
        yield blank


def _of_log(row: ReplicaResult, timeline: LogTimeline) -> ReplicaResult:
    work, pace, slowness = timeline.work, timeline.pace, timeline.slowness
    row = replace(
        row,
        tpot_ms=1000 * pace.token_s if pace else None,
        step_slowness=slowness.times if slowness and slowness.basis is Basis.PEERS else None,
    )
    if work.kind is Kind.REQUESTS:
        count = len(work.seconds) * work.weight
        ttft_ms = 1000 * timeline.first_token_s / count if work.prefill_s.any() else None
        e2e_ms = 1000 * timeline.total_s / count
        return replace(row, requests=as_count(count), ttft_ms=ttft_ms, e2e_ms=e2e_ms)
    return replace(
        row,
        kv_usage=float(work.columns["kv_usage"].max()),
        waiting=as_count(float(work.columns["waiting"].max())),
        preemptions=as_count(float(np.sum(timeline.stalls.preempted if timeline.stalls else 0))),
    )


def _totals(window: Window) -> EngineTotals:
    peaks = {Signal.WAITING.value: max(window.levels(Signal.WAITING))}
    # Pages that were saved at rest say nothing of the cache under load.
    if usage := max(window.levels(Signal.KV_USAGE)):
        peaks[Signal.KV_USAGE.value] = usage
    return EngineTotals({Signal.PREEMPTIONS.value: 0.0} | window.gains, peaks)
