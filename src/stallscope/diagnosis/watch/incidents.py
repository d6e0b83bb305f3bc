"""The stalls of an engine and its failing requests, whatever they add up to over days."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from stallscope.causes.base.candidate import Candidate
from stallscope.diagnosis.verdict import say_failed
from stallscope.diagnosis.watch.results import FAILED_REQUESTS, QUIET_S, Incident
from stallscope.diagnosis.watch.totals import MAX_INCIDENTS, WatchTotals
from stallscope.engines.engine import Signal
from stallscope.signals.counters import as_count
from stallscope.signals.failures import FAILURES, FailureCounts, counted_failures
from stallscope.signals.metrics import Metrics
from stallscope.signals.series import around, true_runs
from stallscope.timeline.gauges.timeline import GaugeTimeline
from stallscope.timeline.replicas.data_parallel import EngineTotals
from stallscope.timeline.state import State

_STALLED_SHARE = 0.5
_LEAST_STALL_S = 1.0
# One neighbour on the CPU or the GPU takes just under half, and does so steadily.
_SLOWED_SHARE, _LEAST_SLOWED_S = 1 / 3, 5.0
# Stalls of one cause that are nearer to each other than this are one.
_NEAR_S = 1.0
_UNEXPLAINED = Candidate(
    "The engine made no progress, and what was seen names no cause.",
    "`stallscope doctor URL` lists what else could be seen.",
    cause=State.UNEXPLAINED.value,
)
_FINISHED = f"{Signal.E2E_S}.count"


def find_incidents(
    timeline: GaugeTimeline, found: Sequence[Candidate], segment: int
) -> Iterator[Incident]:
    """Where the engine lost half its time, or a third of it for long.

    Each slice goes to the cause that took most of it. An incident's seconds are its cause's own in
    those slices, so they are a part of the finding's.
    """
    edges, losses = timeline.edges, set(timeline.losses)
    named = {state for one in found for state in one.scenario.removed}
    states = [*(one.scenario.removed for one in found), frozenset(losses - named)]
    # A long prefill that holds nobody up is just work.
    holding_s = {s: timeline.seconds[s] * (timeline.lost_s(s) > 0) for s in losses}
    none_s = 0 * timeline.busy_s
    engine_s = np.array([sum((holding_s[s] for s in own & losses), none_s) for own in states])
    shares = engine_s.sum(axis=0) / np.diff(edges)
    stalled = shares >= _STALLED_SHARE
    for start, end in true_runs(shares >= _SLOWED_SHARE):
        stalled[start:end] |= edges[end] - edges[start] >= _LEAST_SLOWED_S
    for place, (one, own) in enumerate(zip((*found, _UNEXPLAINED), states, strict=True)):
        if not (slices := stalled & (engine_s.argmax(axis=0) == place)).any():
            continue
        lost_s = timeline.lost_to(own)
        for start, end in true_runs(around(edges, slices.astype(float), _NEAR_S / 2) > 0):
            inside = start + np.flatnonzero(slices[start:end])
            if (engine_lost_s := float(engine_s[:, inside].sum())) >= _LEAST_STALL_S:
                start_s, end_s = float(edges[inside[0]]), float(edges[inside[-1] + 1])
                cost_s = float(lost_s[inside[0] : inside[-1] + 1].sum())
                yield Incident(
                    *(start_s, end_s - start_s, cost_s, one.cause, one.evidence, segment),
                    culprit=one.culprit,
                    advice=one.advice,
                    engine_lost_s=engine_lost_s,
                )


def find_failures(metrics: Metrics, segment: int) -> Iterator[Incident]:
    """Where failures follow each other, and are many of the answers between them."""
    if not (failing := [metrics.series[s] for s in FAILURES if metrics.gained(s)]):
        return
    rose = [one.time_s[np.diff(one.increase(), prepend=0) > 0] for one in failing]
    times_s = np.unique(np.concatenate(rose))
    for own_s in np.split(times_s, np.flatnonzero(np.diff(times_s) > QUIET_S) + 1):
        span_s = np.array([own_s[0] - 1e-3, own_s[-1]])
        gains = {
            name: float(metrics.series[name].growth_at(span_s)[1])
            for name in metrics.series.keys() & {*FAILURES, Signal.ANSWERS, _FINISHED}
        }
        if (counted := counted_failures(EngineTotals(gains), gains.get(_FINISHED, 0))).failing:
            start_s = max(float(own_s[0]), 0.0)
            found = failure_candidate(counted)
            yield Incident(
                *(start_s, max(float(own_s[-1]) - start_s, 0.0), 0.0, found.cause, found.evidence),
                segment=segment,
                advice=found.advice,
                failed_requests=as_count(sum(counted.kinds.values())),
            )


def failure_candidate(counted: FailureCounts) -> Candidate:
    advice = "The engine's log for that time has the errors."
    if sum(counted.others.values()) > sum(counted.errors.values()):
        advice = "Find the client that sent them; HTTP 400 often means a prompt that is too long."
    evidence = f"{say_failed(counted.kinds, counted.requests)}."
    return Candidate(evidence, advice, cause=FAILED_REQUESTS)


def note_incident(totals: WatchTotals, new: Incident) -> None:
    """One that goes on from the segment before is joined to it. The latest is always kept."""
    kept = totals.incidents
    if account := totals.accounts.get(new.cause):
        account.stalled_s += new.lost_seconds
    near_s = QUIET_S if new.failed_requests else _NEAR_S
    for place, last in enumerate(kept):
        alike = (last.cause, last.replica) == (new.cause, new.replica)
        if alike and 0 <= new.start_s - last.start_s < last.duration_s + near_s:
            denser = new.lost_seconds * last.duration_s > last.lost_seconds * new.duration_s
            worse = denser and new.duration_s > _LEAST_STALL_S
            kept[place] = msgspec.structs.replace(
                new if worse or new.failed_requests > last.failed_requests else last,
                start_s=last.start_s,
                duration_s=max(new.end_s - last.start_s, last.duration_s),
                lost_seconds=last.lost_seconds + new.lost_seconds,
                engine_lost_s=last.engine_lost_s + new.engine_lost_s,
                failed_requests=as_count(last.failed_requests + new.failed_requests),
            )
            return
    totals.incident_count += 1
    totals.failure_count += bool(new.failed_requests)
    if len(kept) >= MAX_INCIDENTS:
        kept.remove(min(kept, key=lambda one: one.lost_seconds + one.failed_requests))
    kept.append(new)
