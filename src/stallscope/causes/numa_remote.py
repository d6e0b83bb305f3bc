"""The engine's memory lies on another NUMA node than its CPUs, so it reads that memory more slowly.

It is looked for in an engine that computes on the CPU. Nothing is timed: the loss follows from the
firmware's table of distances, as if memory alone bounded a step, so the interval starts at no gain.
"""

from dataclasses import replace

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import LiveEvidence
from stallscope.timeline.state import State


def detect(seen: LiveEvidence) -> Candidate | None:
    if not (distance := seen.waste.distance):
        return None
    own = ", ".join(map(str, distance.own_nodes))
    remote = f"{distance.remote_share:.0%} of the engine's memory lies on other NUMA nodes"
    return Candidate(
        f"{remote} than its CPUs (node {own}), mostly on node {distance.far_node}. By the "
        f"firmware's table that is {distance.factor:.2f} times as far. The loss is estimated from "
        "that, and holds only if memory is what bounds a step.",
        f"Put the engine and its memory on one node: {seen.advice.bind_memory}. Pages of a "
        "mapped model stay where they are until the file leaves the page cache.",
        ruled_out_reason=remote,
        uncertainty=lambda gain: replace(gain, low=1.0),
        culprit=f"memory on node {distance.far_node}",
    )


CAUSE = Cause(
    "numa-remote",
    __doc__,
    Source.HOST,
    tested_on="**constructed readings only**",
    detectors=(detect,),
    states=(State.REMOTE_MEMORY,),
)
