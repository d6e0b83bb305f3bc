"""Each request from its scheduled send to its end, split into contiguous phases."""

from dataclasses import dataclass

import numpy as np

from stallscope.causes.base.evidence import LoadEvidence
from stallscope.run.clock import NS_PER_S
from stallscope.run.reader import Run
from stallscope.signals.requests import Requests, ends_s
from stallscope.signals.series import Floats, Ints
from stallscope.timeline.budget import Phase, request_budgets
from stallscope.timeline.requests import RequestTimeline

_PHASES = (Phase.CLIENT, Phase.OUTSIDE, Phase.QUEUE, Phase.PREFILL, Phase.DECODE, Phase.OUTSIDE)
# For a request that the analysis did not follow into the engine, such as a warm-up.
_CLIENT_SIDE_PHASES = (Phase.CLIENT, "waiting", "streaming")


@dataclass(frozen=True)
class PhaseSpans:
    """Phases, sorted by request and then by time. `owner` indexes the requests."""

    owner: Ints
    name: list[str]
    start_ns: Ints
    end_ns: Ints


@dataclass(frozen=True)
class RequestSpans:
    """Times are on the run's clock. `basis` says how each request's phases are known."""

    start_ns: Ints
    end_ns: Ints
    basis: list[str]
    phases: PhaseSpans


def run_ns(run: Run, times_s: Floats) -> Ints:
    return np.rint(times_s * NS_PER_S).astype(np.int64) + run.manifest.started_ns


def request_spans(run: Run, sent: Requests, seen: LoadEvidence | None) -> RequestSpans:
    end_s = ends_s(run, sent)
    first_s = np.where(np.isnan(sent.first_s), end_s, sent.first_s)
    marks_s = np.column_stack([sent.scheduled_s, sent.sent_s, first_s, *[end_s] * 4])
    names = np.full((len(sent), len(_PHASES)), "", object)
    names[:, :3] = [str(name) for name in _CLIENT_SIDE_PHASES]
    basis = np.full(len(sent), "client", object)
    if seen:
        admission, times = seen.timeline.admission, seen.timeline.times
        rows = np.searchsorted(sent.id, seen.timeline.requests.id)
        inside_s = admission.past_cap_s, admission.started_s, times.first_s, times.left_s
        marks_s[rows, 2:6] = np.column_stack(inside_s)
        names[rows] = [phase.value for phase in _PHASES]
        basis[rows] = "probe" if seen.probed else "estimated"
    marks_ns = run_ns(run, np.maximum.accumulate(np.minimum(marks_s, end_s[:, None]), axis=1))
    owner, index = np.nonzero(np.diff(marks_ns, axis=1))
    phases = PhaseSpans(
        owner, names[owner, index].tolist(), marks_ns[owner, index], marks_ns[owner, index + 1]
    )
    return RequestSpans(marks_ns[:, 0], marks_ns[:, -1], basis.tolist(), phases)


def request_budgets_ms(sent: Requests, timeline: RequestTimeline) -> dict[str, Floats]:
    """The phases add up to a request's time, and so do the states. NaN where it has no budget."""
    rows = np.searchsorted(sent.id, timeline.requests.id[timeline.requests.ok])
    zero_ms = np.full(len(sent), np.nan)
    zero_ms[rows] = 0.0
    columns = {f"phase_{phase}_ms": zero_ms.copy() for phase in Phase}
    for (phase, state), seconds in request_budgets(timeline).items():
        for name in (f"phase_{phase}_ms", state_column(state)):
            columns.setdefault(name, zero_ms.copy())[rows] += 1000 * seconds
    return columns


def state_column(state: str) -> str:
    return f"state_{state.replace('-', '_')}_ms"
