"""One replica takes longer for a step than the others do for the same work, and nothing that was
seen says why.

Its steps take at least 1.3 times the usual replica's, after its known losses, and beyond what its
larger batches, longer prompts or [lower weight](cluster.md#unequal-replicas) explain. Where its
host or its metrics show the cause, that is the finding, and this id is only among the replica's
`causes`. Settings in which it differs are its `culprit`.
"""

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import SpeedEvidence
from stallscope.timeline.replicas.speeds import SLOWER
from stallscope.whatif.gains import saved_s
from stallscope.whatif.scenario import Scenario

# A thread that is often stopped needs more CPU time for a step too.
_MOST_SIDE_EFFECT = 2.5


def detect(seen: SpeedEvidence) -> Candidate | None:
    slowness = seen.slowness
    least = SLOWER / max(1 - seen.on_host_s / seen.total_s, 1 / _MOST_SIDE_EFFECT)
    if slowness < least:
        return None
    steps = f"Its steps take {slowness:.1f} times as long as the usual replica's for the same work"
    if slowness < least * seen.allowance:
        return Candidate(
            warning=f"{steps}, and its weight is that much lower, so this is taken as meant."
        )
    why = "nothing that was seen on its host says why" if seen.saw_host else "its host was not seen"
    unseen = "" if seen.saw_metrics else " Without its metrics, other clients are not seen."
    return Candidate(
        f"{steps}, and {why}.{unseen}",
        "Compare its command, model file and hardware with the others', and diagnose it on its "
        "host, at its own address. Meanwhile, route by requests in flight (least_conn in nginx). "
        "If it is meant to be slower, name each replica as 'URL weight=N'.",
        uncertainty=lambda gain: gain.widened(1.15),
        lost_s=saved_s(max(seen.total_s - seen.known_s, 0), slowness),
        scenario=Scenario(slowdown=1 / slowness),
    )


CAUSE = Cause(
    "slow-replica",
    __doc__,
    Source.REPLICAS,
    tested_on="llama.cpp and vLLM on a CPU, behind nginx",
    detectors=(detect,),
)
