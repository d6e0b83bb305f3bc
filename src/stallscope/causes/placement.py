"""An engine on the CPU reads its weights in every step: from far away, or over a crowded bus."""

from dataclasses import replace

from stallscope.causes.suspect import Case, Suspect
from stallscope.timeline.budget import spent_s
from stallscope.timeline.state import Activity
from stallscope.whatif.replay import Fix


def numa_remote(case: Case) -> Suspect | None:
    if not (distance := case.waste.distance):
        return None
    own = ", ".join(map(str, distance.own_nodes))
    remote = f"{distance.remote_share:.0%} of the engine's memory lies on other NUMA nodes"
    return Suspect(
        "numa-remote",
        Fix.LOCAL_MEMORY,
        spent_s(case.timeline, Activity.REMOTE_MEMORY),
        evidence=f"{remote} than its CPUs (node {own}), mostly on node {distance.far_node}. By the "
        f"firmware's table that is {distance.factor:.2f} times as far. The loss is estimated from "
        "that, and holds only if memory is what bounds a step.",
        advice=f"Put the engine and its memory on one node: {case.advice.bind_memory}. Pages of a "
        "mapped model stay where they are until the file leaves the page cache.",
        alibi=remote,
        doubt=lambda gain: replace(gain, low=1.0),
        culprit=f"memory on node {distance.far_node}",
    )


def host_memory_bandwidth(case: Case) -> Suspect | None:
    if not (crowding := case.waste.crowding):
        return None
    return Suspect(
        "host-memory-bandwidth",
        Fix.FREE_BUS,
        spent_s(case.timeline, Activity.MEMORY_BUS),
        evidence=f"A step took {crowding.slowdown:.2f} times the CPU time while the host's memory "
        f"moved {crowding.crowded_bytes_per_s / 1e9:.1f} GB/s instead of "
        f"{crowding.quiet_bytes_per_s / 1e9:.1f}. The engine had its CPUs, and moved less itself.",
        advice="Move what else streams through memory to another socket or host, or limit it "
        "(resctrl's MB schemata).",
        # A neighbour that never rests leaves nothing to compare with.
        alibi=None,
    )
