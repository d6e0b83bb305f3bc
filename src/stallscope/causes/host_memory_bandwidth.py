"""Other processes use up the host's memory bandwidth, so the same step takes the engine more CPU
time.

It needs the host, a mounted resctrl, and an engine that computes on the CPU. Steps took more CPU
time while the host's memory moved 1.5 times as much. An engine that slows moves less, so the rest
is someone else's. A neighbour that never rests leaves nothing to compare with, so this cause is
never ruled out.
"""

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import LoadEvidence
from stallscope.timeline.state import State


def detect(seen: LoadEvidence) -> Candidate | None:
    if not (found := seen.waste.bandwidth):
        return None
    return Candidate(
        f"A step took {found.slowdown:.2f} times the CPU time while the host's memory "
        f"moved {found.contended_bytes_per_s / 1e9:.1f} GB/s instead of "
        f"{found.quiet_bytes_per_s / 1e9:.1f}. The engine had its CPUs, and moved less itself.",
        "Move what else streams through memory to another socket or host, or limit it "
        "(resctrl's MB schemata).",
    )


CAUSE = Cause(
    "host-memory-bandwidth",
    __doc__,
    Source.LOAD,
    tested_on="**constructed readings only**",
    detectors=(detect,),
    states=(State.MEMORY_BUS,),
    settings=("weights_on_cpu", "gpu_layers", "cuda"),
)
