"""Cuts the time before each request's first token into transit, queue and prefill."""

from dataclasses import dataclass

import numpy as np

from stallscope.engines.engine import Signal
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import Requests
from stallscope.signals.series import Flags, Floats, Intervals, Level, Total, ratio, slot_free_s
from stallscope.timeline.cap import find_cap
from stallscope.timeline.preemption import cache_ran_out
from stallscope.timeline.progress import Progress
from stallscope.timeline.traffic import Occupancy, Traffic

# An engine with a free slot takes a request at its next step. One that it took much later
# than that had not reached it.
_LATE_S = 0.25
_LATE_STEPS = 3


@dataclass(frozen=True)
class Slots:
    """How many requests the engine runs at once, and how that is known."""

    count: int
    source: str


@dataclass(frozen=True)
class Admission:
    """For each request, in this order in time:

    It reaches the engine, or the `cap` on connections before it; it is past that; our own
    earlier requests leave it a slot; other clients' requests do too; its prefill starts. The
    last `passed_over_s` before `slot_s`, the scheduler had room for it and did not take it.
    """

    slots: Slots | None
    cap: int | None
    arrived_s: Floats
    past_cap_s: Floats
    own_slot_s: Floats
    slot_s: Floats
    started_s: Floats
    passed_over_s: Floats | float = 0.0


def admit(
    requests: Requests,
    declared_slots: int | None,
    progress: Progress,
    traffic: Traffic,
    metrics: Metrics,
    paused: Total,
) -> Admission:
    reported_start_s = np.clip(
        requests.first_s - requests.server_prefill_s, requests.sent_s, requests.first_s
    )
    latest_s = np.fmin(reported_start_s, requests.first_s)
    cap = find_cap(requests, latest_s, traffic.occupancy, declared_slots)
    transit_s = 0.0 if cap else _transit_s(requests, latest_s, traffic, metrics, paused)
    arrived_s = np.minimum(requests.sent_s + transit_s, latest_s)
    past_cap_s = np.clip(slot_free_s(latest_s, requests.last_s, cap), arrived_s, latest_s)
    slots = _find_slots(declared_slots, requests, traffic, cache_ran_out(metrics))
    free_s = slot_free_s(requests.first_s, requests.last_s, slots.count if slots else None)
    own_slot_s = np.clip(free_s, past_cap_s, latest_s)
    if traffic.alone and not cap:
        late = _reached_engine_late(requests, own_slot_s, reported_start_s, progress)
        arrived_s = np.where(late, reported_start_s, arrived_s)
        past_cap_s, own_slot_s = arrived_s, np.maximum(own_slot_s, arrived_s)

    usual_prefill_s = metrics.mean(Signal.PREFILL_S) or (requests.first_s - own_slot_s).min()
    likely_start_s = np.where(np.isnan(reported_start_s), latest_s - usual_prefill_s, latest_s)
    held = _slots_taken_by_others(traffic.occupancy, slots, own_slot_s, latest_s)
    slot_s = np.where(held, np.maximum(likely_start_s, own_slot_s), own_slot_s)
    started_s = np.fmax(reported_start_s, slot_s)
    return Admission(slots, cap, arrived_s, past_cap_s, own_slot_s, slot_s, started_s)


def _transit_s(
    requests: Requests, latest_s: Floats, traffic: Traffic, metrics: Metrics, paused: Total
) -> Floats:
    connect_s = np.nan_to_num(requests.connect_s)
    if not np.isnan(requests.server_prefill_s).all():
        # Only a request that found the engine idle shows transit alone, and one may not have.
        quickest_s = (latest_s - requests.sent_s).min() if traffic.alone else 0.0
        return np.maximum(connect_s, quickest_s)
    ttft_s = requests.first_s - requests.sent_s
    engine_ttft_s = metrics.mean(Signal.TTFT_S)
    only_these = metrics.gained(f"{Signal.TTFT_S}.count") == len(requests)
    if only_these and engine_ttft_s and ttft_s.mean() > 0:
        outside_s = max(ttft_s.sum() - engine_ttft_s * len(requests), 0.0)
        # A stopped server starts its clock for a request only when it runs again.
        stopped_s = paused.between(requests.sent_s, requests.first_s)
        stopped_s = stopped_s * min(float(ratio(outside_s, stopped_s.sum())), 1.0)
        rest_s = ttft_s - stopped_s
        share = ratio(outside_s - stopped_s.sum(), rest_s.sum())
        return np.maximum(connect_s, stopped_s + rest_s * share)
    return connect_s


def _find_slots(
    declared: int | None, requests: Requests, traffic: Traffic, cache_full: bool
) -> Slots | None:
    occupancy = traffic.occupancy
    most = round(occupancy.running.max(initial=0))
    full = (occupancy.running == most) & (occupancy.waiting > 0)
    if occupancy.lag and declared:
        return Slots(declared, "its setting")
    # Two scrapes in a row, since a request also waits for a moment when a step is under way.
    if most and (full[1:] & full[:-1]).any() and most != declared and not cache_full:
        return Slots(most, "the most that its metrics showed running while others waited")
    if declared and declared >= most:
        return Slots(declared, "its setting")
    return None if len(occupancy.running) else _slots_from_streams(requests)


def _slots_from_streams(requests: Requests) -> Slots | None:
    """A ceiling on simultaneous streams, if waiting for it explains most of the slow starts."""
    most = round(Level.of_intervals(requests.first_s, requests.last_s).levels.max())
    slots = Slots(max(most, 1), "the most streams that ever advanced together")
    free_s = np.maximum(
        slot_free_s(requests.first_s, requests.last_s, slots.count), requests.sent_s
    )
    waited_s, after_s = free_s - requests.sent_s, requests.first_s - free_s
    held = waited_s > after_s.clip(min=np.min(requests.first_s - requests.sent_s))
    # A server that prefills one by one, or delivers late, also starts its streams in turn.
    streaming = np.median(requests.last_s - requests.first_s) > 0.25 * np.median(after_s)
    return slots if most and streaming and held.sum() >= 2 else None


def _reached_engine_late(
    requests: Requests, slot_s: Floats, reported_start_s: Floats, progress: Progress
) -> Flags:
    start_s = np.fmax(reported_start_s, slot_s)
    serving = Intervals(start_s, np.maximum(requests.last_s, start_s)).covered()
    idle_s = start_s - slot_s - serving.between(slot_s, start_s)
    skipped = progress.steps.between(slot_s, start_s) > _LATE_STEPS
    return np.asarray((start_s - slot_s > _LATE_S) & (skipped | (idle_s > _LATE_S)))


def _slots_taken_by_others(
    occupancy: Occupancy, slots: Slots | None, from_s: Floats, until_s: Floats
) -> Flags:
    if slots is None:
        return np.zeros(len(from_s), bool)
    full = (occupancy.running >= slots.count) & (occupancy.others > 0)
    return occupancy.seen_near(full, from_s, until_s)
