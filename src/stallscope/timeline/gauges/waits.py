"""What requests lost to each other: waiting for a slot, for the KV cache, or for a long prompt."""

from dataclasses import dataclass

import numpy as np

from stallscope.engines.engine import Signal
from stallscope.signals.metrics import Metrics
from stallscope.signals.series import Flags, Floats, around, ratio
from stallscope.timeline.gauges.concurrency import counted
from stallscope.timeline.gauges.pace import streams_delay_s
from stallscope.timeline.preemption import cache_full
from stallscope.timeline.sources.gauges import Stretch
from stallscope.timeline.state import Activity

# A slot that has just come free is not taken until the next step.
_FULL_SHARE = 0.9
_NEAR_S = 1.0
# After a preemption the cache has room, but not enough for the request that waits.
_PREEMPTION_REACH_S = 5.0


@dataclass(frozen=True)
class Waits:
    """Request-seconds in each slice. `streams_s` is what answers under way lost to long prompts."""

    slot_s: Floats
    kv_s: Floats
    behind_prompts_s: Floats
    streams_s: Floats
    slots: int | None


def find_waits(stretch: Stretch, metrics: Metrics, slots: int | None) -> Waits:
    """`slots` is the server's own word. Without it, the most that it ever ran must do."""
    queued_s = stretch.waiting * stretch.work_s
    busy = stretch.busy_s > 0
    most = slots or float(stretch.running[busy].max(initial=0))
    full = _near(stretch, busy & (stretch.running >= _FULL_SHARE * most), _NEAR_S)
    no_room = _cache_full(stretch, metrics)
    reading_s = stretch.lost.get(Activity.LONG_PREFILL, np.zeros_like(queued_s))
    # A request that has no slot would wait as long for any other work.
    for_slot = full & ~no_room & (stretch.running > 0)
    return Waits(
        slot_s=(queued_s + stretch.waiting * reading_s) * for_slot,
        kv_s=queued_s * no_room,
        behind_prompts_s=stretch.waiting * reading_s * ~for_slot,
        streams_s=_streams_s(stretch, metrics, reading_s),
        slots=round(most) if (queued_s * for_slot).any() else slots,
    )


def _streams_s(stretch: Stretch, metrics: Metrics, reading_s: Floats) -> Floats:
    pace = stretch.pace
    if pace is None or not reading_s.any():
        return np.zeros_like(reading_s)
    streams_s = np.minimum(pace.streams, stretch.running) * reading_s
    if pace.exact:
        return streams_s
    undisturbed = float(ratio((stretch.work_s + reading_s).sum(), stretch.busy_s.sum()))
    delay_s = streams_delay_s(metrics, pace.step_s, undisturbed)
    # One of those that run is the reader, if the answers do not show the delay.
    surely_s = (np.minimum(pace.streams, stretch.running) - 1).clip(min=0) * reading_s
    shown = np.clip(ratio(delay_s - surely_s.sum(), (streams_s - surely_s).sum()), 0, 1)
    return np.asarray(surely_s + shown * (streams_s - surely_s))


def _cache_full(stretch: Stretch, metrics: Metrics) -> Flags:
    edges = stretch.edges
    preempting = np.diff(counted(metrics, edges, Signal.PREEMPTIONS)) > 0
    full = _near(stretch, preempting, _PREEMPTION_REACH_S)
    return full | _near(stretch, cache_full(metrics).at(edges[1:]) > 0, _NEAR_S)


def _near(stretch: Stretch, flags: Flags, reach_s: float) -> Flags:
    return around(stretch.edges, flags.astype(float), reach_s) > 0
