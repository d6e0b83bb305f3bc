"""What remote NUMA memory and bandwidth contention cost an engine on the CPU."""

from dataclasses import dataclass

import numpy as np

from stallscope.run.memory_tables import MemoryTraffic, NumaNode
from stallscope.run.reader import Run
from stallscope.signals.series import Floats, Total, ratio, row_times_s
from stallscope.signals.threads import parse_cpu_list
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import State

_CONTENDED_FACTOR = 1.5
_LEAST_READINGS = 4
_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class NumaDistance:
    """`factor` is the mean distance to the engine's memory over that within its own nodes."""

    own_nodes: list[int]
    far_node: int
    remote_share: float
    factor: float


@dataclass(frozen=True)
class BandwidthContention:
    """`lost_share` is of each slice's decoding."""

    quiet_bytes_per_s: float
    contended_bytes_per_s: float
    slowdown: float
    lost_share: Floats


def measure_numa_distance(run: Run, cpus: set[int]) -> NumaDistance | None:
    nodes = sorted({row.node: row for row in run.rows(NumaNode)}.values(), key=lambda n: n.node)
    table = [[int(word[:9]) for word in n.distances.split() if word.isdecimal()] for n in nodes]
    own = np.array([bool(parse_cpu_list(node.cpus) & cpus) for node in nodes])
    placed = np.array([max(node.engine_bytes, 0) for node in nodes], float)
    if not (own.any() and placed.any()) or any(len(row) != len(nodes) for row in table):
        return None
    from_own = np.array(table, float)[own].mean(axis=0)
    return NumaDistance(
        own_nodes=[node.node for node, ours in zip(nodes, own, strict=True) if ours],
        far_node=nodes[int(np.argmax(placed * ~own))].node,
        remote_share=float(placed[~own].sum() / placed.sum()),
        factor=max(float(ratio(from_own @ placed / placed.sum(), from_own[own].mean())), 1.0),
    )


def measure_bandwidth_contention(run: Run, timeline: RequestTimeline) -> BandwidthContention | None:
    """An engine that slows moves fewer bytes. If more move meanwhile, they are someone else's.

    None unless the run has both quiet and contended periods to compare.
    """
    times_s = row_times_s(run, MemoryTraffic)
    if len(times_s) <= 2 * _LEAST_READINGS:
        return None
    rate = ratio(np.diff(run.column(MemoryTraffic, "moved_bytes")), np.diff(times_s))
    decode_s = Total.of_slices(timeline.edges, timeline.seconds[State.DECODE]).per_slice(times_s)
    pace = ratio(decode_s, timeline.step_cost.work_s(*timeline.progress.per_slice(times_s)))
    decoding = (decode_s > np.diff(times_s) / 2) & (pace > 0) & (rate > 0)
    if not decoding.any():
        return None
    contended = decoding & (rate > _CONTENDED_FACTOR * np.quantile(rate[decoding], 0.15))
    quiet = decoding & ~contended
    if min(contended.sum(), quiet.sum()) < _LEAST_READINGS:
        return None
    error = np.hypot(*(pace[side].std() / side.sum() ** 0.5 for side in (quiet, contended)))
    slower = pace[contended].mean() - pace[quiet].mean() > _STANDARD_ERRORS * error
    slowdown = float(pace[contended].mean() / pace[quiet].mean()) if slower else 1.0
    contended_s = Total.of_slices(times_s, contended * np.diff(times_s)).per_slice(timeline.edges)
    share = ratio(contended_s, np.diff(timeline.edges)) * (1 - 1 / slowdown)
    return BandwidthContention(
        float(rate[quiet].mean()), float(rate[contended].mean()), slowdown, share
    )
