"""When the requests of an open-loop stage are due."""

import itertools
import random
from collections.abc import Iterator


def arrival_offsets_s(arrival: str, rate_per_s: float, seed: int) -> Iterator[float]:
    """Seconds from the start of the stage, without end. The first request is due at once."""
    if arrival == "constant":
        return (index / rate_per_s for index in itertools.count())
    draws = random.Random(seed)
    gaps = (draws.expovariate(rate_per_s) for _ in itertools.count())
    return itertools.accumulate(gaps, initial=0.0)
