"""A history's requests over time, in the bins of its page."""

import math
from collections.abc import Collection

import numpy as np

from stallscope.diagnosis.history.replica import ReplicaHistory, Span
from stallscope.diagnosis.watch.history import MAX_REPLICAS, History
from stallscope.diagnosis.watch.segment import RUNNING, WAITING, WATCHED
from stallscope.signals.series import Floats, Total
from stallscope.timeline.state import State

# Beside the states' request-seconds: output tokens, and the seconds that they took and should take.
TOKENS, DECODING, NORMAL_DECODING = "tokens", "decoding", "normal-decoding"

_MOST_BINS = 720


def binned(replicas: Collection[ReplicaHistory], span_s: Span, step_s: float) -> History:
    length_s = span_s[1] - span_s[0]
    bin_s = max(step_s * math.ceil(length_s / step_s / _MOST_BINS), 0.5)
    edges = (span_s[0] + bin_s * np.arange(math.ceil(length_s / bin_s) + 1)).clip(max=span_s[1])
    series: dict[str, Floats] = {WATCHED: np.diff(edges)}
    held: dict[str, dict[str, Floats]] = {}
    for one in replicas:
        own = {
            n: Total.of_slices(one.slices.edges, a).per_slice(edges)
            for n, a in _amounts(one).items()
        }
        series |= {name: series.get(name, 0) + added for name, added in own.items()}
        if len(replicas) > 1:
            held[one.replica.name] = {name: own[name] for name in (RUNNING, WAITING)}
    busiest = sorted(held, key=lambda name: -sum(map(np.sum, held[name].values())))[:MAX_REPLICAS]
    return History(bin_s, _listed(series), {name: _listed(held[name]) for name in busiest})


def _listed(series: dict[str, Floats]) -> dict[str, list[float]]:
    return {name: own.round(2).tolist() for name, own in series.items() if own.any()}


def _amounts(replica: ReplicaHistory) -> dict[str, Floats]:
    """A slow period's losses are spread over its slices as the time beyond the normal is."""
    work, normal = replica.slices.work, replica.normal
    total_s = work.first_s + work.decode_s + work.stuck_s
    normal_s = work.tokens * normal.token_s(work) if normal else 0 * total_s
    amounts = {State.COMPUTING.value: total_s.copy()}
    for one in replica.troubles:
        excess_s = (total_s - normal_s)[one.slices].clip(min=1e-9)
        for state, lost_s in one.timeline.losses.items() if one.timeline else ():
            own_s = np.minimum(
                lost_s * excess_s / excess_s.sum(), amounts[State.COMPUTING][one.slices]
            )
            amounts.setdefault(_name(state), 0 * total_s)[one.slices] += own_s
            amounts[State.COMPUTING][one.slices] -= own_s
    counts = {RUNNING: work.running_s, WAITING: work.waiting_s, TOKENS: work.tokens}
    return amounts | counts | {DECODING: work.decode_s, NORMAL_DECODING: normal_s}


def _name(state: State) -> str:
    """The gauge of waiting requests has that state's name."""
    return "queue" if state is State.WAITING else state.value
