"""The requests, each with its phases and its chunks inside it."""

import numpy as np

from stallscope.causes.base.evidence import LoadEvidence
from stallscope.exports.perfetto.events import Blocks, Slices, Trace
from stallscope.exports.request_phases import request_budgets_ms, request_spans, run_ns
from stallscope.run.reader import Run
from stallscope.run.tables import Purpose
from stallscope.signals.chunks import Streams
from stallscope.signals.requests import Requests
from stallscope.signals.series import Level, run_seconds

_GROUP = "Requests"


def request_events(
    trace: Trace, run: Run, sent: Requests, streams: Streams, seen: LoadEvidence | None
) -> Blocks:
    spans = request_spans(run, sent, seen)
    budgets_ms = request_budgets_ms(sent, seen.timeline) if seen else {}
    details = {
        "request": sent.id,
        "stage": sent.stage,
        "class_name": sent.class_name,
        "failure": sent.failure,
        "prompt_tokens": sent.prompt_tokens,
        "output_tokens": sent.tokens,
        "ttft_ms": 1000 * (sent.first_s - sent.scheduled_s),
        "tpot_ms": 1000 * sent.tpot_s,
        "phases_from": np.array(spans.basis, object),
    } | {name: np.where(ms >= 0.0005, ms.round(3), np.nan) for name, ms in budgets_ms.items()}
    words = np.where(sent.sent_for(Purpose.LOAD), "request", sent.purpose)
    names = [f"{word} {number}" for word, number in zip(words, sent.id, strict=True)]
    whole = Slices("request", names, spans.start_ns, spans.end_ns, details)
    tids = trace.lanes(_GROUP, "In flight", whole)
    yield from trace.draw(_GROUP, tids, whole)
    phases = spans.phases
    inner = Slices("phase", phases.name, phases.start_ns, phases.end_ns)
    yield from trace.draw(_GROUP, tids[phases.owner], inner)
    for block in streams.blocks():
        times_ns = run_ns(run, block.time_s)
        chunks = Slices("chunk", "chunk", times_ns, times_ns)
        yield from trace.draw(_GROUP, tids[streams.owner[block.stream]], chunks)
    open_now = Level.of_intervals(sent.sent_s, np.fmax(sent.sent_s, run_seconds(run, spans.end_ns)))
    yield from trace.counter(
        _GROUP, "Open", "requests", run_ns(run, open_now.times), open_now.levels
    )
