"""Whether waiting requests lacked a slot, or room in the KV cache."""

import numpy as np

from stallscope.engines.engine import Signal
from stallscope.signals.metrics import Metrics
from stallscope.signals.series import Flags, Floats, around
from stallscope.timeline.gauges.concurrency import counted
from stallscope.timeline.gauges.timeline import Queues
from stallscope.timeline.preemption import cache_full

# A slot that has just come free is not taken until the next step.
_FULL_SHARE = 0.9
_NEAR_S = 1.0
# After a preemption the cache has room, but not enough for the request that waits.
_PREEMPTION_REACH_S = 5.0


def find_queues(edges: Floats, running: Floats, metrics: Metrics, slots: int | None) -> Queues:
    """`slots` is the server's own word. Without it, the most that it ever ran must do."""

    def near(flags: Flags, reach_s: float = _NEAR_S) -> Flags:
        return around(edges, flags.astype(float), reach_s) > 0

    most = slots or float(running.max(initial=0))
    preempting = np.diff(counted(metrics, edges, Signal.PREEMPTIONS)) > 0
    for_kv = near(preempting, _PREEMPTION_REACH_S) | near(cache_full(metrics).at(edges[1:]) > 0)
    for_slot = near(running >= _FULL_SHARE * most) & ~for_kv & (running > 0)
    return Queues(for_slot, for_kv, round(most) or None)
