"""Losses that the probe would time, as far as the GPU's readings and the metrics show them."""

import numpy as np

from stallscope.engines.catalogue import engine_named
from stallscope.run.manifest import Server
from stallscope.signals.gpus import GpuNeighbours
from stallscope.signals.series import ratio
from stallscope.timeline.assumptions import LEFT_WITH_GRAPH
from stallscope.timeline.state import State
from stallscope.timeline.timeline import AnyTimeline

_HOST_BOUND = 0.7


def with_estimates(timeline: AnyTimeline, server: Server, neighbours: GpuNeighbours) -> AnyTimeline:
    host = timeline.host
    if not host or host.gpu_busy_s is None or timeline.seconds[State.GPU_SHARED].any():
        return timeline
    net_s = timeline.busy_s.sum() - host.lost_s.sum()
    on_cpu = float(ratio(host.run_s.sum(), net_s))
    if neighbours.busiest:
        # A step takes at least the host's own work for it.
        taken = min(neighbours.share_of_busy, 1 - on_cpu)
        shares = np.where(neighbours.busy_near(timeline.edges[:-1]), taken, 0.0)
        return timeline.relabelled(State.DECODE, State.GPU_SHARED, shares)
    if runs_eagerly(server) and on_cpu >= _HOST_BOUND:
        left = max(float(ratio(host.gpu_busy_s.sum(), net_s)), LEFT_WITH_GRAPH.value)
        return timeline.relabelled(State.DECODE, State.LAUNCHING, 1 - left, LEFT_WITH_GRAPH)
    return timeline


def runs_eagerly(server: Server) -> bool:
    engine = engine_named(server.engine)
    # Where the engine fell back by itself, there is no flag to remove.
    told = any(s.name == "cuda_graphs" and s.asked == "none" for s in server.in_effect)
    return told or engine.flags.get(engine.advice.eager_setting) in server.settings
