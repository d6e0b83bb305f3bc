"""More requests run at once than normally, so each step takes longer, though none waits for a slot.

The engine is as fast as ever for such a batch. Without a queue, it is an incident only where a
token takes twice its usual time. The prediction is for the usual traffic on each replica.
"""

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import HistoryEvidence
from stallscope.timeline.state import State


def detect(seen: HistoryEvidence) -> Candidate | None:
    if not (change := seen.change_with(State.LARGER_BATCH)):
        return None
    return Candidate(
        f"A step held {change.now.batch:.1f} requests, and normally {change.usual.batch:.1f}.",
        "Add replicas for such traffic.",
    )


CAUSE = Cause(
    "large-batches",
    __doc__,
    Source.HISTORY,
    tested_on="llama.cpp, vLLM on a CPU",
    detectors=(detect,),
    states=(State.LARGER_BATCH,),
)
