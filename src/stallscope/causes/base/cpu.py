"""How uncertain the gain is for an engine that was often off its CPU."""

import math
from dataclasses import replace

from stallscope.timeline.host import Host
from stallscope.whatif.gains import Gain


def widen_for_cold_caches(gain: Gain, host: Host, lost_share: float) -> Gain:
    # A thread that is throttled, or drives a GPU and is often switched out, was seen to need up to
    # twice the CPU time for a step. That time is booked as computing, so the gain can be larger.
    high = gain.high / math.sqrt(max(1 - lost_share, 0.1))
    # Without a reading of the device, all of the wait may have overlapped its work.
    blind = host.uses_accelerator and host.gpu_busy_s is None
    return replace(gain, high=high, low=1.0 if blind else gain.low)
