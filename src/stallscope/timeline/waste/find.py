"""Relabels work that the engine need not have done, or could have done for less."""

from collections.abc import Callable
from dataclasses import dataclass

from stallscope.run.reader import Run
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import Requests
from stallscope.signals.series import Ints
from stallscope.timeline.assumptions import NUMA_DISTANCE
from stallscope.timeline.gauges.timeline import GaugeTimeline
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import State
from stallscope.timeline.steps.probed import ProbedSteps
from stallscope.timeline.timeline import AnyTimeline
from stallscope.timeline.traffic import heavy_choices
from stallscope.timeline.waste.placement import (
    BandwidthContention,
    NumaDistance,
    measure_bandwidth_contention,
    measure_numa_distance,
)
from stallscope.timeline.waste.prefix_misses import PrefixReuse, find_reuse, with_prefix_misses
from stallscope.timeline.waste.speculation import (
    Speculation,
    measure_speculation,
    measure_speculation_in_steps,
)


@dataclass(frozen=True)
class Waste:
    """Each is None where it could not be looked for."""

    reuse: PrefixReuse | None = None
    speculation: Speculation | None = None
    distance: NumaDistance | None = None
    bandwidth: BandwidthContention | None = None


def waste_under_load(
    run: Run,
    timeline: RequestTimeline,
    sent: Requests,
    metrics: Metrics,
    probed: ProbedSteps | None,
    known_reuse: Callable[[PrefixReuse, Ints], PrefixReuse] | None = None,
) -> tuple[RequestTimeline, Waste]:
    """`known_reuse` corrects the cache's misses, given the requests' ids."""
    host, bandwidth = timeline.host, None
    if not probed and heavy_choices(timeline.requests, metrics):
        timeline = timeline.relabelled(State.OTHER_CLIENT_PREFILL, State.HEAVY_SAMPLING, 1.0)
    if reuse := find_reuse(run, timeline, metrics):
        reuse = known_reuse(reuse, timeline.requests.id) if known_reuse else reuse
        timeline = with_prefix_misses(timeline, reuse)
    layer_share = run.manifest.server.output_layer_share
    if drafts := measure_speculation(timeline, sent, metrics, layer_share, probed):
        timeline = _with_speculation(timeline, drafts)
    on_cpu = host and not host.uses_accelerator
    if on_cpu and (bandwidth := measure_bandwidth_contention(run, timeline)):
        timeline = timeline.relabelled(State.DECODE, State.MEMORY_BUS, bandwidth.lost_share)
    timeline, distance = _with_remote_memory(run, timeline)
    return timeline, Waste(reuse, drafts, distance, bandwidth)


def waste_in_traffic(
    run: Run, timeline: GaugeTimeline, metrics: Metrics, probed: ProbedSteps | None
) -> tuple[GaugeTimeline, Waste]:
    """What shows without the requests' prompts and tokens."""
    if drafts := measure_speculation_in_steps(probed, metrics) if probed else None:
        timeline = _with_speculation(timeline, drafts)
    timeline, distance = _with_remote_memory(run, timeline)
    return timeline, Waste(speculation=drafts, distance=distance)


def _with_speculation(timeline: AnyTimeline, drafts: Speculation) -> AnyTimeline:
    return timeline.relabelled(State.DECODE, State.SPECULATING, drafts.lost_share, drafts.assumed)


def _with_remote_memory(run: Run, timeline: AnyTimeline) -> tuple[AnyTimeline, NumaDistance | None]:
    host = timeline.host
    if not host or host.uses_accelerator or not (distance := measure_numa_distance(run, host.cpus)):
        return timeline, None
    share = 1 - distance.factor**-NUMA_DISTANCE.value
    return timeline.relabelled(State.DECODE, State.REMOTE_MEMORY, share, NUMA_DISTANCE), distance
