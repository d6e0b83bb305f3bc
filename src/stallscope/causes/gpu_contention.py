"""Another process runs kernels on the same GPU, and the engine's kernels wait for their turn.

NVML shows that process's kernels; one that only holds memory does not count. With the probe, the
slowdown is the mean of the engine's short GPU spans over their median. Without it, it is the other
process's share of the GPU's busy time or, in a watch where that comes and goes, the change in the
engine's steps a second.
"""

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import LiveEvidence
from stallscope.timeline.state import State

_UNTIMED_ERROR = 1.4


def detect(seen: LiveEvidence) -> Candidate | None:
    neighbours, probed = seen.gpu_neighbours, seen.probed
    timed = bool(probed and probed.device)
    if not neighbours.seen:
        return None
    share = seen.timeline.share(State.GPU_SHARED)
    if not neighbours.busiest:
        return Candidate(ruled_out_reason="no other process ran kernels on the GPU")
    name, busy = neighbours.busiest[0]
    warning = f"{name} had the GPU {busy:.0f}% of the time. The probe shows what that costs."
    listed = ", ".join(
        f"{name}, {percent:.0f}% of the time" for name, percent in neighbours.busiest
    )
    taken = probed.slowdown.by_neighbours.max() if probed else neighbours.share_of_busy
    return Candidate(
        f"The GPU also ran the kernels of {listed}. Processes take turns on it, so the "
        f"engine's work there takes {1 / (1 - taken):.1f} times as long.",
        "Stop that process or move it to another GPU, or give each a MIG instance.",
        # From outside, a thread that spins while it waits for the GPU hides the loss.
        ruled_out_reason=f"the GPU also ran {listed}, but that cost only {share:.0%}"
        if timed
        else None,
        uncertainty=lambda gain: gain if timed else gain.widened(_UNTIMED_ERROR),
        culprit=name,
        warning=None if timed else warning,
    )


CAUSE = Cause(
    "gpu-contention",
    __doc__,
    Source.HOST,
    tested_on="vLLM on a GPU",
    detectors=(detect,),
    states=(State.GPU_SHARED,),
)
