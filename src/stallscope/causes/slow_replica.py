"""One replica takes longer for a step than the others do for the same batch, and nothing that was
seen on its host says why.

Its steps take at least 1.3 times the usual replica's, after its known losses. It is not found where
its prompts are much longer than the others', since longer contexts make longer steps.
"""

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import ReplicaEvidence
from stallscope.signals.requests import prompt_sizes
from stallscope.timeline.state import OF_A_RANK, State
from stallscope.whatif.gains import saved_s
from stallscope.whatif.scenario import Scenario

# Two like replicas differ by this much on a host that is shared.
_SLOWER = 1.3
# A thread that is often stopped needs more CPU time for a step too.
_MOST_SIDE_EFFECT = 2.5
_LIKE_PROMPTS = 1.5


def detect(seen: ReplicaEvidence) -> Candidate | None:
    slowness, timeline, found = seen.step_slowness, seen.timeline, seen.found
    prompt_tokens = prompt_sizes(timeline.requests).mean()
    if slowness is None or prompt_tokens > _LIKE_PROMPTS * seen.usual_prompt_tokens:
        return None
    on_host_s = sum(
        one.lost_s for one in found if one.on_straggler or one.scenario.removed & OF_A_RANK
    )
    if slowness < _SLOWER / max(1 - on_host_s / timeline.total_s, 1 / _MOST_SIDE_EFFECT):
        return None
    known_s = sum(one.lost_s for one in found if State.WAITING not in one.scenario.removed)
    unseen = "" if timeline.traffic.seen else " Without its metrics, other clients are not seen."
    return Candidate(
        f"Its steps take {slowness:.1f} times as long as the usual replica's for a batch of the "
        f"same size, and nothing that was seen on its host says why.{unseen}",
        "Compare its command, model file and hardware with the others', and diagnose it at its own "
        "address. Meanwhile, route by requests in flight (least_conn in nginx).",
        uncertainty=lambda gain: gain.widened(1.15),
        lost_s=saved_s(max(timeline.total_s - known_s, 0), slowness),
        scenario=Scenario(slowdown=1 / slowness),
    )


CAUSE = Cause(
    "slow-replica",
    __doc__,
    Source.REPLICAS,
    tested_on="llama.cpp behind nginx",
    detectors=(detect,),
)
