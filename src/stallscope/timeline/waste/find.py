"""Work that the engine did at full speed, but need not have done or could have done for less."""

from dataclasses import dataclass

from stallscope.run.reader import Run
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import Requests
from stallscope.timeline.state import Activity
from stallscope.timeline.steps.probed import Inside
from stallscope.timeline.timeline import Timeline
from stallscope.timeline.waste.placement import (
    Crowding,
    Distance,
    measure_crowding,
    measure_distance,
)
from stallscope.timeline.waste.prefix_misses import Reuse, find_reuse, with_rereading
from stallscope.timeline.waste.speculation import Speculation, weigh_speculation


@dataclass(frozen=True)
class Waste:
    """Each is None where it could not be looked for."""

    reuse: Reuse | None
    speculation: Speculation | None
    distance: Distance | None
    crowding: Crowding | None


def find_waste(
    run: Run, timeline: Timeline, sent: Requests, metrics: Metrics, inside: Inside | None
) -> tuple[Timeline, Waste]:
    """With the timeline in which that work has its own names."""
    host, distance, crowding = timeline.host, None, None
    if reuse := find_reuse(run, timeline, metrics):
        timeline = with_rereading(timeline, reuse)
    layer_share = run.manifest.server.output_layer_share
    if drafts := weigh_speculation(timeline, sent, metrics, layer_share, inside):
        timeline = timeline.relabelled(Activity.DECODE, Activity.SPECULATING, drafts.lost_share)
    if host and not host.uses_accelerator:
        if crowding := measure_crowding(run, timeline):
            timeline = timeline.relabelled(
                Activity.DECODE, Activity.MEMORY_BUS, crowding.lost_share
            )
        if distance := measure_distance(run, host.cpus):
            share = 1 - 1 / distance.factor
            timeline = timeline.relabelled(Activity.DECODE, Activity.REMOTE_MEMORY, share)
    return timeline, Waste(reuse, drafts, distance, crowding)
