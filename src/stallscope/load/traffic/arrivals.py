"""When the requests of an open-loop stage are due."""

import itertools
import random
from collections.abc import Iterator

from stallscope.run.manifest import Stage, Workload


def arrival_offsets_s(workload: Workload, stage: Stage) -> Iterator[float]:
    """Seconds from the start of a stage with a rate, without end. The first is due at once."""
    first = stage.rate_per_s or 1.0
    last = stage.ramp_to_per_s or first
    ramp_s = stage.duration_s or 2 * (stage.requests or 1) / (first + last)
    during_ramp = ramp_s * (first + last) / 2
    # Time rescaling: a process of rate 1 is mapped through the inverse of the cumulative rate.
    for expected in _unit_rate_times(workload):
        if expected > during_ramp:
            yield ramp_s + (expected - during_ramp) / last
        else:
            rate = max(first**2 + 2 * (last - first) * expected / ramp_s, 0) ** 0.5
            yield 2 * expected / (first + rate)


def _unit_rate_times(workload: Workload) -> Iterator[float]:
    if workload.arrival == "constant":
        return itertools.count()
    draws, shape = random.Random(workload.seed or 0), workload.burstiness or 1.0
    gaps = (draws.gammavariate(shape, 1 / shape) for _ in itertools.count())
    return itertools.accumulate(gaps, initial=0.0)
